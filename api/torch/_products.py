"""The backward pass's plain products: the gradients of A and B, and sums over broadcast axes.

Some of them sum over the rows of the batch. That makes the row count their K, which is compiled in,
so once it has been seen to vary it is padded with zeros to one of a few lengths.
"""

import math
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from epigemm.spec.limits import round_up
from epigemm.torch._operator import operator
from epigemm.torch._scaling import UNSCALED

_EXACT_LENGTHS = 2
_LEAST_STEP, _SYMBOLIC_STEP = 32, 256


def through_product(
    a: Tensor, b: Tensor, g: Any, amax: Tensor | None, needs_a: bool, needs_b: bool
) -> tuple[Any, Any]:
    """The gradients of A and B from `g`, that of `acc`. With `amax`, `g` was scaled to fit f16."""
    if g is None:
        return None, None
    right, g = (b, g) if b.ndim > 1 else (b[:, None], g[..., None])
    left, g = (a, g) if a.ndim > 1 else (a[None], g[..., None, :])
    if right.ndim == 2:  # the batch is more rows, and B's gradient sums over them all
        left, g = left.flatten(0, -2), g.flatten(0, -2)
    of_a = _product_like(left, g, right.mT, amax).reshape(a.shape) if needs_a else None
    if not needs_b:
        return of_a, None
    return of_a, _product_like(right, *_with_common_k(left.mT, g), amax).reshape(b.shape)


def _product_like(like: Tensor, x: Tensor, y: Tensor, amax: Tensor | None) -> Tensor:
    """`x @ y` with the shape, type and layout of `like`, so that a weight's gradient is packed."""
    if like.stride(-2) == 1 and like.stride(-1) != 1:
        return _product_like(like.mT, y.mT, x.mT, amax).mT
    if torch.broadcast_shapes(x.shape[:-2], y.shape[:-2]) == like.shape[:-2]:
        return _product(x, y, like.dtype, amax)
    return sum_to(_product(x, y, wide_type(like, x, y), amax), like)


def _product(x: Tensor, y: Tensor, dtype: Any, amax: Tensor | None = None) -> Tensor:
    ds, epilogue = ([], "acc") if amax is None else ([amax], UNSCALED)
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
        factors = _with_common_k(x.new_ones(count, 1).mT, rows)
    return _product(*factors, like.dtype).reshape(like.shape)


@lru_cache(maxsize=256)
def _exact_lengths(product: Hashable) -> set[int]:
    """The first few values of K seen for a product. They get exact kernels, with no padding."""
    return set()


def _with_common_k(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Pads K with zeros to one of four lengths between each power of two and the next."""
    k, extents = x.shape[-1], (*x.shape[:-1], y.shape[-1])
    if isinstance(k, torch.SymInt):
        extra = (k + _SYMBOLIC_STEP - 1) // _SYMBOLIC_STEP * _SYMBOLIC_STEP - k
    else:
        exact = _exact_lengths((*map(str, extents), x.dtype, y.dtype))
        if len(exact) < _EXACT_LENGTHS:
            exact.add(k)
        extra = round_up(k, max(2 ** k.bit_length() // 8, _LEAST_STEP)) - k
        if k in exact or not extra:
            return x, y
    below = (0, 0, 0, extra)
    return torch.constant_pad_nd(x.mT, below).mT, torch.constant_pad_nd(y, below)
