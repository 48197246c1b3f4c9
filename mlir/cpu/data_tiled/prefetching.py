"""Software prefetch for the CPU: a block is fetched a little at a time, under other work.

Addresses outside a matrix do no harm.
"""

from collections.abc import Callable

from iree.compiler.dialects import llvm

from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.memory import BoundMatrix, Pointer, Position
from epigemm.mlir.dsl.values import Index, Value, constant, minimum, where
from epigemm.spec.limits import ceil_div
from epigemm.spec.tiling.cpu_orders import CACHE_LINE

L1, L2 = 3, 2  # as LLVM numbers them
L1_LEAD_BYTES = 384  # how far ahead of its loads a loop fetches a stream

_MOST_AT_ONCE = 32  # more would only wait for the first ones
_FRACTION_BITS = 32
_STREAM_LEAD_BYTES = 1024
_READ, _DATA = 0, 1

Shape = tuple[Index, Index]
Prefetcher = Callable[[Value], None]  # it is called with the number of each step


def prefetch(pointer: Pointer, cache: int) -> None:
    llvm.intr_prefetch(pointer.ir, _READ, cache, _DATA)


def prefetch_stream(pointer: Pointer) -> None:
    """Fetches what a loop that reads straight on from here will soon need."""
    prefetch(pointer.cast("i8") + L1_LEAD_BYTES, L1)


class Walk:
    """Fetches one of `parts` bands of the block at `corner`, within `steps` steps of other work.

    It takes a cache line of each row in turn, since memory serves several streams faster than one.
    """

    def __init__(
        self, source: BoundMatrix, corner: Position, shape: Shape, steps: Value,
        part: Index = 0, parts: Index = 1,
    ) -> None:  # fmt: skip
        matrix, (rows, columns) = source.matrix, shape
        if matrix.layout == "C":
            matrix, rows, columns = matrix.transposed(), columns, rows
        band, self._stride = ceil_div(rows, parts), matrix.strides[1]
        self._start = source.pointer(*corner) + minimum(part * band, rows - band) * self._stride
        per_line = matrix.dtype.count_in(CACHE_LINE)
        self._lines = band * (ceil_div(columns, per_line) + 1)  # a row rarely starts on a line
        self._at_once = minimum(ceil_div(self._lines, steps), _MOST_AT_ONCE)
        self._to_next_column = per_line - band * self._stride
        # Dividing each line's number by `band` would take too long, so it is multiplied instead.
        self._reciprocal = ceil_div(constant(1 << _FRACTION_BITS, "i64"), band)

    def fetch(self, step: Value) -> None:
        first = step * self._at_once
        for line in loop(first, minimum(first + self._at_once, self._lines)):
            self._fetch_line(line)

    def _fetch_line(self, line: Value) -> None:
        column = line * self._reciprocal >> _FRACTION_BITS
        prefetch(self._start + (line * self._stride + column * self._to_next_column), L2)


class RepeatingWalk(Walk):
    """Spreads its lines over all the steps, so it fetches a line again if steps are to spare.

    A CPU may drop a prefetch. That matters most to the epilogue, which has no multiplications to
    hide a miss under.
    """

    def __init__(self, source: BoundMatrix, corner: Position, shape: Shape, steps: Value) -> None:
        super().__init__(source, corner, shape, steps)
        one = constant(1 << _FRACTION_BITS, "i64")
        self._pace = minimum(ceil_div(one * self._lines, steps), one * _MOST_AT_ONCE)

    def fetch(self, step: Value) -> None:
        first = step * self._pace >> _FRACTION_BITS
        self._fetch_line(first)  # most walks have only this one, and skip the loop
        for more in loop(1, self._at_once):
            self._fetch_line(first + more)


def prefetch_ahead(
    source: BoundMatrix, corner: Position, shape: Shape, done: Value, piece: tuple[Index, int]
) -> None:
    """Fetches a piece a little past column `done` of a block, running on into the block below."""
    (batch, row, column), (rows, columns), dtype = corner, shape, source.matrix.dtype
    lead, stride = dtype.count_in(_STREAM_LEAD_BYTES), source.matrix.strides[1]
    # The divisions do not depend on `done`, so they stay out of the caller's loop.
    first = source.pointer(batch, row + lead // columns * rows, column + lead % columns)
    first += where(done < columns - lead % columns, done, done + (rows * stride - columns))
    prefetch_piece(source, first, piece)


def prefetch_piece(source: BoundMatrix, first: Pointer, piece: tuple[Index, int]) -> None:
    """Fetches a few short rows of a row-major matrix at once."""
    (rows, columns), matrix = piece, source.matrix
    for down in range(rows) if isinstance(rows, int) else loop(0, rows):
        for along in range(0, columns, matrix.dtype.count_in(CACHE_LINE)):
            prefetch(first + (down * matrix.strides[1] + along), L2)
