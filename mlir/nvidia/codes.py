"""Turns quantised codes into pairs of 16-bit floats, with only what Ampere has.

A pair is one register. The conversions move bits into place, and are all exact.
"""

from collections.abc import Sequence

from epigemm.mlir.dsl.values import Index, Value, pack
from epigemm.mlir.nvidia import ptx
from epigemm.spec.dtypes import BF16, E2M1, E5M2, F16, I4, I8, DType
from epigemm.spec.targets.nvidia import NvidiaGpu

_BOTH = 0x10001  # it copies 16 bits into both halves of a pair
_SIGNS = 0x8000 * _BOTH
_NIBBLES = 0x1001  # a byte times this has its low nibble at bit 0, and its high one at bit 16


def weights(
    codes: Value, code_type: DType, scale: Value | None, minus_zero: Value | None, dtype: DType,
    target: NvidiaGpu, number: int | None = None,
) -> Value:  # fmt: skip
    """The pair for the two codes in the low bits of a word, rounded once.

    With a `number` the word is full of codes, and that picks a pair: two adjacent bytes, or two
    nibbles that are 16 bits apart. `scale` is one f32 or two, or else a pair as `minus_zero` is.
    """
    held = F16 if code_type.is_fp8 else dtype
    if code_type.is_fp8:
        pair = f16_pair(codes, code_type, target, number or 0)
    else:
        pair = _pair(codes, code_type, held, number)
    pair = pair if minus_zero is None else _plus(pair, minus_zero, held)
    is_wide = scale is not None and scale.is_real
    if is_wide or held is not dtype:
        wide = pair.bitcast(held.mlir).to("f32")
        pair = ptx.round_pairs(wide * scale if is_wide else wide, dtype).bitcast("i32")
    return pair if scale is None or is_wide else _times(pair, scale, dtype)


def as_nibbles_pair(pairs: Sequence[Value]) -> list[Value]:
    """Reorders four pairs of consecutive floats as `weights` orders a word's eight nibbles."""
    return [
        _instruction("prmt.b32", pairs[x], pairs[x + 2], halves)
        for x in (0, 1)
        for halves in (0x5410, 0x7632)
    ]


def as_pair(value: Value, dtype: DType) -> Value:
    """An f32 in both halves."""
    return ptx.round_pairs(pack([value, value]), dtype).bitcast("i32")


def joined(low: Value, high: Value) -> Value:
    """The pair of the first's low half and the second's high one."""
    return low if low is high else _instruction("prmt.b32", low, high, 0x7610)


def f16_pair(codes: Value, code_type: DType, target: NvidiaGpu, half: int = 0) -> Value:
    """The pair for the two fp8 values in one half of a word."""
    if target.fp8:
        return ptx.to_f16_pairs(codes, code_type)[half]
    high = _bytes(codes, 0x1404 + half * 0x2020)
    if code_type is E5M2:
        return high
    magnitude = high >> 1 & 0x3F80 * _BOTH
    is_nan = (magnitude + 0x80 * _BOTH) & 0x4000 * _BOTH  # only a magnitude of all ones carries
    return _times(high & _SIGNS | magnitude | is_nan, _power(8, F16), F16)


def _pair(codes: Value, code_type: DType, dtype: DType, number: int | None) -> Value:
    def spread(bit: int = 0) -> Value:
        """The two codes, from this bit of each half on. The other bits may be anything."""
        if code_type is I8:
            return _bytes(codes, 0x4342 if number else 0x4140)
        if number is None:
            return codes * (_NIBBLES << bit)
        return codes << bit - 4 * number if bit >= 4 * number else codes >> 4 * number - bit

    mantissa = int(dtype.info.nmant)
    if code_type is E2M1:  # its bits go where the float has its own, so 0.5 becomes subnormal
        magnitudes = 7 * _BOTH << mantissa - 1
        if dtype is BF16 and number is not None:  # one product makes both copies, with no overlap
            shift = number % 2 * 4
            alone = codes >> number // 2 * 8 & 15 * _BOTH << shift
            tiny = alone * ((1 << mantissa - 1 | 1 << 12) >> shift) & (magnitudes | _SIGNS)
        else:
            tiny = spread(mantissa - 1) & magnitudes | spread(12) & _SIGNS
        return _times(tiny, _power(-int(dtype.info.minexp), dtype), dtype)
    carrier = _power(mantissa, dtype)  # an integer in its low bits is added to it
    if code_type is I8 and dtype is BF16:  # seven bits fit, so the sign joins what is subtracted
        minus = _masked_xor(both := spread(), 0x80 * _BOTH, carrier | _SIGNS)
        return _plus(_masked_xor(both, 0x7F * _BOTH, carrier), minus, dtype)
    if code_type in (I4, I8):  # flipping the sign bit makes a code unsigned
        carrier |= _BOTH << code_type.bits - 1
    mask = (2**code_type.bits - 1) * _BOTH
    return _plus(_masked_xor(spread(), mask, carrier), carrier | _SIGNS, dtype)


def _power(exponent: int, dtype: DType) -> int:
    """The bits of a pair of 2 to this power."""
    return int(exponent + 1 - dtype.info.minexp << dtype.info.nmant) * _BOTH


def _plus(x: Value, y: Index, dtype: DType) -> Value:
    """Before Hopper, an FMA is the only arithmetic on bf16."""
    return _instruction(f"fma.rn.{dtype}x2", x, _power(0, dtype), y)


def _times(x: Value, y: Index, dtype: DType) -> Value:
    return _instruction(f"fma.rn.{dtype}x2", x, y, _SIGNS)


def _bytes(word: Value, selector: int) -> Value:
    """Each nibble of `selector` numbers a byte of the word, or is 4 for a byte of zeros."""
    return _instruction("prmt.b32", word, 0, selector)


def _masked_xor(x: Value, mask: int, bits: int) -> Value:
    """`x & mask ^ bits`. LLVM would make two instructions, for its two constants."""
    return _instruction("lop3.b32", x, mask, bits, suffix=", 0x6a")


def _instruction(name: str, *operands: Index, suffix: str = "") -> Value:
    text = f"{name} {{out}}, {{0}}, {{1}}, {{2}}{suffix};"
    return ptx.asm(text, *operands, results=["i32"], pure=True)[0]
