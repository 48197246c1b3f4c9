"""Takes a warp's accumulators through the epilogue, one row of pieces at a time."""

from collections.abc import Sequence
from itertools import islice

from epigemm.mlir.dsl.values import Value, as_value
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.fragments import by_product
from epigemm.mlir.nvidia.mma.staging import Staging
from epigemm.mlir.nvidia.piece import Fragment, WarpSides
from epigemm.mlir.nvidia.reduction import WarpReduction
from epigemm.mlir.parts.epilogue import EpilogueDriver
from epigemm.mlir.parts.tile_order import TilePosition
from epigemm.spec.tiling.mma import PIECE, MmaTiling

_REGISTERS_FOR_DS = 64


class WarpEpilogue:
    """`memory` is the warp's own, and `warp` its place in the tile's grid of warps."""

    def __init__(
        self, frame: Frame, tiling: MmaTiling, at: TilePosition, warp: tuple[Value, Value],
        lane: Value, memory: Value,
    ) -> None:  # fmt: skip
        self._tiling, self.lane = tiling, lane
        self._driver = EpilogueDriver(frame, tiling, tiling.orientation, **ptx.ARITHMETIC)
        operands = self._driver.bind()
        corner = (
            as_value(at.output_batch(tiling, frame.extents)),
            at.top + warp[0] * tiling.warp_rows,
            at.left + warp[1] * tiling.warp_width,
        )
        group_end = as_value(at.bottom) if tiling.problem.groups else None
        self.staging = Staging(tiling, operands, memory, corner, at.bottom, lane)
        reductions = {
            binding: WarpReduction(frame, tiling, operands[binding], lane)
            for binding in tiling.reduced_blocks
        }
        tops = range(0, tiling.warp_rows, PIECE)
        self._sides = WarpSides(operands, reductions, self.staging, corner, tops, group_end, lane)

    def hold_vectors(self) -> None:
        self._sides.hold_vectors(self._driver.ds, self._tiling.warp_width)

    def store(self, acc: Sequence[Value]) -> None:
        tiling, across = self._tiling, self._tiling.warp_columns // PIECE
        pieces = [acc[i : i + 8] for i in range(0, len(acc), 8)]
        registers = sum(8 * max(d.dtype.bits // 32, 1) for d in self._driver.ds)  # for a piece
        at_once = 2 if 2 * registers <= _REGISTERS_FOR_DS else 1
        for band in range(tiling.warp_rows // PIECE):
            row = by_product(pieces[band * across : (band + 1) * across], tiling.problem, self.lane)
            placed = zip(range(0, tiling.warp_width, PIECE), row, strict=True)
            fragments = (Fragment(self._sides, band, x, y, (band, x)) for x, y in placed)
            self.staging.begin(band)
            while some := list(islice(fragments, at_once)):
                self._driver.run(some)
            self.staging.end(band)
