"""Copies pieces of A and B into the order and type that the CPU's register-tile kernel reads."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from epigemm.mlir.dsl.control import Branch, loop, when
from epigemm.mlir.dsl.memory import BoundMatrix, Pointer
from epigemm.mlir.dsl.values import (
    Index,
    Value,
    as_value,
    constant,
    lane_numbers,
    minimum,
    multiple_of,
    shuffle,
    where,
)
from epigemm.mlir.numerics.conversions import widen
from epigemm.spec.limits import ceil_div, round_up
from epigemm.spec.tiling.cpu import Multiplier
from epigemm.spec.tiling.slices import Slices


def full_or_masked(left: Value, lanes: int) -> Iterator[Value | None]:
    """Runs its body without a mask where `left` elements fill a vector, else with one.

    Masked accesses are slow before AVX-512.
    """
    branch = Branch(left >= lanes)
    with branch.taken():
        yield None
    with branch.otherwise():
        yield lane_numbers(lanes) < left.to("i32")


def vectors_in(
    length: Value, lanes: int, granule: int, carry: list[Value] | None = None
) -> Iterator[tuple[Value, Value | None]]:
    """A loop that gives the offset and the mask of each vector. Only a ragged last one has a mask.

    `length` is known to be a multiple of `granule`, which may rule that last vector out.
    """
    is_ragged = granule % lanes != 0
    whole = length // lanes * lanes if is_ragged else length
    for offset in loop(0, whole, lanes, carry=carry):
        yield offset, None
    if is_ragged:
        with when(whole < length, carry=carry):
            yield whole, lane_numbers(lanes) < (length - whole).to("i32")


class Panel(NamedTuple):
    """A few rows of A or columns of B, as the register-tile kernel steps through them."""

    start: Pointer
    line_step: Index
    word_step: int


class Packer:
    """Reads a factor as words. A *line* is a row of A or a column of B.

    K is padded with zeros. Lines past the end hold anything, since their results are not stored.
    """

    def __init__(
        self, source: BoundMatrix, batch: Value, multiplier: Multiplier, block_words: int,
        slices: Slices,
    ) -> None:  # fmt: skip
        self.source, self.batch, self.multiplier = source, batch, multiplier
        self.lanes, self.lines = multiplier.lanes, source.matrix.shape[1]
        self.is_k_major = source.matrix.is_k_major
        self._block_words = block_words
        # Every slice ends on a multiple of this.
        self._k_granule = math.gcd(multiple_of(slices.k), multiple_of(slices.length))
        self._line_step = block_words + self.lanes  # this keeps lines in different cache sets

    def in_place_or_packed(
        self, to: Pointer, first: Value, count: int, k: Value, depth: Value
    ) -> Panel:
        """Reads K-major lines where they lie. A ragged panel is packed, as it needs padding."""
        step, per_word = self.source.matrix.strides[1], self.multiplier.depth
        start = self.source.pointer(self.batch, first, k).cast(self.multiplier.word)
        in_place = Panel(start, step // per_word, 1)
        needs = (
            (self.lines, count),
            (self._k_granule, self.multiplier.vector_depth),
            (step, per_word),
        )
        if all(multiple_of(size) % granule == 0 for size, granule in needs):
            return in_place
        is_whole = (first + count <= self.lines) & (depth % self.multiplier.vector_depth == 0)
        is_whole = is_whole & (as_value(step, "i64") % per_word == 0)
        with when(~is_whole):
            self.pack_lines(to, first, count, k, depth)
        address = where(is_whole, start.address(), to.address())
        line_step = where(is_whole, as_value(in_place.line_step, "i64"), self._line_step)
        return Panel(Pointer.at(address, start.type), line_step, 1)

    def pack(self, to: Pointer, first: Value, count: int, k: Value, depth: Value) -> Panel:
        """Packs `count` lines in whichever order is cheapest."""
        panel = self.panel_at(to, count)
        if self.is_k_major:
            self.pack_lines(to, first, count, k, depth)
        else:
            self.pack_panels(to, first, constant(count), panel.word_step, k, depth)
        return panel

    def panel_at(self, start: Pointer, count: int) -> Panel:
        """The panel that `pack` leaves at `start`."""
        if self.is_k_major:
            return Panel(start, self._line_step, 1)
        return Panel(start, 1, round_up(count, self.lanes))

    def pack_lines(self, to: Pointer, first: Value, count: Index, k: Value, depth: Value) -> Panel:
        """Packs `count` lines, each as consecutive words."""
        for line in loop(0, count):
            for word, mask in self.steps_along_k(depth):
                words = self.along_k(first + line, k, word, mask)
                (to + (word + line * self._line_step)).store(words)
        return Panel(to, self._line_step, 1)

    def pack_panels(
        self, to: Pointer, first: Value, count: Value, width: int, k: Value, depth: Value
    ) -> None:
        """Packs `count` lines as panels, in which each word of K is `width` consecutive words."""
        lanes = self.lanes
        if self.is_k_major:
            for line in loop(0, ceil_div(count, width) * width, lanes):
                place = to + (line // width * width * self._block_words + line % width)
                for word, mask in self.steps_along_k(depth):
                    square = [self.along_k(first + line + x, k, word, mask) for x in range(lanes)]
                    for offset, words in enumerate(_transposed(square)):
                        (place + (word + offset) * width).store(words)
            return
        for word in loop(0, ceil_div(depth, self.multiplier.vector_depth) * lanes):
            for panel in loop(0, count, width):  # in the order of memory
                place, start = to + (panel * self._block_words + word * width), first + panel
                for x in range(0, width, lanes):
                    for mask in full_or_masked(self.lines - (start + x), lanes):
                        (place + x).store(self._across_lines(start + x, k, word, depth, mask))

    def steps_along_k(
        self, depth: Value, carry: list[Value] | None = None
    ) -> Iterator[tuple[Value, Value | None]]:
        """A loop over a block that gives the first word of each vector, and its mask."""
        for offset, mask in vectors_in(depth, self.multiplier.vector_depth, self._k_granule, carry):
            yield offset // self.multiplier.depth, mask

    def along_k(self, line: Value, k: Value, word: Value, mask: Value | None) -> Value:
        """Loads a vector of consecutive words from one line."""
        at = (self.batch, minimum(line, self.lines - 1), k + word * self.multiplier.depth)
        stored = self.source.load(*at, lanes=self.multiplier.vector_depth, mask=mask)
        return self._as_words(self._widened(stored))

    def _across_lines(
        self, line: Value, k: Value, word: Value, depth: Value, mask: Value | None
    ) -> Value:
        """Loads a vector that has the same word from each of several consecutive lines."""
        parts = []
        for part in range(self.multiplier.depth):
            offset = word * self.multiplier.depth + part
            at = (self.batch, k + minimum(offset, depth - 1), line)
            stored = self.source.transposed().load(*at, lanes=self.lanes, mask=mask)
            parts.append(self._widened(where(offset < depth, stored, 0)))
        if len(parts) == 1:
            return parts[0]
        return self._as_words(shuffle(parts[0], parts[1], _interleaving(self.lanes, 0, self.lanes)))

    def _widened(self, stored: Value) -> Value:
        element, dtype = self.multiplier.element, self.source.matrix.dtype
        if stored.type == element:
            return stored
        if element == "bf16":  # from fp8 or i8, which it holds exactly
            return (widen(stored, dtype, "f32").to("f32").bitcast("i32") >> 16).to("i16")
        return widen(stored, dtype, "f64" if element == "f64" else "f32").to(element)

    def _as_words(self, elements: Value) -> Value:
        return elements.bitcast(self.multiplier.word)


def _interleaving(lanes: int, start: int, stop: int) -> list[int]:
    return [lane + side for lane in range(start, stop) for side in (0, lanes)]


def _transposed(square: list[Value]) -> list[Value]:
    """A perfect shuffle, done log2(n) times, transposes n vectors of n lanes."""
    lanes, half = len(square), len(square) // 2
    for _ in range(lanes.bit_length() - 1):
        square = [
            shuffle(square[row], square[row + half], _interleaving(lanes, start, start + half))
            for row in range(half)
            for start in (0, half)
        ]
    return square
