"""A warp's product of one *fragment* of A and one of B, which is a few elements of K deep.

Every kind of product ends with the accumulators as mma.sync lays them out: piece by piece, across
the warp's part of the tile and then down.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import chain

from epigemm.mlir.dsl.values import Value, constant, fma
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.fragments import ELEMENT_OFFSETS, first_column, first_row
from epigemm.mlir.nvidia.mma.loader import panel_of, suits_ldmatrix
from epigemm.mlir.nvidia.mma.panels import FmaPanel
from epigemm.spec.dtypes import F16, F32, F64
from epigemm.spec.tiling.mma import PIECE, Feed, MmaTiling


class WarpProduct(ABC):
    """The fragments are one list of registers: those of each piece of A, and then of B."""

    depth: int  # of a fragment
    _register: str  # the type
    _counts: tuple[int, int]  # the registers for a piece of A, and of B

    @staticmethod
    def of(tiling: MmaTiling, warp: tuple[Value, Value], lane: Value) -> "WarpProduct":
        return (_Fmas if tiling.uses_fmas else _TensorCores)(tiling, warp, lane)

    def __init__(self, tiling: MmaTiling, warp: tuple[Value, Value], lane: Value) -> None:
        """`warp` is the warp's place in the tile's grid of warps."""
        self._tiling, self._warp, self._lane = tiling, warp, lane
        self._down, self._across = tiling.warp_rows // PIECE, tiling.warp_columns // PIECE

    def zeros(self) -> list[Value]:
        """Fragments that add nothing."""
        count = self._down * self._counts[0] + self._across * self._counts[1]
        return [constant(0, self._register)] * count

    def load(self, stage: Value, k: int) -> list[Value]:
        fragments: list[Value] = []
        for feed in self._tiling.feeds:
            lines = feed.lines // self._tiling.warp_grid[feed.side]
            first = self._warp[feed.side] * lines
            fragments += self._load(feed, stage + feed.offset, first, lines, k)
        return fragments

    @abstractmethod
    def _load(self, feed: Feed, start: Value, first: Value, lines: int, k: int) -> Iterator[Value]:
        """Loads the fragment of the warp's `lines`, which start at `first`."""

    @abstractmethod
    def multiply(self, acc: list[Value], fragments: list[Value]) -> None: ...

    def finish(self, acc: list[Value]) -> list[Value]:
        return acc

    def _sides(self, fragments: list[Value]) -> tuple[list[Value], list[Value]]:
        middle = self._down * self._counts[0]
        return fragments[:middle], fragments[middle:]


def _serpentine(outer: int, inner: int) -> Iterator[tuple[int, int]]:
    """Each step keeps one of its operands, which the register file then need not read again."""
    return ((x, y) for x in range(outer) for y in range(inner)[:: (-1) ** x])


class _TensorCores(WarpProduct):
    """A register holds a lane's part of 8 lines by 16 bytes of K, or for f64 by 32 bytes.

    A piece's registers go down its two halves first in A, and along K first in B, as mma.sync
    takes them.
    """

    def __init__(self, tiling: MmaTiling, warp: tuple[Value, Value], lane: Value) -> None:
        super().__init__(tiling, warp, lane)
        dtype, self.depth = tiling.types[0], tiling.config.instruction[2]
        self._mma = ptx.Mma(tiling.config.instruction, tiling.types)
        self._mma = ptx.Mma((16, 8, 16), (F16, F16)) if tiling.widens else self._mma
        self._register, self._span = ("f64", 4) if dtype is F64 else ("i32", dtype.count_in(16))
        self._counts = (2 * self.depth // self._span,) * 2

    def _load(self, feed: Feed, start: Value, first: Value, lines: int, k: int) -> Iterator[Value]:
        panel, lane, ks = panel_of(self._tiling, feed), self._lane, range(0, self.depth, self._span)
        if not suits_ldmatrix(feed):
            own = first + first_row(lane), lane % 4
            parts = sorted([(x, y) for x in (0, 8) for y in ks], key=lambda x: x[1 - feed.side])
        else:  # each lane gives the address of a row of one of the four registers
            half, deeper = (lane // 8 % 2, lane // 16)[:: (-1) ** feed.side]
            own = first + half * 8, deeper * self._span
            own = (own[0] + lane % 8, own[1]) if feed.k_major else (own[0], own[1] + lane % 8)
            parts = [(0, 0)]
        order = 1 if feed.k_major else -1
        for piece in range(0, lines, PIECE):
            for line, further in parts:
                place = panel.place(start, own[::order], (piece + line, k + further)[::order])
                if suits_ldmatrix(feed):
                    yield from ptx.load_matrices(place.base, not feed.k_major, place.offset)
                else:
                    yield from ptx.load_shared(place, self._register)

    def multiply(self, acc: list[Value], fragments: list[Value]) -> None:
        tiling, count, height = self._tiling, self._counts[0], self._mma.shape[0]
        if tiling.types[0] is F32:
            fragments = list(map(ptx.to_tf32, fragments))
        a, b = (
            [side[i : i + size] for i in range(0, len(side), size)]
            for side, size in zip(
                self._sides(fragments), (count * height // PIECE, count // 2), strict=True
            )
        )
        if not tiling.widens:
            self._add_products(acc, a, b)
            return
        # Each register of bytes becomes two. That reorders K, but in A just as in B.
        for half in range(2):
            wide = ([ptx.to_f16_pairs(y, tiling.types[0]) for y in x[2 * half :][:2]] for x in a)
            wide_a = [[upper[0], lower[0], upper[1], lower[1]] for upper, lower in wide]
            self._add_products(acc, wide_a, [ptx.to_f16_pairs(x[half], tiling.types[1]) for x in b])

    def _add_products(self, acc: list[Value], a: list[list[Value]], b: list[list[Value]]) -> None:
        """Takes the registers of each instruction's A, and of its B."""
        height = self._mma.shape[0]
        for row, column in _serpentine(len(a), len(b)):
            piece, half = divmod(row * height // 8, 2)
            first = (piece * len(b) + column) * 4 + 2 * half
            own = slice(first, first + height // 4)
            if self._tiling.promotes:
                sums = self._mma([constant(0, "f32")] * 4, a[row], b[column])
                acc[own] = [x + y for x, y in zip(acc[own], sums, strict=True)]
            else:
                acc[own] = self._mma(acc[own], a[row], b[column])


class _Fmas(WarpProduct):
    """A fragment has the lane's two rows of each piece of A, and its four columns of each of B.

    Its registers go along K first. A load of 16 bytes takes half as long if lanes whose numbers
    differ in bit 0, or else in bit 1, have one address. So until the end, each lane does the work
    of the one whose number has bits 1 and 2 exchanged.
    """

    def __init__(self, tiling: MmaTiling, warp: tuple[Value, Value], lane: Value) -> None:
        super().__init__(tiling, warp, lane & 25 | (lane & 2) << 1 | (lane & 4) >> 1)
        self._register = tiling.types[0].mlir
        self.depth = 1 if all(feed.by_element for feed in tiling.feeds) else 4
        self._counts = 2 * self.depth, 4 * self.depth

    def _load(self, feed: Feed, start: Value, first: Value, lines: int, k: int) -> Iterator[Value]:
        panel, order = panel_of(self._tiling, feed), 1 if feed.k_major else -1
        own = first + (first_column if feed.side else first_row)(self._lane), constant(0)

        def load(line: int, k: int, count: int) -> list[Value]:
            place = panel.place(start, own[::order], (line, k)[::order])
            return ptx.load_shared(place, self._register, count)

        if isinstance(panel, FmaPanel):
            for line in range(0, lines, panel.group):
                loads = [load(line, k + x, panel.vector) for x in range(self.depth)]
                yield from chain(*zip(*loads, strict=True))
        else:
            for line in (x + y for x in range(0, lines, 8) for y in range(1 + feed.side)):
                yield from load(line, k, self.depth)

    def multiply(self, acc: list[Value], fragments: list[Value]) -> None:
        for k in range(self.depth):
            a, b = (side[k :: self.depth] for side in self._sides(fragments))
            for column, row in _serpentine(len(b), len(a)):
                within = ELEMENT_OFFSETS.index((row % 2 * 8, column % 4 // 2 * 8 + column % 2))
                own = (row // 2 * self._across + column // 4) * len(ELEMENT_OFFSETS) + within
                x, y = a[row], b[column]
                acc[own] = fma(x, y, acc[own]) if x.is_real else x * y + acc[own]

    def finish(self, acc: list[Value]) -> list[Value]:
        return [ptx.from_lane(x, self._lane) for x in acc]
