"""The custom operators of a grouped product: along M, and along K for the weights' gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from epigemm import _gemm
from epigemm.spec.arrays.arguments import as_sequence
from epigemm.spec.arrays.grouped_arguments import Groups, as_offsets
from epigemm.spec.errors import UsageError
from epigemm.torch._operator import Factors, call_options
from epigemm.torch._operator import operator as dense

# A sum over each group's rows is a product with a matrix of ones. With this many lines its rows are
# aligned, so the kernel of the weights' gradient serves.
LINES = 8


def is_column_major(x: Tensor) -> bool:
    return bool(x.stride(-2) == 1 and x.stride(-1) != 1)


def _run(
    a: Tensor, b: Tensor, ds: Sequence[Tensor], offsets: Tensor, epilogue: str, out_dtypes: str,
    config: str, b1: Tensor | None = None, a1: Tensor | None = None,
) -> list[Tensor]:  # fmt: skip
    """As `epigemm::gemm`, with a B for each group of A's rows."""
    inputs, options = [*Factors.of(a, b, b1, a1).as_given(), *ds], (epilogue, out_dtypes, config)
    return list(
        as_sequence(_gemm.run(inputs, None, call_options(*options), as_offsets(offsets, a)))
    )


def _shapes_only(
    a: Tensor, b: Tensor, ds: Sequence[Tensor], offsets: Tensor, epilogue: str, out_dtypes: str,
    config: str, b1: Tensor | None = None, a1: Tensor | None = None,
) -> list[Tensor]:  # fmt: skip
    """The results have the shapes of a plain product's with any one of the Bs."""
    if a.ndim != 2 or b.ndim != 3 or offsets.shape != b.shape[:1]:
        raise UsageError(
            f"a has shape {tuple(a.shape)}, b {tuple(b.shape)} and offsets {tuple(offsets.shape)}; "
            "give [rows, K], [groups, K, N] and [groups]"
        )
    return dense(a, b[0], ds, epilogue, out_dtypes, config, None if b1 is None else b1[0], a1)  # type: ignore[no-any-return]


def _run_outer(
    left: Tensor, right: Tensor, ds: Sequence[Tensor], offsets: Tensor, epilogue: str, dtype: str
) -> Tensor:
    """For each group, the epilogue of `left.T @ right` over its own rows. The Ds are scalars."""
    groups = Groups(as_offsets(offsets, left), along_k=True)
    return _gemm.run([left.mT, right, *ds], None, call_options(epilogue, dtype, ""), groups)


def _outer_shape(
    left: Tensor, right: Tensor, ds: Sequence[Tensor], offsets: Tensor, epilogue: str, dtype: str
) -> Tensor:
    shape = offsets.shape[0], left.shape[1], right.shape[1]
    return left.new_empty(shape, dtype=getattr(torch, dtype.removeprefix("torch.")))


def _flop_count(
    a: Tensor, b: Tensor, ds: Any, offsets: Any, epilogue: str, out_dtypes: str, config: str,
    b1: Tensor | None = None, a1: Tensor | None = None, out_val: Any = None,
) -> Any:  # fmt: skip
    return 2 * a.numel() * b.shape[-1] * (1 if b1 is None else 2)


def _outer_flop_count(left: Tensor, right: Tensor, *_: Any, out_val: Any = None) -> Any:
    return 2 * left.numel() * right.shape[1]


definition = torch.library.custom_op("epigemm::grouped_gemm", _run, mutates_args=())
definition.register_fake(_shapes_only)
outer_definition = torch.library.custom_op("epigemm::grouped_outer", _run_outer, mutates_args=())
outer_definition.register_fake(_outer_shape)
operator, outer = torch.ops.epigemm.grouped_gemm.default, torch.ops.epigemm.grouped_outer.default
register_flop_formula(torch.ops.epigemm.grouped_gemm, get_raw=True)(_flop_count)
register_flop_formula(torch.ops.epigemm.grouped_outer, get_raw=True)(_outer_flop_count)
