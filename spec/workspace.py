"""Scratch memory, and the slices of K whose partial sums live there."""

from dataclasses import dataclass
from typing import Any

from epigemm.spec.limits import round_up


@dataclass(frozen=True)
class Workspace:
    """The scratch bytes that a kernel needs. It may find anything there, and leave anything."""

    fixed: int = 0
    per_row: int = 0

    def bytes_for(self, extents: Any) -> Any:  # TRANSITIONAL: it takes only Extents
        m = getattr(extents, "m", extents)
        return self.fixed + self.per_row * m

    def __add__(self, other: "Workspace") -> "Workspace":
        return Workspace(self.fixed + other.fixed, self.per_row + other.per_row)

    def padded(self, alignment: int) -> "Workspace":
        """So that what follows it is aligned, whatever M is."""
        return Workspace(round_up(self.fixed, alignment), round_up(self.per_row, alignment))
