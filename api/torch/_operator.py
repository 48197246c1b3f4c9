"""The custom operator `epigemm::gemm`. Its options are text, which any PyTorch graph can hold."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from epigemm import _gemm
from epigemm.runtime.devices import open_device
from epigemm.spec.arrays.arguments import as_sequence
from epigemm.spec.config import Config
from epigemm.spec.dtypes import FLAVOURED, DType, default_output_type, dtype_of
from epigemm.spec.epilogue.expressions import as_epilogue
from epigemm.spec.errors import UsageError
from epigemm.spec.signature import of_output


def torch_type(dtype: DType) -> Any:
    return getattr(torch, dtype.numpy.name)


def _run(
    a: Tensor, b: Tensor, ds: Sequence[Tensor], epilogue: str, out_dtypes: str, config: str
) -> list[Tensor]:
    return list(
        as_sequence(_gemm.run([a, b, *ds], None, call_options(epilogue, out_dtypes, config)))
    )


def call_options(epilogue: str, out_dtypes: str, config: str) -> _gemm.Options:
    """`out_dtypes` is names with spaces between, and `config` is JSON. Either may be empty."""
    return epilogue, output_types(out_dtypes), None, _config(config), None


def output_types(text: str) -> Any:
    names = text.split()
    return tuple(names) if len(names) > 1 else text or None


@lru_cache(maxsize=256)
def _config(text: str) -> Config | None:
    return Config(**json.loads(text)) if text else None


def _shapes_only(
    a: Tensor, b: Tensor, ds: Sequence[Tensor], epilogue: str, out_dtypes: str, config: str
) -> list[Tensor]:
    """The operator's fake kernel. Sizes may be symbolic, so they are compared and never read."""
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise UsageError(
            f"a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)}; a must be [M, K] and "
            "b [K, N] (for weights, pass w.T)"
        )
    shape, axes = result_of(a, b)
    graph = as_epilogue(epilogue, len(ds)).over(axes)
    default = default_output_type(dtype_of(a.dtype, "a"), dtype_of(b.dtype, "b")).name
    outputs = []
    names = graph.for_each_output(output_types(out_dtypes), default, "out_dtype")
    for index, name in enumerate(names):
        kept = of_output(shape, axes, graph.reduction(index))
        outputs.append(a.new_empty(kept, dtype=torch_type(_type_on(a.device, name))))
    return outputs


def result_of(a: Tensor, b: Tensor) -> tuple[tuple[Any, ...], str]:
    """The shape of `a @ b`, and a letter for each of its axes."""
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    return (*batch, *rows, *columns), "b" * len(batch) + "m" * len(rows) + "n" * len(columns)


def _type_on(device: Any, name: str) -> DType:
    if name in FLAVOURED and device.type == "cuda":
        native = open_device(device).target.fp8
        return next((x for x in FLAVOURED[name] if x in native), dtype_of(name))
    return dtype_of(name)


definition = torch.library.custom_op("epigemm::gemm", _run, mutates_args=())
definition.register_fake(_shapes_only)
operator = torch.ops.epigemm.gemm.default
