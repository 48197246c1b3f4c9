"""The CPU pipeline: operands packed into cache-sized pieces around a register-tile kernel.

A workgroup owns one tile of the output, and goes over it in one of three orders. Packing also
widens the operands. Finished sums go straight through the epilogue, so the product never reaches
memory. Some problems are computed as their transpose.
"""

from epigemm.mlir.cpu.data_tiled import blocks, dots, strips
from epigemm.mlir.cpu.data_tiled.tile import Tile
from epigemm.mlir.dsl.control import when
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.module.plan import Dispatch, Plan
from epigemm.mlir.parts.tile_order import TileGrid, down_columns
from epigemm.spec.tiling.cpu import CpuTiling, Order

# IREE's workers take this many workgroups at a time, which leaves cores idle at the end. So only
# one of each such run has a tile.
_RESERVATION = 8

_ORDERS = {Order.BLOCKS: blocks.compute, Order.STRIPS: strips.compute, Order.DOTS: dots.compute}


def plan(tiling: CpuTiling) -> Plan:
    rows, columns, _ = tiling.config.tile
    grid = TileGrid(tiling, (rows, columns), tiling.orientation)

    def body(frame: Frame) -> None:
        cell = down_columns(frame.workgroup().to("i64") // _RESERVATION, *grid.shape(frame.extents))
        tile = Tile(frame, tiling, grid.locate(frame, cell))
        with when((frame.workgroup() % _RESERVATION == 0) & (tile.height > 0)):
            _ORDERS[tiling.order](tile)

    return Plan([Dispatch("gemm", body, lambda extents: [grid.count(extents) * _RESERVATION])])
