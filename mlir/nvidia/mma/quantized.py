"""The products of quantised factors: narrow weights beside 16-bit floats, or two 8-bit factors."""

from collections.abc import Iterator
from itertools import product
from operator import mul

from epigemm.mlir.dsl.memory import SHARED, Pointer
from epigemm.mlir.dsl.values import Value, constant, fma
from epigemm.mlir.nvidia import codes, ptx
from epigemm.mlir.nvidia.fragments import first_column, first_row
from epigemm.mlir.nvidia.mma import scales
from epigemm.mlir.nvidia.mma.loader import Loader, panel_of
from epigemm.mlir.nvidia.mma.products import TensorCores, serpentine
from epigemm.mlir.nvidia.mma.teams import Warp
from epigemm.spec.dtypes import F32
from epigemm.spec.tiling.mma import PIECE, Feed, MmaTiling
from epigemm.spec.tiling.nvidia import WIDE_BYTES

# An integer of up to 22 bits that is added to the bits of this f32 is added to its value too.
_CARRIER, _CARRIER_BITS = 1.5 * 2**23, 0x4B40_0000


class NarrowWeights(TensorCores):
    """Each lane loads the codes of its own fragment, two at a time, and widens and scales them.

    Scales that do not vary along K have no table. They multiply the sums, once.
    """

    def __init__(self, tiling: MmaTiling, warp: Warp, lane: Value) -> None:
        super().__init__(tiling, warp, lane)
        self._entries: dict[tuple[Feed, int], list[Value | None]] = {}  # of this run of K
        self._held: list[Value] = []  # the scales of the lane's sums, if they have no table
        self._narrow = next(feed for feed in tiling.feeds if feed.codes)

    def hold_scales(self, loader: Loader) -> None:
        for feed, first, lines in self._parts():
            if feed.codes and not feed.table:
                own, distances = _lines_of_sums(feed, first, lines, self._lane)
                self._held += [loader.scale_of(feed, own + x) for x in distances]

    def finish(self, acc: list[Value]) -> list[Value]:
        return [*map(mul, acc, self._for_each_sum(self._held))] if self._held else acc

    def _for_each_sum(self, of_lines: list[Value]) -> Iterator[Value]:
        """Spreads the scales of the lane's rows, or of its columns, over its sums."""
        for row, column, i in product(range(self._down), range(2 * self._across), range(4)):
            yield of_lines[2 * column + i % 2 if self._narrow.side else 2 * row + i // 2]

    def _load(self, feed: Feed, stage: Value, first: Value, lines: int, k: int) -> Iterator[Value]:
        if not feed.codes:
            yield from super()._load(feed, stage, first, lines, k)
            return
        panel, size = panel_of(self._tiling, feed), feed.codes.bytes_for
        own = first + first_row(self._lane), size(self._first_k) + self._lane % 4 * size(2)
        self._read_table(feed, stage, own[0], lines, k)
        for piece in range(0, lines, PIECE):
            for line, further in self._registers(feed):
                within = size(k + further) % WIDE_BYTES  # which the swizzle does not move
                distance = piece + line, size(k + further) - within
                base, offset = panel.place(stage + feed.offset, own, distance)
                pair = (Pointer.at(base, "i8", SHARED) + (offset + within)).cast(f"i{8 * size(2)}")
                yield self._widened(feed, piece + line, pair.load().zero_extended("i32"))

    def _read_table(self, feed: Feed, stage: Value, own: Value, lines: int, k: int) -> None:
        if not (table := feed.table) or k % table.depth:
            return
        for line in range(0, lines, 8):
            place = scales.entry(table, stage, (own, self._first_k), line, k)
            name = "f32" if table.dtype is F32 else "i32"
            scale = None if table.scales_sums else ptx.load_shared(place, name)[0]
            place = place._replace(offset=place.offset + table.plane_bytes)
            zero = ptx.load_shared(place, "i32")[0] if table.has_zeros else None
            self._entries[feed, line] = [scale, zero]

    def _widened(self, feed: Feed, line: int, word: Value, number: int | None = None) -> Value:
        assert feed.codes
        tiling, (scale, zero) = self._tiling, self._entries.get((feed, line), [None, None])
        return codes.weights(word, feed.codes, scale, zero, tiling.types[0], tiling.target, number)


class WordsOfWeights(NarrowWeights):
    """Each lane loads eight consecutive elements of a line at once, for two instructions.

    That reorders K, but in the activations just as in the weights.
    """

    def __init__(self, tiling: MmaTiling, warp: Warp, lane: Value) -> None:
        super().__init__(tiling, warp, lane)
        self.depth *= 2

    def zeros(self) -> list[Value]:
        return super().zeros() * 2

    def load(self, stage: Value, k: int) -> list[Value]:
        parts = [(x[0], x[2], self._pairs(stage, k, *x)) for x in self._parts()]
        return [
            pairs[piece + line][2 * instruction + further // self._span]
            for instruction in (0, 1)
            for feed, lines, pairs in parts
            for piece in range(0, lines, PIECE)
            for line, further in self._registers(feed)
        ]

    def _pairs(
        self, stage: Value, k: int, feed: Feed, first: Value, lines: int
    ) -> dict[int, list[Value]]:
        """The lane's four pairs of each of its lines."""
        panel, count = panel_of(self._tiling, feed), (feed.codes or feed.dtype).bits // 4
        own = first + first_row(self._lane), (self._first_k + self._lane % 4 * 8) // feed.packing
        self._read_table(feed, stage, own[0], lines, k)
        has_nibbles, found = any(x.packing > 1 for x in self._tiling.feeds), {}
        for line in range(0, lines, 8):
            place = panel.place(stage + feed.offset, own, (line, k // feed.packing))
            words = ptx.load_shared(place, "i32", count)
            if feed.codes:
                words = [self._widened(feed, line, x, y) for x in words for y in range(4 // count)]
            found[line] = codes.as_nibbles_pair(words) if has_nibbles and not feed.codes else words
        return found

    def multiply(self, acc: list[Value], fragments: list[Value]) -> None:
        super().multiply(acc, fragments[: len(fragments) // 2])
        super().multiply(acc, fragments[len(fragments) // 2 :])


class ScaledRuns(WordsOfWeights):
    """The codes of a run of K are multiplied unscaled, and their sums are scaled in f32.

    Those sums follow the accumulators. The fragments that end a run are followed by its scales.
    """

    def sums(self) -> list[Value]:
        return super().sums() * 2

    def zeros(self) -> list[Value]:
        count = 4 * self._across if self._narrow.side else 2 * self._down
        return super().zeros() + [constant(0, "f32")] * count

    def load(self, stage: Value, k: int) -> list[Value]:
        fragments = super().load(stage, k)
        for feed, first, lines in self._parts():
            if feed.table and (k + self.depth) % feed.table.depth == 0:
                fragments += _scales_of_sums(
                    feed, stage, first, lines, self._lane, self._first_k, k
                )
        return fragments

    def multiply(self, acc: list[Value], fragments: list[Value]) -> None:
        half, end = len(acc) // 2, len(super().zeros())
        super().multiply(of_run := acc[half:], fragments[:end])
        if fragments[end:]:
            acc[:half] = map(fma, of_run, self._for_each_sum(fragments[end:]), acc[:half])
        acc[half:] = super().sums() if fragments[end:] else of_run

    def finish(self, acc: list[Value]) -> list[Value]:
        return acc[: len(acc) // 2]


def _scales_of_sums(
    feed: Feed, stage: Value, first: Value, lines: int, lane: Value, own_k: Value, k: int
) -> list[Value]:
    assert feed.table
    own, distances = _lines_of_sums(feed, first, lines, lane)
    places = (scales.entry(feed.table, stage, (own, own_k), line, k) for line in distances)
    return [ptx.load_shared(place, "f32")[0] for place in places]


def _lines_of_sums(feed: Feed, first: Value, lines: int, lane: Value) -> tuple[Value, list[int]]:
    """The first of a feed's lines on which a lane has sums, and how far each one is from that."""
    own = first + (first_column if feed.side else first_row)(lane)
    return own, [x + y for x in range(0, lines, 8) for y in range(1 + feed.side)]


class BlockScaled(TensorCores):
    """The codes of a run of K are multiplied as they are, and their sums are scaled in f32.

    The fragments are those of each instruction of the run, and then the scales of the lane's rows
    and of its columns.
    """

    def __init__(self, tiling: MmaTiling, warp: Warp, lane: Value) -> None:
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
            fragments += _scales_of_sums(feed, stage, first, lines, self._lane, self._first_k, k)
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
