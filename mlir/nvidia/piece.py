"""How a lane's part of a piece reaches the epilogue's operands.

An operand is staged in shared memory if it can be, held in registers if it is broadcast, and
otherwise read or written in global memory.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from epigemm.mlir.dsl.memory import BoundMatrix, Position
from epigemm.mlir.dsl.values import Value, pack
from epigemm.mlir.nvidia.fragments import HeldVector, load_piece, store_piece
from epigemm.mlir.nvidia.reduction import WarpReduction
from epigemm.mlir.parts.epilogue import Piece
from epigemm.spec.signature import Matrix

_MOST_HELD_VECTORS = 3


class Slots(Protocol):
    """A warp's shared memory for Ds and outputs. Each `operand` is a binding."""

    def __contains__(self, operand: int) -> bool: ...

    def read(self, operand: int, slot: int, column: int, /) -> Value: ...

    def write(self, operand: int, slot: int, column: int, piece: Value, /) -> None: ...


class WarpSides:
    """The Ds and the outputs of a warp's part of a tile, which starts at `corner`.

    A *band* is a row of pieces, and `tops` has the first row of each.
    """

    def __init__(
        self, operands: Mapping[int, BoundMatrix], reductions: Mapping[int, WarpReduction],
        slots: Slots, corner: Position, tops: Sequence[int], group_end: Value | None, lane: Value,
    ) -> None:  # fmt: skip
        self.operands, self.reductions, self.slots = operands, reductions, slots
        self._corner, self._tops, self.group_end, self.lane = corner, tops, group_end, lane
        self.held: dict[int, HeldVector] = {}

    def hold_vectors(self, ds: Iterable[Matrix], columns: int) -> None:
        bound = (self.operands[d.binding] for d in ds)
        for d in [d for d in bound if HeldVector.suits(d)][:_MOST_HELD_VECTORS]:
            held = HeldVector(d, self._corner, self._tops, columns, self.lane)
            self.held[d.matrix.binding] = held

    def position(self, band: int, column: int) -> Position:
        batch, top, left = self._corner
        return batch, top + self._tops[band], left + column


@dataclass
class Fragment(Piece):
    """A lane's eight elements of the piece at `column` of a band."""

    sides: WarpSides
    band: int
    column: int
    registers: Sequence[Sequence[Value]]  # of each product
    slot: tuple[int, int] | None  # its slot and its column there, if it is in one

    @property
    def position(self) -> Position:
        return self.sides.position(self.band, self.column)

    def accumulator(self) -> Value:
        return pack(self.registers[0])

    def second_accumulator(self) -> Value:
        return pack(self.registers[1])

    def load(self, d: Matrix) -> Value:
        sides = self.sides
        if self.slot and d.binding in sides.slots:
            return sides.slots.read(d.binding, *self.slot)
        if d.binding in sides.held:
            return sides.held[d.binding].piece(self.band, self.column)
        return load_piece(sides.operands[d.binding], self.position, sides.lane)

    def store(self, output: Matrix, value: Value) -> None:
        sides = self.sides
        if self.slot and output.binding in sides.slots:
            sides.slots.write(output.binding, *self.slot, value)
        else:
            own_rows = sides.operands[output.binding].above(sides.group_end)
            store_piece(own_rows, self.position, sides.lane, value)

    def reduce(self, terms: Matrix, value: Value) -> None:
        self.sides.reductions[terms.binding].take(self.position, value, self.sides.group_end)
