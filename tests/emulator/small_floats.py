"""Conversions to and from floats of 8, 6 and 4 bits.

gfx950's scaled ones follow the pseudocode of the CDNA 4 guide. A scale is the exponent of an f32:
widening multiplies by that power of two, and narrowing divides by it.
"""

import functools

import ml_dtypes
import numpy as np

from .arithmetic import pack
from .listing import HIGH, LOW
from .opcodes import executes
from .vector import selected
from .wave import TYPES

U16, U32, F32 = (TYPES[name] for name in ("u16", "u32", "f32"))

# gfx950's formats and their bits, in the order of their codes in an MFMA's cbsz and blgp.
FORMATS = {
    "fp8": (ml_dtypes.float8_e4m3fn, 8),
    "bf8": (ml_dtypes.float8_e5m2, 8),
    "fp6": (ml_dtypes.float6_e2m3fn, 6),
    "bf6": (ml_dtypes.float6_e3m2fn, 6),
    "fp4": (ml_dtypes.float4_e2m1fn, 4),
}
_WIDE = "(f32|f16|bf16)"


@functools.cache
def _values(name):
    dtype, bits = FORMATS[name]
    return np.arange(1 << bits).astype(np.uint8).view(dtype).astype(np.float64)


def powers_of_two(exponents):
    """The values of E8M0 codes."""
    return np.where(exponents == 255, np.nan, np.ldexp(1.0, exponents.astype(np.int32) - 127))


def unpacked(rows, name):
    """The values in rows of bytes, whose first element is in the lowest bits."""
    if (bits := FORMATS[name][1]) < 8:
        fields = np.unpackbits(rows, axis=1, bitorder="little").reshape(len(rows), -1, bits)
        rows = fields @ (1 << np.arange(bits, dtype=np.uint8))
    return _values(name)[rows]


def _packed(values, name):
    """The reverse, rounding to even. The formats with neither NaN nor infinity saturate."""
    dtype, bits = FORMATS[name]
    if bits < 8:
        values = np.copysign(np.fmin(np.abs(values), _values(name).max()), values)
    fields = np.unpackbits(values.astype(dtype).view(np.uint8)[..., None], -1, bits, "little")
    return np.packbits(fields.reshape(len(values), -1), axis=1, bitorder="little")


def _scale(wave, operand):
    return powers_of_two(wave.read(operand, F32).view(U32) >> 23 & 255)[:, None]


def _rows(wave, operand):
    """Each lane's bytes of an operand, which may also be a scalar or a constant."""
    if operand.file == "v":
        return wave.read_bytes(operand)
    return wave.read(operand, U32)[:, None].view(np.uint8)


# ---- With a scale ----------------------------------------------------------------------------


@executes(f"v_cvt_scalef32_(pk_|pk32_)?{_WIDE}_(fp8|bf8|fp6|bf6|fp4)", "op_sel")
def widen_and_scale(wave, instruction, packing, wide, narrow):
    """op_sel's first two flags number the source's byte, or its first flag the source's half."""
    target, source, scale = instruction.operands
    flags = instruction.modifiers.get("op_sel", [0, 0, 0])
    size = {None: 1, "pk_": 2, "pk32_": 32}[packing] * FORMATS[narrow][1] // 8
    first = flags[0] + 2 * flags[1] if size == 1 else 2 * flags[0]
    values = unpacked(_rows(wave, source)[:, first : first + size], narrow) * _scale(wave, scale)
    result = values.astype(TYPES[wide])
    if packing or wide == "f32":
        wave.write_bytes(target, result)
    else:
        wave.write(target._replace(part=HIGH if flags[-1] else LOW), result[:, 0])


@executes(f"v_cvt_scalef32_(pk|pk32|2xpk16)_(fp8|bf8|fp6|bf6|fp4)_{_WIDE}", "op_sel")
def scale_and_narrow(wave, instruction, packing, narrow, wide):
    """op_sel's last two flags number the result's byte, or its last flag the result's half."""
    target, *sources, scale = instruction.operands
    if packing == "pk" and wide == "f32":
        columns = [wave.read(source, F32) for source in sources]
    else:
        columns = [_rows(wave, source).view(TYPES[wide]) for source in sources]
    values = np.stack(columns, axis=-1).reshape(len(wave.lanes), -1)  # two sources alternate
    codes = _packed(values.astype(np.float64) / _scale(wave, scale), narrow)
    if packing != "pk":
        wave.write_bytes(target, codes)
        return
    *_, low, high = instruction.modifiers.get("op_sel", [0, 0])
    part = (8 * (low + 2 * high), 8) if narrow == "fp4" else (16 * high, 16)
    wave.write(target._replace(part=part), codes.view(f"u{codes.shape[1]}")[:, 0])


# ---- Without one, in the chip's own 8-bit formats --------------------------------------------


def _widen(wave, bits, flavour):
    return bits.astype(np.uint8).view(getattr(wave.chip, flavour)).astype(F32)


@executes("v_cvt_f32_(fp8|bf8)", "byte_sel")
def from_fp8(wave, instruction, flavour):
    target, source = instruction.operands
    bits = wave.read(source, U32) >> 8 * instruction.modifiers.get("byte_sel", 0)
    wave.write(target, _widen(wave, bits, flavour))


@executes("v_cvt_pk_f32_(fp8|bf8)", "op_sel")
def from_fp8_pair(wave, instruction, flavour):
    target, (source,) = selected(instruction)
    bits = wave.read(source, U16)
    wave.write(target, pack(_widen(wave, bits, flavour), _widen(wave, bits >> 8, flavour)))


@executes("v_cvt_pk_(fp8|bf8)_f32", "op_sel")
def to_fp8_pair(wave, instruction, flavour):
    """Overflow gives NaN or infinity: these kernels leave the mode that saturates off."""
    target, sources = selected(instruction)
    pair = pack(*(wave.read(source, F32).astype(getattr(wave.chip, flavour)) for source in sources))
    wave.write(target._replace(part=target.part or LOW), pair)


@executes("v_dot4_f32_(fp8|bf8)_(fp8|bf8)")
def dot(wave, instruction, *flavours):
    target, *factors, addend = instruction.operands
    a, b = (_widen(wave, _rows(wave, x), name) for x, name in zip(factors, flavours, strict=True))
    wave.write(target, ((a * b).sum(axis=1, dtype=float) + wave.read(addend, F32)).astype(F32))
