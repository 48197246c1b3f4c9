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

# The bits of a lane's number that tell it from the lanes of other rows, and of other columns.
_LANE_BITS = (1, 2, 4, 8), (16, 32)


class WaveReduction:
    """Takes a wave's pieces row by row. Each pair of values is for the rows and the columns."""

    def __init__(self, tile: Tile, terms: BoundMatrix) -> None:
        self._tile, self._terms = tile, terms
        problem = tile.tiling.problem
        math = HardwareMath if problem.real_type is F32 else Math
        self._reducing = Reducing(problem, terms.matrix, math)
        block = tile.tiling.reduced_blocks[terms.matrix.binding]
        self._block = tile.tiling.orientation.pair(*block)
        self._totals: dict[int, list[State]] = {}  # by strip, if the columns are kept

    def take(
        self, start: tuple[Value, Value], strip: int, ends: Sequence[bool], run: Value
    ) -> None:
        """`ends` says whether the piece is in the wave's last fragment, and in its last strip."""
        reducing, (row, column) = self._reducing, start
        states = [self._state((row, column + i), term) for i, term in enumerate(run.elements())]
        if self._block[1] > 1:
            states, strip = [reducing.gather(states)], 0
        if earlier := self._totals.pop(strip, None):
            states = list(map(reducing.combine, earlier, states))
        if not all(is_end for is_end, size in zip(ends, self._block, strict=True) if size > 1):
            self._totals[strip] = states
            return
        bits = [x for axis in (0, 1) if self._block[axis] > 1 for x in _LANE_BITS[axis]]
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
