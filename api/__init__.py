"""Fused multi-D GEMM: `E = f(A @ B, D0, ..., Dn)` in one kernel, on ROCm, CUDA and the CPU."""

from epigemm import ops
from epigemm._artifacts import build_library, compile, load
from epigemm._gemm import gemm
from epigemm._tuning import tune
from epigemm.runtime.artifact import Artifact
from epigemm.runtime.devices import set_num_threads
from epigemm.runtime.kernel import Kernel
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.errors import ArtifactError, CompileError, Error, UnavailableError
from epigemm.spec.problem import Operand, Problem
from epigemm.spec.reference import reference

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
    "UnavailableError",
    "build_library",
    "compile",
    "gemm",
    "load",
    "ops",
    "reference",
    "set_num_threads",
    "tune",
]
