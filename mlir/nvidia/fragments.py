"""Operands of the epilogue that go straight between global memory and wgmma's register layout."""

from collections.abc import Iterator

from epigemm.mlir.dsl.control import when
from epigemm.mlir.dsl.memory import BoundMatrix, is_known
from epigemm.mlir.dsl.values import Value, as_value, minimum, pack
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.hopper.staging import PAIR_OFFSETS, Position
from epigemm.spec.tiling.hopper import WGMMA_ROWS, HopperTiling


def _clamped_load(d: BoundMatrix, at: Position, count: int = 1) -> Value:
    """Reads outside the matrix are moved inside it. Their results are never stored."""
    (member, row, column), (_, height, width) = at, map(as_value, d.matrix.shape)
    inside = (member, minimum(row, height - 1), minimum(column, width - count))
    return d.load(*inside, lanes=count if count > 1 else None)


class HeldVector:
    """A broadcast D. It is read before the main loop, and held in a few registers through it."""

    def __init__(self, d: BoundMatrix, tiling: HopperTiling, corner: Position, lane: Value) -> None:
        member, top, left = corner
        self._lane, self._runs_across = lane, not is_known(d.matrix.strides[2], 0)
        if self._runs_across:  # spread over the warp, an element of every 32 to each lane
            places = [(top, left + lane + column) for column in range(0, tiling.columns, 32)]
        else:
            rows = [
                block * WGMMA_ROWS + down for block in range(tiling.row_blocks) for down in (0, 8)
            ]
            places = [(top + lane // 4 + row, left) for row in rows]
        self._held = [_clamped_load(d, (member, *place)) for place in places]

    @staticmethod
    def suits(d: BoundMatrix) -> bool:
        return d.matrix.dtype.size <= 4 and any(is_known(step, 0) for step in d.matrix.strides[1:])

    def piece(self, block: int, column: int) -> Value:
        if not self._runs_across:
            return pack(
                [self._held[2 * block + down // 8] for down, _ in PAIR_OFFSETS for _ in (0, 1)]
            )
        held, first = self._held[column // 32], self._lane % 4 * 2 + column % 32
        got = {across: ptx.from_lane(held, first + across) for across in (0, 1, 8, 9)}
        return pack([got[across + element] for _, across in PAIR_OFFSETS for element in (0, 1)])


def _accesses(bound: BoundMatrix, corner: Position, lane: Value) -> Iterator[tuple[Position, int]]:
    """This thread's part of a piece, as pairs where those are aligned and whole, else singly."""
    member, row, column = corner[0], corner[1] + lane // 4, corner[2] + lane % 4 * 2
    width = bound.matrix.shape[2]
    in_pairs = isinstance(width, int) and width % 2 == 0 and bound.has_aligned_vectors(2)
    for down, across in PAIR_OFFSETS:
        for element in range(1 if in_pairs else 2):
            yield (member, row + down, column + (across + element)), 2 if in_pairs else 1


def load_piece(d: BoundMatrix, corner: Position, lane: Value) -> Value:
    loads = [_clamped_load(d, at, count) for at, count in _accesses(d, corner, lane)]
    return pack([element for load in loads for element in load.elements()])


def store_piece(output: BoundMatrix, corner: Position, lane: Value, piece: Value) -> None:
    _, height, width = map(as_value, output.matrix.shape)
    elements = iter(piece.elements())
    for at, count in _accesses(output, corner, lane):
        value = pack([next(elements) for _ in range(count)]) if count > 1 else next(elements)
        with when((at[1] < height) & (at[2] < width)):
            output.store(value, *at)
