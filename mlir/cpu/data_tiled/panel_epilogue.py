"""The CPU pipeline's epilogue. It takes a tile's sums a row at a time, while they are in L1."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from epigemm.mlir.cpu.data_tiled.packing import vectors_in
from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.memory import Pointer, Position
from epigemm.mlir.dsl.values import Index, Value, minimum, multiple_of
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.parts.epilogue import EpilogueDriver, RowPiece
from epigemm.mlir.parts.reduction_state import Reducing, RunningStates
from epigemm.spec.epilogue.reductions import State
from epigemm.spec.signature import Matrix
from epigemm.spec.tiling.cpu import FIXED_BLOCK, CpuTiling
from epigemm.spec.tiling.cpu_memory import state_words


class PanelEpilogue:
    def __init__(self, frame: Frame, tiling: CpuTiling, memory: Pointer) -> None:
        """`memory` has room for the states of the reductions with a fixed order."""
        self.tile, self._lanes = tiling.epilogue_tile, tiling.multiplier.lanes
        self.extents, self.orientation = frame.extents, tiling.epilogue_orientation
        _, width = self.orientation.pair(frame.extents.m, frame.extents.n)
        tile_granule = tiling.granules[0] if tiling.stores_columns else self._lanes
        self._granule = math.gcd(multiple_of(width), tile_granule)  # of any tile's width
        self._driver = EpilogueDriver(frame, tiling, self.orientation)
        self.operands = self._driver.bind()
        self.reductions = {
            x.binding: Reducing(frame.problem, x)
            for x in self._driver.outputs
            if x.binding in tiling.reduced_blocks
        }
        self.whole_operands = [x for i, x in self.operands.items() if i not in self.reductions]
        self.blocks = {x: self.orientation.pair(*y) for x, y in tiling.reduced_blocks.items()}
        across = self.orientation.axes[1]
        self._along_rows = {i: x for i, x in self.reductions.items() if across in x.letters}
        self._fixed = self._along_rows.keys() & tiling.fixed_orders
        real, words = frame.problem.real_type.mlir, state_words(tiling)
        self.lane_states = {
            x: _LaneStates(
                self.reductions[x], (memory + i * words).cast(real), self._lanes, self.tile[1]
            )
            for i, x in enumerate(tiling.fixed_orders)
            if x in self.reductions.keys() - self._fixed
        }

    def store_row(
        self, read: Callable[[Value], Sequence[Value]], start: Position, width: Value, number: Value
    ) -> None:
        """`read` gives the accumulators at a column, and `number` is the row's within its tile.

        A row's reductions stay in registers. Those with a fixed order start anew in each block.
        """
        (batch, row, left), lanes = start, self._lanes
        totals = RunningStates(self._along_rows, lanes)

        def store(bindings: Iterable[int], first: Index) -> None:
            for x in bindings:
                place = batch, row, (left + first) // self.blocks[x][1]
                total = self.reductions[x].across_lanes(totals.take(x))
                self.reductions[x].store(self.operands[x], place, total)

        for first in loop(0, width, FIXED_BLOCK, carry=totals.carry) if self._fixed else [0]:
            end = minimum(first + FIXED_BLOCK, width) if self._fixed else width
            for column, mask in vectors_in(end, lanes, self._granule, totals.carry, first):
                sums, at = read(column), (batch, row, left + column)
                self._driver.run(
                    [_Vector(self.operands, at, lanes, mask, sums, self, totals, number)]
                )
            store(self._fixed, first)
        store([x for x in self._along_rows if x not in self._fixed], 0)


class _LaneStates:
    """Gives a reduction down the columns the order that it would have along a row.

    Each place in a vector has a running state there. Here each has a row of them.
    """

    def __init__(self, reducing: Reducing, memory: Pointer, lanes: int, width: int) -> None:
        self._reducing, self._memory, self._lanes, self._width = reducing, memory, lanes, width

    def add(self, state: State, row: Value, column: Value) -> None:
        earlier = self._load(row % self._lanes, column, row % FIXED_BLOCK >= self._lanes)
        places = self._places(row % self._lanes, column)
        for value, place in zip(self._reducing.combine(earlier, state), places, strict=True):
            place.store(value)

    def total(self, row: Value, column: Value) -> State:
        """That of the block which ends with `row`."""
        lanes = range(self._lanes)
        return self._reducing.tree([self._load(x, column, row % FIXED_BLOCK >= x) for x in lanes])

    def _load(self, lane: Index, column: Value, has_terms: Value) -> State:
        state = tuple(x.load(self._lanes) for x in self._places(lane, column))
        return self._reducing.masked(state, has_terms)

    def _places(self, lane: Index, column: Value) -> list[Pointer]:
        planes = range(0, self._reducing.width * self._lanes, self._lanes)
        return [self._memory + ((x + lane) * self._width + column % self._width) for x in planes]


@dataclass
class _Vector(RowPiece):
    sums: Sequence[Value]
    epilogue: PanelEpilogue
    totals: RunningStates
    number: Value  # of its row, within the tile

    def accumulator(self) -> Value:
        return self.sums[0]

    def second_accumulator(self) -> Value:
        return self.sums[1]

    def reduce(self, terms: Matrix, value: Value) -> None:
        epilogue, reducing = self.epilogue, self.epilogue.reductions[terms.binding]
        state = reducing.start_run(epilogue.extents, value, self.position, epilogue.orientation)
        if terms.binding in self.totals.reductions:
            self.totals.add(terms.binding, state, self.mask)
            return
        (batch, row, column), states = self.position, self.operands[terms.binding]
        if own := epilogue.lane_states.get(terms.binding):
            own.add(state, row, column)
            with when(((row + 1) % FIXED_BLOCK == 0) | (row + 1 == epilogue.extents.n)):
                place = batch, row // FIXED_BLOCK, column
                reducing.store(states, place, own.total(row, column), self.mask)
            return
        # Down the columns, the tile's running states are kept where they will be left.
        place, total = (batch, (row - self.number) // epilogue.tile[0], column), list(state)
        with when(self.number != 0, carry=total):
            above = reducing.load(states, place, lanes=self.lanes, mask=self.mask)
            total[:] = reducing.combine(above, state)
        reducing.store(states, place, tuple(total), self.mask)
