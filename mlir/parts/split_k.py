"""The second half of split-K: sums the partial products in order, then runs the epilogue once."""

from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.memory import BoundMatrix
from epigemm.mlir.dsl.values import Index, constant
from epigemm.mlir.module.plan import Dispatch, Frame
from epigemm.mlir.numerics.emitter import EpilogueEmitter
from epigemm.mlir.parts import groups
from epigemm.mlir.parts.elementwise import Run, over_outputs
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Matrix, Role
from epigemm.spec.targets.hardware import Target
from epigemm.spec.workspace import Workspace

_LOADS_IN_FLIGHT = 16
_LARGE_OUTPUT = 2**17


def workspace(problem: Problem, slice_count: int) -> Workspace:
    row_bytes = problem.n * problem.accumulator_type.size
    return Workspace(per_row=slice_count * problem.batch_count * row_bytes)


def partials(problem: Problem, m: Index, slice_count: int) -> Matrix:
    """The workspace as packed, row-major matrices. Slice s of batch b is number s * batch + b."""
    shape = (slice_count * problem.batch_count, m, problem.n)
    return Matrix(
        "partials",
        Role.OUTPUT,
        -1,
        "mn",
        problem.accumulator_type,
        "R",
        shape,
        (m * problem.n, problem.n, 1),
    )


def bound_partials(frame: Frame, slice_count: int) -> BoundMatrix:
    return frame.bind(partials(frame.problem, frame.m, slice_count), frame.workspace())


def dispatch(problem: Problem, target: Target, slice_count: int) -> Dispatch:
    """With no slices the product is zero, and this is the whole kernel."""

    def finish(frame: Frame, run: Run) -> None:
        _, _, ds, outputs = frame.operands()
        stored = bound_partials(frame, slice_count)
        batch, row, column = run.position
        acc = [constant(0, problem.accumulator_type.mlir, run.lanes)]

        def add_slices(first: Index, count: int) -> None:
            for offset in range(count):
                member = (first + offset) * problem.batch_count + batch
                acc[0] += stored.load(member, row, column, lanes=run.lanes, mask=run.mask)

        own = groups.rows_of_tile(frame, row, 1).group if problem.groups else batch
        sides = [d.load(own, row, column, lanes=run.lanes, mask=run.mask) for d in ds]
        left_over = slice_count % _LOADS_IN_FLIGHT
        for first in loop(0, slice_count - left_over, _LOADS_IN_FLIGHT, carry=acc):
            add_slices(first, _LOADS_IN_FLIGHT)
        add_slices(slice_count - left_over, left_over)
        for output, value in zip(outputs, EpilogueEmitter(problem)(acc[0], sides), strict=True):
            output.store(value, *run.position, mask=run.mask)

    # A small output needs every thread that it can get, and a large one wide accesses.
    is_large = problem.m_range[-1] * problem.n * problem.batch_count >= _LARGE_OUTPUT
    lanes = 4 if is_large and problem.n % 4 == 0 else 1
    return over_outputs("finish", problem, target, finish, gpu_lanes=lanes)
