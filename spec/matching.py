"""Decides whether a kernel built for one problem may serve another.

Matching fails closed: every field of `Problem` and `Operand` must be equal unless a named rule
relaxes it. So a kernel that was built before a field existed never serves a call that sets it.
"""

import itertools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import fields, replace
from enum import Enum
from typing import Any, TypeAlias

from epigemm.spec.epilogue.graph import Epilogue
from epigemm.spec.limits import MAX_DIMENSION
from epigemm.spec.operand import STRIDES, Operand, Pair
from epigemm.spec.signature import DIMENSIONS, Extents, Matrix, Parameter
from epigemm.spec.sizes import contains

Problem: TypeAlias = Any  # `Problem.covers` calls this module, which therefore cannot import it


class Relax(Enum):
    """A rule that lets the named fields differ. Whoever uses it answers for those fields."""

    SIZES = DIMENSIONS
    TYPES = ("dtype",)
    PLACEMENT = ("layout", "stride", "batch_stride", "axes", "shared", "step")
    # The numbers in the epilogue are not fields. Python 3.11.2 would turn `()` into an object.
    CONSTANTS = frozenset[str]()


# These fields have several spellings with one meaning, so their meanings are compared instead.
_BY_MEANING = (Relax.SIZES, Relax.TYPES, Relax.PLACEMENT)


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
    if not all(contains(own.ranges[name], other.ranges[name]) for name in DIMENSIONS):
        return False
    if own.epilogue != other.epilogue or without(own, *_BY_MEANING) != without(other, *_BY_MEANING):
        return False
    for call in _samples(other):
        given = other.matrices(call)
        dimensions = {name: call.named(name) for name in DIMENSIONS}
        taken = own.matrices(extents_for(own, dimensions, (x.strides for x in given)))
        if not all(map(_reads, own.signature, taken, given)):
            return False
    return True


def extents_for(
    problem: Problem, dimensions: dict[str, int], strides: Iterable[tuple[int, ...] | None]
) -> Extents:
    """The call in which each open stride is that of the given operand, if it may be.

    `strides` has each operand's batch, row and column strides, or None for one that is yet to be
    made. An operand that cannot keep its own gets the least that will do, and must be copied.
    """
    extents: Extents = problem.packed(**dimensions)
    if not (extents.strides or problem.is_quantized):
        return extents
    of_parts = {}
    for parameter, steps in zip(problem.signature, strides, strict=False):
        if parameter.factor:
            of_parts[parameter] = steps
        if steps is None or parameter.factor or parameter.name in ("a1", "b1"):
            continue  # a pair has the strides of its first
        inner, outer = (1, 2) if parameter.operand.layout == "C" else (2, 1)
        wanted = dict(zip(map(parameter.named, STRIDES), (steps[outer], steps[0]), strict=True))
        own = extents.with_values(
            {x: step for x, step in wanted.items() if step in problem.ranges.get(x, ())}
        )
        matrix = parameter.matrix(own)
        axes = zip(matrix.shape, matrix.strides, steps, strict=True)
        has_room = matrix.strides[outer] >= matrix.shape[inner] * matrix.step
        if has_room and all(n <= 1 or x == y for n, x, y in axes):
            extents = own
    return _with_scale_strides(problem, extents, of_parts) if of_parts else extents


def _with_scale_strides(
    problem: Problem, extents: Extents, strides: dict[Parameter, tuple[int, ...] | None]
) -> Extents:
    """Parts that share their strides keep their own if all agree, and are otherwise packed."""
    families: dict[str, list[Parameter]] = {}
    for part in strides:
        families.setdefault(part.named("stride"), []).append(part)
    for first, *others in families.values():
        steps, matrix = strides[first], first.matrix(extents)
        if steps is None or any(strides[x] != steps for x in others):
            continue
        inner, outer = (1, 2) if matrix.layout == "C" else (2, 1)
        is_contiguous = steps[inner] == 1 or matrix.shape[inner] <= 1
        if is_contiguous and all(0 <= x <= MAX_DIMENSION for x in steps):
            own = {first.named("stride"): steps[outer], first.named("batch_stride"): steps[0]}
            extents = extents.with_values(own)
    return extents


def _samples(problem: Problem) -> Iterator[Extents]:
    """Strides are products of sizes, so the first two and the last value of each size decide."""
    ends = [{*problem.ranges[name][:2], problem.ranges[name][-1]} for name in DIMENSIONS]
    for sizes in itertools.product(*ends):
        yield (call := problem.packed(**dict(zip(DIMENSIONS, sizes, strict=True))))
        if call.strides:
            ranges = {name: problem.ranges[name] for name in call.strides}
            yield call._replace(strides={name: x[-1] for name, x in ranges.items()})
            yield call._replace(
                strides={x: min(y + ranges[x].step, ranges[x][-1]) for x, y in call.strides.items()}
            )


def fits(problem: Problem, arguments: Any) -> bool:
    """Whether a call's `Arguments` are those of a loaded kernel, apart from types and placement.

    The caller checks the types, to name the wrong one, and copies what is placed otherwise. Any
    other field is read from the arguments or their views, and has its default if they lack it.
    """
    operands = [parameter.operand for parameter in problem.signature]
    # An output that the call has yet to allocate has no view, and is made as the kernel wants it.
    pairs = [(problem, arguments), *zip(operands, arguments.views, strict=False)]
    return all(size in problem.ranges[name] for name, size in arguments.dimensions.items()) and all(
        getattr(own, name) == getattr(given, name, _default(own, name))
        for own, given in pairs
        for name in _strict_fields(own, _BY_MEANING)
        if not isinstance(getattr(own, name), Operand | Pair | Epilogue) and name not in ("ds", "e")
    )


def _strict_fields(record: Any, relaxed: tuple[Relax, ...]) -> list[str]:
    return [x.name for x in fields(record) if not any(x.name in rule.value for rule in relaxed)]


def _default(record: Any, name: str) -> Any:
    return record.__dataclass_fields__[name].default


def _reads(parameter: Parameter, own: Matrix, given: Matrix) -> bool:
    """Whether a kernel that expects `own` finds the right elements in `given`."""
    if parameter.factor:
        return True  # the kernel takes any strides for it
    if own.scaling and own.layout != given.layout:
        return False
    # Nothing ever steps along an extent of 1, so its stride cannot matter.
    steps = zip(map(max, own.shape, given.shape), own.strides, given.strides, strict=True)
    batch, rows, columns = (n <= 1 or x == y for n, x, y in steps)
    # The runtime repeats a shared vector or scalar for each batch index, which costs little.
    is_cheap_to_repeat = parameter.operand.axes != "mn" and not given.strides[0]
    is_placed_alike = rows and columns and (batch or is_cheap_to_repeat)
    return own.dtype is given.dtype and (is_placed_alike or 0 in own.shape)
