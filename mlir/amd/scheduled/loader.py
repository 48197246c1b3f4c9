"""Brings a factor from global memory to LDS, one step of K at a time.

A thread's offsets never change. Each step has its own descriptor, which costs only scalar
instructions, and which reaches any part of a tensor of any size. It ends with the step's data, so
lines past the matrix's edge and steps past the end of K load zeros and touch no memory.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from epigemm.mlir.amd.scheduled.buffer import Buffer
from epigemm.mlir.amd.scheduled.lds import Layout
from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.memory import Pointer, is_known
from epigemm.mlir.dsl.values import Index, Value, as_value, maximum, minimum, pack, where
from epigemm.mlir.parts.quantization import Decoder
from epigemm.spec.limits import round_up
from epigemm.spec.tiling.amd import DWORD, LOAD_BYTES


class Part(NamedTuple):
    """A step's part of the tile's slice of K."""

    step: Index
    first: Value
    length: Value  # at most 0 for a step past the end
    is_last: bool  # it may be the last, which touches the factor's last dword
    may_be_short: bool  # it may have something, but less than the depth


class Loader:
    """`source` is the factor as [lines, K], and `lds` its place in the first buffer.

    Steps are numbered in the order in which they are taken; see `ScheduledTiling.keeps_order`.
    Each is fetched or sent once, and in that order.
    """

    def __init__(self, layout: Layout, source: Decoder, lds: Pointer) -> None:
        self.layout, self.source, tile, factor = layout, source, layout.tile, layout.factor
        self._tile, self._tiling, self._factor, self._lds = tile, tile.tiling, factor, lds
        self._matrix, self._size = source.codes, source.codes.base.element_bytes
        self._lines = tile.existing[layout.axis] * factor.lines_per_column
        self._line_step, self._k_step = map(as_value, self._matrix.matrix.strides[1:])
        self._load_bytes = factor.matrix.dtype.bytes_for(layout.chunk_elements)
        lines, self._ks = map(list, zip(*self._sources(), strict=True))
        self.loads = len(lines)  # the values that a fetch returns
        self.ahead: list[Value] = []  # loads in flight that the next fetch needs
        self._prepare(lines)

    def _sources(self) -> Iterator[tuple[Value, Value]]:
        """Beside narrower codes, the planes take turns to hold a chunk. See `CodeLoader`."""
        planes, chunk = self._factor.planes, self.layout.chunk_elements
        for plane in range(planes):
            for line, k in self.layout.sources():
                yield line, (k // chunk * planes + plane) * chunk + k % chunk if planes > 1 else k

    def _prepare(self, lines: list[Value]) -> None:
        tile = self._tile
        first_line = tile.corner[self.layout.axis].to("i64") * self._factor.lines_per_column
        self._start = self._matrix.pointer(tile.batch, *self._stored(first_line, tile.first_k))
        self._offsets = list(map(self._bytes_to, lines, self._ks))

    def fetch_first(self) -> list[Value]:
        """Starts the loads of step 0, whose results must go through `trim_first`."""
        self._first, offsets = self._access(part := self._part(0))
        if self._tiling.needs_trimming(self._factor):
            _ = self._first.endings  # so that they are in flight with the rest
        return [*(self._first.load(x, self._load_bytes) for x in offsets), *self._extras(part)]

    def trim_first(self, loaded: Sequence[Value]) -> list[Value]:
        if not self._tiling.needs_trimming(self._factor) or self._tiling.keeps_order:
            return list(loaded)
        return self._trimmed(loaded, self._first, self._part(0).length)

    def fetch(self, step: Index) -> list[Value]:
        """Starts the loads of a later step, into registers."""
        buffer, offsets = self._access(part := self._part(step))
        return [*(buffer.load(x, self._load_bytes) for x in offsets), *self._extras(part)]

    def stash(self, step: Index, loaded: Sequence[Value]) -> None:
        """Writes what was fetched to LDS."""
        if self._tiling.trims_every_step(self._factor):
            part = self._part(step)
            loaded = self._trimmed(loaded, self._buffer(part), part.length)
        count, each = len(self._offsets), self.layout.loads
        chunks = self._chunks(step, loaded[:count], loaded[count:])
        for plane in range(self._factor.planes):
            self.layout.write(self._in_lds(step, plane), chunks[plane * each : (plane + 1) * each])

    def send(self, step: Index) -> None:
        """Starts the loads of a later step, straight into LDS."""
        buffer, offsets = self._access(self._part(step))
        for load, offset in enumerate(offsets):
            buffer.load_to_lds(offset, self.layout.block(self._in_lds(step), load))

    def read(self, step: Index, fragment: int, half: int) -> list[Value]:
        """This lane's part of a fragment, in runs of four dwords."""
        planes = range(self._factor.planes)
        return [self.layout.read(self._in_lds(step, x), fragment, half) for x in planes]

    def _extras(self, part: Part) -> list[Value]:
        """Starts any loads that a step needs beside its elements."""
        return []

    def _chunks(
        self, step: Index, loaded: Sequence[Value], extras: Sequence[Value]
    ) -> Sequence[Value]:
        """The 16 bytes that go to LDS for each load."""
        return loaded

    def _in_lds(self, step: Index, plane: int = 0) -> Pointer:
        """Direct loads fill two buffers in turn."""
        if self._tiling.loads_directly:
            return self._lds + step % 2 * self._tiling.buffer_bytes
        return self._lds + plane * self._factor.plane_bytes

    def _part(self, step: Index) -> Part:
        """A step that is a kernel's value is taken not to be step 0, unless K keeps its order."""
        tile, depth, is_ragged = self._tile, self._tiling.depth, not self._tiling.has_whole_steps
        if self._tiling.keeps_order:
            first = as_value(step) * depth
            return Part(step, first, minimum(tile.length - first, depth), True, is_ragged)
        if is_known(step, 0):
            first = as_value(maximum(tile.steps, 1) - 1) * depth
            return Part(step, first, tile.length - first, True, is_ragged)
        count = where(as_value(step) < tile.steps, depth, 0)
        return Part(step, as_value(step - 1) * depth, count, False, False)

    def _count(self, step: Index) -> Value:
        """How much of K any step has."""
        return where(as_value(step) == 0, self._part(0).length, self._part(step).length)

    def _access(self, part: Part) -> tuple[Buffer, list[Value]]:
        """The descriptor and the offsets of a step's loads."""
        return self._buffer(part), self._offsets

    def _buffer(self, part: Part) -> Buffer:
        """Before the last step it ends on a whole dword, which the next row of K has room for."""
        lines, matrix = self._lines, self._factor.matrix
        if not (part.is_last or matrix.is_k_major):
            lines = round_up(lines, matrix.dtype.count_in(DWORD))
        size = self._bytes_to(lines - 1, part.length - 1) + self._size
        start = self._start + self._stored(0, part.first.to("i64"))[1] * self._k_step
        # A narrower load leaves part of its cache line for the next step.
        is_streamed = self._tiling.is_decode and self._load_bytes == LOAD_BYTES
        return Buffer(start, where(part.length > 0, size, 0), is_streamed and self.layout.axis == 1)

    def _stored(self, line: Index, k: Index) -> tuple[Index, Index]:
        """An element's place in the array, where 4-bit codes lie two to a byte."""
        if self._factor.matrix.dtype.bits >= 8:
            return line, k
        return (line, k // 2) if self._factor.matrix.is_k_major else (line // 2, k)

    def _bytes_to(self, line: Index, k: Index) -> Value:
        line, k = self._stored(line, k)
        return (line * self._line_step + k * self._k_step) * self._size

    def _trimmed(self, loaded: Sequence[Value], buffer: Buffer, count: Value) -> list[Value]:
        """Restores the factor's last elements, and clears what follows K in a K-major line."""
        matrix, elements = self._factor.matrix, loaded[: len(self._offsets)]
        if not (matrix.is_k_major and self._tiling.has_slices_of(matrix.dtype.count_in(DWORD))):
            elements = list(map(buffer.mended, self._offsets, elements))
        if matrix.is_k_major:
            kept = (matrix.dtype.bytes_for(maximum(count - k, 0)) for k in self._ks)
            elements = list(map(_first_bytes, elements, kept))
        return [*elements, *loaded[len(elements) :]]


def each_step(
    loaders: Sequence[Loader], stop: Index, stride: int = 1, *, carry: list[Value]
) -> Iterator[Value]:
    """The main loop. Beside `carry` it takes along what the loaders have asked for ahead."""

    def joined() -> list[Value]:
        return [*carry, *(value for loader in loaders for value in loader.ahead)]

    def hand_out(values: Iterator[Value]) -> None:
        for own in (carry, *(loader.ahead for loader in loaders)):
            own[:] = islice(values, len(own))

    state = joined()
    for step in loop(0, stop, stride, carry=state):
        hand_out(iter(state))
        yield step
        state[:] = joined()
    hand_out(iter(state))


def _first_bytes(dwords: Value, count: Index) -> Value:
    """Clears all but this many bytes."""
    kept = (maximum(count - DWORD * dword, 0) for dword in range(dwords.lanes or 1))
    masks = [where(x >= DWORD, -1, (1 << 8 * minimum(x, DWORD - 1)) - 1) for x in kept]
    return dwords & (pack(masks) if dwords.lanes else masks[0])
