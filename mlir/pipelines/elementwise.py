"""Spreads the elements of the output over a simple kernel's threads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from epigemm.mlir.control import loop, when
from epigemm.mlir.plan import Dispatch, Frame
from epigemm.mlir.values import Index, Value, ceil_div, lane_numbers, minimum
from epigemm.spec.cpus import Cpu
from epigemm.spec.hardware import Target
from epigemm.spec.problem import Problem

_GPU_THREADS = 128
_RUNS_PER_CPU_TASK = 256


@dataclass(frozen=True)
class Run:
    """Some consecutive elements of one row. `mask` leaves out those past its end."""

    position: tuple[Index, Index, Index]  # batch, row, column
    lanes: int | None
    mask: Value | None


def over_outputs(
    name: str,
    problem: Problem,
    target: Target,
    body: Callable[[Frame, Run], None],
    *,
    gpu_lanes: int = 1,
) -> Dispatch:
    """A kernel that calls `body` on every run of the output."""
    lanes = target.level.vector_bytes // 4 if isinstance(target, Cpu) else gpu_lanes
    per_workgroup = _RUNS_PER_CPU_TASK if isinstance(target, Cpu) else _GPU_THREADS
    per_row: int = ceil_div(problem.n, lanes)

    def run_count(m: Index) -> Index:
        return m * (per_row * problem.batch_count)

    def visit(frame: Frame, number: Value) -> None:
        line, column = number // per_row, number % per_row * lanes
        mask = lane_numbers(lanes) < (problem.n - column).to("i32") if problem.n % lanes else None
        position = (line // frame.m if problem.batch_count > 1 else 0, line % frame.m, column)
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
