"""Deals the output's tiles to a persistent grid."""

from collections.abc import Iterator
from dataclasses import dataclass

from epigemm.mlir.control import loop
from epigemm.mlir.values import Index, Value, as_value, ceil_div, minimum
from epigemm.spec.hopper_tiling import HopperTiling, oriented

# Patches are dealt down a band of this height for each block of a cluster, so that the ones in
# flight share their operands in L2.
_BAND_HEIGHT = 4


@dataclass(frozen=True)
class Tile:
    number: Value  # among this thread block's own
    member: Value  # of the batch, or with split-K of the partial sums
    batch: Value
    top: Value
    left: Value
    first_k: Value


class Scheduler:
    """A cluster takes a patch of tiles, one for each of its blocks."""

    def __init__(self, tiling: HopperTiling, m: Index) -> None:
        self.tiling = tiling
        batch, rows, columns = oriented(tiling.problem, m)[-1].shape
        self._down = ceil_div(rows, tiling.rows * tiling.cluster[0])
        self._across = ceil_div(columns, tiling.columns * tiling.cluster[1])
        self._patches = self._down * self._across * (batch * tiling.slices.count)
        most_clusters = tiling.target.compute_units // tiling.cluster_size
        self._clusters = minimum(self._patches, most_clusters)

    @property
    def blocks(self) -> Index:
        return self._clusters * self.tiling.cluster_size  # type: ignore[no-any-return]

    def tiles(self, block: Value, first: Index = 0, step: int = 1) -> Iterator[Tile]:
        """Every `step`th of the block's tiles, from its `first` on."""
        cluster, clusters = block // self.tiling.cluster_size, as_value(self._clusters)
        count = (as_value(self._patches) - cluster + clusters - 1) // clusters
        for number in loop(first, count, step):
            yield self.tile(block, number)

    def tile(self, block: Value, number: Index) -> Tile:
        tiling, down, across = self.tiling, as_value(self._down), as_value(self._across)
        patch = block // tiling.cluster_size + as_value(self._clusters) * number
        member, within = patch // (down * across), patch % (down * across)
        band_height = _BAND_HEIGHT * tiling.cluster_size
        band_top = within // (across * band_height) * band_height
        in_band = within % (across * band_height)
        height = minimum(down - band_top, band_height)
        rank, batch_count = block % tiling.cluster_size, tiling.problem.batch_count
        row = (band_top + in_band % height) * tiling.cluster[0] + rank % tiling.cluster[0]
        column = in_band // height * tiling.cluster[1] + rank // tiling.cluster[0]
        first_k = member // batch_count * tiling.slices.length
        return Tile(
            as_value(number), member, member % batch_count, row * tiling.rows,
            column * tiling.columns, first_k,
        )  # fmt: skip
