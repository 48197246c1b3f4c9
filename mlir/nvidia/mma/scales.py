"""A quantised feed's table in a stage, which has a word for each line and each run of K.

cp.async moves whole words, and a scale may be narrower. So a thread copies the word that has its
scale to that scale's entry, and converts it there once it has landed. Zero points follow in a
second table. A tile whose last word passes the end of its array uses plain loads instead.
"""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from operator import or_
from typing import NamedTuple

from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.memory import GLOBAL, SHARED, BoundMatrix, Pointer, Position
from epigemm.mlir.dsl.values import Index, Value, as_value, where
from epigemm.mlir.numerics.conversions import storage_type
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.codes import as_pair
from epigemm.mlir.parts.quantization import Decoder, code_value, scale_value, times
from epigemm.spec.dtypes import F32
from epigemm.spec.tiling.mma import MmaTiling, Table


def entry(table: Table, stage: Value, own: tuple[Value, Value], line: int, k: int) -> ptx.Place:
    """Where the scale of an element is. Its zero point is `table.plane_bytes` further on.

    `own` is the thread's own line and k, of which the second is a multiple of the table's depth.
    """
    distance = table.offset + 4 * (line * table.pitch + k // table.depth)
    return ptx.Place(stage + 4 * (own[0] * table.pitch + own[1] // table.depth), distance)


class _Entry(NamedTuple):
    part: BoundMatrix  # the scales or the zero points
    source: Value  # the address in that
    place: ptx.Place
    depth: Value  # what is left of K. Past it a scale is 0, as a real one might be infinite.
    is_own: Value | bool

    @property
    def landing(self) -> Value:
        """Where in its entry the stored value lands."""
        within = 0 if self.part.base.element_bytes == 4 else self.source.to("i32") & 3
        return self.place.base + self.place.offset + within


class TableFill:
    """One thread's entries of a feed's tables. The tile's slice of K starts at `corner`.

    A step starts at the `k`th element of that slice, of which `depth` is then left.
    """

    def __init__(
        self, tiling: MmaTiling, table: Table, decoder: Decoder, corner: Position, thread: Value
    ) -> None:
        self._tiling, self._table, self._decoder = tiling, table, decoder
        self._corner, self._thread, self._whole = corner, thread, decoder.tensor_scale(corner[0])
        assert decoder.parts
        self._parts = [x for x in (decoder.parts.scales, decoder.parts.zeros) if x]
        passes = [self._passes_end(x) for x in self._parts if x.base.element_bytes < 4]
        self._overhangs = reduce(or_, passes) if passes else None

    def copies(self, stage: Value, k: Value, depth: Index) -> list[Callable[[], None]]:
        def copy(x: _Entry) -> None:
            word = x.source if x.part.base.element_bytes == 4 else x.source & -4
            with when(x.is_own):
                ptx.copy_async(x.place, ptx.Place(word), 4, (x.depth, 0))

        depth = depth if self._overhangs is None else where(self._overhangs, 0, as_value(depth))
        return [partial(copy, x) for x in self._own_entries(stage, k, depth)]

    def _passes_end(self, part: BoundMatrix) -> Value:
        """Whether the word that has the tile's last entry reaches past the end of the array."""
        (batch, first_line, _), (_, lines, depth) = self._corner, self._decoder.matrix.shape
        own = self._decoder.block_of(batch, first_line + self._table.lines, depth)
        last = self._decoder.block_of(part.matrix.shape[0] - 1, lines, depth)
        end = part.pointer(*last).address() + part.base.element_bytes
        return (part.pointer(*own).address() | 3) >= end

    def convert(self, stage: Value, k: Value, depth: Index) -> None:
        table, parts = self._table, self._decoder.parts
        assert parts
        if self._overhangs is not None:
            self._load_plainly(where(self._overhangs, table.lines * table.runs, 0), stage, k, depth)
        for x in self._own_entries(stage, k, depth):
            dtype, address = x.part.matrix.dtype, x.place.base + x.place.offset
            if dtype is F32 and self._whole is None:
                continue
            with when(x.is_own):
                stored = Pointer.at(x.landing, storage_type(dtype), SHARED).load()
                if x.part is parts.zeros:
                    word = as_pair(-code_value(stored, dtype), self._tiling.types[0])
                else:
                    scale = where(x.depth > 0, times(scale_value(stored, dtype), self._whole), 0)
                    word = (
                        scale.bitcast("i32") if table.dtype is F32 else as_pair(scale, table.dtype)
                    )
                Pointer.at(address, "i32", SHARED).store(word)

    def _load_plainly(self, count: Value, stage: Value, k: Value, depth: Index) -> None:
        """It is a loop, so that the other tiles need only jump over it."""
        for number in loop(self._thread, count, self._tiling.threads):
            for x in self._entries(number, True, stage, k, depth):
                name = f"i{8 * x.part.base.element_bytes}"
                with when(x.depth > 0):
                    stored = Pointer.at(x.source, name, GLOBAL).load()
                    Pointer.at(x.landing, name, SHARED).store(stored)

    def _own_entries(self, stage: Value, k: Value, depth: Index) -> Iterator[_Entry]:
        count, threads = self._table.lines * self._table.runs, self._tiling.threads
        for first in range(0, count, threads):
            number = self._thread + first
            yield from self._entries(
                number, first + threads <= count or number < count, stage, k, depth
            )

    def _entries(
        self, number: Value, is_own: Value | bool, stage: Value, k: Value, depth: Index
    ) -> Iterator[_Entry]:
        """The scale with this number, and any zero point."""
        table, (batch, first_line, first_k) = self._table, self._corner
        line, own_k = number // table.runs, number % table.runs * table.depth
        at = self._decoder.block_of(batch, first_line + line, first_k + k + own_k)
        base, offset = entry(table, stage, (line, own_k), 0, 0)
        for plane, part in enumerate(self._parts):
            place = ptx.Place(base, offset + plane * table.plane_bytes)
            yield _Entry(part, part.pointer(*at).address(), place, depth - own_k, is_own)
