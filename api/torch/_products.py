"""The backward pass's plain products: the gradients of A and B, and sums over broadcast axes.

Some of them sum over the rows of the batch, which makes the row count their K. They read their
operands where they lie, since a kernel takes K at run time.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from epigemm.torch._operator import Factors, operator
from epigemm.torch._scaling import unscaled

_Terms = Sequence[tuple[Tensor, Tensor]]  # one or two products, which are added


def through_product(
    factors: Factors, gs: Sequence[Any], amaxes: Sequence[Tensor], needs: Sequence[bool],
    residual: Tensor | None = None,
) -> list[Any]:  # fmt: skip
    """The gradient of each factor, from that of each accumulator. None stands for zero.

    With `amaxes`, those were scaled to fit f16. `residual` is another gradient of A, which the
    product's epilogue adds. B must then be a matrix.
    """
    a, b, more = factors
    if len(more) == 2:  # each product of a summed form has the same gradient
        first = through_product(Factors(a, b), gs, amaxes, needs[:2], residual)
        second = through_product(Factors(more[1], more[0]), gs, amaxes, needs[:1:-1])
        return [*first, *second[::-1]]

    def as_matrices(g: Tensor) -> Tensor:
        g = g if b.ndim > 1 else g[..., None]
        g = g if a.ndim > 1 else g[..., None, :]
        return g if b.ndim > 2 else g.flatten(0, -2)  # the batch is more rows, which B's sums over

    left = a if a.ndim > 1 else a[None]
    left = left if b.ndim > 2 else left.flatten(0, -2)
    rights = [x if b.ndim > 1 else x[:, None] for x in (b, *more)]
    gs = [None if g is None else as_matrices(g) for g in gs]
    found: list[Any] = [residual, *[None] * len(rights)]
    terms = [(g, right.mT) for g, right in zip(gs, rights, strict=True) if g is not None]
    if needs[0] and terms:
        addend = None if residual is None else residual.reshape(left.shape)
        found[0] = _product_like(left, terms, amaxes, addend).reshape(a.shape)
    for index, (g, right) in enumerate(zip(gs, rights, strict=True), 1):
        if needs[index] and g is not None:
            found[index] = _product_like(right, [(left.mT, g)], amaxes).reshape(b.shape)
    return found


def _product_like(
    like: Tensor, terms: _Terms, amaxes: Sequence[Tensor], addend: Tensor | None = None
) -> Tensor:
    """The product with the shape, type and layout of `like`, so a weight's gradient is packed."""
    if like.stride(-2) == 1 and like.stride(-1) != 1:
        turned = [(y.mT, x.mT) for x, y in terms]
        return _product_like(like.mT, turned, amaxes, None if addend is None else addend.mT).mT
    x, y = terms[0]
    if torch.broadcast_shapes(x.shape[:-2], y.shape[:-2]) == like.shape[:-2]:
        return _product(terms, like.dtype, amaxes, addend)
    return sum_to(_product(terms, wide_type(like, x, y), amaxes), like)


def _product(
    terms: _Terms, dtype: Any, amaxes: Sequence[Tensor] = (), addend: Tensor | None = None
) -> Tensor:
    ds, epilogue = [*amaxes], unscaled(len(amaxes))
    if addend is not None:
        ds, epilogue = [*ds, addend], f"{epilogue} + d{len(ds)}"
    second = terms[1][::-1] if len(terms) > 1 else ()
    return operator(*terms[0], ds, epilogue, str(dtype), "", *second)[0]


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
    return _product([factors], like.dtype).reshape(like.shape)
