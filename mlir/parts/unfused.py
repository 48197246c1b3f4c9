"""The plainest product there is, for checking the others on their own device.

It has no tiles, no shared memory and no matrix instructions, and does not go through `linalg`.
"""

from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.values import constant
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.module.plan import Plan
from epigemm.mlir.numerics.conversions import widen
from epigemm.mlir.parts import groups
from epigemm.mlir.parts.elementwise import Run, over_outputs
from epigemm.mlir.parts.split_k import with_split_k
from epigemm.spec.tiling.base import Tiling
from epigemm.spec.tiling.intermediates import partial_sums


def plan(tiling: Tiling) -> Plan:
    """The product is stored as the one slice of a split, so split-K's kernel runs the epilogue."""
    problem, wide = tiling.problem, tiling.problem.accumulator_type.mlir

    def dot_products(frame: Frame, run: Run) -> None:
        a, b = frame.bind(frame.matrices.a), frame.bind(frame.matrices.b)
        batch, row, column = run.position
        batch = groups.rows_of_tile(frame, row, 1).group if problem.groups else batch
        acc = [constant(0, wide, run.lanes)]
        for k in loop(0, frame.extents.k, carry=acc):
            x = widen(a.load(batch, row, k), a.matrix.dtype, wide)
            stored = b.load(batch, k, column, lanes=run.lanes, mask=run.mask)
            y = widen(stored, b.matrix.dtype, wide)
            acc[0] += x.to(wide) * y.to(wide)
        sums = frame.bind(partial_sums(problem, frame.extents, 1))
        sums.store(acc[0], *run.position, mask=run.mask)

    product = over_outputs("product", tiling.target, dot_products)
    return with_split_k(Plan([product]), tiling)
