"""Spreads the elements of the output over a simple kernel's threads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.values import Index, Value, ceil_div, lane_numbers, minimum
from epigemm.mlir.module.plan import Dispatch, Frame
from epigemm.spec.problem import Problem
from epigemm.spec.targets.cpu import Cpu
from epigemm.spec.targets.hardware import Target

_GPU_THREADS = 128
_RUNS_PER_CPU_TASK = 256


@dataclass(frozen=True)
class Run:
    """Some consecutive elements of one row. `mask` leaves out those past its end."""

    position: tuple[Index, Index, Index]  # batch, row, column
    lanes: int | None
    mask: Value | None


Body = Callable[[Frame, Run], None]


def over_outputs(
    name: str, problem: Problem, target: Target, body: Body, *, gpu_lanes: int = 1
) -> Dispatch:
    """A kernel that calls `body` on every run of the output."""
    return over_matrix(name, target, lambda m: (problem.batch_count, m, problem.n), body, gpu_lanes)


def over_matrix(
    name: str,
    target: Target,
    shape_at: Callable[[Index], tuple[int, Index, int]],
    body: Body,
    gpu_lanes: int = 1,
) -> Dispatch:
    """The same for any batch of matrices whose rows are a function of M."""
    lanes = target.level.vector_bytes // 4 if isinstance(target, Cpu) else gpu_lanes
    per_workgroup = _RUNS_PER_CPU_TASK if isinstance(target, Cpu) else _GPU_THREADS
    members, _, columns = shape_at(1)
    per_row: int = ceil_div(columns, lanes)

    def run_count(m: Index) -> Index:
        return shape_at(m)[1] * (per_row * members)

    def visit(frame: Frame, number: Value) -> None:
        line, column, rows = number // per_row, number % per_row * lanes, shape_at(frame.m)[1]
        mask = lane_numbers(lanes) < (columns - column).to("i32") if columns % lanes else None
        position = (line // rows if members > 1 else 0, line % rows, column)
        body(frame, Run(position, lanes if lanes > 1 else None, mask))

    def kernel(frame: Frame) -> None:
        first, count = frame.workgroup().to("i64") * per_workgroup, run_count(frame.m)
        if isinstance(target, Cpu):
            for number in loop(first, minimum(first + per_workgroup, count)):
                visit(frame, number)
        else:
            number = first + frame.thread()
            with when(number < count):
                visit(frame, number)

    def grid(m: Index) -> Sequence[Index]:
        return [ceil_div(run_count(m), per_workgroup)]

    return Dispatch(name, kernel, grid, threads=_GPU_THREADS)
