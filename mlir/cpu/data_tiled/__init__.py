"""The CPU pipeline: operands packed into cache-sized pieces around a register-tile kernel.

A workgroup owns one tile of the output, and goes over it in one of three orders. Packing also
widens the operands. Finished sums go straight through the epilogue, so the product never reaches
memory. Some problems are computed as their transpose.
"""

from collections.abc import Sequence

from epigemm.mlir.cpu.data_tiled import blocks, dots, strips
from epigemm.mlir.cpu.data_tiled.panel_epilogue import reduced_blocks
from epigemm.mlir.cpu.data_tiled.tile import Tile
from epigemm.mlir.dsl.control import when
from epigemm.mlir.dsl.values import Index, ceil_div
from epigemm.mlir.module.plan import Dispatch, Frame, Plan
from epigemm.mlir.parts import groups
from epigemm.mlir.parts import split_k as finish
from epigemm.spec.config import Config
from epigemm.spec.problem import Problem
from epigemm.spec.targets.cpu import Cpu
from epigemm.spec.tiling.cpu import Order, is_transposed
from epigemm.spec.tiling.slices import Slices

# IREE's workers take this many workgroups at a time, which leaves cores idle at the end. So only
# one of each such run has a tile.
_RESERVATION = 8

_ORDERS = {Order.BLOCKS: blocks.compute, Order.STRIPS: strips.compute, Order.DOTS: dots.compute}


def plan(problem: Problem, config: Config, target: Cpu) -> Plan:
    assert config.tile and config.split_k
    tile_rows, tile_columns, _ = config.tile
    slices = Slices.of(problem.k, config.split_k, 64, 2)

    def grid(m: Index) -> Sequence[Index]:
        rows, columns = (problem.n, m) if is_transposed(problem) else (m, problem.n)
        tiles = groups.most_tiles_down(problem, rows, tile_rows) * ceil_div(columns, tile_columns)
        return [tiles * problem.batch_count * slices.count * _RESERVATION]

    def body(frame: Frame) -> None:
        tile = Tile(frame, frame.workgroup().to("i64") // _RESERVATION, config, target, slices)
        with when((frame.workgroup() % _RESERVATION == 0) & (tile.height > 0)):
            _ORDERS[tile.order](tile)

    gemm = Dispatch("gemm", body, grid)
    if slices.count == 1:
        return Plan([gemm], reduced_blocks=reduced_blocks(problem, config))
    summed = finish.dispatch(problem, target, slices.count)
    return Plan([gemm, summed], finish.workspace(problem, slices.count))
