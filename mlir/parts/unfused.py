"""The plainest product there is, for checking the others on their own device.

It has no tiles, no shared memory and no matrix instructions, and does not go through `linalg`.
"""

from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.values import Value, constant, lane_numbers
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.module.plan import Plan
from epigemm.mlir.numerics.conversions import widen
from epigemm.mlir.parts import groups, plain_epilogue
from epigemm.mlir.parts.elementwise import Run, over_outputs
from epigemm.mlir.parts.quantization import decoders
from epigemm.mlir.parts.split_k import with_split_k
from epigemm.spec.tiling.base import Tiling
from epigemm.spec.tiling.intermediates import all_partial_sums


def plan(tiling: Tiling) -> Plan:
    """The product is stored as the one slice of a split, so split-K's kernel runs the epilogue.

    One that is only reduced must not be stored, so each reduction computes it where it is needed.
    """
    problem = tiling.problem
    if problem.epilogue.only_reduces:
        return plain_epilogue.plan(problem, tiling.target, _dot_products)

    def store(frame: Frame, run: Run) -> None:
        products = _dot_products(frame, plain_epilogue.in_its_group(frame, run))
        for sums, acc in zip(all_partial_sums(problem, frame.extents, 1), products, strict=True):
            frame.bind(sums).store(acc, *run.position, mask=run.mask)

    return with_split_k(Plan([over_outputs("product", tiling.target, store)]), tiling)


def _dot_products(frame: Frame, run: Run) -> list[Value]:
    problem, (batch, row, column) = frame.problem, run.position
    wide = problem.accumulator_type.mlir
    if problem.is_indirect:
        return _decoded_dot_products(frame, run)
    products = [(a.codes, b.codes) for a, b in decoders(frame)]
    acc = [constant(0, wide, run.lanes)] * problem.accumulators
    for k in loop(0, frame.extents.k, carry=acc):
        for number, (a, b) in enumerate(products):
            x = widen(a.load(batch, row, k), a.matrix.dtype, wide)
            stored = b.load(batch, k, column, lanes=run.lanes, mask=run.mask)
            acc[number % len(acc)] += x.to(wide) * widen(stored, b.matrix.dtype, wide).to(wide)
    return acc


def _decoded_dot_products(frame: Frame, run: Run) -> list[Value]:
    problem, (batch, row, column) = frame.problem, run.position
    wide, columns = problem.accumulator_type.mlir, column
    if run.lanes:
        columns = column + lane_numbers(run.lanes)
    products = decoders(frame)
    acc = [constant(0, wide, run.lanes)] * problem.accumulators
    first, depth = groups.range_of_k(frame, batch) if problem.k_groups else (0, frame.extents.k)
    for k in loop(first, first + depth, carry=acc):
        for number, (a, b) in enumerate(products):
            x = a.values(batch, *groups.in_array(frame, a.matrix, row, k), real=wide)
            y = b.values(batch, *groups.in_array(frame, b.matrix, k, columns), real=wide)
            acc[number % len(acc)] += x * y
    return acc
