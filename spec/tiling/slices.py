"""How split-K cuts K into slices."""

from typing import Any, NamedTuple

from epigemm.spec.limits import ceil_div, round_up


class Slices(NamedTuple):
    """K cut into `number` slices of `length`, of which the last may be shorter, or empty.

    If K is open, then inside a kernel these are MLIR values.
    """

    k: Any
    length: Any
    number: Any

    @staticmethod
    def of(k: int, split_k: int, *granules: int) -> "Slices":
        """At most `split_k` slices, in multiples of the first granule that loses no slice."""
        finest, *rounded = (Slices.in_multiples(max(k, 1), split_k, x) for x in (1, *granules))
        return next((x for x in rounded if x.number == finest.number), finest)._replace(k=k)

    @staticmethod
    def in_multiples(k: Any, split_k: Any, granule: int) -> "Slices":
        """At most `split_k` slices of a K that is not 0, in multiples of `granule`."""
        if isinstance(split_k, int) and split_k == 1:
            return Slices(k, round_up(k, granule), 1)
        length = round_up(ceil_div(k, split_k), granule)
        return Slices(k, length, ceil_div(k, length))

    def length_of(self, number: int) -> int:
        return int(min(self.length, self.k - number * self.length))
