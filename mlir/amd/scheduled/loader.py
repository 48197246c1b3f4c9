"""Brings a factor from global memory to LDS, one step of K at a time.

A thread's offsets never change. Each step has its own descriptor, which costs only scalar
instructions, and which reaches any part of a tensor of any size. It ends with the step's data, so
lines past the matrix's edge and steps past the end of K load zeros and touch no memory.
"""

from collections.abc import Sequence

from epigemm.mlir.amd.scheduled.buffer import Buffer
from epigemm.mlir.amd.scheduled.lds import Layout
from epigemm.mlir.dsl.memory import BoundMatrix, Pointer
from epigemm.mlir.dsl.values import Index, Value, as_value, maximum, minimum, pack, where
from epigemm.spec.limits import round_up
from epigemm.spec.tiling.amd import DWORD


class Loader:
    """`matrix` is the factor as [lines, K], and `lds` its place in the first buffer.

    Steps are numbered in the order in which they are taken; see `ScheduledTiling.keeps_order`.
    """

    def __init__(self, layout: Layout, matrix: BoundMatrix, lds: Pointer) -> None:
        self.layout, tile, factor, axis = layout, layout.tile, layout.factor, layout.axis
        self._tile, self._tiling, self._factor, self._lds = tile, tile.tiling, factor, lds
        first_line = tile.corner[axis].to("i64") * factor.lines_per_column
        self._start = matrix.pointer(tile.batch, first_line, tile.first_k)
        self._lines = tile.existing[axis] * factor.lines_per_column
        self._line_step, self._k_step = map(as_value, matrix.matrix.strides[1:])
        self._is_read_once = self._tiling.is_decode and axis == 1
        sources = list(self.layout.sources())
        self._ks = [k for _, k in sources]
        self._offsets = [self._bytes_to(line, k) for line, k in sources]

    def fetch_first(self) -> list[Value]:
        """Starts the loads of step 0, whose results must go through `trim_first`."""
        self._first = self._buffer(*self._part(None), is_exact=True)
        if self._tiling.needs_trimming(self._factor):
            _ = self._first.endings  # so that they are in flight with the rest
        return list(map(self._first.load, self._offsets))

    def trim_first(self, loaded: Sequence[Value]) -> list[Value]:
        if not self._tiling.needs_trimming(self._factor) or self._tiling.keeps_order:
            return list(loaded)
        return self._trimmed(loaded, self._first, self._part(None)[1])

    def fetch(self, step: Index) -> list[Value]:
        """Starts the loads of a later step, into registers."""
        buffer = self._buffer(*self._part(step), is_exact=self._tiling.keeps_order)
        return list(map(buffer.load, self._offsets))

    def stash(self, step: Index, loaded: Sequence[Value]) -> None:
        """Writes what was fetched to LDS."""
        if self._tiling.trims_every_step(self._factor):
            first, count = self._part(step)
            loaded = self._trimmed(loaded, self._buffer(first, count, is_exact=True), count)
        self.layout.write(self._in_lds(step), loaded)

    def send(self, step: Index) -> None:
        """Starts the loads of a later step, straight into LDS."""
        buffer = self._buffer(*self._part(step), is_exact=self._tiling.keeps_order)
        for load, offset in enumerate(self._offsets):
            buffer.load_to_lds(offset, self.layout.block(self._in_lds(step), load))

    def read(self, step: Index, fragment: int, half: int) -> Value:
        return self.layout.read(self._in_lds(step), fragment, half)

    def _in_lds(self, step: Index) -> Pointer:
        """Direct loads fill two buffers in turn."""
        tiling = self._tiling
        return self._lds + step % 2 * tiling.buffer_bytes if tiling.loads_directly else self._lds

    def _part(self, step: Index | None) -> tuple[Value, Value]:
        """Where in the slice a step starts, and how much of K it has. None is step 0."""
        tile, depth = self._tile, self._tiling.depth
        if self._tiling.keeps_order:
            first = as_value(0 if step is None else step) * depth
            return first, minimum(tile.length - first, depth)
        if step is None:
            first = as_value(maximum(tile.steps, 1) - 1) * depth
            return first, tile.length - first
        return as_value(step - 1) * depth, where(as_value(step) < tile.steps, depth, 0)

    def _buffer(self, first: Value, count: Value, is_exact: bool) -> Buffer:
        """Unless it `is_exact`, it ends on a whole dword, which the next row of K has room for."""
        lines = self._lines
        if not (is_exact or self._factor.matrix.is_k_major):
            lines = round_up(lines, DWORD // self._factor.element_bytes)
        size = self._bytes_to(lines - 1, count - 1) + self._factor.element_bytes
        start = self._start + first.to("i64") * self._k_step
        return Buffer(start, where(count > 0, size, 0), self._is_read_once)

    def _bytes_to(self, line: Index, k: Value) -> Value:
        return (line * self._line_step + k * self._k_step) * self._factor.element_bytes

    def _trimmed(self, loaded: Sequence[Value], buffer: Buffer, count: Value) -> list[Value]:
        """Restores the factor's last elements, and clears what follows K in a K-major line."""
        factor, size = self._factor, self._factor.element_bytes
        ends_on_a_dword = factor.matrix.is_k_major and self._tiling.has_slices_of(DWORD // size)
        if not ends_on_a_dword:
            loaded = list(map(buffer.mended, self._offsets, loaded))
        if not factor.matrix.is_k_major:
            return list(loaded)
        return [x & _first_bytes((count - k) * size) for x, k in zip(loaded, self._ks, strict=True)]


def _first_bytes(count: Value) -> Value:
    """A mask of four dwords that keeps this many bytes."""
    kept = (maximum(count - DWORD * dword, 0) for dword in range(4))
    return pack([where(x >= DWORD, -1, (1 << 8 * minimum(x, DWORD - 1)) - 1) for x in kept])
