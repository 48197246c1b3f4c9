"""The plainest product there is, for checking the others on their own device.

It has no tiles, no shared memory and no matrix instructions, and does not go through `linalg`.
"""

from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.values import constant
from epigemm.mlir.module.plan import Frame, Plan
from epigemm.mlir.numerics.conversions import widen
from epigemm.mlir.parts import groups
from epigemm.mlir.parts import split_k as finish
from epigemm.mlir.parts.elementwise import Run, over_outputs
from epigemm.spec.config import Config
from epigemm.spec.problem import Problem
from epigemm.spec.targets.hardware import Target


def plan(problem: Problem, config: Config, target: Target) -> Plan:
    wide = problem.accumulator_type.mlir

    def dot_products(frame: Frame, run: Run) -> None:
        a, b, _, _ = frame.operands()
        batch, row, column = run.position
        batch = groups.rows_of_tile(frame, row, 1).group if problem.groups else batch
        acc = [constant(0, wide, run.lanes)]
        for k in loop(0, problem.k, carry=acc):
            x = widen(a.load(batch, row, k), a.matrix.dtype, wide)
            y = widen(
                b.load(batch, k, column, lanes=run.lanes, mask=run.mask), b.matrix.dtype, wide
            )
            acc[0] += x.to(wide) * y.to(wide)
        finish.bound_partials(frame, 1).store(acc[0], *run.position, mask=run.mask)

    product = over_outputs("product", problem, target, dot_products)
    return Plan([product, finish.dispatch(problem, target, 1)], finish.workspace(problem, 1))
