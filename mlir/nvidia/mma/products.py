"""A warp's product of one *fragment* of A and one of B, which is a few elements of K deep.

Every kind of product ends with the accumulators as mma.sync lays them out: piece by piece, across
the warp's part of the tile and then down.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import chain

from epigemm.mlir.dsl.values import Value, constant, fma
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.codes import f16_pair
from epigemm.mlir.nvidia.fragments import ELEMENT_OFFSETS, first_column, first_row
from epigemm.mlir.nvidia.mma.loader import Loader, panel_of, suits_ldmatrix
from epigemm.mlir.nvidia.mma.panels import FmaPanel
from epigemm.mlir.nvidia.mma.teams import Warp
from epigemm.spec.dtypes import F16, F32, F64
from epigemm.spec.tiling.mma import PIECE, Feed, MmaTiling

_Registers = list[list[Value]]
_WIDENED_MMA = ptx.Mma((16, 8, 16), (F16, F16))  # for fp8, where it has no instruction of its own


class WarpProduct(ABC):
    """The fragments are one list of registers: those of each piece of A, and then of B."""

    depth: int  # of a fragment
    _register: str  # the type
    _counts: tuple[int, int]  # the registers for a piece of A, and of B

    def __init__(self, tiling: MmaTiling, warp: Warp, lane: Value) -> None:
        self._tiling, self._warp, self._lane = tiling, warp, lane
        self._first_k = warp.team * tiling.team_depth  # of each step
        self._down, self._across = tiling.warp_rows // PIECE, tiling.warp_columns // PIECE

    def sums(self) -> list[Value]:
        """The accumulators, before any product is added."""
        zero = constant(0, self._tiling.problem.accumulator_type.mlir)
        return [zero] * (8 * self._down * self._across)

    def zeros(self) -> list[Value]:
        """Fragments that add nothing."""
        count = self._down * self._counts[0] + self._across * self._counts[1]
        return [constant(0, self._register)] * count

    def load(self, stage: Value, k: int) -> list[Value]:
        loads = (self._load(feed, stage, first, lines, k) for feed, first, lines in self._parts())
        return [*chain(*loads)]

    def _parts(self) -> Iterator[tuple[Feed, Value, int]]:
        """Lists each feed with the warp's first line of it, and the number of its lines."""
        for feed in self._tiling.feeds:
            lines = feed.lines // self._tiling.warp_grid[feed.side]
            yield feed, self._warp[feed.side] * lines, lines

    @abstractmethod
    def _load(self, feed: Feed, stage: Value, first: Value, lines: int, k: int) -> Iterator[Value]:
        """Loads the fragment of the warp's lines of one feed."""

    @abstractmethod
    def multiply(self, acc: list[Value], fragments: list[Value]) -> None: ...

    def hold_scales(self, loader: Loader) -> None:  # noqa: B027 (most products have none)
        """Starts to load the scales that `finish` applies."""

    def finish(self, acc: list[Value]) -> list[Value]:
        return acc

    def _sides(self, fragments: list[Value]) -> tuple[list[Value], list[Value]]:
        middle = self._down * self._counts[0]
        return fragments[:middle], fragments[middle:]


def serpentine(outer: int, inner: int) -> Iterator[tuple[int, int]]:
    """Each step keeps one of its operands, which the register file then need not read again."""
    return ((x, y) for x in range(outer) for y in range(inner)[:: (-1) ** x])


class TensorCores(WarpProduct):
    """A register holds a lane's part of 8 lines by 16 bytes of K, or for f64 by 32 bytes.

    A piece's registers go down its two halves first in A, and along K first in B, as mma.sync
    takes them.
    """

    def __init__(self, tiling: MmaTiling, warp: Warp, lane: Value) -> None:
        super().__init__(tiling, warp, lane)
        dtype, shape = tiling.types[0], tiling.config.instruction
        self._mma = _WIDENED_MMA if tiling.widens else ptx.Mma(shape, tiling.types)
        self._register, self._span = ("f64", 4) if dtype is F64 else ("i32", dtype.count_in(16))
        self.depth, self._counts = shape[2], (2 * shape[2] // self._span,) * 2

    def _registers(self, feed: Feed) -> list[tuple[int, int]]:
        """Lists the first line and the first k of each register of a piece."""
        ks = range(0, self._tiling.config.instruction[2], self._span)
        return sorted([(line, k) for line in (0, 8) for k in ks], key=lambda x: x[1 - feed.side])

    def _load(self, feed: Feed, stage: Value, first: Value, lines: int, k: int) -> Iterator[Value]:
        panel, lane, order = panel_of(self._tiling, feed), self._lane, 1 if feed.k_major else -1

        def place(own: tuple[Value, Value], line: int, further: int) -> ptx.Place:
            return panel.place(stage + feed.offset, own[::order], (line, k + further)[::order])

        if suits_ldmatrix(feed):  # each lane gives the address of a row of one of four registers
            half, deeper = (lane // 8 % 2, lane // 16)[:: (-1) ** feed.side]
            own = first + half * 8, self._first_k + deeper * self._span
            own = (own[0] + lane % 8, own[1]) if feed.k_major else (own[0], own[1] + lane % 8)
            for base, offset in (place(own, piece, 0) for piece in range(0, lines, PIECE)):
                yield from ptx.load_matrices(base, not feed.k_major, offset)
            return
        own = first + first_row(lane), self._first_k + lane % 4
        for piece in range(0, lines, PIECE):
            for line, further in self._registers(feed):
                yield from ptx.load_shared(place(own, piece + line, further), self._register)

    def multiply(self, acc: list[Value], fragments: list[Value]) -> None:
        height = self._mma.shape[0]
        for a, b in self._operands(fragments):
            for row, column in serpentine(len(a), len(b)):
                piece, half = divmod(row * height // 8, 2)
                first = (piece * len(b) + column) * 4 + 2 * half
                own = slice(first, first + height // 4)
                if self._tiling.promotes:
                    sums = self._mma([constant(0, "f32")] * 4, a[row], b[column])
                    acc[own] = [x + y for x, y in zip(acc[own], sums, strict=True)]
                else:
                    acc[own] = self._mma(acc[own], a[row], b[column])

    def _operands(self, fragments: list[Value]) -> Iterator[tuple[_Registers, _Registers]]:
        """Lists the registers of each instruction's A and B. Widened bytes make two such sets."""
        tiling, count = self._tiling, self._counts[0]
        fragments = list(map(ptx.to_tf32, fragments)) if tiling.types[0] is F32 else fragments
        sizes = count * self._mma.shape[0] // PIECE, count // 2
        a, b = (
            [side[i : i + size] for i in range(0, len(side), size)]
            for side, size in zip(self._sides(fragments), sizes, strict=True)
        )
        if not tiling.widens:
            yield a, b
            return

        def widened(side: int, *words: Value) -> list[Value]:
            """Each word of bytes becomes two. That reorders K, but in A just as in B."""
            return [
                f16_pair(x, tiling.types[side], tiling.target, y) for y in (0, 1) for x in words
            ]

        for i in range(2):
            yield [widened(0, *x[2 * i : 2 * i + 2]) for x in a], [widened(1, x[i]) for x in b]


class Fmas(WarpProduct):
    """A fragment has the lane's two rows of each piece of A, and its four columns of each of B.

    Its registers go along K first. A load of 16 bytes takes half as long if lanes whose numbers
    differ in bit 0, or else in bit 1, have one address. So until the end, each lane does the work
    of the one whose number has bits 1 and 2 exchanged.
    """

    def __init__(self, tiling: MmaTiling, warp: Warp, lane: Value) -> None:
        super().__init__(tiling, warp, lane & 25 | (lane & 2) << 1 | (lane & 4) >> 1)
        self._register = tiling.types[0].mlir
        self.depth = 1 if all(feed.by_element for feed in tiling.feeds) else 4
        self._counts = 2 * self.depth, 4 * self.depth

    def _load(self, feed: Feed, stage: Value, first: Value, lines: int, k: int) -> Iterator[Value]:
        panel, order = panel_of(self._tiling, feed), 1 if feed.k_major else -1
        own = first + (first_column if feed.side else first_row)(self._lane), self._first_k

        def load(line: int, k: int, count: int) -> list[Value]:
            place = panel.place(stage + feed.offset, own[::order], (line, k)[::order])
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
            for column, row in serpentine(len(b), len(a)):
                within = ELEMENT_OFFSETS.index((row % 2 * 8, column % 4 // 2 * 8 + column % 2))
                own = (row // 2 * self._across + column // 4) * len(ELEMENT_OFFSETS) + within
                x, y = a[row], b[column]
                acc[own] = fma(x, y, acc[own]) if x.is_real else x * y + acc[own]

    def finish(self, acc: list[Value]) -> list[Value]:
        return [ptx.from_lane(x, self._lane) for x in acc]
