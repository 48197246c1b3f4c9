"""Takes a consumer warp's accumulators through the epilogue, a chunk of columns at a time."""

from collections.abc import Iterator, Mapping, Sequence

from epigemm.mlir.dsl.memory import BoundMatrix, Position
from epigemm.mlir.dsl.values import Index, Value, as_value
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.fragments import PIECE_COLUMNS, by_product
from epigemm.mlir.nvidia.hopper.scheduler import Tile
from epigemm.mlir.nvidia.hopper.staging import Staging
from epigemm.mlir.nvidia.piece import Fragment, WarpSides
from epigemm.mlir.nvidia.reduction import WarpReduction
from epigemm.mlir.parts.epilogue import EpilogueDriver
from epigemm.spec.tiling.hopper import HopperTiling
from epigemm.spec.tiling.hopper_feeds import WGMMA_ROWS


class WarpEpilogue:
    """What a warp's epilogue keeps from tile to tile."""

    def __init__(self, frame: Frame, tiling: HopperTiling, first_row: Value, lane: Value) -> None:
        self.tiling, self.first_row, self.lane = tiling, first_row, lane
        self.extents = frame.extents
        self.driver = EpilogueDriver(frame, tiling, tiling.orientation, **ptx.ARITHMETIC)
        self.operands: Mapping[int, BoundMatrix] = self.driver.bind()
        self.reductions = {
            binding: WarpReduction(frame, tiling, self.operands[binding], lane)
            for binding in tiling.reduced_blocks
        }


class TileEpilogue:
    """This is made before the tile's main loop, so that the first Ds arrive during it."""

    def __init__(self, warp: WarpEpilogue, staging: Staging, tile: Tile) -> None:
        self.warp, self.staging, self.group_end = warp, staging, tile.group_end
        self._tiling = tiling = warp.tiling
        corner = (
            as_value(tile.at.output_batch(tiling, warp.extents)),
            tile.at.top + warp.first_row,
            tile.at.left,
        )
        tops = range(0, tiling.output_blocks * WGMMA_ROWS, WGMMA_ROWS)
        self._sides = WarpSides(
            warp.operands, warp.reductions, staging, corner, tops, tile.group_end, warp.lane
        )
        self._sides.hold_vectors(warp.driver.ds, tiling.width)
        staging.fetch_by_warp(self.chunk_position)

    def request_ds(self, prefetch_rest: bool) -> None:
        self.staging.request_by_tma(self.chunk_position, prefetch_rest)

    def store(self, acc: Sequence[Value], tiles_done: Index) -> None:
        tiling, sides, run = self._tiling, self._sides, self.warp.driver.run
        registers = self._pieces(acc)
        for chunk in range(tiling.chunks):
            block, first = self._place_of(chunk)
            end = first + tiling.chunk_columns
            self.staging.begin(chunk, tiles_done)
            columns = range(first, end, PIECE_COLUMNS)
            run([Fragment(sides, block, x, next(registers), (chunk, x - first)) for x in columns])
            self.staging.end(chunk, self.chunk_position, self.group_end)
            if 0 < tiling.width - end < tiling.chunk_columns:
                run([Fragment(sides, block, end, next(registers), None)])

    def _pieces(self, acc: Sequence[Value]) -> Iterator[Sequence[Sequence[Value]]]:
        """Lists each piece's registers, for each product. They go across a block, and then down."""
        tiling, count = self._tiling, self._tiling.columns // PIECE_COLUMNS
        pieces = [acc[i : i + 8] for i in range(0, len(acc), 8)]
        if tiling.halves[0] > 1:
            yield from zip(pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :], strict=True)
            return
        for first in range(0, len(pieces), count):
            yield from by_product(pieces[first : first + count], tiling.problem, self.warp.lane)

    def _place_of(self, chunk: int) -> tuple[int, int]:
        """A chunk's block of rows, and its first column in the tile."""
        block, number = divmod(chunk, self._tiling.chunks // self._tiling.output_blocks)
        return block, number * self._tiling.chunk_columns

    def chunk_position(self, chunk: int) -> Position:
        return self._sides.position(*self._place_of(chunk))
