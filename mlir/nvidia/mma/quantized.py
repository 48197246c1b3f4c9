"""The products of quantised factors: narrow weights beside 16-bit floats, or two 8-bit factors."""

from collections.abc import Iterator

from epigemm.mlir.dsl.memory import SHARED, Pointer
from epigemm.mlir.dsl.values import Value, constant, fma
from epigemm.mlir.nvidia import codes, ptx
from epigemm.mlir.nvidia.fragments import first_column, first_row
from epigemm.mlir.nvidia.mma import scales
from epigemm.mlir.nvidia.mma.loader import panel_of
from epigemm.mlir.nvidia.mma.products import TensorCores, serpentine
from epigemm.spec.dtypes import F32
from epigemm.spec.tiling.mma import PIECE, Feed, MmaTiling
from epigemm.spec.tiling.nvidia import WIDE_BYTES

# An integer of up to 22 bits that is added to the bits of this f32 is added to its value too.
_CARRIER, _CARRIER_BITS = 1.5 * 2**23, 0x4B40_0000


class NarrowWeights(TensorCores):
    """Each lane loads the codes of its own fragment, two at a time, and widens and scales them."""

    def __init__(self, tiling: MmaTiling, warp: tuple[Value, Value], lane: Value) -> None:
        super().__init__(tiling, warp, lane)
        self._entries: dict[tuple[Feed, int], tuple[Value, Value | None]] = {}  # of this run of K

    def _load(self, feed: Feed, stage: Value, first: Value, lines: int, k: int) -> Iterator[Value]:
        if not (feed.codes and (table := feed.table)):
            yield from super()._load(feed, stage, first, lines, k)
            return
        tiling, panel, size = self._tiling, panel_of(self._tiling, feed), feed.codes.bytes_for
        own = first + first_row(self._lane), self._lane % 4 * size(2)
        for line in range(0, lines, 8) if k % table.depth == 0 else ():
            place = scales.entry(table, stage, own[0], line, k)
            [scale] = ptx.load_shared(place, "f32" if table.dtype is F32 else "i32")
            place = place._replace(offset=place.offset + table.plane_bytes)
            zero = ptx.load_shared(place, "i32")[0] if table.has_zeros else None
            self._entries[feed, line] = scale, zero
        for piece in range(0, lines, PIECE):
            for line, further in self._registers(feed):
                within = size(k + further) % WIDE_BYTES  # which the swizzle does not move
                distance = piece + line, size(k + further) - within
                base, offset = panel.place(stage + feed.offset, own, distance)
                pair = (Pointer.at(base, "i8", SHARED) + (offset + within)).cast(f"i{8 * size(2)}")
                word, entry = pair.load().zero_extended("i32"), self._entries[feed, piece + line]
                yield codes.weights(word, feed.codes, *entry, tiling.types[0], tiling.target)


class BlockScaled(TensorCores):
    """The codes of a run of K are multiplied as they are, and their sums are scaled in f32.

    The fragments are those of each instruction of the run, and then the scales of the lane's rows
    and of its columns.
    """

    def __init__(self, tiling: MmaTiling, warp: tuple[Value, Value], lane: Value) -> None:
        super().__init__(tiling, warp, lane)
        self.depth = min(feed.table.depth for feed in tiling.feeds if feed.table)
        self._ks = range(0, self.depth, tiling.config.instruction[2])

    def zeros(self) -> list[Value]:
        count = 2 * self._down + 4 * self._across
        return super().zeros() * len(self._ks) + [constant(0, "f32")] * count

    def load(self, stage: Value, k: int) -> list[Value]:
        fragments = []
        for further in self._ks:
            fragments += super().load(stage, k + further)
        for feed, first, lines in self._parts():
            assert feed.table
            own = first + (first_column if feed.side else first_row)(self._lane)
            for line in (x + y for x in range(0, lines, 8) for y in range(1 + feed.side)):
                fragments += ptx.load_shared(scales.entry(feed.table, stage, own, line, k), "f32")
        return fragments

    def multiply(self, acc: list[Value], fragments: list[Value]) -> None:
        size, is_integer = len(super().zeros()), self._tiling.types[0].is_integer
        end = size * len(self._ks)
        operands = [x for i in range(0, end, size) for x in self._operands(fragments[i : i + size])]
        of_rows, of_columns = fragments[end:][: 2 * self._down], fragments[end + 2 * self._down :]
        for row, column in serpentine(self._down, 2 * self._across):
            sums = [constant(_CARRIER_BITS) if is_integer else constant(0, "f32")] * 4
            for a, b in operands:
                sums = self._mma(sums, a[row], b[column])
            for i, total in enumerate(sums):
                total = total.bitcast("f32") - _CARRIER if is_integer else total
                own, scale = (row * 2 * self._across + column) * 4 + i, of_rows[2 * row + i // 2]
                acc[own] = fma(total * scale, of_columns[2 * column + i % 2], acc[own])
