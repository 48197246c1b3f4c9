"""`eg.quantize` on every device, against a search for the nearest of each format's values."""

import numpy as np
import pytest

import epigemm as eg
from epigemm._quantized.rounding import quantized
from tests.formats import bits_of, table_of
from tests.helpers import Operands, check

# The codes' type, the block, the scales' type, zeros, and the shape.
CASES = {
    "activations": ("f8e4m3fn", (1, 128), None, False, (37, 384)),
    "activations_ragged": ("f8e4m3fn", (1, 128), None, False, (2, 5, 203)),
    "fp8_blocks": ("f8e4m3fn", (128, 128), None, False, (130, 272)),
    "fp8_tensor": ("f8e4m3fn", (-1, -1), None, False, (2, 9, 40)),
    "fnuz": ("f8e4m3fnuz", (1, 64), None, False, (5, 192)),
    "e5m2_odd": ("f8e5m2", (3, 5), "f16", False, (10, 23)),
    "mxfp8": ("f8e4m3fn", (1, 32), "e8m0", False, (9, 96)),
    "i8_rows": ("i8", (1, -1), None, False, (3, 5000)),
    "i8_zeros": ("i8", (1, 48), "bf16", True, (7, 100)),
    "i8_columns": ("i8", (-1, 1), None, False, (50, 6)),
    "i4": ("i4", (1, 128), None, False, (11, 320)),
    "i4_odd": ("i4", (1, 32), "f32", False, (4, 71)),
    "i4_zeros_turned": ("i4", (32, 1), None, True, (71, 6)),
    "u4": ("u4", (1, 64), "f16", True, (3, 6, 128)),
    "u4_symmetric": ("u4", (2, 6), None, False, (5, 20)),
    "u4_tensor": ("u4", (-1, -1), None, True, (6, 33)),
    "mxfp4": ("f4e2m1", (1, 32), None, False, (12, 160)),
    "nvfp4": ("f4e2m1", (1, 16), "f8e4m3fn", False, (3, 7, 80)),
}


def spread(part, shape, block):
    rows, columns = (np.arange(n) // (n if x < 0 else x) for n, x in zip(shape, block, strict=True))
    return part[..., rows[:, None], columns]


def assert_nearest(x, w):
    """No value of the format is nearer, under the block's scale, and no element was clipped."""
    x, values, table = x.astype(np.float64), w.dequantize("f64"), table_of(w.dtype)
    _, _, scales, zeros, whole = w._format.scaling(w._parts)
    scales = scales.view(w._format.scale_dtype.numpy).astype(np.float64)
    scales = spread(scales * (1 if whole is None else whole), x.shape[-2:], w.block)
    zeros = 0 if zeros is None else spread(zeros, x.shape[-2:], w.block)
    table = np.unique(table[np.isfinite(table)])
    wanted = x / scales + zeros
    above = np.searchsorted(table, wanted).clip(1, len(table) - 1)
    least = np.minimum(np.abs(table[above] - wanted), np.abs(table[above - 1] - wanted))
    assert (np.abs(values - x) / scales <= least + 2e-7 * (1 + np.abs(wanted))).all()
    assert table[0] - 0.501 <= wanted.min() and wanted.max() <= table[-1] * 1.000001 + 0.501
    return wanted - zeros


@pytest.mark.one_in(8)
@pytest.mark.parametrize("name", CASES)
def test_each_element_gets_the_nearest_code(name, device):
    dtype, block, scale_dtype, zeros, shape = CASES[name]
    x = Operands()(shape, "bf16")
    x *= np.exp2(np.arange(shape[-2]) % 5 - 2)[:, None].astype(x.dtype)
    w = quantized(x, dtype, block, scale_dtype, zeros, device)
    assert (w.shape, w.dtype, w.block) == (shape, dtype, block)
    quotients = assert_nearest(x, w)
    table = table_of(dtype)
    assert np.abs(quotients).max() > 0.4 * table[np.isfinite(table)].max()  # the range is used


@pytest.mark.one_in(3)
@pytest.mark.parametrize("dtype", ["i4", "i8", "f4e2m1", "f8e4m3fn", "f8e5m2"])
def test_a_tie_goes_to_the_even_code(dtype, device):
    table = table_of(dtype)[: 2 ** (bits_of(dtype) - 1)]
    table = table[np.isfinite(table)]
    middles = (table[:-1] + table[1:]) / 2
    x = np.float32([[table[-1], *middles, *-middles]]) * 3
    even = table[(np.arange(len(middles)) + 1) // 2 * 2]
    w = quantized(x, dtype, (1, -1), "f32", False, device)
    np.testing.assert_array_equal(w.dequantize()[0], 3 * np.array([table[-1], *even, *-even]))


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", ["activations", "mxfp8", "i8_zeros", "mxfp4", "i4_odd"])
def test_blocks_of_zeros_of_extremes_and_of_nan(name, device):
    dtype, block, scale_dtype, zeros, _ = CASES[name]
    x = Operands()((7, block[1]), "f32")
    x[0], x[1], x[2] = 0, x[1] * 1e-30, x[2] * 1e37
    x[3, 5], x[4, 1], x[5, -1] = np.nan, np.inf, -np.inf
    w = quantized(x, dtype, block, scale_dtype, zeros, device)
    values = w.dequantize("f64")
    assert not values[0].any() and np.isnan(values[3:6]).all()
    assert_nearest(x[:3], w[:3])
    assert_nearest(x[6:], w[6:])


def test_views_and_empty_matrices():
    x = Operands()((40, 300), "bf16")
    for view in (x[3:, 7:263], x[::2], x[:0], x[:, :0]):
        w = eg.quantize(view, "i4", block=(1, 128))
        same = eg.quantize(view.copy(), "i4", block=[1, 128])
        assert w.shape == view.shape and np.array_equal(w.dequantize(), same.dequantize())
    turned = eg.quantize(x.T, "i4", block=(128, 1))
    assert np.array_equal(turned.dequantize(), eg.quantize(x, "i4", block=(1, 128)).T.dequantize())
    assert w._stored.strides[0] % 16 == 0
    check(Operands()((3, 300), "bf16"), turned)


def test_one_kernel_serves_every_size(cold_cache, compiles):
    for shape in [(1, 128), (77, 1024), (2, 3, 16)]:
        eg.quantize(Operands()(shape, "bf16"), "f8e4m3fn", block=(1, 128))
    assert len(compiles) == 1


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.ones(8, np.float32), {}, "x has shape .8,.; give a matrix"),
        (np.ones((2, 8), np.int8), {}, "x is i8; give floats"),
        (None, {"dtype": "f16"}, "dtype is 'f16'; use one of i4, u4, f4e2m1"),
        (None, {"block": 8}, "block is 8; give its rows and columns"),
        (None, {"block": (0, 8)}, "each is at least 1"),
        (None, {"block": (1.0, 8)}, "each of block is 1.0"),
        (None, {"block": (1, 3)}, "two to a byte"),
        (None, {"scale_dtype": "i8"}, "scale_dtype is 'i8'"),
        (None, {"dtype": "f4e2m1", "zeros": True}, "no zero points"),
    ],
)
def test_refusals(x, options, message):
    x = np.ones((2, 8), np.float32) if x is None else x
    with pytest.raises(eg.Error, match=message):
        eg.quantize(x, **{"dtype": "i4", "block": (1, 8)} | options)
