"""The workspace: scratch memory in named regions, each sized by a formula over a call's extents."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from epigemm.spec.limits import round_up
from epigemm.spec.signature import Extents


@dataclass(frozen=True)
class Workspace:
    """A number of bytes that grows with M, in the form that artifacts store.

    A kernel may find anything in its workspace, and may leave anything there.
    """

    fixed: int = 0
    per_row: int = 0

    @staticmethod
    def holding(size: Callable[[Extents], Any]) -> "Workspace":
        """The least that is at least `size(extents)` in every call."""
        bound = _Bound(Fraction(0), Fraction(0)) + size(Extents(_Bound(Fraction(0), Fraction(1))))
        return Workspace(math.ceil(bound.fixed), math.ceil(bound.per_row))

    def bytes_for(self, extents: Extents) -> Any:
        return self.fixed + self.per_row * extents.m

    def __add__(self, other: "Workspace") -> "Workspace":
        return Workspace(self.fixed + other.fixed, self.per_row + other.per_row)

    def padded(self, alignment: int) -> "Workspace":
        """Rounded up so that what follows it is aligned in every call."""
        return Workspace(round_up(self.fixed, alignment), round_up(self.per_row, alignment))


class Region(NamedTuple):
    name: str
    size: Callable[[Extents], Any]  # in bytes; it may use +, and * or // by a number
    alignment: int = 1


def lay_out(regions: Iterable[Region]) -> tuple[dict[str, Workspace], Workspace]:
    """Places the regions one after another. Returns where each starts, and where the last ends."""
    starts, end = {}, Workspace()
    for name, size, alignment in regions:
        starts[name] = end.padded(alignment)
        end = starts[name] + Workspace.holding(size).padded(alignment)
    return starts, end


@dataclass(frozen=True)
class _Bound:
    """An upper bound of the form `fixed + per_row * M`, on which a size's formula is evaluated.

    A formula that has no such bound raises TypeError, where fitting a line would be too small.
    """

    fixed: Fraction
    per_row: Fraction

    def __add__(self, other: "_Bound | int") -> "_Bound":
        if isinstance(other, int):
            return _Bound(self.fixed + other, self.per_row)
        return _Bound(self.fixed + other.fixed, self.per_row + other.per_row)

    def __sub__(self, number: int) -> "_Bound":
        return self + -number

    def __mul__(self, factor: int | Fraction) -> "_Bound":
        if isinstance(factor, _Bound) or factor < 0:
            raise TypeError("a region's size must grow no faster than M, and never shrink with it")
        return _Bound(self.fixed * factor, self.per_row * factor)

    def __floordiv__(self, divisor: int) -> "_Bound":
        return self * Fraction(1, divisor)

    __radd__, __rmul__ = __add__, __mul__
