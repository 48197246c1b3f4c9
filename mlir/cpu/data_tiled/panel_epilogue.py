"""The CPU pipeline's epilogue. It takes a tile's sums a row at a time, while they are in L1."""

from dataclasses import dataclass

from epigemm.mlir.cpu.data_tiled.packing import vectors_in
from epigemm.mlir.dsl.control import when
from epigemm.mlir.dsl.memory import Pointer, Position
from epigemm.mlir.dsl.values import Value, multiple_of
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.parts.epilogue import EpilogueDriver, RowPiece
from epigemm.mlir.parts.reduction_state import Reducing
from epigemm.spec.signature import Matrix
from epigemm.spec.tiling.cpu import CpuTiling


class PanelEpilogue:
    def __init__(self, frame: Frame, tiling: CpuTiling) -> None:
        self.tile, self._lanes = tiling.config.tile, tiling.multiplier.lanes
        _, self._width = tiling.orientation.pair(frame.extents.m, frame.extents.n)
        self._driver = EpilogueDriver(frame, tiling, tiling.orientation)
        self.operands = self._driver.bind()
        self.reductions = {
            x.binding: Reducing(frame.problem, x)
            for x in self._driver.outputs
            if x.binding in tiling.reduced_blocks
        }
        self.whole_operands = [x for i, x in self.operands.items() if i not in self.reductions]
        # The reductions along a row keep their states in registers, one after another in a list.
        self.states: dict[int, slice] = {}
        end = 0
        for binding, reducing in self.reductions.items():
            if tiling.orientation.axes[1] in reducing.letters:
                self.states[binding] = slice(end, end := end + reducing.width)

    def store_row(self, sums: Pointer, start: Position, width: Value) -> None:
        (batch, row, left), lanes = start, self._lanes
        totals = [x for binding in self.states for x in self.reductions[binding].identity(lanes)]
        for column, mask in vectors_in(width, lanes, multiple_of(self._width), totals):
            acc, at = (sums + column).load(lanes), (batch, row, left + column)
            self._driver.run([_Vector(self.operands, at, lanes, mask, acc, self, totals)])
        for binding, own in self.states.items():
            reducing, each_lane = self.reductions[binding], (x.elements() for x in totals[own])
            total = reducing.tree(list(zip(*each_lane, strict=True)))
            reducing.store(self.operands[binding], (batch, row, left // self.tile[1]), total)


@dataclass
class _Vector(RowPiece):
    acc: Value
    epilogue: PanelEpilogue
    totals: list[Value]

    def accumulator(self) -> Value:
        return self.acc

    def reduce(self, terms: Matrix, value: Value) -> None:
        reducing = self.epilogue.reductions[terms.binding]
        state = reducing.start(value)
        if own := self.epilogue.states.get(terms.binding):
            state = state if self.mask is None else reducing.masked(state, self.mask)
            self.totals[own] = reducing.combine(tuple(self.totals[own]), state)
            return
        # Down the columns, the tile's running states are kept where they will be left.
        (batch, row, column), states = self.position, self.operands[terms.binding]
        height, total = self.epilogue.tile[0], list(state)
        place = (batch, row // height, column)
        with when(row % height != 0, carry=total):
            above = reducing.load(states, place, lanes=self.lanes, mask=self.mask)
            total[:] = reducing.combine(above, state)
        reducing.store(states, place, tuple(total), self.mask)
