"""Spares a pair that was sliced from one weight the gradients of its slices.

Autograd gives each slice a gradient of the whole weight's size, filled with zeros, and adds the
two. Taken from the weight again with `unbind`, the same views have their gradients stacked.
"""

from typing import Any

import torch
from torch import Tensor

_SLICES = ("SliceBackward0", "SelectBackward0")
_OTHER_VIEWS = ("TBackward0", "PermuteBackward0", "TransposeBackward0", "ViewBackward0")


def as_parts_of_one(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The pair, as the two parts of a tensor if it is that tensor's halves or interleaved lines."""
    if (whole := stacked(first, second)) is not None:
        return _unbound(whole)
    if (whole := stacked(second, first)) is not None:
        return _unbound(whole)[::-1]
    return first, second


def _unbound(pair: Tensor) -> tuple[Tensor, Tensor]:
    """Unbinds with the axes in memory's order, so that the stacked gradient lies as the weight."""
    order = sorted(range(pair.ndim), key=pair.stride, reverse=True)
    first, second = pair.permute(order).unbind(order.index(0))
    order.remove(0)
    undone = [order.index(axis) for axis in range(1, pair.ndim)]
    return first.permute(undone), second.permute(undone)


def stacked(first: Tensor, second: Tensor) -> Tensor | None:
    """The tensor that two slices fill, as a view [2, *shape], if `first` starts where it does."""
    if torch.compiler.is_compiling():  # a compiler merges the fills and the sum by itself
        return None
    whole = first._base
    if (
        whole is None
        or whole is not second._base
        or type(whole) not in (Tensor, torch.nn.Parameter)
    ):
        return None
    if not (torch.is_grad_enabled() and _is_plain_slice(first) and _is_plain_slice(second)):
        return None
    if first.shape != second.shape or first.stride() != second.stride():
        return None

    # Together they are a tensor with one more axis, which must fill the whole in some order.
    gap = second.storage_offset() - first.storage_offset()
    axes = [(gap, 2), *zip(first.stride(), first.shape, strict=True)]
    order = sorted(range(len(axes)), key=axes.__getitem__, reverse=True)
    count = 1
    for step, extent in [axes[axis] for axis in reversed(order)]:
        count *= extent if extent == 1 or step == count else 0
    if count != whole.numel() or not whole.is_contiguous():
        return None
    ordered = whole.view([axes[axis][1] for axis in order])
    return ordered.permute([order.index(axis) for axis in range(len(axes))])


def _is_plain_slice(view: Tensor) -> bool:
    """Whether only PyTorch's own views, with a slice among them, lead to an unwatched view."""
    if view._backward_hooks or view.retains_grad:
        return False
    whole: Any = view._base
    node, is_sliced = view.grad_fn, False
    while node is not None and node is not whole.grad_fn and node.name() in _SLICES + _OTHER_VIEWS:
        node, is_sliced = node.next_functions[0][0], is_sliced or node.name() in _SLICES
    is_at_whole = node is whole.grad_fn or getattr(node, "variable", None) is whole
    return is_sliced and is_at_whole
