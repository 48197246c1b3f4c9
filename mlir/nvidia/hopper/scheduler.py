"""Deals the output's tiles to a persistent grid."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.values import Index, Value, as_value, ceil_div, constant, maximum, minimum
from epigemm.mlir.module.plan import Frame
from epigemm.mlir.parts import groups
from epigemm.spec.tiling.hopper import WGMMA_ROWS, HopperTiling, oriented

# Patches are dealt down a band of this height for each block of a cluster, so that the ones in
# flight share their operands in L2. A group is cut into equal bands, since a low one streams B.
_BAND_HEIGHT, _MOST_BAND_HEIGHT = 4, 16


@dataclass(frozen=True)
class Tile:
    number: Value  # among this thread block's own
    member: Value  # of the Ds and the outputs, or with split-K of the partial sums
    batch: Value  # of A and B
    top: Value
    left: Value
    first_k: Value
    bottom: Value | None = None  # where its group ends
    uses_b_once: Value | None = None  # its group is one tile high

    def live_blocks(self, first_row: Index, most: int) -> Index:
        """How many of `most` blocks of 64 rows, from `first_row` on, start inside the group."""
        if self.bottom is None:
            return most
        rows = maximum(self.bottom - self.top - first_row, 0)
        return minimum(ceil_div(rows, WGMMA_ROWS), most)  # type: ignore[no-any-return]


class Scheduler:
    """A cluster takes a patch of tiles, one for each of its blocks."""

    def __init__(self, tiling: HopperTiling, m: Index) -> None:
        self.tiling, problem = tiling, tiling.problem
        batch, rows, columns = oriented(problem, problem.matrices(m))[-1].shape
        self._height = tiling.rows * tiling.cluster[0]
        self._down = groups.most_tiles_down(problem, rows, self._height)
        self._across = ceil_div(columns, tiling.columns * tiling.cluster[1])
        self._patches = self._down * self._across * (batch * tiling.slices.count)
        most_clusters = tiling.target.compute_units // tiling.cluster_size
        self._clusters = minimum(self._patches, most_clusters)

    @property
    def blocks(self) -> Index:
        return self._clusters * self.tiling.cluster_size  # type: ignore[no-any-return]

    def tiles(self, frame: Frame, first: Index = 0, step: int = 1) -> Iterator[Tile]:
        """Every `step`th of the block's tiles, from its `first` on."""
        if self.tiling.problem.groups:
            yield from self._tiles_of_groups(frame, first, step)
            return
        block = frame.workgroup()
        cluster, clusters = block // self.tiling.cluster_size, as_value(self._clusters)
        count = (as_value(self._patches) - cluster + clusters - 1) // clusters
        for number in loop(first, count, step):
            yield self.tile(block, number)

    def tile(self, block: Value, number: Index) -> Tile:
        patch = block // self.tiling.cluster_size + as_value(self._clusters) * number
        band_height = _BAND_HEIGHT * self.tiling.cluster_size
        return self._placed(block, as_value(number), patch, as_value(self._down), band_height)

    def _tiles_of_groups(self, frame: Frame, first: Index, step: int) -> Iterator[Tile]:
        """The groups' patches are numbered on from one another, so a block never searches."""
        tiling, block, clusters = self.tiling, frame.workgroup(), as_value(self._clusters)
        # The block's next tile, and the number of its patch counted from this group's first.
        upcoming = [constant(0) + first, block + clusters * first]
        for group, top, bottom in groups.each_group(frame, carry=upcoming):
            down = ceil_div(bottom - top, self._height)
            patches = down * (self._across * tiling.slices.count)
            for patch in loop(upcoming[1], patches, clusters * step, carry=upcoming):
                bands = ceil_div(down, _MOST_BAND_HEIGHT)
                tile = self._placed(block, upcoming[0], patch, down, (down - 1) // bands + 1)
                member = group if tiling.slices.count == 1 else tile.member
                tile = replace(tile, member=member, batch=group, top=top + tile.top)
                yield replace(tile, bottom=bottom, uses_b_once=down == 1)
                upcoming[:] = [upcoming[0] + step, patch + clusters * step]
            upcoming[1] -= patches

    def _placed(
        self, block: Value, number: Value, patch: Value, down: Value, band_height: Index
    ) -> Tile:
        tiling, across = self.tiling, as_value(self._across)
        member, within = patch // (down * across), patch % (down * across)
        band_top = within // (across * band_height) * band_height
        in_band = within % (across * band_height)
        height = minimum(down - band_top, band_height)
        rank, batch_count = block % tiling.cluster_size, tiling.problem.batch_count
        row = (band_top + in_band % height) * tiling.cluster[0] + rank % tiling.cluster[0]
        column = in_band // height * tiling.cluster[1] + rank // tiling.cluster[0]
        first_k = member // batch_count * tiling.slices.length
        top, left = row * tiling.rows, column * tiling.columns
        return Tile(number, member, member % batch_count, top, left, first_k)
