"""The CPU pipeline: operands packed into cache-sized pieces around a register-tile kernel.

A workgroup owns one tile of the output, and goes over it in one of three orders. Packing also
widens and decodes the operands. Finished sums go straight through the epilogue, so the product
never reaches memory. Some problems are computed as their transpose.

The two products of a pair or of the summed form take a pass over K each, and an interleaved pair
is multiplied as one matrix.

Where a size is open, the register tile and the buffers are still compiled in. The tile and the
depth of its blocks are computed at launch.
"""

from dataclasses import replace

from epigemm.mlir.cpu.data_tiled import blocks, dots, strips, sweeps
from epigemm.mlir.cpu.data_tiled.tile import Tile
from epigemm.mlir.dsl.control import Branch, when
from epigemm.mlir.dsl.values import Index, Value, minimum
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.module.plan import Dispatch, Plan
from epigemm.mlir.parts.tile_order import TileGrid, down_columns
from epigemm.spec.limits import ceil_div
from epigemm.spec.signature import Extents
from epigemm.spec.targets.cpu_launch import RESERVATION
from epigemm.spec.tiling.cpu import CpuTiling
from epigemm.spec.tiling.cpu_orders import Order

_ORDERS = {Order.BLOCKS: blocks.compute, Order.STRIPS: strips.compute, Order.DOTS: dots.compute}


def _compute(tile: Tile) -> None:
    """A tile with few rows reads B in place, since packing it would be most of the work."""
    usual, few_rows = _ORDERS[tile.order], tile.tiling.few_rows
    in_place = dots.compute_few_rows if tile.b.is_k_major else sweeps.compute
    if not few_rows:
        usual(tile)
    elif tile.tiling.has_only_few_rows:
        in_place(tile)
    else:
        branch = Branch(tile.height <= few_rows)
        with branch.taken():
            in_place(tile)
        with branch.otherwise():
            usual(tile)


def _across_groups(number: Value, grid: TileGrid, extents: Extents) -> Value:
    """Renumbers the tiles so that those which run together belong to different groups along K.

    Such a product does little but write new memory, and two threads would fault on the same pages.
    """
    down, across = grid.shape(extents)
    renumbered: Value = number % extents.batch * (down * across) + number // extents.batch
    return renumbered


def _edge(column: Value, tiling: CpuTiling, grid: TileGrid, extents: Extents) -> Value:
    """Where a column of tiles starts. Fitted tiles share the panels out, so that none is short."""
    if not (tiling.is_fitted and tiling.fitted_axes[1]):
        return column * grid.tile[1]
    _, panel = tiling.output_tile(tiling.granules)
    _, width = tiling.orientation.pair(extents.m, extents.n)
    edge: Value = column * ceil_div(width, panel) // grid.shape(extents)[1] * panel
    return edge


def plan(tiling: CpuTiling) -> Plan:
    def body(frame: Frame) -> None:
        # A thread takes a run of workgroups, which would leave cores idle if each had a tile.
        with when(frame.workgroup() % RESERVATION == 0):
            size = tiling.tile_in(frame.extents, minimum)
            grid = TileGrid(tiling, tiling.output_tile(size), tiling.orientation)
            number = frame.workgroup().to("i64") // RESERVATION
            if tiling.problem.k_groups:
                number = _across_groups(number, grid, frame.extents)
            cell = down_columns(number, *grid.shape(frame.extents))
            left, right = (_edge(cell.column + x, tiling, grid, frame.extents) for x in (0, 1))
            tile = Tile(frame, tiling, replace(grid.locate(frame, cell), left=left), right, size)
            with when(tile.height > 0):
                _compute(tile)

    def workgroups(extents: Extents) -> list[Index]:
        tile = tiling.output_tile(tiling.tile_in(extents, minimum))
        grid = TileGrid(tiling, tile, tiling.orientation)
        return [grid.count(extents) * RESERVATION]

    return Plan([Dispatch("gemm", body, workgroups)])
