"""How a call gives two products, and the flat order in which a kernel takes their factors.

A pair of Bs is a tuple. In the summed form, which is internal, A is `Addends` as well.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from epigemm.spec.errors import UsageError


class Addends(NamedTuple):
    """The As of `a[0] @ b[0] + a[1] @ b[1]`, which is one launch with one accumulator."""

    first: Any
    second: Any


def factor_count(a: Any, b: Any) -> int:
    """Two, or three with a pair of Bs, or four in the summed form."""
    if type(b) is not tuple:  # a View is a tuple too, but of another type
        return 2
    if len(b) != 2:
        raise UsageError(f"b is a tuple of {len(b)}; give one matrix, or a tuple of two")
    return 4 if type(a) is Addends else 3


def accumulator_count(a: Any, b: Any) -> int:
    return 2 if factor_count(a, b) == 3 else 1


def flattened(inputs: Sequence[Any]) -> list[Any]:
    """Takes A, B and whatever follows them, and gives the arrays in the order of their bindings."""
    a, b, *rest = inputs
    if (count := factor_count(a, b)) == 2:
        return [*inputs]
    return [a, *b, *rest] if count == 3 else [a[0], b[0], a[1], b[1], *rest]


def regrouped(arrays: Sequence[Any], factors: int) -> list[Any]:
    """The inverse of `flattened`, for a call with this `factor_count`."""
    if factors == 2:
        return [*arrays]
    a = arrays[0] if factors == 3 else Addends(arrays[0], arrays[2])
    return [a, (arrays[1], arrays[factors - 1]), *arrays[factors:]]
