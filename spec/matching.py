"""Decides whether a kernel built for one problem may serve another.

Matching fails closed: every field of `Problem` and `Operand` must be equal unless a named rule
relaxes it. So a kernel that was built before a field existed never serves a call that sets it.
"""

from collections.abc import Hashable
from dataclasses import fields, replace
from enum import Enum
from typing import Any, TypeAlias

from epigemm.spec.epilogue.graph import Epilogue
from epigemm.spec.operand import Operand
from epigemm.spec.signature import Extents, Matrix, Parameter

Problem: TypeAlias = Any  # `Problem.covers` calls this module, which therefore cannot import it


class Relax(Enum):
    """A rule that lets the named fields differ. Whoever uses it answers for those fields."""

    M = ("m",)
    BATCH = ("batch",)
    TYPES = ("dtype",)
    PLACEMENT = ("layout", "stride", "axes", "shared")
    CONSTANTS = ()  # the numbers in the epilogue, which are not fields


# These fields have several spellings with one meaning, so their meanings are compared instead.
_BY_MEANING = (Relax.M, Relax.BATCH, Relax.TYPES, Relax.PLACEMENT)


def without(problem: Problem, *relaxed: Relax) -> Hashable:
    """A key that two problems share exactly when they differ only in what `relaxed` allows."""

    def key(value: Any) -> Hashable:
        if isinstance(value, Epilogue) and Relax.CONSTANTS in relaxed:
            nodes = (x._replace(literal="") if x.op == "constant" else x for x in value.nodes)
            return replace(value, nodes=tuple(nodes))
        if value is problem or isinstance(value, Operand):
            strict = ((name, getattr(value, name)) for name in _strict_fields(value, relaxed))
            return tuple((name, key(x)) for name, x in strict if x != _default(value, name))
        return tuple(map(key, value)) if isinstance(value, tuple) else value

    return key(problem)


def covers(own: Problem, other: Problem) -> bool:
    """Whether a kernel for `own` solves `other` when it is handed the operands of `other`."""
    if own.batch_count != other.batch_count or own.epilogue != other.epilogue:
        return False
    # Strides are linear in M, so the ends of the range decide, with one M above 1 between them.
    ms = other.m_range
    return without(own, *_BY_MEANING) == without(other, *_BY_MEANING) and all(
        m in own.m_range
        and all(map(_reads, own.signature, own.matrices(Extents(m)), other.matrices(Extents(m))))
        for m in {ms[0], ms[-1], min(ms[0] + 2, ms[-1])}
    )


def fits(problem: Problem, arguments: Any) -> bool:
    """Whether a call's `Arguments` are those of a loaded kernel, apart from types and placement.

    The caller checks the types, to name the wrong one, and copies what is placed otherwise. Any
    other field is read from the arguments or their views, and has its default if they lack it.
    """
    operands = [parameter.operand for parameter in problem.signature]
    # An output that the call has yet to allocate has no view, and is made as the kernel wants it.
    pairs = [(problem, arguments), *zip(operands, arguments.views, strict=False)]
    return (
        arguments.m in problem.m_range
        and arguments.batch_count == problem.batch_count
        and all(
            getattr(own, name) == getattr(given, name, _default(own, name))
            for own, given in pairs
            for name in _strict_fields(own, _BY_MEANING)
            if not isinstance(getattr(own, name), Operand | Epilogue) and name not in ("ds", "e")
        )
    )


def _strict_fields(record: Any, relaxed: tuple[Relax, ...]) -> list[str]:
    return [x.name for x in fields(record) if not any(x.name in rule.value for rule in relaxed)]


def _default(record: Any, name: str) -> Any:
    return record.__dataclass_fields__[name].default


def _reads(parameter: Parameter, own: Matrix, given: Matrix) -> bool:
    """Whether a kernel that expects `own` finds the right elements in `given`."""
    # Nothing ever steps along an extent of 1, so its stride cannot matter.
    steps = zip(map(max, own.shape, given.shape), own.strides, given.strides, strict=True)
    batch, rows, columns = (n <= 1 or x == y for n, x, y in steps)
    # The runtime repeats a shared vector or scalar for each batch index, which costs little.
    is_cheap_to_repeat = parameter.operand.axes != "mn" and not given.strides[0]
    is_placed_alike = rows and columns and (batch or is_cheap_to_repeat)
    return own.dtype is given.dtype and (is_placed_alike or 0 in own.shape)
