"""Broadcasts, stacks and compares views. A view here is [*batch, rows, columns]."""

import math
from collections.abc import Sequence

from epigemm.spec.arrays.views import View, packed_strides


def with_axis(view: View, axis: int) -> View:
    """`view` with a new axis of extent 1 at `axis`, counted from the end."""
    at = len(view.shape) + 1 + axis
    return view._replace(
        shape=(*view.shape[:at], 1, *view.shape[at:]),
        strides=(*view.strides[:at], 0, *view.strides[at:]),
    )


def broadcast(view: View, shape: tuple[int, ...]) -> View:
    missing = len(shape) - len(view.shape)
    own = zip(view.shape, view.strides, strict=True)
    strides = (*[0] * missing, *(stride if extent != 1 else 0 for extent, stride in own))
    return view._replace(shape=shape, strides=strides)


def parts_of(view: View) -> list[View]:
    """The parts of a factor, over the same batch."""
    parts = view.scaling.parts if view.scaling else ()
    return [broadcast(x, (*view.shape[:-2], *x.shape[-2:])) for x in parts]


def are_shared(*views: View | None) -> bool:
    """Whether each is the same for every batch index."""
    arrays = (x for view in views if view for x in (view, *parts_of(view)))
    return not any(
        n > 1 and step for x in arrays for n, step in zip(x.shape[:-2], x.strides, strict=False)
    )


def as_one_matrix(view: View) -> View | None:
    """The batch's matrices stacked along M, or None if their rows are not evenly spaced."""
    (*outer, columns), (*steps, column_step) = view.shape, view.strides
    step = [steps[-1], *[step for n, step in zip(outer, steps, strict=True) if n > 1]][-1]
    if not same_steps(outer, steps, [step * rows for rows in packed_strides(outer)]):
        return None
    scaling = view.scaling and view.scaling.map(lambda x: as_one_matrix(x) or x)
    shape = math.prod(outer), columns
    return view._replace(shape=shape, strides=(step, column_step), scaling=scaling)


def batch_step_of(view: View) -> int | None:
    """The distance from each of the batch's matrices to the next, or None if that varies."""
    shape, steps = view.shape[:-2], view.strides[:-2]
    step = next((x for n, x in zip(shape[::-1], steps[::-1], strict=True) if n > 1), 0)
    return step if same_steps(shape, steps, [step * n for n in packed_strides(shape)]) else None


def same_steps(shape: Sequence[int], steps: Sequence[int], wanted: Sequence[int]) -> bool:
    """Whether two sets of strides agree on every axis whose extent is not 1."""
    return all(n == 1 or x == y for n, x, y in zip(shape, steps, wanted, strict=False))
