"""From a consumer warp's accumulators, through the traced function, to the outputs."""

from collections.abc import Iterator, Sequence
from functools import partial

from epigemm.mlir.control import when
from epigemm.mlir.conversions import narrow
from epigemm.mlir.epilogue import EpilogueEmitter
from epigemm.mlir.memory import BoundMatrix, is_known
from epigemm.mlir.pipelines.hopper import ptx
from epigemm.mlir.pipelines.hopper.scheduler import Tile
from epigemm.mlir.pipelines.hopper.staging import PAIR_OFFSETS, PIECE_COLUMNS, Staging
from epigemm.mlir.values import Index, Value, as_value, minimum, pack
from epigemm.spec.dtypes import DType
from epigemm.spec.hopper_tiling import WGMMA_ROWS, HopperTiling

Position = tuple[Value, Value, Value]


class Epilogue:
    """Operands that `staging` does not hold are read and written by the threads themselves."""

    def __init__(
        self,
        tiling: HopperTiling,
        ds: Sequence[BoundMatrix],
        outputs: Sequence[BoundMatrix],
        staging: Staging,
        first_row: Value,
        lane: Value,
    ) -> None:
        self.tiling, self.staging, self._first_row, self._lane = tiling, staging, first_row, lane
        self._ds, self._outputs = dict(enumerate(ds, 2)), dict(enumerate(outputs, 2 + len(ds)))
        self._emit = EpilogueEmitter(tiling.problem, ptx.HardwareMath)

    def request_ds(self, tile: Tile) -> None:
        self.staging.request_first(partial(self._chunk_position, tile))

    def store(self, tile: Tile, acc: Sequence[Value], tiles_done: Index) -> None:
        staging, position = self.staging, partial(self._chunk_position, tile)
        pieces = iter(pack(acc[i : i + 8]) for i in range(0, len(acc), 8))
        columns = range(0, self.tiling.chunk_columns, PIECE_COLUMNS)
        for chunk in range(self.tiling.chunks):
            member, top, left = position(chunk)
            corners = {
                x: (member, top + self._lane // 4, left + self._lane % 4 * 2 + x) for x in columns
            }
            loaded = {
                (index, column): _load(d, corners[column])
                for index, d in self._ds.items()
                for column in columns
                if index not in staging
            }
            staging.begin(chunk, tiles_done)
            for column in columns:
                ds = [
                    staging.read(index, chunk, column)
                    if index in staging
                    else loaded[index, column]
                    for index in self._ds
                ]
                results = self._results(next(pieces), ds)
                for (index, output), result in zip(self._outputs.items(), results, strict=True):
                    if index in staging:
                        staging.write(index, chunk, column, result)
                    else:
                        _store(output, corners[column], result)
            staging.end(chunk, position)

    def _chunk_position(self, tile: Tile, chunk: int) -> Position:
        block, column = divmod(chunk * self.tiling.chunk_columns, self.tiling.columns)
        return tile.member, tile.top + self._first_row + block * WGMMA_ROWS, tile.left + column

    def _results(self, acc: Value, ds: Sequence[Value]) -> list[Value]:
        if self.tiling.slices.count > 1:
            return [acc]
        results = zip(self._emit.unrounded(acc, ds), self._outputs.values(), strict=True)
        return [_rounded(result, output.matrix.dtype) for result, output in results]


def _rounded(values: Value, dtype: DType) -> Value:
    has_instruction = values.type == "f32" and dtype.size <= 2 and not dtype.is_integer
    return ptx.round_pairs(values, dtype) if has_instruction else narrow(values, dtype)


def _accesses(bound: BoundMatrix, corner: Position) -> Iterator[tuple[Position, int]]:
    """This thread's part of a piece, as pairs where those are aligned and whole, else singly."""
    member, row, column = corner
    width = bound.matrix.shape[2]
    in_pairs = isinstance(width, int) and width % 2 == 0 and bound.has_aligned_vectors(2)
    for down, across in PAIR_OFFSETS:
        for element in range(1 if in_pairs else 2):
            yield (member, row + down, column + (across + element)), 2 if in_pairs else 1


def _load(d: BoundMatrix, corner: Position) -> Value:
    """Reads outside the matrix are moved inside it. Their results are never stored."""
    _, height, width = map(as_value, d.matrix.shape)
    elements = []
    for (member, row, column), count in _accesses(d, corner):
        at = (member, minimum(row, height - 1), minimum(column, width - count))
        elements += d.load(*at, lanes=count if count > 1 else None).elements()
    return pack(elements)


def _store(output: BoundMatrix, corner: Position, piece: Value) -> None:
    _, height, width = map(as_value, output.matrix.shape)
    elements = iter(piece.elements())
    for at, count in _accesses(output, corner):
        value = pack([next(elements) for _ in range(count)]) if count > 1 else next(elements)
        with when((at[1] < height) & (at[2] < width)):
            output.store(value, *at)
