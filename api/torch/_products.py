"""The backward pass's plain products: the gradients of A and B, and sums over broadcast axes.

Some of them sum over the rows of the batch, which makes the row count their K. They read their
operands where they lie, since a kernel takes K at run time.
"""

import math
from typing import Any

import torch
from torch import Tensor

from epigemm.torch._operator import operator
from epigemm.torch._scaling import UNSCALED


def through_product(
    a: Tensor, b: Tensor, g: Any, amax: Tensor | None, needs_a: bool, needs_b: bool,
    residual: Tensor | None = None,
) -> tuple[Any, Any]:  # fmt: skip
    """The gradients of A and B from `g`, that of `acc`. With `amax`, `g` was scaled to fit f16.

    `residual` is another gradient of A, which the product's epilogue adds. B must then be a matrix.
    """
    if g is None:
        return residual, None
    right, g = (b, g) if b.ndim > 1 else (b[:, None], g[..., None])
    left, g = (a, g) if a.ndim > 1 else (a[None], g[..., None, :])
    if right.ndim == 2:  # the batch is more rows, and B's gradient sums over them all
        left, g = left.flatten(0, -2), g.flatten(0, -2)
    addend = None if residual is None else residual.reshape(left.shape)
    of_a = _product_like(left, g, right.mT, amax, addend).reshape(a.shape) if needs_a else None
    of_b = _product_like(right, left.mT, g, amax).reshape(b.shape) if needs_b else None
    return of_a, of_b


def _product_like(
    like: Tensor, x: Tensor, y: Tensor, amax: Tensor | None, addend: Tensor | None = None
) -> Tensor:
    """`x @ y` with the shape, type and layout of `like`, so that a weight's gradient is packed."""
    if like.stride(-2) == 1 and like.stride(-1) != 1:
        return _product_like(like.mT, y.mT, x.mT, amax, None if addend is None else addend.mT).mT
    if torch.broadcast_shapes(x.shape[:-2], y.shape[:-2]) == like.shape[:-2]:
        return _product(x, y, like.dtype, amax, addend)
    return sum_to(_product(x, y, wide_type(like, x, y), amax), like)


def _product(
    x: Tensor, y: Tensor, dtype: Any, amax: Tensor | None = None, addend: Tensor | None = None
) -> Tensor:
    ds, epilogue = ([], "acc") if amax is None else ([amax], UNSCALED)
    if addend is not None:
        ds, epilogue = [*ds, addend], f"{epilogue} + d{len(ds)}"
    return operator(x, y, ds, epilogue, str(dtype), "")[0]


def wide_type(*tensors: Tensor) -> Any:
    """The type in which a kernel that touches these tensors computes."""
    return torch.float64 if any(x.dtype == torch.float64 for x in tensors) else torch.float32


def sum_to(x: Tensor, like: Tensor) -> Tensor:
    """Sums `x` over the axes along which `like` was broadcast, as products with ones."""
    if x.numel() == like.numel() and (x.dtype == like.dtype or like.itemsize > 1):
        return x.reshape(like.shape).to(like.dtype)  # for fp8, `to` would not saturate
    extents = (*[1] * (x.ndim - like.ndim), *like.shape)
    summed = [axis for axis in range(x.ndim) if extents[axis] == 1]
    kept = [axis for axis in range(x.ndim) if axis not in summed]
    sums_columns = x.ndim > 1 and extents[-1] == 1 and x.shape[-1] > 1
    if sums_columns and not kept:  # in two steps, as one long dot product is little parallel work
        return sum_to(sum_to(x, x.new_empty(x.shape[-1], dtype=wide_type(x))), like)
    count = math.prod(x.shape[axis] for axis in summed)
    if sums_columns:  # the kept axes become the product's M
        lines = x.permute(*kept, *summed).reshape(like.numel(), count)
        factors = lines, x.new_ones(count, 1)
    else:
        rows = x.permute(*summed, *kept).reshape(count, like.numel())
        factors = x.new_ones(1, count), rows
    return _product(*factors, like.dtype).reshape(like.shape)
