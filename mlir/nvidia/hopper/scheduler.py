"""Deals the output's tiles to a persistent grid."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.values import Index, Value, as_value, ceil_div, constant, maximum, minimum
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.parts import groups
from epigemm.mlir.parts.tile_order import TileGrid, TilePosition, in_bands
from epigemm.spec.signature import Extents
from epigemm.spec.tiling.hopper import WGMMA_ROWS, HopperTiling

# A band is this many patches high for each block of a cluster. A group is cut into equal bands
# instead, since a low band at its end would stream all of B for a few rows.
_BAND_HEIGHT, _MOST_BAND_HEIGHT = 4, 16


@dataclass(frozen=True)
class Tile:
    number: Value  # among this thread block's own
    at: TilePosition
    group_end: Value | None = None  # the row that must not be passed, where TMA would not stop
    uses_b_once: Value | None = None  # whether its group is one tile high

    def live_blocks(self, first_row: Index, most: int) -> Index:
        """How many of `most` blocks of 64 rows, from `first_row` on, start inside the group."""
        if self.group_end is None:
            return most
        rows = maximum(self.group_end - self.at.top - first_row, 0)
        return minimum(ceil_div(rows, WGMMA_ROWS), most)  # type: ignore[no-any-return]


class Scheduler:
    """A cluster takes a *patch* of adjacent tiles at a time, one for each of its thread blocks."""

    def __init__(self, tiling: HopperTiling, extents: Extents) -> None:
        self.tiling, self._extents = tiling, extents
        tile, slices = (tiling.rows, tiling.columns), range(tiling.slices.count)
        self._tiles = TileGrid(tiling, tile, slices, tiling.orientation)
        self._patch = tiling.rows * tiling.cluster[0], tiling.columns * tiling.cluster[1]
        self._down, self._across = replace(self._tiles, tile=self._patch).shape(extents)
        self._patches = self._down * self._across * self._tiles.products
        most_clusters = tiling.target.compute_units // tiling.cluster_size
        self._clusters = minimum(self._patches, most_clusters)

    @property
    def blocks(self) -> Index:
        return self._clusters * self.tiling.cluster_size  # type: ignore[no-any-return]

    def tiles(self, frame: Frame, first: Index = 0, step: int = 1) -> Iterator[Tile]:
        """A loop over every `step`th of the block's tiles, from its `first` on."""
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
        return Tile(as_value(number), self._position(block, patch, self._down, band_height))

    def _tiles_of_groups(self, frame: Frame, first: Index, step: int) -> Iterator[Tile]:
        """The groups' patches are numbered on from one another, so a block never searches."""
        tiling, block, clusters = self.tiling, frame.workgroup(), as_value(self._clusters)
        # These are the block's next tile, and its patch's number counted from this group's first.
        upcoming = [constant(0) + first, block + clusters * first]
        for group, top, bottom in groups.each_group(frame, carry=upcoming):
            down = ceil_div(bottom - top, self._patch[0])
            patches = down * (self._across * tiling.slices.count)
            for patch in loop(upcoming[1], patches, clusters * step, carry=upcoming):
                bands = ceil_div(down, _MOST_BAND_HEIGHT)
                at = self._position(block, patch, down, (down - 1) // bands + 1)
                at = replace(at, batch=group, top=top + at.top, bottom=bottom)
                yield Tile(upcoming[0], at, bottom, uses_b_once=down == 1)
                upcoming[:] = [upcoming[0] + step, patch + clusters * step]
            upcoming[1] -= patches

    def _position(
        self, block: Value, patch: Value, down: Index, band_height: Index
    ) -> TilePosition:
        cell = in_bands(band_height)(patch, as_value(down), as_value(self._across))
        (height, width), rank = self.tiling.cluster, block % self.tiling.cluster_size
        row, column = cell.row * height + rank % height, cell.column * width + rank // height
        return self._tiles.position(cell._replace(row=row, column=column), self._extents)
