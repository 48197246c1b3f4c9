"""The CPU pipeline's epilogue. It takes a tile's sums a row at a time, while they are in L1."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from epigemm.mlir.cpu.data_tiled.packing import vectors_in
from epigemm.mlir.dsl.control import when
from epigemm.mlir.dsl.memory import Position
from epigemm.mlir.dsl.values import Value, multiple_of
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.parts.epilogue import EpilogueDriver, RowPiece
from epigemm.mlir.parts.reduction_state import Reducing, RunningStates
from epigemm.spec.signature import Matrix
from epigemm.spec.tiling.cpu import CpuTiling


class PanelEpilogue:
    def __init__(self, frame: Frame, tiling: CpuTiling) -> None:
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
        across = self.orientation.axes[1]
        self._along_rows = {i: x for i, x in self.reductions.items() if across in x.letters}

    def store_row(
        self, read: Callable[[Value], Sequence[Value]], start: Position, width: Value
    ) -> None:
        """`read` gives the accumulators at a column. A row's reductions stay in registers."""
        (batch, row, left), lanes = start, self._lanes
        totals = RunningStates(self._along_rows, lanes)
        for column, mask in vectors_in(width, lanes, self._granule, totals.carry):
            sums, at = read(column), (batch, row, left + column)
            self._driver.run([_Vector(self.operands, at, lanes, mask, sums, self, totals)])
        for binding, reducing in self._along_rows.items():
            total = reducing.across_lanes(totals[binding])
            reducing.store(self.operands[binding], (batch, row, left // self.tile[1]), total)


@dataclass
class _Vector(RowPiece):
    sums: Sequence[Value]
    epilogue: PanelEpilogue
    totals: RunningStates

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
        # Down the columns, the tile's running states are kept where they will be left.
        (batch, row, column), states = self.position, self.operands[terms.binding]
        height, total = self.epilogue.tile[0], list(state)
        place = (batch, row // height, column)
        with when(row % height != 0, carry=total):
            above = reducing.load(states, place, lanes=self.lanes, mask=self.mask)
            total[:] = reducing.combine(above, state)
        reducing.store(states, place, tuple(total), self.mask)
