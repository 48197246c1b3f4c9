"""What the vector ALU computes, as a table of NumPy functions.

A row is an opcode, the types of its result and of its sources, and a function of typed arrays.
The function's result is converted to the row's type, so integers wrap and floats round to even.
"""

import ctypes
import ctypes.util
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .wave import TYPES


class Operation(NamedTuple):
    result: np.dtype
    sources: list[np.dtype]
    function: Callable


OPERATIONS = {}


def _define(signature, types="", /, **functions):
    """Adds a row `<name>_<T>` for each function and each T of `types`; or just `<name>`."""
    for name, function in functions.items():
        for suffix in types.split() or [""]:
            sources, result = signature.replace("T", suffix).split("->")
            OPERATIONS[f"{name}_{suffix}".rstrip("_")] = Operation(
                TYPES[result.strip()], [TYPES[source] for source in sources.split()], function
            )


def _wide(x):
    return x.astype(np.float64 if x.dtype.kind not in "iu" else f"{x.dtype.kind}8")


def _same(x):
    return x


# ---- Floats ----------------------------------------------------------------------------------

_libm_fma = ctypes.CDLL(ctypes.util.find_library("m")).fma
_libm_fma.argtypes, _libm_fma.restype = [ctypes.c_double] * 3, ctypes.c_double


def fma(a, b, c):
    if a.dtype == np.float64:
        return np.frompyfunc(_libm_fma, 3, 1)(a, b, c)
    return a.astype(np.float64) * b + c  # the product is exact


def _unfused(a, b, c):
    return a * b + c


def _ordering_zeros(pick, join_signs):
    """A minimum or maximum for which -0 is below +0, which NumPy does not promise."""

    def function(a, b):
        if a.dtype.kind in "iu":
            return pick(a, b)
        bits = f"u{a.itemsize}"
        return np.where(a == b, join_signs(a.view(bits), b.view(bits)).view(a.dtype), pick(a, b))

    return function


_min, _max = _ordering_zeros(np.fmin, operator.or_), _ordering_zeros(np.fmax, operator.and_)
_minimum = _ordering_zeros(np.minimum, operator.or_)  # these two keep a NaN
_maximum = _ordering_zeros(np.maximum, operator.and_)


def _median(a, b, c):
    median = _max(_min(a, b), _min(_max(a, b), c))
    return np.where((a != a) | (b != b) | (c != c), _min(_min(a, b), c), median)


def _saturated(dtype):
    limits = np.iinfo(dtype)
    return lambda x: np.clip(np.nan_to_num(_wide(x)), limits.min, limits.max)


_SMALLEST_NORMAL = np.finfo(np.float32).tiny


def _flushed(x):
    """The f32 transcendental unit takes denormals for zero, and gives none."""
    return x * (np.abs(x) >= _SMALLEST_NORMAL) if x.dtype == np.float32 else x


def _transcendental(function):
    """Rounded correctly here, where the hardware is within one unit in the last place."""
    return lambda x: _flushed(function(_wide(_flushed(x))).astype(x.dtype))


_FLOATS = "f16 f32 f64"
_define("T -> T", _FLOATS, trunc=np.trunc, floor=np.floor, ceil=np.ceil, rndne=np.rint)
_define("T -> T", _FLOATS, fract=lambda x: x - np.floor(x), frexp_mant=lambda x: np.frexp(x)[0])
_define("T -> i32", "f32 f64", frexp_exp_i32=lambda x: np.frexp(x)[1])
_define(
    "T -> T",
    _FLOATS,
    rcp=_transcendental(np.reciprocal),
    rcp_iflag=_transcendental(np.reciprocal),
    sqrt=_transcendental(np.sqrt),
    rsq=_transcendental(lambda x: 1 / np.sqrt(x)),
    exp=_transcendental(np.exp2),
    log=_transcendental(np.log2),
)
_define("T T -> T", _FLOATS, minimum=_minimum, maximum=_maximum)
_define("T i32 -> T", "f32 f64", ldexp=np.ldexp)
_define("f16 i16 -> f16", ldexp_f16=np.ldexp)
_define("T T T -> T", _FLOATS, fma=fma, fmaak=fma, fmamk=fma, fmac=fma)
_define("T T T -> T", "f32", **dict.fromkeys(["mad", "madak", "madmk", "mac"], _unfused))
_define(
    "T T T -> T",
    "f16 f32",
    minimum3=lambda a, b, c: _minimum(_minimum(a, b), c),
    maximum3=lambda a, b, c: _maximum(_maximum(a, b), c),
    minimummaximum=lambda a, b, c: _maximum(_minimum(a, b), c),
    maximumminimum=lambda a, b, c: _minimum(_maximum(a, b), c),
)

# LLVM divides by div_scale, Newton steps, div_fmas and div_fixup, which together round correctly.
# Here div_scale never scales, and div_fixup gives that correctly rounded quotient by itself.
_define("T T T -> T", _FLOATS, div_fmas=fma, div_fixup=lambda _, below, above: above / below)

# ---- Floats and integers alike ---------------------------------------------------------------

_NUMBERS = f"{_FLOATS} i16 u16 i32 u32"
_define("T T -> T", _NUMBERS, add=operator.add, sub=operator.sub, subrev=lambda a, b: b - a)
_define("T T -> T", _NUMBERS, min=_min, max=_max)
_define("T T -> T", _FLOATS, mul=operator.mul)
_define(
    "T T T -> T",
    _NUMBERS,
    min3=lambda a, b, c: _min(_min(a, b), c),
    max3=lambda a, b, c: _max(_max(a, b), c),
    minmax=lambda a, b, c: _max(_min(a, b), c),
    maxmin=lambda a, b, c: _min(_max(a, b), c),
    med3=_median,
)

# ---- Conversions -----------------------------------------------------------------------------

_define("T -> f32", "f16 bf16 f64 i32 u32", cvt_f32=_same)
_define("T -> f64", "f32 i32 u32", cvt_f64=_same)
_define("T -> f16", "f32 i16 u16", cvt_f16=_same)
_define("T -> i32", "f32 f64", cvt_i32=_saturated(np.int32))
_define("T -> u32", "f32 f64", cvt_u32=_saturated(np.uint32))
_define("f16 -> i16", cvt_i16_f16=_saturated(np.int16))
_define("f16 -> u16", cvt_u16_f16=_saturated(np.uint16))
_define("i16 -> i32", cvt_i32_i16=_same)
_define("u16 -> u32", cvt_u32_u16=_same)
_define("u32 -> f32", cvt_hi_f32_f16=lambda x: (x >> 16).astype(np.uint16).view(np.float16))
_define("u32 -> f32", **{f"cvt_f32_ubyte{i}": lambda x, i=i: x >> 8 * i & 255 for i in range(4)})


def pack(low, high):
    """Two values side by side, as an unsigned integer of twice their width."""
    pairs = np.empty(2 * len(low), low.dtype)
    pairs[::2], pairs[1::2] = low, high
    return pairs.view(f"u{2 * low.itemsize}")


def _packing(name):
    return lambda a, b: pack(a.astype(TYPES[name]), b.astype(TYPES[name]))


_define("f16 f16 -> u32", pack_b32_f16=pack)
_define("f32 f32 -> u32", cvt_pk_f16_f32=_packing("f16"), cvt_pk_bf16_f32=_packing("bf16"))


def _toward_zero(x):
    nearest = x.astype(np.float16)
    return nearest.view(np.uint16) - (np.abs(nearest) > np.abs(x))


def _narrowed(name, x):
    return _saturated(TYPES[name])(x).astype(TYPES[name])


def _into_byte(x, place, old):
    shift = 8 * (place & 3)
    return old & ~(255 << shift) | _narrowed("u8", np.rint(x)).astype(np.uint32) << shift


_define(
    "f32 f32 -> u32",
    **dict.fromkeys(
        ["cvt_pkrtz_f16_f32", "cvt_pk_rtz_f16_f32"], lambda a, b: pack(*map(_toward_zero, (a, b)))
    ),
)
_define("i32 i32 -> u32", cvt_pk_i16_i32=lambda *x: pack(*(_narrowed("i16", y) for y in x)))
_define("u32 u32 -> u32", cvt_pk_u16_u32=lambda *x: pack(*(_narrowed("u16", y) for y in x)))
_define("f32 u32 u32 -> u32", cvt_pk_u8_f32=_into_byte)
_define("i32 -> f32", cvt_off_f32_i4=lambda x: (x << 28 >> 28) / 16)
_define("u32 -> u16", sat_pk_u8_i16=lambda x: pack(*_narrowed("u8", fields(x, 2, True)).T))
_define(
    "i32 i32 u32 -> u16",
    ashr_pk_i8_i32=lambda a, b, n: pack(*(_narrowed("i8", x >> (n & 31)) for x in (a, b))),
    ashr_pk_u8_i32=lambda a, b, n: pack(*(_narrowed("u8", x >> (n & 31)) for x in (a, b))),
)

# ---- Integers --------------------------------------------------------------------------------


def _low24(x):
    return _wide(x << 8 >> 8)


def _shift(amount, value):
    return (amount & 8 * value.itemsize - 1).astype(value.dtype)


def _extract(value, start, width):
    width = (width & 31).astype(np.int64)
    field = value.astype(np.int64) >> (start & 31) & (1 << width) - 1
    return field - (field << 1 & 1 << width) if value.dtype.kind == "i" else field


def _permute(high, low, selectors):
    """Each selector byte picks a source byte (0-7), a sign (8-11), zeros (12) or ones."""
    choices = np.full((len(low), 256), 0xFF, np.uint8)
    choices[:, :8] = pack(low, high)[:, None].view(np.uint8)
    choices[:, 8:12] = (choices[:, 1:8:2] >> 7) * 0xFF
    choices[:, 12] = 0
    picked = np.take_along_axis(choices, selectors[:, None].view(np.uint8), axis=1)
    return picked.view(np.uint32)[:, 0]


def _each(function):
    return lambda x: np.array([function(int(item)) for item in x])


def fields(x, count, is_signed):
    """Each dword as a row of `count` integers, from the lowest bits up."""
    bits = 32 // count
    values = x.astype(np.int64)[:, None] >> np.arange(0, 32, bits) & (1 << bits) - 1
    return values - (values >> bits - 1 << bits) if is_signed else values


_BITS = "b16 b32 b64"
_define("T -> T", _BITS, mov=_same, accvgpr_read=_same, accvgpr_write=_same, accvgpr_mov=_same)
_define("T -> T", _BITS, **{"not": operator.invert})
_define("T T -> T", _BITS, **{"and": operator.and_, "or": operator.or_}, xor=operator.xor)
_define("T T -> T", _BITS, xnor=lambda a, b: ~(a ^ b))
_define("u16 T -> T", _BITS, lshlrev=lambda n, x: x << _shift(n, x))
_define("u16 T -> T", _BITS, lshrrev=lambda n, x: x >> _shift(n, x))
_define("u16 T -> T", "i16 i32 i64", ashrrev=lambda n, x: x >> _shift(n, x))
_define("T T -> T", "u16 u32", mul_lo=operator.mul)
_define("T T -> T", "i32 u32", mul_hi=lambda a, b: _wide(a) * b >> 32)
_define("T T T -> T", "i16 u16", mad=lambda a, b, c: a * b + c)
_define("T T T -> T", "i16 u16", mad_legacy=lambda a, b, c: a * b + c)
_define("u16 u16 u32 -> u32", mad_u32_u16=lambda a, b, c: _wide(a) * b + c)
_define("i16 i16 i32 -> i32", mad_i32_i16=lambda a, b, c: _wide(a) * b + c)
_define("T u32 u32 -> T", "i32 u32", bfe=_extract)
_define("u64 u32 u64 -> u64", lshl_add_u64=lambda a, n, c: (a << (n & 7)) + c)
for _kind in "iu":
    _type, _suffix = f"{_kind}32", f"{_kind}32_{_kind}24"
    _define(
        f"{_type} {_type} -> {_type}",
        **{f"mul_{_suffix}": lambda a, b: _low24(a) * _low24(b)},
        **{f"mul_hi_{_suffix}": lambda a, b: _low24(a) * _low24(b) >> 32},
    )
    _define(
        f"{_type} {_type} {_type} -> {_type}",
        **{f"mad_{_suffix}": lambda a, b, c: _low24(a) * _low24(b) + c},
    )
_define(
    "u32 -> u32",
    bfrev_b32=_each(lambda x: int(f"{x:032b}"[::-1], 2)),
    ffbh_u32=_each(lambda x: 32 - x.bit_length() if x else -1),
    ffbl_b32=_each(lambda x: (x & -x).bit_length() - 1),
)
_define(
    "u32 u32 -> u32",
    bcnt_u32_b32=lambda a, b: _each(int.bit_count)(a) + b,
    bfm_b32=lambda width, start: (1 << (width & 31)) - 1 << (start & 31),
)
_define(
    "u32 u32 u32 -> u32",
    add3_u32=lambda a, b, c: a + b + c,
    or3_b32=lambda a, b, c: a | b | c,
    xor3_b32=lambda a, b, c: a ^ b ^ c,
    and_or_b32=lambda a, b, c: a & b | c,
    xad_u32=lambda a, b, c: (a ^ b) + c,
    add_lshl_u32=lambda a, b, n: a + b << (n & 31),
    lshl_add_u32=lambda a, n, c: (a << (n & 31)) + c,
    lshl_or_b32=lambda a, n, c: a << (n & 31) | c,
    bfi_b32=lambda mask, a, b: mask & a | ~mask & b,
    alignbit_b32=lambda high, low, n: pack(low, high) >> (n & 31),
    alignbyte_b32=lambda high, low, n: pack(low, high) >> 8 * (n & 3),
    perm_b32=_permute,
)

# ---- Dot products ----------------------------------------------------------------------------


def _integer_dot(count, is_signed):
    return lambda a, b, c: (fields(a, count, is_signed) * fields(b, count, is_signed)).sum(1) + c


def _float_dot(name):
    def function(a, b, c):
        a, b = (_wide(x[:, None].view(TYPES[name])) for x in (a, b))
        return (a * b).sum(axis=1) + _wide(c)

    return function


# The forms with `c` or `acc` add to their result.
for _count, _bits in ((2, 16), (4, 8), (8, 4)):
    _names = f"dot{_count}_i32_i{_bits}", f"dot{_count}c_i32_i{_bits}"
    _define("u32 u32 i32 -> i32", **dict.fromkeys(_names, _integer_dot(_count, True)))
    _define("u32 u32 u32 -> u32", **{f"dot{_count}_u32_u{_bits}": _integer_dot(_count, False)})
for _half in ("f16", "bf16"):
    _names = [f"dot2{form}_f32_{_half}" for form in ("", "c", "acc")]
    _define("u32 u32 f32 -> f32", **dict.fromkeys(_names, _float_dot(_half)))
    _define("u32 u32 T -> T", _half, **{f"dot2_{_half}": _float_dot(_half)})

# ---- Comparisons -----------------------------------------------------------------------------

COMPARISONS = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "neq": operator.ne,
    "lg": lambda a, b: (a < b) | (a > b),
    "nlg": lambda a, b: ~((a < b) | (a > b)),
    "nlt": lambda a, b: ~(a < b),
    "nle": lambda a, b: ~(a <= b),
    "ngt": lambda a, b: ~(a > b),
    "nge": lambda a, b: ~(a >= b),
    "u": lambda a, b: np.isnan(a) | np.isnan(b),
    "o": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
}


def float_class(x):
    """The bit of a class mask: two kinds of NaN, then from -inf (2) up to +inf (9)."""
    limits = np.finfo(x.dtype)
    size = np.select([x == 0, np.abs(x) < limits.tiny, np.isfinite(x)], [0, 1, 2], 3)
    quiet = x.view(f"u{x.itemsize}") >> limits.nmant - 1 & 1
    return np.where(np.isnan(x), quiet.astype(int), np.where(np.signbit(x), 5 - size, 6 + size))
