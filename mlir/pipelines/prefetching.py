"""Software prefetch for the CPU: a block is fetched a little at a time, under other work."""

from iree.compiler.dialects import llvm

from epigemm.mlir.memory import BoundMatrix, is_known
from epigemm.mlir.values import Index, Value
from epigemm.spec.limits import ceil_div

CACHE_LINE = 64

_MOST_AT_ONCE = 32  # more would only wait for the first ones
_STREAM_LEAD_BYTES = 1024
_READ, _KEEP_IN_L2, _DATA = 0, 2, 1


def prefetch_part(
    source: BoundMatrix,
    corner: tuple[Index, Index, Index],
    shape: tuple[int, int],
    step: Value,
    steps: int,
) -> None:
    """One of `steps` parts of the block at `corner`. Addresses outside the matrix do no harm."""
    (batch, row, column), (rows, columns) = corner, shape
    if any(is_known(stride, 0) for stride in source.matrix.strides[1:]):
        return  # a vector stays in the cache by itself
    if source.matrix.layout == "C":
        source, row, column, rows, columns = source.transposed(), column, row, columns, rows
    per_line = CACHE_LINE // source.matrix.dtype.size
    lines_per_row = ceil_div(columns, per_line) + 1  # a row rarely starts on a line
    count = ceil_div(rows * lines_per_row, steps)
    for offset in range(min(count, _MOST_AT_ONCE)):
        line = step.to("i32") * count + offset
        at = (batch, row + line // lines_per_row, column + line % lines_per_row * per_line)
        llvm.intr_prefetch(source.pointer(*at).ir, _READ, _KEEP_IN_L2, _DATA)


def prefetch_ahead(
    source: BoundMatrix, corner: tuple[Index, Index, Index], shape: tuple[int, int], done: Value
) -> None:
    """A little past column `done` in each row of a block, running on into the block below it."""
    (batch, row, column), (rows, columns) = corner, shape
    ahead = done + _STREAM_LEAD_BYTES // source.matrix.dtype.size
    first = source.pointer(batch, row + ahead // columns * rows, column + ahead % columns)
    for line in range(rows):
        address = first + line * source.matrix.strides[1]
        llvm.intr_prefetch(address.ir, _READ, _KEEP_IN_L2, _DATA)
