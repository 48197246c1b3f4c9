"""Finds a tile's group. A block has only one tile, so each warp looks at 32 groups at a time."""

import operator
from collections.abc import Callable

from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.values import Value, as_value, constant, maximum, minimum, where
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.parts.groups import Rows
from epigemm.spec.limits import ceil_div


def search(frame: Frame, number: Value, height: int) -> tuple[Rows, Value]:
    """Returns what `groups.rows_of_tile` does, and the row at which the last group ends."""
    assert frame.matrices.offsets and frame.problem.groups
    offsets, count = frame.bind(frame.matrices.offsets), frame.problem.groups
    lane, m = frame.thread() % 32, as_value(frame.extents.m)
    state = [constant(0), number, *[constant(0)] * 3]
    for first in loop(0, constant(count), 32, carry=state):
        end, to_go, *found = state
        own_end = offsets.load(minimum(first + lane, count - 1), 0, 0)
        bottom = minimum(maximum(_scan(maximum, own_end, lane), end), m)
        top = where(lane > 0, ptx.from_lane(bottom, (lane - 1) & 31), end)
        tiles = ceil_div(bottom - top, height)
        so_far = _scan(operator.add, tiles, lane)
        within = to_go - (so_far - tiles)
        own = first + lane, top + within * height, bottom
        is_here = (within >= 0) & (within < tiles)
        found = [where(is_here, x, y) for x, y in zip(own, found, strict=True)]
        state[:] = ptx.from_lane(bottom, 31), to_go - ptx.from_lane(so_far, 31), *found
    return Rows(*(ptx.from_lane(_scan(maximum, x, lane), 31) for x in state[2:])), state[0]


def _scan(combine: Callable[[Value, Value], Value], x: Value, lane: Value) -> Value:
    """Combines each lane's value with those of all the lanes before it."""
    for distance in (1, 2, 4, 8, 16):
        x = where(lane >= distance, combine(x, ptx.from_lane(x, (lane - distance) & 31)), x)
    return x
