"""How the dots order widens the long factor in registers.

Widening elements in their order takes a shuffle for each vector. It is cheaper to load a vector
of words, and to cut the same field out of every word: that gives a *plane*, which has every second
bf16, or every eighth 4-bit code. The other factor's few lines are reordered to match.
"""

from collections.abc import Iterator, Sequence
from math import gcd

from epigemm.mlir.cpu.data_tiled.packing import Packer, Panel
from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.memory import Pointer
from epigemm.mlir.dsl.values import Index, Value, minimum, shuffle, where
from epigemm.mlir.parts.quantization import code_value, scale_value, times
from epigemm.spec.dtypes import BF16, E2M1, E4M3, E5M2, U4
from epigemm.spec.limits import ceil_div
from epigemm.spec.quantization import WHOLE
from epigemm.spec.tiling.cpu import CpuTiling
from epigemm.spec.tiling.cpu_memory import scale_room
from epigemm.spec.tiling.cpu_orders import CACHE_LINE

_F32_EXPONENT, _F32_MANTISSA, _F32_BIAS = 0x7F800000, 23, 127
_F16_BIAS, _F16_NAN = 15, 0x7E00


class Stream:
    """Reads a few lines at once, a `step` of K at a time. This one leaves them in their order."""

    fields: Sequence[int] = (0,)  # the place in a word of each plane's elements
    unit = 1.0  # what the planes must still be multiplied by

    def __init__(self, packer: Packer) -> None:
        self.packer, self.factor, self.lanes = packer, packer.factor, packer.lanes
        self.chunk = packer.multiplier.vector_depth * len(self.fields)  # the elements in one load
        self.step = max(self.factor.matrix.dtype.count_in(CACHE_LINE), self.chunk)

    def reorder(self, few: Panel, count: Index, depth: Value) -> None:
        """Puts some whole steps of the other factor's packed lines in the order of the planes."""
        if len(self.fields) > 1:
            order = [x + len(self.fields) * y for x in self.fields for y in range(self.lanes)]
            for line in loop(0, count):
                for k in loop(0, depth, self.chunk):
                    elements = (place := few.start + (k + line * few.line_step)).load(self.chunk)
                    place.store(shuffle(elements, elements, order))

    def start(self, lines: Sequence[Value], k: Value, depth: Value) -> None:
        self.lines, self._k = [minimum(x, self.factor.lines - 1) for x in lines], k

    def pointer(self, row: int, done: Value) -> Pointer:
        """The address of a line's element, which lies `done` into the block."""
        first = self.factor.source.pointer(*self.factor.corner(self.lines[row], self._k))
        return first + (done if self.factor.matrix.dtype.bits >= 8 else done // 2)

    def planes(self, row: int, done: Value) -> Iterator[Value]:
        word = done // self.packer.multiplier.depth
        yield self.packer.along_k(self.lines[row], self._k, word, None)

    def scale(self, row: int, done: Value) -> Value | None:
        """What the planes of a step must be multiplied by."""
        return None


class _Bf16(Stream):
    fields = (0, 1)

    def planes(self, row: int, done: Value) -> Iterator[Value]:
        words = self.pointer(row, done).cast("i32").load(self.lanes, align=1)
        yield (words << 16).bitcast("f32")
        yield (words & 0xFFFF0000).bitcast("f32")


class Codes(Stream):
    """A quantised factor. Its lines' scales and zero points are first widened into `buffer`."""

    def __init__(self, packer: Packer, buffer: Pointer, room: int) -> None:
        super().__init__(packer)
        assert self.factor.matrix.scaling
        self._dtype, self._length = self.factor.matrix.dtype, self.factor.matrix.scaling.block[1]
        self._buffer, self._room = buffer, room
        self.has_zeros = self.factor.matrix.scaling.zeros is not None
        self.step = self.step_for(self.chunk, most=self.step)

    def step_for(self, chunk: int, most: int) -> int:
        """The chunks that share their scales, up to `most` elements or a cache line."""
        most = min(most, self._dtype.count_in(CACHE_LINE))
        return max(most if self._length == WHOLE else gcd(most, self._length), chunk)

    def suits(self, step: int, per_word: int) -> bool:
        """Whether each step lies in one block, or has whole blocks of whole words."""
        length = self._length
        is_in_one = length == WHOLE or length % step == 0
        return is_in_one or (step % length == 0 and length % per_word == 0)

    def start(self, lines: Sequence[Value], k: Value, depth: Value) -> None:
        super().start(lines, k, depth)
        decoder, lanes = self.factor.decoder, self.lanes
        assert decoder.parts
        scales, zeros, batch = decoder.parts.scales, decoder.parts.zeros, self.factor.batch
        whole, first = decoder.tensor_scale(batch), self._block_at(k)
        count = self._block_at(k + depth - 1) + 1 - first
        rows = [decoder.block_of(batch, line, k)[1] for line in self.lines]

        def widen(block: Value, lanes: int | None) -> None:
            for number, row in enumerate(rows):
                place, at = self._buffer + (block + 2 * number * self._room), first + block
                scale = scale_value(scales.load(batch, row, at, lanes=lanes), scales.matrix.dtype)
                place.store(times(scale, whole))
                if zeros:
                    zero = zeros.load(batch, row, at, lanes=lanes)
                    (place + self._room).store(code_value(zero, zeros.matrix.dtype))

        has_a_vector = count >= lanes  # the last then overlaps the one before
        for block in loop(0, where(has_a_vector, count, 0), lanes):
            widen(minimum(block, count - lanes), lanes)
        for block in loop(0, where(has_a_vector, 0, count)):
            widen(block, None)

    def _block_at(self, k: Value) -> Value:
        return k * 0 if self._length == WHOLE else k // self._length

    def widened(self, part: int, row: int, done: Value, step: int) -> Value:
        """The scale (part 0) or the zero point of each lane of a step."""
        block = self._block_at(self._k + done) - self._block_at(self._k)
        place = self._buffer + (block + (2 * row + part) * self._room)
        if (count := 1 if self._length == WHOLE else ceil_div(step, self._length)) == 1:
            return place.load().splat(self.lanes)
        each = place.load(count)
        return shuffle(each, each, [lane * count // self.lanes for lane in range(self.lanes)])

    def scale(self, row: int, done: Value) -> Value:
        return self.widened(0, row, done, self.step)

    def planes(self, row: int, done: Value) -> Iterator[Value]:
        yield code_value(self.pointer(row, done).load(self.lanes), self._dtype)


class _Integers(Codes):
    """A code that is masked out beside a suitable exponent is a float: a power of two plus itself.

    So each plane takes an `and`, and an exact subtraction of that power and the zero point.
    """

    def __init__(self, packer: Packer, buffer: Pointer, room: int) -> None:
        self._bits = bits = packer.factor.matrix.dtype.bits
        self.fields = [(x + half) // bits for x in range(0, 16, bits) for half in (0, 16)]
        super().__init__(packer, buffer, room)

    def planes(self, row: int, done: Value) -> Iterator[Value]:
        bits = self._bits
        words = self.pointer(row, done).cast("i32").load(self.lanes, align=1)
        bias = 0 if self._dtype is U4 else 1 << bits - 1  # which makes a signed code unsigned
        words ^= sum(bias << x for x in range(0, 32, bits))
        halves = words | _F32_EXPONENT, words >> 16 | _F32_EXPONENT
        zero = self.widened(1, row, done, self.step) if self.has_zeros else None
        for shift in range(0, 16, bits):
            power = _F32_MANTISSA - shift
            mask = (_F32_BIAS + power) << _F32_MANTISSA | (2**bits - 1) << shift
            offset = 2.0**power + bias if zero is None else zero + (2.0**power + bias)
            for half in halves:
                yield (half & mask).bitcast("f32") - offset


class _Floats(Codes):
    """A code's bits are moved to their places in an f16, whose widening copes with subnormals."""

    def __init__(self, packer: Packer, buffer: Pointer, room: int) -> None:
        dtype = packer.factor.matrix.dtype
        self.fields, self.unit = range(16 // dtype.bits), 2.0 ** (_F16_BIAS - 1 + dtype.info.minexp)
        super().__init__(packer, buffer, room)

    def planes(self, row: int, done: Value) -> Iterator[Value]:
        bits, lowest = self._dtype.bits, 10 - int(self._dtype.info.nmant)
        words = self.pointer(row, done).cast("i16").load(self.lanes, align=1)
        magnitude = (2 ** (bits - 1) - 1) << lowest
        for field in self.fields:
            half = (words << 16 - bits * (field + 1) >> 16 - bits - lowest) & (0x8000 | magnitude)
            if self._dtype is E4M3:
                half = where(half & magnitude == magnitude, _F16_NAN, half)
            yield half.bitcast("f16").to("f32")


def stream_of(packer: Packer, tiling: CpuTiling, buffer: Pointer) -> Stream:
    """The fastest reader for this factor. `buffer` is for its scales."""
    matrix, target = packer.factor.matrix, tiling.target
    if not matrix.is_k_major or packer.multiplier.element != "f32":
        return Stream(packer)
    if not matrix.scaling:
        return _Bf16(packer) if matrix.dtype is BF16 else Stream(packer)
    widens_f16 = not target.is_x86 or "f16c" in target.features
    kind = _Floats if widens_f16 and matrix.dtype in (E2M1, E4M3, E5M2) else Codes
    stream = (_Integers if matrix.dtype.is_integer else kind)(packer, buffer, scale_room(tiling))
    has_addresses = matrix.dtype.bits >= 8 or len(stream.fields) > 1
    is_usable = has_addresses and stream.suits(stream.step, len(stream.fields))
    return stream if is_usable else Stream(packer)
