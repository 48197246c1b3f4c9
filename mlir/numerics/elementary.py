"""The mathematics behind the op table's formulas, in plain arithmetic on f32 or f64.

IREE's own expansions will not do: it has none for f64 on the CPU, and its f32 ones go wrong for
large arguments and infinities. These are as accurate on every target, though a GPU's
pipelines replace the exponential and the reciprocal with its own instructions.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from iree.compiler.dialects import math as math_dialect

from epigemm.mlir.dsl import values
from epigemm.mlir.dsl.values import Value, fma, maximum, minimum, where
from epigemm.mlir.numerics import series
from epigemm.spec.dtypes import DType, dtype_of

INF, NAN, PI, LN2 = math.inf, math.nan, math.pi, math.log(2)
_LN2_DIGITS = Decimal(2).ln()
_LARGEST_UNROLLED_POWER = 16


@dataclass(frozen=True)
class Math:
    bits: int  # the accuracy that series are summed to
    source: DType  # the type that arguments came from, which bounds their range

    where = staticmethod(where)
    maximum = staticmethod(values.maximum)
    minimum = staticmethod(values.minimum)

    # Exact operations

    def sqrt(self, x: Value) -> Value:
        return Value(math_dialect.sqrt(x.ir))

    def floor(self, x: Value) -> Value:
        return Value(math_dialect.floor(x.ir))

    def rint(self, x: Value) -> Value:
        return Value(math_dialect.roundeven(x.ir))

    def signbit(self, x: Value) -> Value:
        return _bits(x) < 0

    def copysign(self, x: Value, sign: Value) -> Value:
        if x.bits == 64:  # LLVM crashes on a copysign in one lane whose sign was widened
            return where(_bits(sign) < 0, -abs(x), abs(x))
        return (_bits(abs(x)) | (_bits(sign) & 1 << x.bits - 1)).bitcast(x.type)

    def distance(self, x: Value, y: Value) -> Value:
        """`abs(x - y)`, but 0 between equal infinities."""
        return where(x == y, 0, abs(x - y))

    def fmod(self, x: Value, y: Value) -> Value:
        if not x.is_real:
            return x - _quotient(x, y) * where(y == 0, 0, y) - where(y == 0, x, 0)
        if y.known is not None and abs(y.known) >= 1 and abs(math.frexp(y.known)[0]) == 0.5:
            rest = abs(x) - self.floor(abs(x / y)) * abs(y)  # exact, for a power of two
            return self.copysign(rest, x)
        # Long division: each step takes away as many whole multiples as the type can count.
        info = _info(x)
        rest, divisor, digits = abs(x), abs(y), info.nmant - 2
        mantissa, lowest = _frexp(divisor)
        for _ in range(math.ceil((info.maxexp - info.minexp + info.nmant) / digits)):
            multiple = _ldexp(mantissa, maximum(_frexp(rest)[1] - digits, lowest))
            rest = fma(-self.floor(rest / multiple), multiple, rest)
            rest = where(rest < 0, rest + multiple, rest)
        rest = where(abs(x) < divisor, abs(x), where(divisor > 0, rest, NAN))
        return self.copysign(where(abs(x) < INF, rest, NAN), x)

    def divmod(self, x: Value, y: Value) -> tuple[Value, Value]:
        """The floored quotient and its remainder, with NumPy's answers for a zero divisor."""
        rest = self.fmod(x, y)
        overshot = (rest != 0) & ((rest < 0) ^ (y < 0))
        remainder = where(overshot, rest + y, rest)
        if not x.is_real:
            return _quotient(x, y) - overshot.to(x.type), remainder
        quotient = self.rint((x - rest) / y) - overshot.to(x.type)
        quotient = where(
            y == 0, x / y, where(quotient == 0, self.copysign(quotient, x / y), quotient)
        )
        return quotient, where(rest == 0, self.copysign(rest, y), remainder)

    def ldexp(self, x: Value, exponent: Value) -> Value:
        # Further than this every number overflows or underflows. A third of it is a normal power.
        limit = 3 * (_info(x).maxexp - 2)
        _, whole = _nearest_integer(_clamped(where(exponent == exponent, exponent, 0), limit))
        third = whole / 3
        return _ldexp(x * _power_of_two(third, x.type), whole - third)

    def frexp(self, x: Value) -> tuple[Value, Value]:
        """As NumPy's, with the exponent as a float."""
        mantissa, exponent = _frexp(abs(x))
        is_ordinary = (x != 0) & (abs(x) < INF)
        return (
            where(is_ordinary, self.copysign(mantissa / 2, x), x),
            where(is_ordinary, (exponent + 1).to(x.type), 0),
        )

    def count_ones(self, x: Value) -> Value:
        return Value(math_dialect.ctpop(x.ir))

    def gcd(self, x: Value, y: Value) -> Value:
        """Stein's algorithm. Each step at least halves the sum of two odd numbers."""

        def odd_part(z: Value) -> Value:
            return abs(z >> (self.count_ones((z & -z) - 1) & 31))

        u, v = odd_part(x), odd_part(y)
        for _ in range(x.bits - 1):
            u, v = minimum(u, v), where(u == v, u, odd_part(u - v))
        common_twos = (x | y) & -(x | y)
        return where((x == 0) | (y == 0), abs(x | y), u * common_twos)

    def lcm(self, x: Value, y: Value) -> Value:
        return abs(_quotient(x, self.gcd(x, y))) * abs(y)

    def integer_power(self, x: Value, y: Value) -> Value:
        if y.known is not None and y.known >= 0:
            return _repeated_product(x, int(y.known))
        result, square = x.like(1), x
        for bit in range(31):
            result, square = where(y & 1 << bit != 0, result * square, result), square * square
        return where((y < 0) & (abs(x) != 1), 0, result)

    # Exponentials

    def reciprocal(self, x: Value) -> Value:
        """To `bits` bits, which lets a target use a faster instruction than division."""
        return 1 / x

    def exp(self, x: Value) -> Value:
        fraction, exponent = self._split_exp(x)
        return _ldexp(1 + fraction, exponent)

    def half_exp(self, x: Value) -> Value:
        """`exp(x) / 2`, without overflowing on the way."""
        fraction, exponent = self._split_exp(x)
        return _ldexp(1 + fraction, exponent - 1)

    def exp2(self, x: Value) -> Value:
        x = _clamped(x, 1.5 * _info(x).maxexp)
        whole, exponent = _nearest_integer(x)
        return _ldexp(1 + self._small_expm1((x - whole) * LN2), exponent)

    def expm1(self, x: Value) -> Value:
        fraction, exponent = self._split_exp(x)
        scale = _ldexp(x.like(1), exponent)
        return where(x > 50, _ldexp(1 + fraction, exponent), fma(scale, fraction, scale - 1))

    def _split_exp(self, x: Value) -> tuple[Value, Value]:
        """f and n such that `exp(x) = (1 + f) * 2**n`."""
        x = _clamped(x, _info(x).maxexp)
        whole, exponent = _nearest_integer(x * (1 / LN2))
        high = float(dtype_of(x.type).numpy.type(LN2))
        rest = fma(whole, -float(_LN2_DIGITS - Decimal(high)), fma(whole, -high, x))
        return self._small_expm1(rest), exponent

    def _small_expm1(self, x: Value) -> Value:
        return x * self._series(x, lambda k: 1 / math.factorial(k + 1), LN2 / 2)

    def sigmoid(self, x: Value) -> Value:
        return self.reciprocal(1 + self.exp(-x))

    def tanh(self, x: Value) -> Value:
        grown = self.expm1(2 * minimum(abs(x), 20))
        return self.copysign(grown / (grown + 2), x)

    def sinh(self, x: Value) -> Value:
        grown = self.expm1(abs(x))
        small = (grown + grown / (grown + 1)) / 2
        return self.copysign(where(abs(x) > 20, self.half_exp(abs(x)), small), x)

    def erfc(self, x: Value) -> Value:
        if self.bits <= series.SHORT_ERFC_BITS:
            weight = self.reciprocal(abs(x) + series.SHORT_ERFC_PIVOT)
            scaled = _polynomial(weight, series.short_scaled_erfc())
            tail = self.exp2(x * (-1 / LN2) * x) * (scaled * weight)
        else:
            size = minimum(abs(x), 30)
            weight = self.reciprocal(size + series.ERFC_PIVOT)
            scaled = _polynomial(1 - 2 * series.ERFC_PIVOT * weight, series.scaled_erfc(self.bits))
            tail = self.exp(-size * size) * (scaled * weight)
        return where(x < 0, 2 - tail, tail)

    def erf(self, x: Value) -> Value:
        def term(k: int) -> float:
            return float(2 / math.sqrt(PI) * (-1) ** k / (math.factorial(k) * (2 * k + 1)))

        near_zero = x * self._series(x * x, term, 0.25)
        return where(abs(x) < 0.5, near_zero, self.copysign(1 - self.erfc(abs(x)), x))

    # Logarithms

    def log(self, x: Value) -> Value:
        fraction, exponent = self._split_log(x)
        return fma(exponent, LN2, fraction)

    def log2(self, x: Value) -> Value:
        fraction, exponent = self._split_log(x)
        return fma(fraction, 1 / LN2, exponent)

    def _split_log(self, x: Value) -> tuple[Value, Value]:
        """f and n such that `log(x) = f + n * log(2)`."""
        mantissa, exponent = _frexp(x)
        high = mantissa > math.sqrt(2)
        mantissa = where(high, mantissa / 2, mantissa)
        ratio = (mantissa - 1) / (mantissa + 1)
        fraction = ratio * self._series(ratio * ratio, lambda k: 2 / (2 * k + 1), 0.0295)
        special = where(x == 0, -INF, where(x > 0, x, NAN))
        fraction = where((x > 0) & (x < INF), fraction, special)
        return fraction, exponent.to(x.type) + high.to(x.type)

    def log1p(self, x: Value) -> Value:
        rounded = 1 + x  # the quotient below puts back what this loses
        return where((rounded == 1) | (x == INF), x, self.log(rounded) * (x / (rounded - 1)))

    def arcsinh(self, x: Value) -> Value:
        size = abs(x)
        moderate = self.log1p(size + size * size / (1 + self.sqrt(1 + size * size)))
        return self.copysign(where(size > 2**28, self.log(size) + LN2, moderate), x)

    # Powers

    def power(self, x: Value, y: Value) -> Value:
        if y.known is not None and abs(y.known) <= _LARGEST_UNROLLED_POWER and y.known % 1 == 0:
            return _repeated_product(x if y.known >= 0 else 1 / x, abs(int(y.known)))
        size = where((y == 0) | (abs(x) == 1), 1, self.exp2(y * self.log2(abs(x))))
        is_whole = self.floor(y) == y
        is_odd = is_whole & (self.floor(y / 2) != y / 2)
        signed = where(is_odd, self.copysign(size, x), size)
        return where((x < 0) & (x > -INF) & ~is_whole, NAN, signed)

    def cbrt(self, x: Value) -> Value:
        root = self.copysign(self.exp2(self.log2(abs(x)) / 3), x)
        polished = root - (root - x / (root * root)) / 3
        return where((root != 0) & (abs(x) < INF), polished, root)

    def hypot(self, x: Value, y: Value) -> Value:
        large, small = maximum(abs(x), abs(y)), minimum(abs(x), abs(y))
        ratio = where(large == 0, 0, small / large)
        return where((abs(x) == INF) | (abs(y) == INF), INF, large * self.sqrt(1 + ratio * ratio))

    # Circular functions

    def sin_cos(self, x: Value) -> tuple[Value, Value]:
        quadrant, angle = self._quarter_turns(x)
        square, radius = angle * angle, (PI / 4) ** 2
        sin = angle * self._series(square, lambda k: (-1) ** k / math.factorial(2 * k + 1), radius)
        cos = self._series(square, lambda k: (-1) ** k / math.factorial(2 * k), radius)
        is_odd, is_behind = quadrant & 1 != 0, quadrant & 2 != 0
        sin, cos = where(is_odd, cos, sin), where(is_odd, -sin, cos)
        return where(is_behind, -sin, sin), where(is_behind, -cos, cos)

    def _quarter_turns(self, x: Value) -> tuple[Value, Value]:
        """`x` as whole quarter turns and an angle within pi / 4, however large it is.

        It is multiplied by each piece of 2 / pi in turn, and whole turns are dropped at once.
        """
        info = _info(x)
        turns, fraction = x.like(0), x.like(0)
        for piece in series.two_over_pi(info.nmant + 1, self.source.info.maxexp + self.bits):
            boost = 2 ** (info.maxexp // 2) if piece < 2.0 ** -(info.maxexp // 2) else 1
            scaled, factor = x * (1 / boost), float(piece * boost)  # or the piece would underflow
            high = self.rint(scaled * factor)
            rest = fma(scaled, factor, -high)
            low = self.rint(rest)
            fraction = fraction + (rest - low)
            turns = turns + (high - 4 * self.floor(high / 4)) + (low - 4 * self.floor(low / 4))
        whole = self.rint(fraction)
        return _nearest_integer(turns + whole)[1], (fraction - whole) * (PI / 2)

    def arctan2(self, y: Value, x: Value) -> Value:
        large, small = maximum(abs(x), abs(y)), minimum(abs(x), abs(y))
        slope = where(large == 0, 0, where(small == INF, 1, small / large))
        is_steep = slope > math.tan(PI / 8)
        slope = where(is_steep, (slope - 1) / (slope + 1), slope)
        angle = slope * self._series(slope * slope, lambda k: (-1) ** k / (2 * k + 1), 0.172)
        angle = where(is_steep, angle + PI / 4, angle)
        angle = where(abs(y) > abs(x), PI / 2 - angle, angle)
        return self.copysign(where(self.signbit(x), PI - angle, angle), y)

    def _series(self, x: Value, coefficient: Any, radius: float) -> Value:
        return _polynomial(x, series.taylor(coefficient, radius, self.bits))


def _info(x: Value) -> Any:
    return dtype_of(x.type).info


def _bits(x: Value) -> Value:
    return x.bitcast(f"i{x.bits}")


def _clamped(x: Value, limit: float) -> Value:
    return where(x > limit, limit, where(x < -limit, -limit, x))


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _repeated_product(x: Value, count: int) -> Value:
    if count < 2:
        return x if count else x.like(1)
    half = _repeated_product(x * x, count // 2)
    return half * x if count % 2 else half


def _quotient(x: Value, y: Value) -> Value:
    """Toward zero. Dividing by 0, or the least integer by -1, would trap on the CPU."""
    is_trivial = (y == 0) | (y == -1)
    return where(is_trivial, x * y, x / where(is_trivial, 1, y))


def _nearest_integer(x: Value) -> tuple[Value, Value]:
    """A small `x` rounded, as a float and as an integer. Unlike a conversion, it can take NaN."""
    anchor = x.like(1.5 * 2 ** _info(x).nmant)
    shifted = x + anchor
    return shifted - anchor, _bits(shifted) - _bits(anchor)


def _ldexp(x: Value, exponent: Value) -> Value:
    """`x * 2**exponent`, in two steps so that the result may be subnormal or infinite."""
    half = exponent >> 1
    return x * _power_of_two(half, x.type) * _power_of_two(exponent - half, x.type)


def _power_of_two(exponent: Value, real: str) -> Value:
    info = dtype_of(real).info
    return ((exponent + int(info.maxexp - 1)) << int(info.nmant)).bitcast(real)


def _frexp(x: Value) -> tuple[Value, Value]:
    """A mantissa in [1, 2) and an exponent, for a positive, finite `x`."""
    info = _info(x)
    is_subnormal = x < float(info.smallest_normal)
    bits = _bits(where(is_subnormal, x * 2.0**info.nmant, x))
    exponent = (bits >> info.nmant) - (info.maxexp - 1)
    mantissa = (bits - (exponent << info.nmant)).bitcast(x.type)
    return mantissa, where(is_subnormal, exponent - info.nmant, exponent)
