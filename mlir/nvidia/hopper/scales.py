"""Each step's tables of scales. The assistants fill them, and the consumers read them."""

from collections.abc import Iterator
from typing import NamedTuple

from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.memory import SHARED, Pointer, Position
from epigemm.mlir.dsl.values import Index, Value, as_value, where
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.codes import as_pair
from epigemm.mlir.nvidia.hopper.block import ThreadBlock
from epigemm.mlir.parts.quantization import Decoder, times
from epigemm.spec.dtypes import F32
from epigemm.spec.limits import ceil_div
from epigemm.spec.tiling.hopper import ASSISTING_THREADS
from epigemm.spec.tiling.hopper_feeds import Feed, Table


class _Entry(NamedTuple):
    at: Position  # of an element that has this scale
    address: Value
    is_wanted: Value
    k_left: Value  # Past K the entry is 0. The sums are zeros there, and a scale may be infinite.


class TableFill:
    """A thread's part in filling a feed's tables for the steps from `corner` on.

    A line's scales lie side by side along K, so those of several steps cost one request to L2.
    """

    def __init__(
        self, block: ThreadBlock, feed: Feed, corner: Position, step: Value, steps_left: Value
    ) -> None:
        assert feed.table
        self._block, self._table, self._corner = block, feed.table, corner
        self._ring, self._step, self._steps_left = block.ring, step, steps_left
        self._decoder = Decoder(block.frame, block.matrices[feed.binding])
        self._width = feed.table.shape[1] * block.tiling.steps_per_fill
        self._count = feed.table.shape[0] * self._width

    def copy(self) -> None:
        """Scales that need no conversion go straight to the tables."""
        table, decoder, thread = self._table, self._decoder, self._block.frame.thread() - 32
        assert decoder.parts
        scales, rows = decoder.parts.scales, ASSISTING_THREADS // self._width
        own = self._entry(row := thread // self._width, thread % self._width)
        first = scales.pointer(*decoder.block_of(*own.at)).address()
        lines_left = where(own.k_left > 0, as_value(decoder.matrix.shape[1]) - own.at[1], 0)
        self._ring.fill(self._ring.at(self._step))
        with when(own.is_wanted):
            for down in range(0, table.shape[0], rows):
                place = ptx.Place(own.address, 4 * down * table.pitch)
                source = ptx.Place(ptx.moved(first, scales.matrix.strides[1], 4 * down))
                with when(down + rows <= table.shape[0] or row + down < table.shape[0]):
                    ptx.copy_async(place, source, 4, (lines_left, down * table.lines))

    def convert(self) -> None:
        """Its first loads start before the tables are free."""
        table, decoder, tiling = self._table, self._decoder, self._block.tiling
        whole = decoder.tensor_scale(self._corner[0]) if table.dtype is F32 else None
        in_flight = min(self._block.producer_registers // 6, 12) // (1 + table.has_zeros)
        for entries in self._batches(in_flight):
            loaded = [(decoder.scale_at(*x.at), decoder.zero_at(*x.at)) for x in entries]
            self._ring.fill(self._ring.at(self._step))
            for entry, (scale, zero) in zip(entries, loaded, strict=True):
                scale = where(entry.k_left > 0, times(scale, whole), 0)
                word = scale.bitcast("i32") if table.dtype is F32 else as_pair(scale, table.dtype)
                place = Pointer.at(entry.address, "i32", SHARED)
                with when(entry.is_wanted):
                    place.store(word)
                    if zero is not None:
                        (place + table.plane_bytes // 4).store(as_pair(-zero, tiling.types[0]))

    def _batches(self, most: int) -> Iterator[list[_Entry]]:
        """A loop in the kernel, over equal batches of at most so many of this thread's entries."""
        rounds, thread = ceil_div(self._count, ASSISTING_THREADS), self._block.frame.thread() - 32
        size, width = ceil_div(rounds, ceil_div(rounds, most)), self._width
        for first in loop(0, ptx.opaque(rounds), size):
            numbers = [(first + x) * ASSISTING_THREADS for x in range(size)]
            if ASSISTING_THREADS % width == 0:  # each thread keeps to one column
                yield [self._entry(thread // width + x // width, thread % width) for x in numbers]
            else:
                yield [self._entry((thread + x) // width, (thread + x) % width) for x in numbers]

    def _entry(self, row: Value, column: Value) -> _Entry:
        """The columns run on through the steps."""
        table, (batch, line, k) = self._table, self._corner
        later, own = column // table.shape[1], column % table.shape[1]
        tables, k = self._ring.tables(self._ring.at(self._step + later)), k + column * table.depth
        return _Entry(
            at=(batch, line + row * table.lines, k),
            address=tables + table.offset + 4 * (row * table.pitch + own),
            is_wanted=(row < table.shape[0]) & (later < self._steps_left),
            k_left=as_value(self._decoder.matrix.shape[2]) - k,
        )


class Entries:
    """Reads a step's table. Each entry is loaded only once.

    A line and a k are each given as a number, to which this thread's own `line` and `k` are added.
    """

    def __init__(self, table: Table, tables: Value, line: Value, k: Index = 0) -> None:
        self._table, self._line, self.has_zeros = table, line, table.has_zeros
        self._start = tables + table.offset + (4 * k if table.depth == 1 else 0)
        self._loaded: dict[tuple[int, int, int], Value] = {}

    @staticmethod
    def key(table: Table, line: int, k: int) -> tuple[int, int]:
        """The first line and k that are sure to have the same entry, in every thread."""
        line = line if table.lines == 1 else line - line % 8
        return 0 if table.shape[0] == 1 else line, k - k % table.depth

    def scale(self, line: int, k: int) -> Value:
        entry = self._entry(line, k, 0)
        return entry.bitcast("f32") if self._table.dtype is F32 else entry

    def minus_zero(self, line: int, k: int) -> Value:
        return self._entry(line, k, self._table.plane_bytes)

    def _entry(self, line: int, k: int, plane: int) -> Value:
        table, (line, k) = self._table, self.key(self._table, line, k)
        if (key := (line, k, plane)) not in self._loaded:
            whole, rest = divmod(line, table.lines)  # the first stays a constant offset
            row = (self._line + rest) // table.lines if table.shape[0] > 1 else 0
            offset = 4 * (whole * table.pitch + k // table.depth) + plane
            address = self._start + row * (4 * table.pitch) + offset
            self._loaded[key] = Pointer.at(address, "i32", SHARED).load()
        return self._loaded[key]
