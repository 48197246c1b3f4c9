"""How a kernel of a grouped product learns which rows, or which part of K, are whose.

The offsets are on the device, where nobody has checked them. Each is held between the one before
and M, so no value can lead a kernel outside its operands.
"""

from collections.abc import Iterator
from typing import NamedTuple

from epigemm.mlir.dsl.control import loop, while_loop
from epigemm.mlir.dsl.values import Index, Value, as_value, constant, maximum, minimum, where
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.module.plan import Dispatch
from epigemm.spec.limits import ceil_div
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Matrix
from epigemm.spec.targets.hardware import Gpu, Target

_CLEARING_THREADS = 256


class Rows(NamedTuple):
    """The rows from `top` up to `bottom`, which is where their group ends."""

    group: Value
    top: Value
    bottom: Value


def most_tiles_down(problem: Problem, m: Index, height: int) -> Index:
    """Bounds the tiles down M. Each group starts a new tile, so its last may have one row."""
    count: Index = (m + (problem.groups or 1) * (height - 1)) // height
    return minimum(count, m) if problem.groups else count


def each_group(frame: Frame, *, carry: list[Value]) -> Iterator[Rows]:
    """A loop in the kernel over the groups, in order."""
    assert frame.matrices.offsets
    offsets = frame.bind(frame.matrices.offsets)
    state = [constant(0), *carry]
    for group in while_loop(frame.problem.groups or 0, carry=state):
        top, *carry[:] = state
        bottom = minimum(maximum(offsets.load(group, 0, 0), top), as_value(frame.extents.m))
        yield Rows(group, top, bottom)
        state[:] = [bottom, *carry]
    carry[:] = state[1:]


def tiles_down(frame: Frame, height: int) -> Value:
    """Counts the tiles down M that the groups really have."""
    count = [constant(0)]
    for rows in each_group(frame, carry=count):
        count[0] += ceil_div(rows.bottom - rows.top, height)
    return count[0]


def end_of_groups(frame: Frame) -> Value:
    """The first row that belongs to no group."""
    return tiles_down(frame, 1)


def rows_of_tile(frame: Frame, number: Index, height: int) -> Rows:
    """Finds the `number`th tile down M. Past the last tile the rows are empty, in group 0."""
    state = [as_value(number), *[constant(0)] * 3]
    for rows in each_group(frame, carry=state):
        to_go, *found = state
        count = ceil_div(rows.bottom - rows.top, height)
        own = rows._replace(top=rows.top + to_go * height)
        is_here = (to_go >= 0) & (to_go < count)
        state[:] = [to_go - count, *(where(is_here, x, y) for x, y in zip(own, found, strict=True))]
    return Rows(*state[1:])


def range_of_k(frame: Frame, group: Index) -> tuple[Value, Value]:
    """Where a group along K starts, and its length, which may be 0. Both are i32."""
    assert frame.matrices.offsets
    offsets, number = frame.bind(frame.matrices.offsets), as_value(group)
    before, own = (offsets.load(x, 0, 0) for x in (maximum(number - 1, 0), number))
    k = as_value(frame.extents.k)
    first = where(number > 0, minimum(maximum(before, 0), k), 0)
    return first, minimum(maximum(own, first), k) - first


def gathered_axis(frame: Frame, factor: Matrix) -> str | None:
    """The axis along which indices pick this factor's lines, if they do."""
    if factor.name != frame.problem.gathered:
        return None
    return "k" if frame.problem.k_groups else "m"


def in_array(frame: Frame, factor: Matrix, row: Index, column: Index) -> list[Index]:
    """Where an element of A or B lies in its array. Only a gathered factor's lines move."""
    position = [row, column]
    if picked := gathered_axis(frame, factor):
        assert frame.matrices.indices
        axis = factor.axes.index(picked)
        position[axis] = frame.bind(frame.matrices.indices).load(0, position[axis], 0)
    return position


def clear_tail(frame: Frame, team: Value, teams: Index, thread: Index, threads: int) -> None:
    """Zeroes the outputs' rows past the last group. Each team of threads takes whole rows."""
    whole = (x for x in frame.matrices.outputs if x.binding not in frame.reduced_blocks)
    outputs = [frame.bind(output) for output in whole]
    for row in loop(end_of_groups(frame).to("i64") + team, frame.extents.m, teams):
        for column in loop(as_value(thread), frame.extents.n, threads):
            for output in outputs:
                output.store(constant(0, output.base.type), 0, row, column)


def clear_tail_dispatch(target: Target) -> Dispatch:
    threads = _CLEARING_THREADS if isinstance(target, Gpu) else 1
    teams = target.compute_units if isinstance(target, Gpu) else 1

    def body(frame: Frame) -> None:
        clear_tail(frame, frame.workgroup(), teams, frame.thread() if threads > 1 else 0, threads)

    return Dispatch("clear_tail", body, lambda _: [teams], threads)
