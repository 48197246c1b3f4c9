"""Takes a warp's accumulators through the epilogue, one row of pieces at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from epigemm.mlir.dsl.memory import Position
from epigemm.mlir.dsl.values import Value, as_value, pack
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.fragments import HeldVector, by_product, load_piece, store_piece
from epigemm.mlir.nvidia.mma.staging import Staging
from epigemm.mlir.nvidia.reduction import WarpReduction
from epigemm.mlir.parts.epilogue import EpilogueDriver, Piece
from epigemm.mlir.parts.tile_order import TilePosition
from epigemm.spec.signature import Matrix
from epigemm.spec.tiling.mma import PIECE, MmaTiling

_MOST_HELD_VECTORS = 3
_REGISTERS_FOR_DS = 64


class WarpEpilogue:
    """An operand is staged in shared memory if it can be, held in registers if it is broadcast, and
    otherwise read or written in global memory.

    `memory` is the warp's own, and `warp` its place in the tile's grid of warps.
    """

    def __init__(
        self, frame: Frame, tiling: MmaTiling, at: TilePosition, warp: tuple[Value, Value],
        lane: Value, memory: Value,
    ) -> None:  # fmt: skip
        self._tiling, self.lane = tiling, lane
        self._driver = EpilogueDriver(frame, tiling, tiling.orientation, **ptx.ARITHMETIC)
        self.operands = self._driver.bind()
        self._corner = (
            as_value(at.output_batch(tiling, frame.extents)),
            at.top + warp[0] * tiling.warp_rows,
            at.left + warp[1] * tiling.warp_width,
        )
        self.group_end = as_value(at.bottom) if tiling.problem.groups else None
        self.staging = Staging(tiling, self.operands, memory, self._corner, at.bottom, lane)
        self.held: dict[int, HeldVector] = {}
        self.reductions = {
            binding: WarpReduction(frame, tiling, self.operands[binding], lane)
            for binding in tiling.reduced_blocks
        }

    def hold_vectors(self) -> None:
        tiling, ds = self._tiling, [self.operands[d.binding] for d in self._driver.ds]
        tops = range(0, tiling.warp_rows, PIECE)
        for d in [d for d in ds if HeldVector.suits(d)][:_MOST_HELD_VECTORS]:
            self.held[d.matrix.binding] = HeldVector(
                d, self._corner, tops, tiling.warp_width, self.lane
            )

    def store(self, acc: Sequence[Value]) -> None:
        tiling, across = self._tiling, self._tiling.warp_columns // PIECE
        pieces = [acc[i : i + 8] for i in range(0, len(acc), 8)]
        registers = sum(8 * max(d.dtype.bits // 32, 1) for d in self._driver.ds)  # for a piece
        at_once = 2 if 2 * registers <= _REGISTERS_FOR_DS else 1
        for band in range(tiling.warp_rows // PIECE):
            row = by_product(pieces[band * across : (band + 1) * across], tiling.problem, self.lane)
            fragments = (_Fragment(self, band, i * PIECE, x) for i, x in enumerate(row))
            self.staging.begin(band)
            while some := list(islice(fragments, at_once)):
                self._driver.run(some)
            self.staging.end(band)

    def position(self, band: int, column: int) -> Position:
        batch, top, left = self._corner
        return batch, top + band * PIECE, left + column


@dataclass
class _Fragment(Piece):
    """A lane's eight elements of the piece at `column` of one of the warp's rows of pieces."""

    warp: WarpEpilogue
    band: int
    column: int
    registers: Sequence[Sequence[Value]]  # of each product

    @property
    def position(self) -> Position:
        return self.warp.position(self.band, self.column)

    def accumulator(self) -> Value:
        return pack(self.registers[0])

    def second_accumulator(self) -> Value:
        return pack(self.registers[1])

    def load(self, d: Matrix) -> Value:
        warp = self.warp
        if d.binding in warp.staging:
            return warp.staging.read(d.binding, self.band, self.column)
        if d.binding in warp.held:
            return warp.held[d.binding].piece(self.band, self.column)
        return load_piece(warp.operands[d.binding], self.position, warp.lane)

    def store(self, output: Matrix, value: Value) -> None:
        warp = self.warp
        if output.binding in warp.staging:
            warp.staging.write(output.binding, self.band, self.column, value)
        else:
            own_rows = warp.operands[output.binding].above(warp.group_end)
            store_piece(own_rows, self.position, warp.lane, value)

    def reduce(self, terms: Matrix, value: Value) -> None:
        self.warp.reductions[terms.binding].take(self.position, value, self.warp.group_end)
