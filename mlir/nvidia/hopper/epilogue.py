"""Takes a consumer warp's accumulators through the epilogue, a chunk of columns at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from epigemm.mlir.dsl.memory import BoundMatrix, Position
from epigemm.mlir.dsl.values import Index, Value, as_value, pack
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.fragments import (
    PIECE_COLUMNS,
    HeldVector,
    by_product,
    load_piece,
    store_piece,
)
from epigemm.mlir.nvidia.hopper.scheduler import Tile
from epigemm.mlir.nvidia.hopper.staging import Staging
from epigemm.mlir.nvidia.reduction import WarpReduction
from epigemm.mlir.parts.epilogue import EpilogueDriver, Piece
from epigemm.spec.signature import Matrix
from epigemm.spec.tiling.hopper import HopperTiling
from epigemm.spec.tiling.hopper_feeds import WGMMA_ROWS

_MOST_HELD_VECTORS = 3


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
    """This is made before the tile's main loop, so that the first Ds arrive during it.

    An operand is staged in shared memory if it can be, held in registers if it is broadcast, and
    otherwise read or written in global memory.
    """

    def __init__(self, warp: WarpEpilogue, staging: Staging, tile: Tile) -> None:
        self.warp, self.staging, self.group_end = warp, staging, tile.group_end
        self._tiling = tiling = warp.tiling
        self._corner = (
            as_value(tile.at.output_batch(tiling, warp.extents)),
            tile.at.top + warp.first_row,
            tile.at.left,
        )
        ds = [warp.operands[d.binding] for d in warp.driver.ds]
        tops = range(0, tiling.output_blocks * WGMMA_ROWS, WGMMA_ROWS)
        self.held = {
            d.matrix.binding: HeldVector(d, self._corner, tops, tiling.width, warp.lane)
            for d in [d for d in ds if HeldVector.suits(d)][:_MOST_HELD_VECTORS]
        }
        staging.fetch_by_warp(self.chunk_position)

    def request_ds(self, prefetch_rest: bool) -> None:
        self.staging.request_by_tma(self.chunk_position, prefetch_rest)

    def store(self, acc: Sequence[Value], tiles_done: Index) -> None:
        tiling, run = self._tiling, self.warp.driver.run
        registers = self._pieces(acc)
        for chunk in range(tiling.chunks):
            block, first = self._place_of(chunk)
            end = first + tiling.chunk_columns
            self.staging.begin(chunk, tiles_done)
            columns = range(first, end, PIECE_COLUMNS)
            run([_Fragment(self, block, x, next(registers), (chunk, x - first)) for x in columns])
            self.staging.end(chunk, self.chunk_position, self.group_end)
            if 0 < tiling.width - end < tiling.chunk_columns:
                run([_Fragment(self, block, end, next(registers), None)])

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
        return self.position(*self._place_of(chunk))

    def position(self, block: int, column: int) -> Position:
        batch, top, left = self._corner
        return batch, top + block * WGMMA_ROWS, left + column


@dataclass
class _Fragment(Piece):
    """A lane's eight elements of the piece at `column` of one of the tile's blocks of rows."""

    tile: TileEpilogue
    block: int
    column: int
    registers: Sequence[Sequence[Value]]  # of each product
    slot: tuple[int, int] | None  # its chunk and its column there, if it is in a chunk

    @property
    def position(self) -> Position:
        return self.tile.position(self.block, self.column)

    def accumulator(self) -> Value:
        return pack(self.registers[0])

    def second_accumulator(self) -> Value:
        return pack(self.registers[1])

    def load(self, d: Matrix) -> Value:
        tile, warp = self.tile, self.tile.warp
        if self.slot and d.binding in tile.staging:
            return tile.staging.read(d.binding, *self.slot)
        if d.binding in tile.held:
            return tile.held[d.binding].piece(self.block, self.column)
        return load_piece(warp.operands[d.binding], self.position, warp.lane)

    def store(self, output: Matrix, value: Value) -> None:
        tile, warp = self.tile, self.tile.warp
        if self.slot and output.binding in tile.staging:
            tile.staging.write(output.binding, *self.slot, value)
        else:
            own_rows = warp.operands[output.binding].above(tile.group_end)
            store_piece(own_rows, self.position, warp.lane, value)

    def reduce(self, terms: Matrix, value: Value) -> None:
        self.tile.warp.reductions[terms.binding].take(self.position, value, self.tile.group_end)
