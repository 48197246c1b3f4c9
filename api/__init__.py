"""Fused multi-D GEMM: `E = f(A @ B, D0, ..., Dn)` in one kernel, on ROCm, CUDA and the CPU."""

import importlib as _importlib
import typing as _typing

from epigemm import _old_names as _old_names
from epigemm import ops
from epigemm._artifacts import build_library, compile, load, warm
from epigemm._gemm import gemm
from epigemm._grouped import grouped_gemm
from epigemm._quantized.array import Quantized
from epigemm._quantized.quantize import quantize
from epigemm._shapes import read_shapes
from epigemm._tuning import tune
from epigemm.runtime.devices import set_num_threads
from epigemm.runtime.kernel import Kernel
from epigemm.runtime.store.artifact import Artifact
from epigemm.spec.checking.reference import reference
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.errors import ArtifactError, CompileError, Error, UnavailableError
from epigemm.spec.operand import Operand
from epigemm.spec.problem import Problem

__all__ = [
    "Artifact",
    "ArtifactError",
    "CompileError",
    "Config",
    "Error",
    "Kernel",
    "Operand",
    "Pipeline",
    "Problem",
    "Quantized",
    "UnavailableError",
    "build_library",
    "compile",
    "gemm",
    "grouped_gemm",
    "load",
    "ops",
    "quantize",
    "read_shapes",
    "reference",
    "set_num_threads",
    "tune",
    "warm",
]

if _typing.TYPE_CHECKING:
    from epigemm import torch as torch
else:

    def __getattr__(name: str) -> object:
        """`eg.torch` is imported on first use, since PyTorch is optional and slow to import."""
        if name == "torch":
            return _importlib.import_module("epigemm.torch")
        raise AttributeError(f"module 'epigemm' has no attribute {name!r}")
