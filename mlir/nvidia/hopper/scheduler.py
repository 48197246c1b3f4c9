"""Deals the output's tiles to a persistent grid."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.values import Index, Value, as_value, constant, maximum, minimum
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.parts import groups
from epigemm.mlir.parts.tile_order import Cell, TileGrid, TilePosition, in_bands
from epigemm.spec.limits import ceil_div
from epigemm.spec.signature import Extents
from epigemm.spec.tiling.hopper import WGMMA_ROWS, HopperTiling

# A band is this many patches high for each block of a cluster. A group is cut into equal bands
# instead, since a low band at its end would stream all of B for a few rows.
_BAND_HEIGHT, _MOST_BAND_HEIGHT = 4, 16


class Place(NamedTuple):
    """What the divisions of an item's number give: its patch, and its steps of K."""

    product: Value
    row: Value
    column: Value
    start: Value
    stop: Value
    helpers: Value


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

    def __init__(self, tiling: HopperTiling, extents: Extents, on_host: bool = False) -> None:
        """`on_host` avoids branches, whose results IREE's virtual machine gets wrong here."""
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
            # The tail starts at the first of these, and each of its patches has that many slices.
            cut = [as_value(patches), constant(1)]
            with when(on_host or extents.split > 1, carry=cut):
                tail = patches % most if on_host else _divided(as_value(patches), most)[1]
                slices = minimum(minimum(extents.split, self._k_steps), most // maximum(tail, 1))
                cut[:] = patches - tail, slices
            self._whole, self._tail_slices = cut
            self._items = self._whole + (patches - self._whole) * self._tail_slices
        self._clusters = minimum(self._items, most)

    @property
    def blocks(self) -> Any:
        return self._clusters * self.tiling.cluster_size

    def tiles(
        self, frame: Frame, first: Index = 0, step: int = 1, ready: Place | None = None
    ) -> Iterator[Tile]:
        """A loop over every `step`th of the block's tiles, from its `first` on.

        `ready` is the place of the first, if the caller has worked it out ahead of time.
        """
        if self.tiling.problem.groups:
            yield from self._tiles_of_groups(frame, first, step)
            return
        block, clusters = frame.workgroup(), as_value(self._clusters)
        start = block // self.tiling.cluster_size + clusters * first
        carried = [constant(0) + first, *(ready or ())]
        for item in loop(start, self._items, clusters * step, carry=carried):
            number, *place = carried
            with when(number > 0 if ready else True, carry=place):
                place[:] = self.place(item)
            yield self.tile(block, Place(*place), number)
            carried[:] = [number + step, *(place if ready else ())]

    def place(self, item: Value) -> Place:
        """`item` counts the whole patches, and then the slices of those in the tail."""
        found = [item, constant(0), as_value(self._k_steps), constant(0)]
        if self.tiling.splits_tail:
            with when(item >= self._whole, carry=found):
                past, slices = item - self._whole, self._tail_slices
                helpers = past % slices
                start, stop = (x * self._k_steps // slices for x in (helpers, helpers + 1))
                found[:] = self._whole + past // slices, start, stop, helpers
        height = _BAND_HEIGHT * self.tiling.cluster_size
        # A lone row after the first band would share B with no other block.
        cell = self._cell(
            found[0], self._down, height + (as_value(self._down) == height + 1).to("i32")
        )
        return Place(*cell, *found[1:])

    def tile(self, block: Value, place: Place, number: Value) -> Tile:
        at = self._position(block, Cell(place.product, place.row, place.column))
        uses_once = self._across == 1, self._down == 1
        tile = Tile(number, at, number * self._k_steps, self._k_steps, uses_once)
        if not self.tiling.splits_tail:
            return tile
        return replace(
            tile,
            at=replace(at, first_k=place.start * self.tiling.depth),
            k_steps=place.stop - place.start,
            is_owner=place.stop == self._k_steps,
            helpers=place.helpers,
        )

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
                at = self._position(block, self._cell(patch, down, (down - 1) // bands + 1))
                at = replace(at, batch=group, top=top + at.top, bottom=bottom)
                uses_once = self._across == 1, down == 1
                yield Tile(number, at, number * self._k_steps, self._k_steps, uses_once, bottom)
                upcoming[:] = [number + step, patch + clusters * step]
            upcoming[1] -= patches

    def _cell(self, patch: Value, down: Index, band_height: Index) -> Cell:
        problem, most = self.tiling.problem, self.tiling.largest_output[0]
        is_one_row = most <= self._patch[0] and not problem.groups
        is_one_product = problem.largest.batch == 1 and not self.tiling.is_split
        # These cases save divisions, which come before a thread block's first load.
        if is_one_row and is_one_product:
            return Cell(constant(0), constant(0), patch)
        order = in_bands(band_height, is_one_product, _divided)
        return order(patch, as_value(down), as_value(self._across))

    def _position(self, block: Value, cell: Cell) -> TilePosition:
        (height, width), rank = self.tiling.cluster, block % self.tiling.cluster_size
        row, column = cell.row * height + rank % height, cell.column * width + rank // height
        return self._tiles.position(cell._replace(row=row, column=column), self._extents)


def _divided(x: Value, y: Any) -> tuple[Value, Value]:
    """`divmod`. A division takes over a hundred cycles, and in a first wave most give 0."""
    result = [constant(0), x]
    with when(x >= y, carry=result):
        result[:] = x // y, x % y
    return result[0], result[1]
