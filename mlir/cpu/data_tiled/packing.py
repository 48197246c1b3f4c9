"""Copies pieces of A and B into the order and type that the CPU's register-tile kernel reads."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from epigemm.mlir.cpu.data_tiled.factor import ACROSS, ALONG_K, Factor
from epigemm.mlir.dsl.control import Branch, loop, when
from epigemm.mlir.dsl.memory import Pointer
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
from epigemm.mlir.numerics.conversions import narrow, widen_to
from epigemm.spec.dtypes import BF16
from epigemm.spec.limits import ceil_div, round_up
from epigemm.spec.tiling.cpu_orders import Multiplier
from epigemm.spec.tiling.slices import Slices

_COPIES_AT_ONCE = 4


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
    length: Value, lanes: int, granule: int, carry: list[Value] | None = None, start: Index = 0
) -> Iterator[tuple[Value, Value | None]]:
    """A loop that gives the offset and the mask of each vector. Only a ragged last one has a mask.

    `length` is known to be a multiple of `granule`, which may rule that last vector out.
    """
    is_ragged = granule % lanes != 0
    whole = length // lanes * lanes if is_ragged else length
    for offset in loop(start, whole, lanes, carry=carry):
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
    """Reads a factor as words.

    K is padded with zeros. Lines past the end hold anything, since their results are not stored.
    """

    def __init__(
        self, factor: Factor, multiplier: Multiplier, block_words: Index, slices: Slices
    ) -> None:
        self.factor, self.multiplier, self.lanes = factor, multiplier, multiplier.lanes
        self.lines, self.is_k_major = factor.lines, factor.is_k_major
        self._block_words = block_words
        # Every slice ends on a multiple of this.
        self._k_granule = math.gcd(multiple_of(slices.k), multiple_of(slices.length))
        self._line_step = block_words + self.lanes  # this keeps lines in different cache sets

    def in_place_or_packed(
        self, to: Pointer, first: Value, count: int, k: Value, depth: Value
    ) -> Panel:
        """Reads K-major lines where they lie. A ragged panel is packed, as it needs padding."""
        step, per_word = self.factor.matrix.strides[1], self.multiplier.depth
        start = self.factor.source.pointer(*self.factor.corner(first, k)).cast(self.multiplier.word)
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

        def copy(line: Value, word: Value, mask: Value | None) -> None:
            (to + (word + line * self._line_step)).store(self.along_k(first + line, k, word, mask))

        # A loop that copies one vector is so short that its speed would depend on its alignment.
        run = _COPIES_AT_ONCE * self.lanes
        unrolled = depth // (run * self.multiplier.depth) * run
        for line in loop(0, count):
            for start in loop(0, unrolled, run):
                for word in range(0, run, self.lanes):
                    copy(line, start + word, None)
            for rest, mask in self.steps_along_k(depth, start=unrolled * self.multiplier.depth):
                copy(line, rest, mask)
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
        words = ceil_div(depth, self.multiplier.vector_depth) * lanes
        is_inside = first + round_up(count, width) <= self.lines
        edge = Branch(~is_inside | (words * self.multiplier.depth > depth))
        for side, is_ragged in (edge.taken, True), (edge.otherwise, False):
            with side():
                for word in loop(0, words):
                    for panel in loop(0, count, width):  # in the order of memory
                        place = to + (panel * self._block_words + word * width)
                        for x in range(0, width, lanes):
                            line = first + panel + x
                            if not is_ragged:
                                (place + x).store(self.across(line, k, word))
                                continue
                            for mask in full_or_masked(self.lines - line, lanes):
                                (place + x).store(self.across(line, k, word, mask, depth))

    def steps_along_k(
        self, depth: Value, carry: list[Value] | None = None, start: Index = 0
    ) -> Iterator[tuple[Value, Value | None]]:
        """A loop over a block that gives the first word of each vector, and its mask."""
        for offset, mask in vectors_in(
            depth, self.multiplier.vector_depth, self._k_granule, carry, start
        ):
            yield offset // self.multiplier.depth, mask

    def along_k(self, line: Value, k: Value, word: Value, mask: Value | None) -> Value:
        """Loads a vector of consecutive words from one line."""
        line, k = minimum(line, self.lines - 1), k + word * self.multiplier.depth
        elements = self._elements(line, k, ALONG_K, self.multiplier.vector_depth, mask)
        return elements.bitcast(self.multiplier.word)

    def across(
        self, line: Value, k: Value, word: Value, mask: Value | None = None,
        depth: Value | None = None,
    ) -> Value:  # fmt: skip
        """Loads the same word of a vector of lines. Only a block at an edge gives its `depth`."""
        parts, lanes = [], self.lanes
        for part in range(self.multiplier.depth):
            offset = word * self.multiplier.depth + part
            inside = offset if depth is None else minimum(offset, depth - 1)
            elements = self._elements(line, k + inside, ACROSS, lanes, mask)
            parts.append(elements if depth is None else where(offset < depth, elements, 0))
        if len(parts) == 1:
            return parts[0]
        pairs = [lane + side for lane in range(lanes) for side in (0, lanes)]
        return shuffle(parts[0], parts[1], pairs).bitcast(self.multiplier.word)

    def _elements(self, line: Value, k: Value, axis: int, lanes: int, mask: Value | None) -> Value:
        """A vector in the multiplier's type. A bf16 may be given as its bits."""
        element, matrix = self.multiplier.element, self.factor.matrix
        if matrix.scaling:
            real = "f64" if element == "f64" else "f32"
            values = self.factor.decode(line, k, axis, lanes, mask, real)
            return narrow(values, BF16).bitcast("i16") if element == "bf16" else values
        stored = self.factor.load(line, k, axis, lanes, mask)
        if stored.type == element:
            return stored
        if element == "bf16":  # from fp8 or i8, which it holds exactly
            return (widen_to(stored, matrix.dtype, "f32").bitcast("i32") >> 16).to("i16")
        return widen_to(stored, matrix.dtype, element)


def _interleaving(lanes: int, unit: int, span: int, half: int) -> list[int]:
    """Picks `unit` lanes from two vectors in turn, out of one half of each `span` of lanes."""
    return [
        side + first + lane
        for start in range(half * span // 2, lanes, span)
        for first in range(start, start + span // 2, unit)
        for side in (0, lanes)
        for lane in range(unit)
    ]


def _perfect_shuffles(vectors: list[Value], unit: int) -> list[Value]:
    """Transposes each square that n vectors make of n units side by side, in log2(n) rounds."""
    lanes, count = vectors[0].lanes or 1, len(vectors)
    for _ in range(count.bit_length() - 1):
        vectors = [
            shuffle(x, y, _interleaving(lanes, unit, count * unit, half))
            for x, y in zip(vectors, vectors[count // 2 :], strict=False)
            for half in (0, 1)
        ]
    return vectors


def _transposed(square: list[Value]) -> list[Value]:
    """Transposes within each 128 bits and then between them, so each shuffle is one instruction."""
    side = 128 // square[0].bits
    bands = [_perfect_shuffles(square[x : x + side], 1) for x in range(0, len(square), side)]
    columns = [_perfect_shuffles(list(x), side) for x in zip(*bands, strict=True)]
    return [vector for vectors in zip(*columns, strict=True) for vector in vectors]
