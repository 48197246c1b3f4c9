"""The matrices that a product's kernel leaves in the workspace, for later kernels to finish."""

from collections.abc import Mapping
from typing import Any

from epigemm.spec.limits import ceil_div
from epigemm.spec.operand import Operand
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Extents, Matrix, Parameter, Role, Signature


def product_operands(
    problem: Problem, extents: Extents, reduced_blocks: Mapping[int, tuple[int, int]]
) -> Signature[Matrix]:
    """The operands of a call, with each reduction's terms in place of its output."""
    return problem.signature.map(
        lambda x: (
            terms(problem, x, extents, reduced_blocks.get(x.binding))
            if x.reduction
            else x.matrix(extents)
        )
    )


def partial_sums(
    problem: Problem, extents: Extents, slice_count: Any, accumulator: int = 0
) -> Matrix:
    """Split-K's accumulators. Those of slice s and batch index b are matrix s * batch + b.

    They are the workspace's first region, so their binding is the workspace's own. The second
    accumulator of a pair has a region of its own, and a binding that only tells it apart.
    """
    m, n, name = extents.m, extents.n, f"partial_sums{accumulator or ''}"
    shape, strides = (slice_count * extents.batch, m, n), (m * n, n, 1)
    binding, dtype = len(problem.signature) + accumulator, problem.accumulator_type
    region = name if accumulator else None
    return Matrix(name, Role.OUTPUT, binding, "mn", dtype, "R", shape, strides, region)


def all_partial_sums(problem: Problem, extents: Extents, slice_count: Any) -> list[Matrix]:
    return [partial_sums(problem, extents, slice_count, x) for x in range(problem.accumulators)]


def terms(
    problem: Problem, output: Parameter, extents: Extents, block: tuple[int, int] | None
) -> Matrix:
    """The values that are to be reduced to `output`. The product's kernel writes them instead.

    With a `block`, the kernel has reduced each block of that shape to the reduction's state.
    Value v of the states of batch index b is then matrix v * batch + b.

    A group's blocks start at its own first row, so along M its states lie as many places further on
    as its number says. The last row of states is for the rows past the last group.
    """
    assert output.reduction
    values = len(output.reduction.reducer.identity) if block else 1
    m, n = map(ceil_div, (extents.m, extents.n), block) if block else (extents.m, extents.n)
    if block and problem.groups and output.reduces("m"):
        m += problem.groups + 1
    stand_in = output._replace(operand=Operand(problem.real_type))
    matrix = stand_in.matrix(extents._replace(m=m, n=n, batch=values * extents.batch))
    return matrix._replace(region=f"{output.name}_terms")
