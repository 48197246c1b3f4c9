"""The custom operator `epigemm::gemm`. Its options are text, which any PyTorch graph can hold."""

import json
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from epigemm import _gemm
from epigemm.runtime.devices import open_device
from epigemm.spec.arrays.arguments import as_sequence
from epigemm.spec.config import Config
from epigemm.spec.dtypes import FLAVOURED, DType, default_output_type, dtype_of
from epigemm.spec.epilogue.expressions import as_epilogue
from epigemm.spec.errors import UsageError
from epigemm.spec.pairs import regrouped
from epigemm.spec.signature import of_output


def torch_type(dtype: DType) -> Any:
    return getattr(torch, dtype.numpy.name)


class Factors(NamedTuple):
    """A and B, and the operator's last arguments: a pair's second B, or a summed form's B and A."""

    a: Tensor
    b: Tensor
    more: tuple[Tensor, ...] = ()

    @staticmethod
    def of(a: Tensor, b: Tensor, b1: Tensor | None = None, a1: Tensor | None = None) -> "Factors":
        return Factors(a, b, tuple([x for x in (b1, a1) if x is not None]))

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.a, self.b, *self.more

    @property
    def accumulators(self) -> int:
        return 2 if len(self.more) == 1 else 1

    def as_given(self) -> list[Any]:
        """A and B as `eg.gemm` takes them."""
        return regrouped([self.a, self.b, *self.more[::-1]], len(self.tensors))

    def without_k(self) -> tuple[Tensor, Tensor]:
        """A and B cut to K = 0, with which the operator runs as a purely elementwise kernel."""
        a, b = self.a.detach(), self.b.detach()
        return a.narrow(-1, 0, 0), b.narrow(-min(b.ndim, 2), 0, 0)


def _run(
    a: Tensor, b: Tensor, ds: Sequence[Tensor], epilogue: str, out_dtypes: str, config: str,
    b1: Tensor | None = None, a1: Tensor | None = None,
) -> list[Tensor]:  # fmt: skip
    """With `b1`, B is a pair. With `a1` too, the one accumulator is `a @ b + a1 @ b1`."""
    inputs = [*Factors.of(a, b, b1, a1).as_given(), *ds]
    return list(as_sequence(_gemm.run(inputs, None, call_options(epilogue, out_dtypes, config))))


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
    a: Tensor, b: Tensor, ds: Sequence[Tensor], epilogue: str, out_dtypes: str, config: str,
    b1: Tensor | None = None, a1: Tensor | None = None,
) -> list[Tensor]:  # fmt: skip
    """The operator's fake kernel. Sizes may be symbolic, so they are compared and never read."""
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise UsageError(
            f"a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)}; a must be [M, K] and "
            "b [K, N] (for weights, pass w.T)"
        )
    if b1 is not None and (b1.shape != b.shape or b1.dtype != b.dtype):
        raise UsageError(
            f"b[0] is {b.dtype} of shape {tuple(b.shape)}, and b[1] is {b1.dtype} of shape "
            f"{tuple(b1.shape)}; a pair must have one shape and type"
        )
    shape, axes = result_of(a, b)
    graph = as_epilogue(epilogue, len(ds), Factors.of(a, b, b1, a1).accumulators).over(axes)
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


def _flop_count(
    a: Tensor, b: Tensor, ds: Any, epilogue: str, out_dtypes: str, config: str,
    b1: Tensor | None = None, a1: Tensor | None = None, out_val: Any = None,
) -> Any:  # fmt: skip
    """Counts the products and not the epilogue, as `FlopCounterMode` does for unfused code."""
    return 2 * math.prod(result_of(a, b)[0]) * a.shape[-1] * (1 if b1 is None else 2)


definition = torch.library.custom_op("epigemm::gemm", _run, mutates_args=())
definition.register_fake(_shapes_only)
operator = torch.ops.epigemm.gemm.default
register_flop_formula(torch.ops.epigemm.gemm, get_raw=True)(_flop_count)
