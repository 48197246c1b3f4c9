"""Deals the output's tiles to a persistent grid."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.values import Index, Value, as_value, constant, maximum, minimum, where
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.parts import groups
from epigemm.mlir.parts.tile_order import Cell, TileGrid, TilePosition, in_bands
from epigemm.spec.limits import ceil_div
from epigemm.spec.signature import Extents
from epigemm.spec.tiling.hopper import WGMMA_ROWS, HopperTiling

# A band is this many patches high for each block of a cluster. A group is cut into equal bands
# instead, since a low band at its end would stream all of B for a few rows.
_BAND_HEIGHT, _MOST_BAND_HEIGHT = 4, 16


@dataclass(frozen=True)
class Tile:
    """What a thread block does next: a tile, or in the tail one slice of a tile's K."""

    number: Value  # among this thread block's own
    at: TilePosition
    first_step: Value  # of its main loop, counted through all of the block's tiles
    k_steps: Index
    uses_once: tuple[bool | Value, bool | Value]  # for each feed: no other tile reads its data
    group_end: Value | None = None  # the row that must not be passed, where TMA would not stop
    is_owner: bool | Value = True  # whether it runs the epilogue, or only helps another block
    helpers: Value | None = None  # how many of the blocks before an owner have sums for it

    def live_blocks(self, first_row: Index, most: int) -> Index:
        """How many of `most` blocks of 64 rows, from `first_row` on, start inside the group."""
        if self.group_end is None:
            return most
        rows = maximum(self.group_end - self.at.top - first_row, 0)
        return minimum(ceil_div(rows, WGMMA_ROWS), most)  # type: ignore[no-any-return]


class Scheduler:
    """A cluster takes a *patch* of adjacent tiles at a time, one for each of its thread blocks.

    The *tail* is the patches of a last wave that would leave SMs idle. Under `tail_split` each is
    cut along K among as many clusters as there are to spare, and the last of those owns it.
    """

    def __init__(self, tiling: HopperTiling, extents: Extents) -> None:
        # Every dimension fits in an i32, in which a division costs a fraction of an i64's.
        narrow = {x: y.to("i32") for x, y in extents._asdict().items() if isinstance(y, Value)}
        self.tiling, self._extents = tiling, (extents := extents.with_values(narrow))
        self._tiles = TileGrid(tiling, (tiling.rows, tiling.columns), tiling.orientation)
        self._patch = tiling.rows * tiling.cluster[0], tiling.columns * tiling.cluster[1]
        self._down, self._across = replace(self._tiles, tile=self._patch).shape(extents)
        self._k_steps = tiling.k_steps(extents)
        self._items = patches = self._down * self._across * self._tiles.products(extents)
        if "units" not in tiling.choices:
            self._clusters = patches
            return
        most = maximum(extents.units // tiling.cluster_size, 1)
        if tiling.splits_tail:
            tail = patches % most
            slices = minimum(extents.split, most // maximum(tail, 1))
            self._whole, self._tail_steps = patches - tail, ceil_div(self._k_steps, slices)
            self._tail_slices = ceil_div(self._k_steps, self._tail_steps)
            self._items = self._whole + tail * self._tail_slices
        self._clusters = minimum(self._items, most)

    @property
    def blocks(self) -> Any:
        return self._clusters * self.tiling.cluster_size

    def tiles(self, frame: Frame, first: Index = 0, step: int = 1) -> Iterator[Tile]:
        """A loop over every `step`th of the block's tiles, from its `first` on."""
        if self.tiling.problem.groups:
            yield from self._tiles_of_groups(frame, first, step)
            return
        block, clusters, number = frame.workgroup(), as_value(self._clusters), [constant(0) + first]
        start = block // self.tiling.cluster_size + clusters * first
        for item in loop(start, self._items, clusters * step, carry=number):
            yield self.tile(block, item, number[0])
            number[0] += step

    def tile(self, block: Value, item: Value, number: Value) -> Tile:
        """`item` counts the whole patches, and then the slices of those in the tail."""
        band_height, patch = _BAND_HEIGHT * self.tiling.cluster_size, item
        if self.tiling.splits_tail:
            in_tail, past = item >= self._whole, maximum(item - self._whole, 0)
            patch = where(in_tail, self._whole + past // self._tail_slices, item)
        at = self._position(block, patch, self._down, band_height)
        uses_once = self._across == 1, self._down == 1
        tile = Tile(number, at, number * self._k_steps, self._k_steps, uses_once)
        if not self.tiling.splits_tail:
            return tile
        helpers = past % self._tail_slices
        skipped = helpers * self._tail_steps
        k_steps = where(in_tail, minimum(self._k_steps - skipped, self._tail_steps), self._k_steps)
        is_owner = ~in_tail | (helpers == self._tail_slices - 1)
        at = replace(at, first_k=skipped * self.tiling.depth)
        return replace(tile, at=at, k_steps=k_steps, is_owner=is_owner, helpers=helpers)

    def _tiles_of_groups(self, frame: Frame, first: Index, step: int) -> Iterator[Tile]:
        """The groups' patches are numbered on from one another, so a block never searches."""
        block, clusters = frame.workgroup(), as_value(self._clusters)
        # These are the block's next tile, and its patch's number counted from this group's first.
        upcoming = [constant(0) + first, block + clusters * first]
        for group, top, bottom in groups.each_group(frame, carry=upcoming):
            down = ceil_div(bottom - top, self._patch[0])
            patches = down * (self._across * self._tiles.products(self._extents))
            for patch in loop(upcoming[1], patches, clusters * step, carry=upcoming):
                bands, number = ceil_div(down, _MOST_BAND_HEIGHT), upcoming[0]
                at = self._position(block, patch, down, (down - 1) // bands + 1)
                at = replace(at, batch=group, top=top + at.top, bottom=bottom)
                uses_once = self._across == 1, down == 1
                yield Tile(number, at, number * self._k_steps, self._k_steps, uses_once, bottom)
                upcoming[:] = [number + step, patch + clusters * step]
            upcoming[1] -= patches

    def _position(
        self, block: Value, patch: Value, down: Index, band_height: Index
    ) -> TilePosition:
        problem, most = self.tiling.problem, self.tiling.largest_output[0]
        is_one_row = most <= self._patch[0] and not problem.groups
        is_one_product = problem.largest.batch == 1 and not self.tiling.is_split
        # These cases save divisions, which come before a thread block's first load.
        if is_one_row and is_one_product:
            cell = Cell(constant(0), constant(0), patch)
        else:
            cell = in_bands(band_height, is_one_product)(
                patch, as_value(down), as_value(self._across)
            )
        (height, width), rank = self.tiling.cluster, block % self.tiling.cluster_size
        row, column = cell.row * height + rank % height, cell.column * width + rank // height
        return self._tiles.position(cell._replace(row=row, column=column), self._extents)
