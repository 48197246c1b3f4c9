"""The second half of split-K: it adds the partial sums in order, then runs the epilogue once."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.memory import BoundMatrix, is_known
from epigemm.mlir.dsl.values import Index, Value, constant, minimum, where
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

    def count(extents: Extents) -> Any:
        return tiling.slices_in(extents).number

    def size(extents: Extents) -> Any:
        sums = partial_sums(tiling.problem, extents, count(extents))
        return sums.dtype.bytes_for(math.prod(sums.shape))

    return replace(
        plan,
        dispatches=[*plan.dispatches, finish(tiling.problem, tiling.target, count)],
        regions=[Region("partial_sums", size), *plan.regions],
    )


def partial_sums_index(extents: Extents, slice_number: Index, batch: Index) -> Any:
    return slice_number * extents.batch + batch


def finish(
    problem: Problem, target: Target, slices_in: Callable[[Extents], Index], **arithmetic: Any
) -> Dispatch:
    """With no slices the product is zero, and this is the only kernel.

    `arithmetic` may have a target's own `math` and `rounding`, as `EpilogueDriver` takes them.
    """

    def body(frame: Frame, run: Run) -> None:
        driver, count = EpilogueDriver(frame, **arithmetic), slices_in(frame.extents)
        operands = driver.bind()
        sums = frame.bind(partial_sums(problem, frame.extents, count))
        batch, row, _ = run.position
        d_batch = groups.rows_of_tile(frame, row, 1).group if problem.groups else batch
        driver.run([_SummedPiece(operands, *run, frame.extents, sums, count, d_batch)])

    # A small output needs every thread that it can get, and a large one needs wide accesses.
    is_large = problem.largest.m * problem.largest.n * problem.largest.batch >= _LARGE_OUTPUT
    matrices = [
        x for x in (*problem.signature.ds, *problem.signature.outputs) if x.operand.axes == "mn"
    ]
    is_narrow = is_known(slices_in(problem.typical), 0) and all(
        x.dtype.bits <= 16 for x in matrices
    )
    widths = (8, 4) if is_narrow else (4,)
    lanes = next((x for x in widths if is_large and problem.is_multiple("n", x)), 1)
    return over_outputs("finish", target, body, gpu_lanes=lanes)


@dataclass
class _SummedPiece(RowPiece):
    extents: Extents
    sums: BoundMatrix
    slice_count: Index
    d_batch: Index  # each group may have its own D

    def load(self, d: Matrix) -> Value:
        _, row, column = self.position
        at = (self.d_batch, row, column)
        return self.operands[d.binding].load(*at, lanes=self.lanes, mask=self.mask)

    def accumulator(self) -> Value:
        batch, row, column = self.position
        acc = [constant(0, self.sums.base.type, self.lanes)]

        def load(number: Index) -> Value:
            index = partial_sums_index(self.extents, number, batch)
            return self.sums.load(index, row, column, lanes=self.lanes, mask=self.mask)

        count = self.slice_count
        left_over = count % _LOADS_IN_FLIGHT if isinstance(count, int) else 0
        for first in loop(0, count - left_over, _LOADS_IN_FLIGHT, carry=acc):
            for number in (first + offset for offset in range(_LOADS_IN_FLIGHT)):
                if isinstance(count, int):
                    acc[0] += load(number)
                else:  # a branch for each would keep the loads from being in flight together
                    acc[0] += where(number < count, load(minimum(number, count - 1)), 0)
        for offset in range(left_over):
            acc[0] += load(count - left_over + offset)
        return acc[0]
