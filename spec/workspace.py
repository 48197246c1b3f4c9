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


@dataclass(frozen=True)
class Slices:
    """K cut into `count` slices of `length`, of which the last may be shorter."""

    k: int
    length: int

    @staticmethod
    def of(k: int, split_k: int, *granules: int) -> "Slices":
        """At most `split_k` slices, in multiples of the first granule that loses no slice."""
        finest = Slices(k, max(ceil_div(k, split_k), 1))
        rounded = (Slices(k, round_up(finest.length, granule)) for granule in granules)
        return next((slices for slices in rounded if slices.count == finest.count), finest)

    @property
    def count(self) -> int:
        return ceil_div(self.k, self.length)
