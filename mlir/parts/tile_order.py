"""Which tile a workgroup computes. Every pipeline that places its own tiles does it through this.

Tiles are numbered product by product, where a product is one slice of K of one batch index. An
*order* says how the numbers run over the tiles of a product, which decides what stays in the cache.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from epigemm.mlir.dsl.values import Index, Value, minimum
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.parts import groups
from epigemm.mlir.parts.split_k import partial_sums_index
from epigemm.spec.limits import ceil_div
from epigemm.spec.signature import Extents
from epigemm.spec.tiling.base import Tiling
from epigemm.spec.tiling.orientation import Orientation


class Cell(NamedTuple):
    """A tile's place in the grid of tiles."""

    product: Any
    row: Any
    column: Any


Order = Callable[[Any, Any, Any], Cell]  # takes a tile's number, and the tiles down and across


def down_columns(number: Any, down: Any, across: Any) -> Cell:
    """Consecutive tiles go down a whole column, so they share their part of B."""
    tiles = down * across
    return Cell(number // tiles, number % down, number % tiles // down)


def in_bands(
    band_rows: Index,
    is_one_product: bool = False,
    divided: Callable[[Any, Any], tuple[Any, Any]] = lambda x, y: (x // y, x % y),
) -> Order:
    """Consecutive tiles go down the columns of a band of rows, as in CUTLASS's swizzle.

    The tiles that run at one time then form a block, which needs the least of A and B.
    """

    def order(number: Any, down: Any, across: Any) -> Cell:
        product = number * 0
        if not is_one_product:
            product, number = divided(number, down * across)
        band, number = divided(number, band_rows * across)
        height = minimum(down - band * band_rows, band_rows)
        return Cell(product, band * band_rows + number % height, number // height)

    return order


@dataclass(frozen=True)
class TilePosition:
    """Where a tile lies, in elements. Its rows and columns follow the pipeline's orientation."""

    batch: Value  # the batch index, or the group
    slice: Value
    top: Value
    bottom: Index  # where the rows end: those of the matrix, or of the tile's group
    left: Value
    first_k: Value
    depth: Index = 0  # the length of its group, with groups along K

    def output_batch(self, tiling: Tiling, extents: Extents) -> Any:
        """The batch index of the tile's Ds and outputs, or with split-K of its partial sums."""
        if not tiling.is_split:
            return self.batch
        own = 0 if tiling.problem.groups else self.batch  # the groups share one matrix of sums
        return partial_sums_index(extents, self.slice, own)


@dataclass(frozen=True)
class TileGrid:
    """The tiles that one kernel computes: those of every batch index, over some slices of K."""

    tiling: Tiling
    tile: tuple[int, int]  # rows and columns
    orientation: Orientation = Orientation()  # noqa: RUF009 (it is frozen)
    slices: range | None = None  # unless it has them all

    def products(self, extents: Extents) -> Any:
        slices = len(self.slices) if self.slices else self.tiling.slices_in(extents).number
        return extents.batch * slices

    def shape(self, extents: Extents) -> tuple[Any, Any]:
        """A product's tiles down and across. With groups, the first is an upper bound."""
        rows, columns = self.orientation.pair(extents.m, extents.n)
        down = groups.most_tiles_down(self.tiling.problem, rows, self.tile[0])
        return down, ceil_div(columns, self.tile[1])

    def count(self, extents: Extents) -> Any:
        down, across = self.shape(extents)
        return down * across * self.products(extents)

    def position(self, cell: Cell, extents: Extents) -> TilePosition:
        """Takes no account of groups, whose rows are known only from the offsets."""
        number, batch = cell.product // extents.batch, cell.product % extents.batch
        number = number + self.slices[0] if self.slices else number
        top, left = cell.row * self.tile[0], cell.column * self.tile[1]
        bottom, _ = self.orientation.pair(extents.m, extents.n)
        first_k = number * (self.tiling.slices_in(extents).length if self.tiling.is_split else 0)
        return TilePosition(batch, number, top, bottom, left, first_k)

    def locate(
        self, frame: Frame, cell: Cell, convert: Callable[[Value], Value] = lambda x: x.to("i64")
    ) -> TilePosition:
        """Also searches for the tile's group, if there are any, and converts what it finds."""
        position = self.position(cell, frame.extents)
        if self.tiling.problem.k_groups:
            first_k, depth = map(convert, groups.range_of_k(frame, position.batch))
            return replace(position, first_k=first_k, depth=depth)
        if not self.tiling.problem.groups:
            return position
        group, top, bottom = map(convert, groups.rows_of_tile(frame, cell.row, self.tile[0]))
        return replace(position, batch=group, top=top, bottom=bottom)
