"""Loads are exact. A store rounds once, to nearest even, and integers and fp8 saturate."""

import numpy as np
import pytest

import epigemm as eg
from epigemm.spec.dtypes import dtype_of
from tests.helpers import target_of

FP8 = ["f8e4m3fn", "f8e5m2", "f8e4m3fnuz", "f8e5m2fnuz"]


def every_value(name):
    dtype = dtype_of(name)
    return np.arange(2**dtype.bits).astype(f"uint{dtype.bits}").view(dtype.numpy)


def widened(values):
    with np.errstate(invalid="ignore"):
        return values.astype(np.float64)


def stored(values, out_type, **options):
    """`values`, passed through a kernel's epilogue as a D."""
    d = np.resize(values, (-(-len(values) // 64), 64))
    a, b = np.ones((len(d), 16), np.float16), np.ones((64, 16), np.float16).T
    e = eg.gemm(a, b, d, epilogue="where(acc > 0, d0, 0)", out_dtype=out_type, **options)
    return widened(e).ravel()[: len(values)]


def require_type(name, device):
    if dtype_of(name).is_fp8 and dtype_of(name) not in target_of(device).fp8:
        pytest.skip(f"{target_of(device)} has no {name}")


@pytest.mark.parametrize("name", [*FP8, "i8", "f16", "bf16"])
@pytest.mark.one_in(8)
def test_every_code_loads_exactly(device, name):
    require_type(name, device)
    codes = every_value(name)
    got, exact = stored(codes, "f32", device=device), widened(codes)
    np.testing.assert_array_equal(got, exact)
    assert (np.signbit(got) == np.signbit(exact))[~np.isnan(exact)].all()


@pytest.mark.parametrize("name", FP8)
@pytest.mark.one_in(2)
def test_every_fp8_code_multiplies_exactly(device, config, name):
    require_type(name, device)
    a = np.zeros((256, 32), dtype_of(name).numpy)
    a[:, 3] = every_value(name)
    b = np.ones((16, 32), a.dtype).T
    e = eg.gemm(a, b, out_dtype="f32", device=device, config=config)
    np.testing.assert_array_equal(e, np.tile(widened(a[:, 3:4]), 16))


@pytest.mark.parametrize("source", ["f32", "f64"])
@pytest.mark.parametrize("name", [*FP8, "f16", "bf16"])
@pytest.mark.one_in(12)
def test_ties_and_their_neighbours(device, name, source):
    require_type(name, device)
    source = dtype_of(source).numpy.type
    values = widened(every_value(name))
    codes = np.flatnonzero(np.isfinite(values) & ~np.signbit(values))[:-1]
    codes = codes[(values[codes] > 2.0**-126) | (name != "bf16")]  # f32 subnormals may be flushed
    below, above = values[codes], values[codes + 1]
    ties = ((below + above) / 2).astype(source)
    given = np.concatenate([ties, np.nextafter(ties, source(0)), np.nextafter(ties, source("inf"))])
    expected = np.concatenate([np.where(codes % 2, above, below), below, above])
    given, expected = np.concatenate([given, -given]), np.concatenate([expected, -expected])
    top = float(dtype_of(name).info.max) if name in FP8 else np.inf
    given = np.concatenate([given, np.array([3.4e38, np.inf, -np.inf, np.nan], source)])
    expected = np.concatenate([expected, [top, top, -top, np.nan]])
    np.testing.assert_array_equal(stored(given, name, device=device), expected)


@pytest.mark.parametrize("source", ["f32", "f64"])
@pytest.mark.parametrize("name", ["i8", "i32"])
@pytest.mark.one_in(2)
def test_integer_stores_saturate(device, name, source):
    low, high = dtype_of(name).info.min, dtype_of(name).info.max
    cases = [(0.5, 0), (1.5, 2), (2.5, 2), (-0.5, 0), (-1.5, -2), (2.51, 3), (126.5, 126),
             (high + 0.5, high), (high + 1, high), (low - 1, low), (low, low), (1e30, high),
             (-1e30, low), (np.inf, high), (-np.inf, low), (np.nan, 0)]  # fmt: skip
    given, expected = np.transpose(cases)
    got = stored(given.astype(dtype_of(source).numpy), name, device=device)
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    ("name", "cases"),
    [
        ("i8", [(127, 127), (128, 127), (-129, -128), (2**31 - 1, 127), (-(2**31), -128)]),
        # Through an f32, the first would become a tie and then round down.
        ("bf16", [(2**30 + 2**22 + 1, 2**30 + 2**23), (2**30 + 2**22, 2**30), (-257, -256)]),
        ("f32", [(2**24 + 1, 2**24), (2**24 + 3, 2**24 + 4), (2**31 - 1, 2**31)]),
    ],
)
@pytest.mark.one_in(2)
def test_an_integer_is_rounded_once(device, name, cases):
    given, expected = np.transpose(cases)
    np.testing.assert_array_equal(stored(given.astype(np.int32), name, device=device), expected)
