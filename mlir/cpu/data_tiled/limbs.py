"""One line times 4-bit codes, with x86's byte multiplies, which need no code to be widened.

In each step, the line's elements that share a lane become integer multiples of one power of two,
and each integer is cut into three *limbs* of seven bits. That is exact for nearly every step of a
16-bit line. A step that it would round, or that is not finite, is left to the floating-point loop.
"""

import operator
from collections.abc import Iterable, Sequence
from functools import reduce

from iree.compiler.dialects import llvm

from epigemm.mlir.cpu.data_tiled.streams import Codes, Stream
from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.memory import Pointer
from epigemm.mlir.dsl.values import Value, constant, fma, maximum, pack, shaped_type, shuffle, where
from epigemm.spec.dtypes import E2M1, I4
from epigemm.spec.signature import Matrix
from epigemm.spec.targets.cpu import Cpu

_LIMBS, _LIMB_BITS, _PER_LANE = 3, 7, 8
_BITS_BESIDE_ZEROS = 19  # then a lane's sum fits in 32 bits, whichever byte the zero point is
_LEAST_EXPONENT = 64  # of an f32, with its bias; a lane whose elements are all smaller takes this
_MOST_EXPONENT = 200  # a lane's sum could overflow beyond it, before a small scale is applied
_TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12)

# By a vector's lanes: the feature, and LLVM's names for pmaddubsw, pmaddwd and pshufb.
_INSTRUCTIONS = {
    4: ("ssse3", "ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd", "ssse3.pshuf.b.128"),
    8: ("avx2", "avx2.pmadd.ub.sw", "avx2.pmadd.wd", "avx2.pshuf.b"),
    16: ("avx512bw", "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512", "avx512.pshuf.b.512"),
}


def _sum(terms: Iterable[Value]) -> Value:
    return reduce(operator.add, terms)


class Limbs:
    """Each step has its limbs in `buffer`, then the sums of its lanes, and then their units."""

    def __init__(self, codes: Codes, buffer: Pointer) -> None:
        self._codes, self._dtype = codes, codes.factor.matrix.dtype
        self._buffer = buffer.cast("i32")
        self._lanes, self._chunk = codes.lanes, codes.lanes * _PER_LANE
        self.step = codes.step_for(self._chunk, most=2 * self._chunk)
        self._chunks, self._bias = self.step // self._chunk, {I4: 8, E2M1: 12}.get(self._dtype, 0)
        _, self._multiply, self._widen, self._look_up = _INSTRUCTIONS[self._lanes]

    @staticmethod
    def of(stream: Stream, line: Matrix, target: Cpu, buffer: Pointer) -> "Limbs | None":
        """There are none for a line with the digits of an f32, which would seldom be exact."""
        if not (isinstance(stream, Codes) and stream.factor.matrix.dtype.bits == 4):
            return None
        if line.dtype.bits > 16 or line.scaling:
            return None
        limbs = Limbs(stream, buffer)
        is_possible = _INSTRUCTIONS[stream.lanes][0] in target.features
        return limbs if is_possible and stream.suits(limbs.step, _PER_LANE) else None

    def _place(self, done: Value, vector: int) -> Pointer:
        return self._buffer + (done + vector * self._lanes)

    def cut(self, line: Pointer, depth: Value) -> None:
        """Makes the limbs of a packed line, which must still be in the order of K."""
        lanes, count = self._lanes, 2 * _LIMBS * self._chunks
        bits = _BITS_BESIDE_ZEROS if self._codes.has_zeros else _LIMBS * _LIMB_BITS
        for done in loop(0, depth, self.step):
            chunks = [
                (line + (done + x)).load(self._chunk) for x in range(0, self.step, self._chunk)
            ]
            xs = [
                shuffle(x, x, range(y, self._chunk, _PER_LANE))
                for x in chunks
                for y in range(_PER_LANE)
            ]
            largest = reduce(maximum, (x.bitcast("i32") & 0x7FFFFFFF for x in xs))
            exponent = maximum(largest >> 23, _LEAST_EXPONENT)
            unit = (exponent + 1 - bits << 23).bitcast("f32")
            inverse = (253 + bits - exponent << 23).bitcast("f32")
            is_exact = exponent <= _MOST_EXPONENT
            wholes = [(where(is_exact, x, 0) * inverse).to("i32") for x in xs]
            for x, whole in zip(xs, wholes, strict=True):
                is_exact &= whole.to("f32") * unit == x

            for number in range(count):
                (chunk, parity), limb = divmod(number // _LIMBS, 2), number % _LIMBS
                own = wholes[chunk * _PER_LANE + parity :: 2][:4]
                mask = 0xFF if limb == _LIMBS - 1 else 2**_LIMB_BITS - 1  # the last has the sign
                parts = ((x >> limb * _LIMB_BITS & mask) << 8 * byte for byte, x in enumerate(own))
                self._place(done, number).store(_sum(parts))
            self._place(done, count).store(
                _sum(wholes) * (1 if self._codes.has_zeros else self._bias)
            )
            is_usable = reduce(operator.and_, is_exact.elements()).splat(lanes)
            unit = unit * 0.5 if self._dtype is E2M1 else unit
            self._place(done, count + 1).store(where(is_usable, unit, 0))

    def is_exact(self, done: Value) -> Value:
        return self._place(done, 2 * _LIMBS * self._chunks + 1).load() != 0

    def add(self, done: Value, totals: Sequence[Value]) -> list[Value]:
        """Adds a step of the line times each of the stream's to their totals."""
        rows, lanes = range(len(totals)), self._lanes
        sums = [[constant(0, "i16", 2 * lanes)] * _LIMBS for _ in rows]
        for chunk in range(self._chunks):
            starts = (self._codes.pointer(row, done + chunk * self._chunk) for row in rows)
            words = [x.cast("i32").load(lanes, align=1) for x in starts]
            words = [x ^ 0x88888888 for x in words] if self._dtype is I4 else words
            for parity in (0, 1):
                codes = [
                    self._unsigned((x >> 4 * parity & 0x0F0F0F0F).bitcast("i8")) for x in words
                ]
                for limb in range(_LIMBS):
                    place = self._place(done, (2 * chunk + parity) * _LIMBS + limb)
                    signed = place.cast("i8").load(4 * lanes)
                    for row in rows:
                        sums[row][limb] += _call(self._multiply, "i16", codes[row], signed)
        return [self._scaled(row, done, sums[row], totals[row]) for row in rows]

    def _scaled(self, row: int, done: Value, sums: Sequence[Value], total: Value) -> Value:
        codes, lanes = self._codes, self._lanes
        whole = _sum(
            _call(self._widen, "i32", own, constant(1 << limb * _LIMB_BITS, "i16", 2 * lanes))
            for limb, own in enumerate(sums)
        )
        offset, unit = (self._place(done, 2 * _LIMBS * self._chunks + x) for x in (0, 1))
        if codes.has_zeros:
            zero = codes.widened(1, row, done, self.step).to("i32") + self._bias
            whole -= offset.load(lanes) * zero
        elif self._bias:
            whole -= offset.load(lanes)
        value = whole.to("f32") * unit.cast("f32").load(lanes)
        return fma(value, codes.widened(0, row, done, self.step), total)

    def _unsigned(self, codes: Value) -> Value:
        """Bytes that exceed the codes' values by the bias. Those of e2m1 are also doubled."""
        if self._dtype is not E2M1:
            return codes
        table = [constant(self._bias + sign * x, "i8") for sign in (1, -1) for x in _TWICE_E2M1]
        return _call(self._look_up, "i8", pack(table * (self._lanes // 4)), codes)


def _call(name: str, element: str, x: Value, y: Value) -> Value:
    result = shaped_type(element, (x.lanes or 1) * x.bits // int(element[1:]))
    return Value(llvm.call_intrinsic(result, f"llvm.x86.{name}", [x.ir, y.ir], [], []))
