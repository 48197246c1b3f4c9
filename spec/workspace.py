"""Scratch memory, and the slices of K whose partial sums live there."""

from dataclasses import dataclass
from typing import Any

from epigemm.spec.limits import ceil_div, round_up


@dataclass(frozen=True)
class Workspace:
    """The scratch bytes that a kernel needs. It may find anything there, and leave anything."""

    fixed: int = 0
    per_row: int = 0

    def bytes_for(self, m: Any) -> Any:
        """`m` is a number, or a kernel's value."""
        return self.fixed + self.per_row * m

    def __add__(self, other: "Workspace") -> "Workspace":
        return Workspace(self.fixed + other.fixed, self.per_row + other.per_row)

    def padded(self, alignment: int) -> "Workspace":
        """So that what follows it is aligned, whatever M is."""
        return Workspace(round_up(self.fixed, alignment), round_up(self.per_row, alignment))


@dataclass(frozen=True)
class Slices:
    """K cut into `count` slices of `length`, of which the last may be shorter, or empty."""

    k: int
    length: int

    @staticmethod
    def of(k: int, split_k: int, *granules: int) -> "Slices":
        """At most `split_k` slices, in multiples of the first granule that loses no slice."""
        finest = Slices(k, max(ceil_div(k, split_k), 1))
        rounded = (Slices(k, round_up(finest.length, granule)) for granule in granules)
        return next((slices for slices in rounded if slices.count == finest.count), finest)

    def length_of(self, number: int) -> int:
        return min(self.length, self.k - number * self.length)

    @property
    def count(self) -> int:
        return max(ceil_div(self.k, self.length), 1)
