"""From a consumer warp's accumulators, through the traced function, to the outputs."""

from collections.abc import Mapping, Sequence

from epigemm.mlir.dsl.memory import BoundMatrix
from epigemm.mlir.dsl.values import Index, Value, pack
from epigemm.mlir.numerics.conversions import narrow
from epigemm.mlir.numerics.emitter import EpilogueEmitter
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.fragments import HeldVector, load_piece, store_piece
from epigemm.mlir.nvidia.hopper.reduction import WarpReduction
from epigemm.mlir.nvidia.hopper.scheduler import Tile
from epigemm.mlir.nvidia.hopper.staging import PIECE_COLUMNS, Position, Staging
from epigemm.spec.dtypes import DType
from epigemm.spec.tiling.hopper import WGMMA_ROWS, HopperTiling

_MOST_HELD_VECTORS = 3


class TileEpilogue:
    """Made before the tile's main loop, so that the first Ds arrive during it.

    An operand is staged in shared memory if it can be, held in registers if it is broadcast, and
    otherwise read or written where it lies.
    """

    def __init__(
        self,
        tiling: HopperTiling,
        ds: Mapping[int, BoundMatrix],
        outputs: Mapping[int, BoundMatrix],
        staging: Staging,
        tile: Tile,
        first_row: Value,
        lane: Value,
    ) -> None:
        self.tiling, self._ds, self._outputs, self._staging = tiling, ds, outputs, staging
        self._corner, self._lane = (tile.member, tile.top + first_row, tile.left), lane
        self._bottom = tile.bottom
        vectors = [index for index, d in ds.items() if HeldVector.suits(d)][:_MOST_HELD_VECTORS]
        self._held = {i: HeldVector(ds[i], tiling, self._corner, lane) for i in vectors}
        staging.fetch_by_warp(self._position)

    def request_ds(self, prefetch_rest: bool) -> None:
        self._staging.request_by_tma(self._position, prefetch_rest)

    def store(
        self, acc: Sequence[Value], tiles_done: Index, reductions: Mapping[int, WarpReduction]
    ) -> None:
        pieces = iter(pack(acc[i : i + 8]) for i in range(0, len(acc), 8))
        columns = range(0, self.tiling.chunk_columns, PIECE_COLUMNS)
        for chunk in range(self.tiling.chunks):
            self._staging.begin(chunk, tiles_done)
            # The assembler keeps shared memory's reads and writes in order, so group them.
            sides = [[self._read(index, chunk, x) for index in self._ds] for x in columns]
            results = [self._results(next(pieces), ds) for ds in sides]
            for column, values in zip(columns, results, strict=True):
                for index, value in zip(self._outputs, values, strict=True):
                    if index in reductions:
                        reductions[index].take(self._position(chunk, column), value)
                    else:
                        self._write(index, chunk, column, value)
            self._staging.end(chunk, self._position, self._bottom)

    def _position(self, chunk: int, column: int = 0) -> Position:
        member, top, left = self._corner
        block, first = divmod(chunk * self.tiling.chunk_columns, self.tiling.columns)
        return member, top + block * WGMMA_ROWS, left + (first + column)

    def _read(self, index: int, chunk: int, column: int) -> Value:
        if index in self._staging:
            return self._staging.read(index, chunk, column)
        if index in self._held:
            within_tile = chunk * self.tiling.chunk_columns + column
            return self._held[index].piece(*divmod(within_tile, self.tiling.columns))
        return load_piece(self._ds[index], self._position(chunk, column), self._lane)

    def _write(self, index: int, chunk: int, column: int, piece: Value) -> None:
        if index in self._staging:
            self._staging.write(index, chunk, column, piece)
        else:
            output = self._outputs[index].above(self._bottom)
            store_piece(output, self._position(chunk, column), self._lane, piece)

    def _results(self, acc: Value, ds: Sequence[Value]) -> list[Value]:
        if self.tiling.slices.count > 1:
            return [acc]
        results = EpilogueEmitter(self.tiling.problem, ptx.HardwareMath).unrounded(acc, ds)
        pairs = zip(results, self._outputs.values(), strict=True)
        return [_rounded(result, output.matrix.dtype) for result, output in pairs]


def _rounded(values: Value, dtype: DType) -> Value:
    has_instruction = values.type == "f32" and dtype.size <= 2 and not dtype.is_integer
    return ptx.round_pairs(values, dtype) if has_instruction else narrow(values, dtype)
