"""Reduces a wave's part of a tile in its registers, so that only a few states reach memory."""

from collections.abc import Sequence

from epigemm.mlir.amd.intrinsics import HardwareMath, from_lane
from epigemm.mlir.amd.scheduled.tile import Tile
from epigemm.mlir.dsl.control import when
from epigemm.mlir.dsl.memory import BoundMatrix
from epigemm.mlir.dsl.values import Value, where
from epigemm.mlir.numerics.elementary import Math
from epigemm.mlir.parts.reduction_state import Reducing
from epigemm.spec.dtypes import F32
from epigemm.spec.epilogue.reductions import State

_ROW_BITS = 1, 2, 4, 8  # of a lane's number, that tell it from the lanes of other rows


class WaveReduction:
    """Takes a wave's pieces row by row. Each pair of values is for the rows and the columns.

    Where the order is fixed, a block's terms are combined as a balanced tree, with no hardware
    function. The `linalg` form does the same, and may serve other values of M.
    """

    def __init__(self, tile: Tile, terms: BoundMatrix, column_bits: Sequence[int]) -> None:
        self._tile, self._terms, self._column_bits = tile, terms, column_bits
        tiling, binding = tile.tiling, terms.matrix.binding
        self._is_fixed = binding in tiling.fixed_orders
        is_fast = tiling.problem.real_type is F32 and not self._is_fixed
        self._reducing = Reducing(tiling.problem, terms.matrix, HardwareMath if is_fast else Math)
        self._block = tiling.orientation.pair(*tiling.reduced_blocks[binding])
        self._totals: dict[int, list[State]] = {}  # by strip, if the columns are kept

    def take(
        self, start: tuple[Value, Value], strip: int, ends: Sequence[bool], run: Value
    ) -> None:
        """`ends` says whether the piece is in the wave's last fragment, and in its last strip."""
        reducing, (row, column) = self._reducing, start
        states = [self._state((row, column + i), term) for i, term in enumerate(run.elements())]
        lanes_across = self._block[1] // len(states)
        if self._block[1] > 1:
            states, strip = [(reducing.tree if self._is_fixed else reducing.gather)(states)], 0
        if earlier := self._totals.pop(strip, None):
            states = list(map(reducing.combine, earlier, states))
        is_whole = all(x for x, size in zip(ends, self._block, strict=True) if size > 1)
        if not (is_whole or self._is_fixed):
            self._totals[strip] = states
            return
        bits = [*_ROW_BITS * (self._block[0] > 1), *self._column_bits[: lanes_across // 2]]
        lane, count = self._tile.lane, len(states)
        total = reducing.across_threads(states, lane, bits, from_lane)
        halving = bits[: count.bit_length() - 1]  # these chose which column's total the lane has
        ahead = sum(where(lane & bit != 0, count >> n, 0) for n, bit in enumerate(halving, 1))
        self._store(total, (row, column + ahead), sum(bits) - sum(halving))

    def _state(self, at: tuple[Value, Value], term: Value) -> State:
        """The state of one term, which is empty outside the result."""
        tile, reducing = self._tile, self._reducing
        m, n = tile.tiling.orientation.pair(tile.corner[0] + at[0], tile.corner[1] + at[1])
        state = reducing.start(term, reducing.index(tile.frame.extents, tile.batch, m, n))
        for place, extent, size in zip(at, tile.existing, self._block, strict=True):
            if size > 1 and isinstance(extent, Value):
                state = reducing.masked(state, place < extent)
        return state

    def _store(self, total: State, at: tuple[Value, Value], equal_lanes: int) -> None:
        """The lanes whose numbers differ only in the bits of `equal_lanes` have the same total."""
        tile = self._tile
        row, column = (x // size for x, size in zip(at, self._block, strict=True))
        (height, width), (rows, columns) = self._block, tile.existing
        is_inside = (row * height < rows) & (column * width < columns)
        top, left = (x // size for x, size in zip(tile.corner, self._block, strict=True))
        with when(is_inside & (tile.lane & equal_lanes == 0)):
            self._reducing.store(self._terms, (tile.batch, top + row, left + column), total)
