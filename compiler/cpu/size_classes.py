"""The CPU's size classes. A class bounds M or N only where that allows another loop order.

No class promises an alignment: loads need none, and a ragged edge costs only at the edge.
"""

from dataclasses import replace

from epigemm.compiler.search.size_classes import opened
from epigemm.spec.operand import Operand
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Parameter, Role
from epigemm.spec.sizes import multiples
from epigemm.spec.targets.cpu import Cpu
from epigemm.spec.tiling.cpu_orders import SHORT, SKINNY, Multiplier

EDGES = (1, 2, 4, 8, SKINNY, SHORT)  # 2, 4 and 8 are half the lanes of a vector


def size_class(call: Problem, target: Cpu) -> Problem:
    m, n, k, *_ = call.largest
    # A size of 1 is compiled in. It could share few kernels anyway, as it makes each D a vector.
    if ones := {axis: 1 for axis, size in (("m", m), ("n", n)) if size == 1}:
        own = opened(call, alignment=1, **ones)
        # A column-major row may have any step between its elements, so it serves both layouts.
        is_row = m == 1 and call.batch is None and not (call.groups or call.a.block)
        return own.with_operands(_with_column_major_a) if is_row else own
    for axis, most in _bounds(call, target) if k else []:
        if call.largest.named(axis) <= most:
            return opened(call, alignment=1, **{axis: multiples(1, most=most)})
    return opened(call, alignment=1)


def _with_column_major_a(x: Parameter) -> Operand:
    return replace(x.operand, layout="C") if x.role is Role.A else x.operand


def _bounds(call: Problem, target: Cpu) -> list[tuple[str, int]]:
    """The bounded classes that the call's layouts have, in the order in which they are tried.

    Two column-major factors are rare, and have none. That keeps all layouts within 16 kernels.
    """
    short = SHORT if call.outputs[0].layout == "R" or call.groups else SKINNY
    # A reduction's order follows the bound on N, so under `batch_invariant` M must not change it.
    narrow = [] if call.groups or any(call.epilogue.reductions) else [("n", SKINNY)]
    if call.b.layout == "R":
        return [("m", short), *narrow]
    if call.a.layout == "C" or call.groups:
        return []
    return [("m", Multiplier.of(call, target).lanes // 2), ("m", SKINNY), *narrow]
