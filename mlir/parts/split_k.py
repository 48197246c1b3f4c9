"""The second half of split-K: it adds the partial sums in order, then runs the epilogue once."""

import math
from dataclasses import dataclass, replace

from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.memory import BoundMatrix
from epigemm.mlir.dsl.values import Index, Value, constant
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.module.plan import Dispatch, Plan
from epigemm.mlir.parts import groups
from epigemm.mlir.parts.elementwise import Run, over_outputs
from epigemm.mlir.parts.epilogue import EpilogueDriver, RowPiece
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Extents, Matrix
from epigemm.spec.targets.hardware import Target
from epigemm.spec.tiling.base import Tiling
from epigemm.spec.tiling.intermediates import partial_sums
from epigemm.spec.workspace import Region

_LOADS_IN_FLIGHT = 16
_LARGE_OUTPUT = 2**17


def with_split_k(plan: Plan, tiling: Tiling) -> Plan:
    """Completes a plan whose kernels write partial sums."""
    problem, count = tiling.problem, tiling.slices.count

    def size(extents: Extents) -> Index:
        sums = partial_sums(problem, extents, count)
        byte_count: Index = sums.dtype.bytes_for(math.prod(sums.shape))
        return byte_count

    return replace(
        plan,
        dispatches=[*plan.dispatches, finish(problem, tiling.target, count)],
        regions=[Region("partial_sums", size), *plan.regions],
    )


def partial_sums_index(problem: Problem, slice_number: Index, batch: Index) -> Index:
    return slice_number * problem.batch_count + batch


def finish(problem: Problem, target: Target, slice_count: int) -> Dispatch:
    """With no slices the product is zero, and this is the only kernel."""

    def body(frame: Frame, run: Run) -> None:
        driver = EpilogueDriver(frame)
        operands = driver.bind()
        sums = frame.bind(partial_sums(problem, frame.extents, slice_count))
        batch, row, _ = run.position
        d_batch = groups.rows_of_tile(frame, row, 1).group if problem.groups else batch
        driver.run([_SummedPiece(operands, *run, problem, sums, slice_count, d_batch)])

    # A small output needs every thread that it can get, and a large one needs wide accesses.
    is_large = problem.largest.m * problem.n * problem.batch_count >= _LARGE_OUTPUT
    lanes = 4 if is_large and problem.n % 4 == 0 else 1
    return over_outputs("finish", problem, target, body, gpu_lanes=lanes)


@dataclass
class _SummedPiece(RowPiece):
    problem: Problem
    sums: BoundMatrix
    slice_count: int
    d_batch: Index  # each group may have its own D

    def load(self, d: Matrix) -> Value:
        _, row, column = self.position
        at = (self.d_batch, row, column)
        return self.operands[d.binding].load(*at, lanes=self.lanes, mask=self.mask)

    def accumulator(self) -> Value:
        batch, row, column = self.position
        acc = [constant(0, self.sums.base.type, self.lanes)]

        def add_slices(first: Index, count: int) -> None:
            for offset in range(count):
                index = partial_sums_index(self.problem, first + offset, batch)
                acc[0] += self.sums.load(index, row, column, lanes=self.lanes, mask=self.mask)

        left_over = self.slice_count % _LOADS_IN_FLIGHT
        for first in loop(0, self.slice_count - left_over, _LOADS_IN_FLIGHT, carry=acc):
            add_slices(first, _LOADS_IN_FLIGHT)
        add_slices(self.slice_count - left_over, left_over)
        return acc[0]
