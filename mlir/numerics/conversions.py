"""Converts between stored types and the epilogue's. A load is exact, and a store rounds once."""

from iree.compiler.dialects import math

from epigemm.mlir.dsl.values import Value, maximum, minimum, where
from epigemm.spec.dtypes import BF16, BOOL, E4M3, E5M2, I32, I64, U8, DType

_F32_MANTISSA, _F32_BIAS = 23, 127


def storage_type(dtype: DType) -> str:
    """fp8 is held as bytes and converted here, since IREE's own conversions do not saturate."""
    return "i8" if dtype.is_fp8 else dtype.mlir


def widen(stored: Value, dtype: DType, real: str) -> Value:
    """A stored value as an i1, as an i32, or as a float of type `real`."""
    if dtype is BOOL:
        return stored != 0
    if dtype is U8:
        return stored.zero_extended("i32")
    if dtype.is_integer:
        return _saturated_integer(stored, I32) if dtype is I64 else stored.to("i32")
    return (_decode_fp8(stored, dtype) if dtype.is_fp8 else stored).to(real)


def widen_to(stored: Value, dtype: DType, name: str) -> Value:
    """A stored value in the type of this name, which must hold it exactly."""
    return widen(stored, dtype, "f64" if name == "f64" else "f32").to(name)


def narrow(value: Value, dtype: DType) -> Value:
    """An i32 or a float as it is stored: rounded to nearest even; integers and fp8 saturate."""
    if dtype is BOOL:
        return (value != 0).to(dtype.mlir)
    if dtype.is_integer:
        return _saturated_integer(value, dtype)
    if dtype.bits >= 32:
        return value.to(dtype.mlir)
    value = _rounded_to_odd(value)
    return _encode_fp8(value, dtype) if dtype.is_fp8 else value.to(dtype.mlir)


def rounded(value: Value, dtype: DType, real: str) -> Value:
    """`value` as it would be after a store and a load."""
    stored = narrow(value, dtype)
    if dtype is BF16:  # IREE drops a truncation to bf16 that is extended again
        return (stored.bitcast("i16").zero_extended("i32") << 16).bitcast("f32").to(real)
    return widen(stored, dtype, real)


def _saturated_integer(value: Value, dtype: DType) -> Value:
    low, high = int(dtype.info.min), int(dtype.info.max)
    if not value.is_real:
        return minimum(maximum(value, low), high).to(dtype.mlir)  # type: ignore[no-any-return]
    whole = Value(math.roundeven(value.ir))
    # f32 cannot hold 2**31 - 1, so the top is chosen after the conversion. NaN fails every test.
    inside = where(whole < high + 1, where(whole > low, whole, low), 0)
    return where(whole >= high + 1, high, inside.to("i32")).to(dtype.mlir)


def _rounded_to_odd(value: Value) -> Value:
    """`value` as an f32 whose lowest bit records any that were lost.

    Rounding that to a narrower type gives what rounding `value` itself would.
    """
    if value.type == "f32":
        return value
    if not value.is_real:
        sticky = where(value & 0xFF != 0, (value & ~0xFF) | 0x100, value)
        return where((value > 2**24) | (value < -(2**24)), sticky, value).to("f32")
    nearest = value.to("f32")
    back = nearest.to("f64")
    toward_zero = nearest.bitcast("i32") - (abs(back) > abs(value)).to("i32")
    return (toward_zero | (back != value).to("i32")).bitcast("f32")


def _is_ocp(dtype: DType) -> bool:
    """The FNUZ types have neither -0 nor infinities; their one NaN has the bits of -0."""
    return dtype in (E4M3, E5M2)


def _rebias(dtype: DType) -> int:
    return int(_F32_BIAS - 1 + dtype.info.minexp) << _F32_MANTISSA


def _decode_fp8(stored: Value, dtype: DType) -> Value:
    mantissa = int(dtype.info.nmant)
    bits = stored.to("i32")
    magnitude = bits & 0x7F
    normal = ((magnitude << (_F32_MANTISSA - mantissa)) + _rebias(dtype)).bitcast("f32")
    subnormal = magnitude.to("f32") * float(dtype.info.smallest_subnormal)
    value = where(magnitude < 1 << mantissa, subnormal, normal)
    if dtype is E5M2:
        value = where(magnitude == 0x7C, float("inf"), where(magnitude > 0x7C, float("nan"), value))
    else:
        value = where(magnitude == 0x7F if _is_ocp(dtype) else bits == -0x80, float("nan"), value)
    return (value.bitcast("i32") | (bits & 1 << 31)).bitcast("f32")


def _encode_fp8(value: Value, dtype: DType) -> Value:
    dropped = _F32_MANTISSA - int(dtype.info.nmant)
    largest = float(dtype.info.max)
    magnitude = where(abs(value) < largest, abs(value), largest)
    bits = magnitude.bitcast("i32") - _rebias(dtype)
    normal = (bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped
    # Adding this makes the smallest subnormal the sum's last place, so the adder does the rounding.
    anchor = magnitude.like(float(dtype.info.smallest_subnormal) * 2**_F32_MANTISSA)
    subnormal = (magnitude + anchor).bitcast("i32") - anchor.bitcast("i32")
    code = where(magnitude < float(dtype.info.smallest_normal), subnormal, normal)
    signed = code | ((value.bitcast("i32") >> 24) & 0x80)
    if _is_ocp(dtype):
        return where(value != value, 0x7F, signed).to("i8")
    return where(value != value, 0x80, where(code == 0, 0, signed)).to("i8")
