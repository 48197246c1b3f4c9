"""Software prefetch for the CPU: a block is fetched a little at a time, under other work.

Addresses outside a matrix do no harm.
"""

from collections.abc import Sequence
from typing import NamedTuple

from iree.compiler.dialects import llvm

from epigemm.mlir.dsl.memory import BoundMatrix, Pointer, Position, is_known
from epigemm.mlir.dsl.values import Index, Value, minimum
from epigemm.spec.limits import ceil_div

CACHE_LINE = 64
L1, L2 = 3, 2  # as LLVM numbers them

_MOST_AT_ONCE = 32  # more would only wait for the first ones
_STREAM_LEAD_BYTES = 1024
_READ, _DATA = 0, 1

Shape = tuple[int, int]


def prefetch(pointer: Pointer, cache: int) -> None:
    llvm.intr_prefetch(pointer.ir, _READ, cache, _DATA)


class Walk(NamedTuple):
    """The cache lines to fetch at each step. They move evenly, so a step costs one addition."""

    start: Pointer
    pace: Index = 0
    offsets: Sequence[Index] = ()

    def fetch(self, step: Value) -> None:
        for offset in self.offsets:
            prefetch(self.start + step * self.pace + offset, L2)


def walk(
    source: BoundMatrix, corner: Position, shape: Shape, part: Value, parts: int, steps: int
) -> Walk:
    """Plans a walk of `steps` steps over one of `parts` bands of the block at `corner`."""
    (batch, row, column), (rows, columns) = corner, shape
    if any(is_known(stride, 0) for stride in source.matrix.strides[1:]):
        return Walk(source.base)  # a vector stays in the cache by itself
    if source.matrix.layout == "C":
        source, row, column, rows, columns = source.transposed(), column, row, columns, rows
    stride, per_line = source.matrix.strides[1], source.matrix.dtype.count_in(CACHE_LINE)
    band, length = ceil_div(rows, parts), columns + per_line  # a row rarely starts on a line
    pieces = max(parts // rows, 1)  # of each row, if there are parts to spare
    length = ceil_div(length, pieces)
    row = row + minimum(part // pieces * band, rows - band)
    start = source.pointer(batch, row, column + part % pieces * length)
    if band > ceil_div(length, per_line):  # down the band, in whole rows
        band = ceil_div(band, steps)
        pace = band * stride
    else:
        pace = length = ceil_div(length, steps)
    places = [(down, along) for down in range(band) for along in range(0, length, per_line)]
    return Walk(start, pace, [down * stride + along for down, along in places[:_MOST_AT_ONCE]])


def prefetch_ahead(
    source: BoundMatrix, corner: Position, shape: Shape, done: Value, piece: Shape
) -> None:
    """Fetches a piece a little past column `done` of a block, running on into the block below."""
    (batch, row, column), (rows, columns), dtype = corner, shape, source.matrix.dtype
    ahead = done + dtype.count_in(_STREAM_LEAD_BYTES)
    first = source.pointer(batch, row + ahead // columns * rows, column + ahead % columns)
    for down in range(piece[0]):
        for along in range(0, piece[1], dtype.count_in(CACHE_LINE)):
            prefetch(first + (down * source.matrix.strides[1] + along), L2)
