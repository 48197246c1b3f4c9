"""Software prefetch for the CPU: a block is fetched a little at a time, under other work."""

from dataclasses import dataclass

from iree.compiler.dialects import llvm

from epigemm.mlir.memory import BoundMatrix, is_known
from epigemm.mlir.values import Index, Value
from epigemm.spec.limits import ceil_div

CACHE_LINE = 64

_READ, _KEEP_IN_L2, _DATA = 0, 2, 1


@dataclass(frozen=True)
class Prefetcher:
    """Covers `shape` elements from `corner` on, in `steps` calls. Addresses outside do no harm."""

    source: BoundMatrix
    corner: tuple[Index, Index, Index]
    shape: tuple[int, int]
    steps: int

    def step(self, number: Value) -> None:
        source, (batch, row, column), (rows, columns) = self.source, self.corner, self.shape
        if any(is_known(stride, 0) for stride in source.matrix.strides[1:]):
            return  # a vector stays in the cache by itself
        if source.matrix.layout == "C":
            source, row, column, rows, columns = source.transposed(), column, row, columns, rows
        per_line = CACHE_LINE // source.matrix.dtype.size
        lines_per_row = ceil_div(columns, per_line) + 1  # a row rarely starts on a line
        count = ceil_div(rows * lines_per_row, self.steps)
        for offset in range(count):
            line = number.to("i32") * count + offset
            at = (batch, row + line // lines_per_row, column + line % lines_per_row * per_line)
            llvm.intr_prefetch(source.pointer(*at).ir, _READ, _KEEP_IN_L2, _DATA)
