"""How split-K cuts K into slices."""

from dataclasses import dataclass

from epigemm.spec.limits import ceil_div, round_up


@dataclass(frozen=True)
class Slices:
    """K cut into `count` slices of `length`, of which the last may be shorter, or empty."""

    k: int
    length: int

    @staticmethod
    def of(k: int, split_k: int, *granules: int) -> "Slices":
        """At most `split_k` slices, in multiples of the first granule that loses no slice."""
        finest = Slices(k, max(ceil_div(k, split_k), 1))
        rounded = (finest.rounded_up(granule) for granule in granules)
        return next((slices for slices in rounded if slices.count == finest.count), finest)

    def rounded_up(self, granule: int) -> "Slices":
        """With the length a multiple of `granule`, which may leave fewer slices."""
        return Slices(self.k, round_up(self.length, granule))

    def length_of(self, number: int) -> int:
        return min(self.length, self.k - number * self.length)

    @property
    def count(self) -> int:
        return max(ceil_div(self.k, self.length), 1)
