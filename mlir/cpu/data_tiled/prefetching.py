"""Software prefetch for the CPU: a block is fetched a little at a time, under other work.

Addresses outside a matrix do no harm.
"""

from collections.abc import Sequence
from typing import NamedTuple

from iree.compiler.dialects import llvm

from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.memory import BoundMatrix, Pointer, Position, is_known
from epigemm.mlir.dsl.values import Index, Value, maximum, minimum, where
from epigemm.spec.limits import ceil_div

CACHE_LINE = 64
L1, L2 = 3, 2  # as LLVM numbers them

_MOST_AT_ONCE = 32  # more would only wait for the first ones
_SHORT_ROW_LINES = 3
_STREAM_LEAD_BYTES = 1024
_READ, _DATA = 0, 1

Shape = tuple[Index, Index]


def prefetch(pointer: Pointer, cache: int) -> None:
    llvm.intr_prefetch(pointer.ir, _READ, cache, _DATA)


class Walk(NamedTuple):
    """The cache lines to fetch at each step. They move evenly, so a step costs one addition."""

    start: Pointer
    pace: Index = 0
    rows: Index = 0
    stride: Index = 0
    offsets: Sequence[int] = ()  # within each row

    def fetch(self, step: Index) -> None:
        for row in range(self.rows) if isinstance(self.rows, int) else loop(0, self.rows):
            for offset in self.offsets:
                prefetch(self.start + step * self.pace + row * self.stride + offset, L2)


def walk(
    source: BoundMatrix, corner: Position, shape: Shape, part: Value, parts: Index, steps: Index
) -> Walk:
    """Plans a walk of `steps` steps over one of `parts` bands of the block at `corner`."""
    (batch, row, column), (rows, columns) = corner, shape
    if any(is_known(stride, 0) for stride in source.matrix.strides[1:]):
        return Walk(source.base)  # a vector stays in the cache by itself
    if source.matrix.layout == "C":
        source, row, column, rows, columns = source.transposed(), column, row, columns, rows
    stride, per_line = source.matrix.strides[1], source.matrix.dtype.count_in(CACHE_LINE)
    band, length = ceil_div(rows, parts), columns + per_line  # a row rarely starts on a line
    is_short = isinstance(length, int) and length <= _SHORT_ROW_LINES * per_line
    pieces = 1 if is_short else maximum(parts // rows, 1)  # of each row, with parts to spare
    length = ceil_div(length, pieces)
    row = row + minimum(part // pieces * band, rows - band)
    start = source.pointer(batch, row, column + part % pieces * length)
    is_known_tall = isinstance(band, int) and isinstance(length, int) and band * per_line > length
    if is_short or is_known_tall:  # down the band, in whole rows
        band = ceil_div(band, steps)
        pace = band * stride
    else:
        pace = length = ceil_div(length, steps)
    offsets = range(0, length, per_line)[:_MOST_AT_ONCE] if isinstance(length, int) else [0]
    return Walk(start, pace, minimum(band, _MOST_AT_ONCE // len(offsets)), stride, offsets)


def prefetch_ahead(
    source: BoundMatrix, corner: Position, shape: Shape, done: Value, piece: tuple[Index, int]
) -> None:
    """Fetches a piece a little past column `done` of a block, running on into the block below."""
    (batch, row, column), (rows, columns), dtype = corner, shape, source.matrix.dtype
    lead, stride = dtype.count_in(_STREAM_LEAD_BYTES), source.matrix.strides[1]
    # The divisions do not depend on `done`, so they stay out of the caller's loop.
    first = source.pointer(batch, row + lead // columns * rows, column + lead % columns)
    first += where(done < columns - lead % columns, done, done + (rows * stride - columns))
    Walk(first, 0, piece[0], stride, range(0, piece[1], dtype.count_in(CACHE_LINE))).fetch(0)
