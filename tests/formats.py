"""Quantised operands for tests, and a decoder that is written from each format's description."""

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

import epigemm as eg

# The exponent's bits, the mantissa's bits and the bias.
_FLOATS = {
    "f4e2m1": (2, 1, 1),
    "f8e4m3fn": (4, 3, 7),
    "f8e5m2": (5, 2, 15),
    "f8e4m3fnuz": (4, 3, 8),
    "f8e5m2fnuz": (5, 2, 16),
}
CODES = ("i4", "u4", "i8", *_FLOATS)
_WIDE = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


def bits_of(dtype):
    return 4 if dtype in ("i4", "u4", "f4e2m1") else 8


def value_of(code, dtype):
    """The number that these bits stand for."""
    width = bits_of(dtype)
    if dtype == "e8m0":
        return math.nan if code == 255 else 2.0 ** (code - 127)
    if dtype not in _FLOATS:
        return float(code - (code >> width - 1 << width) * (dtype != "u4"))
    exponent_bits, mantissa_bits, bias = _FLOATS[dtype]
    sign, magnitude = -1 if code >> width - 1 else 1, code % 2 ** (width - 1)
    exponent, mantissa = divmod(magnitude, 2**mantissa_bits)
    if (dtype.endswith("fnuz") and code == 0x80) or (dtype == "f8e4m3fn" and magnitude == 0x7F):
        return math.nan
    if dtype == "f8e5m2" and exponent == 2**exponent_bits - 1:
        return math.nan if mantissa else sign * math.inf
    return sign * (bool(exponent) + mantissa / 2**mantissa_bits) * 2.0 ** (max(exponent, 1) - bias)


def table_of(dtype):
    return np.array([value_of(code, dtype) for code in range(2 ** bits_of(dtype))])


def decoded(codes, scales, block, dtype, scale_dtype="f32", zeros=None, tensor_scale=None):
    """`codes` has one code to a byte. Scales of 8 bits are bytes too."""
    rows, columns = (
        np.arange(n) // (max(n, 1) if length == -1 else length)
        for n, length in zip(codes.shape[-2:], block, strict=True)
    )
    own = np.s_[..., rows[:, None], columns]
    scales = scales.astype(np.float64) if scale_dtype in _WIDE else table_of(scale_dtype)[scales]
    with np.errstate(all="ignore"):
        values = (table_of(dtype)[codes] - (0 if zeros is None else zeros[own])) * scales[own]
    return values if tensor_scale is None else values * np.asarray(tensor_scale)[..., None, None]


def from_codes(codes, scales, block, dtype, scale_dtype="f32", **parts):
    """A Quantized of codes that are one to a byte. It checks what the library takes it for."""
    codes = np.asarray(codes, np.uint8)
    scales = np.asarray(scales, _WIDE.get(scale_dtype, np.uint8))
    stored, length = codes, codes.shape[-1]
    if bits_of(dtype) == 4:
        even = np.concatenate([codes, np.full((*codes.shape[:-1], length % 2), 9, np.uint8)], -1)
        stored = even[..., 0::2] | even[..., 1::2] << 4
    given = dict(parts)
    if stored.shape[-1] * 8 > length * bits_of(dtype) and block[1] != -1 and length % block[1] == 0:
        scales = np.concatenate([scales, scales[..., -1:]], -1)  # for the code that fills the byte
        if "zeros" in parts:
            given["zeros"] = np.concatenate([parts["zeros"], parts["zeros"][..., -1:]], -1)
    w = eg.Quantized(stored, scales, block=block, dtype=dtype, scale_dtype=scale_dtype, **given)
    w = w if w.shape[-1] == length else w[..., :length]
    np.testing.assert_allclose(
        w.dequantize("f64"), decoded(codes, scales, block, dtype, scale_dtype, **parts), 1e-15
    )
    return w


class Format(NamedTuple):
    """Call it with a shape, such as [N, K], for a seeded Quantized.

    With `exact` the values are small multiples of powers of two, which every type sums exactly.
    """

    dtype: str
    block: tuple[int, int]
    scale_dtype: str = "f32"
    zeros: bool = False
    tensor_scale: bool = False

    def __call__(self, shape, seed=0, exact=False):
        generator, table = np.random.default_rng(seed), table_of(self.dtype)
        is_usable = np.abs(table) <= (16 if exact else 500)
        if exact:
            is_usable &= np.nan_to_num(table, posinf=0, neginf=0) % 0.5 == 0
        codes = generator.choice(np.flatnonzero(is_usable), shape)
        lengths = zip(shape[-2:], self.block, strict=True)
        blocks = (*shape[:-2], *(1 if x == -1 else -(-n // x) for n, x in lengths))
        if self.scale_dtype in _WIDE:
            scales = generator.choice([0.5, 1, 2], blocks)
            scales *= 1 if exact else generator.uniform(0.5, 1, blocks) / table[is_usable].max()
        else:
            values = table_of(self.scale_dtype)
            fits = np.isin(values, [0.5, 1, 2]) if exact else (values >= 2**-6) & (values <= 0.5)
            scales = generator.choice(np.flatnonzero(fits), blocks)
        parts = {}
        if self.zeros:
            parts["zeros"] = generator.integers(0, 16, blocks) - 8 * (self.dtype != "u4")
        if self.tensor_scale:
            whole = generator.choice([0.5, 2] if exact else [0.3, 0.7, 1.1], shape[:-2])
            parts["tensor_scale"] = np.float32(whole)
        return from_codes(codes, scales, self.block, self.dtype, self.scale_dtype, **parts)


# The formats that checkpoints and `eg.quantize` give, as [N, K].
WEIGHTS = {
    "i4": Format("i4", (1, 128), "bf16"),
    "awq": Format("u4", (1, 64), "f16", zeros=True),
    "i4_zeros": Format("i4", (1, 32), "f32", zeros=True),
    "mxfp4": Format("f4e2m1", (1, 32), "e8m0"),
    "nvfp4": Format("f4e2m1", (1, 16), "f8e4m3fn", tensor_scale=True),
    "i8_channel": Format("i8", (1, -1)),
    "i8_groups": Format("i8", (1, 128), "f16"),
    "fp8_blocks": Format("f8e4m3fn", (128, 128)),
    "fp8_tensor": Format("f8e4m3fn", (-1, -1)),
    "fnuz_blocks": Format("f8e4m3fnuz", (128, 128)),
    "mxfp8": Format("f8e4m3fn", (1, 32), "e8m0"),
    "e5m2_odd": Format("f8e5m2", (3, 20), "bf16"),
}
# Those of A, as [M, K], and of B, where both are quantised.
BOTH = {
    "fp8_blocks": (Format("f8e4m3fn", (1, 128)), WEIGHTS["fp8_blocks"]),
    "fp8_rows": (Format("f8e4m3fn", (1, -1)), Format("f8e4m3fn", (1, -1))),
    "fnuz_blocks": (Format("f8e4m3fnuz", (1, 128)), WEIGHTS["fnuz_blocks"]),
    "i8_rows": (Format("i8", (1, -1)), WEIGHTS["i8_channel"]),
    "i8_groups": (Format("i8", (1, 128)), WEIGHTS["i8_groups"]),
    "mxfp8": (WEIGHTS["mxfp8"], WEIGHTS["mxfp8"]),
    "mxfp4": (WEIGHTS["mxfp4"], WEIGHTS["mxfp4"]),
    "i8_by_awq": (Format("i8", (1, 64)), WEIGHTS["awq"]),
}
