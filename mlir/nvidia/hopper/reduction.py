"""Reduces a warp's part of a tile in its registers, so that only a few terms reach memory."""

from epigemm.mlir.dsl.memory import BoundMatrix
from epigemm.mlir.dsl.values import Index, Value, as_value, where
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.hopper.staging import PAIR_OFFSETS, PIECE_COLUMNS, Position
from epigemm.mlir.parts.reduction import COMBINE, folded, may_start_early
from epigemm.spec.dtypes import F32
from epigemm.spec.epilogue.reductions import IDENTITIES
from epigemm.spec.tiling.hopper import WARP_ROWS, HopperTiling

_ACROSS_LANES, _DOWN_LANES = (1, 2), (4, 8, 16)  # the bits of a lane that give its column, and row


def reduced_blocks(tiling: HopperTiling) -> dict[int, tuple[int, int]]:
    """The rows and columns that become one term, for each reduction that starts here."""
    problem, (down, across) = tiling.problem, tuple("nm" if tiling.is_transposed else "mn")
    has_terms = tiling.slices.count == 1 and problem.real_type is F32  # a shuffle moves 32 bits
    return {
        index: (WARP_ROWS if down in x.letters else 1, tiling.columns if across in x.letters else 1)
        for index, x in problem.reductions.items()
        if has_terms and may_start_early(problem, tiling.config)
    }


class WarpReduction:
    """Takes the pieces of one tile, from left to right in each block of rows."""

    def __init__(
        self, tiling: HopperTiling, index: int, terms: BoundMatrix, m: Index, lane: Value
    ) -> None:
        reduction, self._terms, self._lane = tiling.problem.reductions[index], terms, lane
        self._extents = (m, tiling.problem.n)[:: -1 if tiling.is_transposed else 1]
        self._block, self._pieces = reduced_blocks(tiling)[index], tiling.columns // PIECE_COLUMNS
        self._identity = IDENTITIES[reduction.op]
        self._combine = ptx.maximum if reduction.op == "max" else COMBINE[reduction.op]
        self._taken, self._row_totals = 0, list[Value]()

    def take(self, corner: Position, piece: Value) -> None:
        upper, lower = self._rows_of(corner, piece)
        if self._block[1] == 1:
            self._store_columns(corner, list(map(self._combine, upper, lower)))
            return
        rows = [upper + lower] if self._block[0] > 1 else [upper, lower]
        totals = [folded(row, self._combine) for row in rows]
        self._row_totals = list(map(self._combine, self._row_totals, totals)) or totals
        self._taken += 1
        if self._taken % self._pieces == 0:
            self._store_rows(corner, self._row_totals)
            self._row_totals = []

    def _rows_of(self, corner: Position, piece: Value) -> tuple[list[Value], list[Value]]:
        """This thread's two rows of four, with the identity for what is outside the result."""
        first = corner[1] + self._lane // 4, corner[2] + self._lane % 4 * 2
        rows: tuple[list[Value], list[Value]] = [], []
        offsets = [(down, across + x) for down, across in PAIR_OFFSETS for x in (0, 1)]
        for offset, value in zip(offsets, piece.elements(), strict=True):
            for start, step, extent, size in zip(
                first, offset, self._extents, self._block, strict=True
            ):
                if size > 1 and not (isinstance(extent, int) and extent % size == 0):
                    value = where(start + step < as_value(extent), value, self._identity)
            rows[offset[0] // 8].append(value)
        return rows

    def _store_rows(self, corner: Position, totals: list[Value]) -> None:
        bits = _ACROSS_LANES + _DOWN_LANES * (self._block[0] > 1)
        for number, total in enumerate(totals):
            for bit in bits:
                total = self._combine(total, ptx.from_lane(total, self._lane ^ bit))
            row = corner[1] + self._lane // 4 + 8 * number
            self._store(total, (corner[0], row, corner[2]), self._lane & sum(bits) == 0)

    def _store_columns(self, corner: Position, totals: list[Value]) -> None:
        """Two lanes each finish half of what they both hold, which takes 4 shuffles and not 12."""
        for bit in (16, 8):
            half, is_upper = len(totals) // 2, self._lane & bit != 0
            totals = [
                self._combine(
                    where(is_upper, y, x), ptx.from_lane(where(is_upper, x, y), self._lane ^ bit)
                )
                for x, y in zip(totals[:half], totals[half:], strict=True)
            ]
        total = self._combine(totals[0], ptx.from_lane(totals[0], self._lane ^ 4))
        column = corner[2] + self._lane % 4 * 2 + self._lane // 8 % 2 + self._lane // 16 * 8
        self._store(total, (corner[0], corner[1], column), self._lane & 4 == 0)

    def _store(self, total: Value, at: Position, is_chosen: Value) -> None:
        row, column = at[1] // self._block[0], at[2] // self._block[1]
        _, height, width = map(as_value, self._terms.matrix.shape)
        is_inside = is_chosen & (row < height) & (column < width)
        ptx.store_if(is_inside, self._terms.pointer(at[0], row, column), total)
