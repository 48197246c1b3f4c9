"""An i32 keeps every bit through the epilogue, although f32 holds only 24."""

import numpy as np
import pytest

import epigemm as eg
from tests.helpers import check

LARGE = np.int32([2**24 + 1, -(2**24) - 3, 2**25 - 1, 2**31 - 70, 70 - 2**31, 123456789, 250, -35])
ZEROS = np.zeros((8, 8), np.int8)

# NumPy itself gives the right value of each, on i32 arrays.
NUMPY = {
    "round": lambda x: (np.round(x), np.rint(x), np.round(x) & 1, np.floor(x) + 0 * np.ceil(x)),
    "decimals": lambda x: (np.round(x, 2), np.round(x, -1), np.round(x, -2), np.round(x // 2, -5)),
    "clip": lambda x: (np.clip(x, 0.0, 1e10), np.clip(x, -np.inf, 2.0**30), np.maximum(x, 0.5)),
    "where": lambda x: (np.where(x > 0, x, 0.0), x == 16777217.0, x < 2.0**25, np.sign(x) * x),
    "floats": lambda x: (x + 1.0, np.fabs(x), np.copysign(x, -1), np.modf(x)[1]),
    "division": lambda x: (x / 1, x // 2.0, x % 2.0, np.trunc(x / 2**24)),
}


@pytest.mark.parametrize("name", NUMPY)
@pytest.mark.one_in(6)
def test_an_integer_output_is_numpys(device, name):
    def epilogue(acc, d):
        return NUMPY[name](acc + d)

    results = check(ZEROS, ZEROS, LARGE, epilogue=epilogue, exact=True, device=device)
    for got, expected in zip(results, NUMPY[name](LARGE), strict=True):
        np.testing.assert_array_equal(got[0], np.rint(expected.astype(np.float64)))


@pytest.mark.one_in(2)
@pytest.mark.emulated
def test_rounding_an_integer_leaves_it_alone(device, config):
    d = np.full((8, 8), 16777217, np.int32)
    options = {"device": device, "config": config}
    assert (eg.gemm(ZEROS, ZEROS, d, epilogue=lambda x, d: np.round(x + d), **options) == d).all()


def test_pytorchs_spellings_give_pytorchs_integers(device):
    torch = pytest.importorskip("torch")

    def spellings(x):
        quotients = (torch.div(x, 3, rounding_mode=mode) for mode in ("trunc", "floor"))
        return *quotients, torch.round(x).int(), x.clamp(min=-5) * x.sign()

    results = eg.gemm(ZEROS, ZEROS, LARGE, epilogue=lambda x, d: spellings(x + d), device=device)
    for got, expected in zip(results, spellings(torch.from_numpy(LARGE)), strict=True):
        np.testing.assert_array_equal(got[0], expected.numpy())


@pytest.mark.emulated
def test_a_small_difference_survives_into_a_float_or_a_bool(device):
    epilogue = "x = acc + d0; maximum(x, -3e9) - (d0 - 1), x == 16777216.0"
    options = {"out_dtype": ("f32", "bool"), "exact": True, "device": device}
    difference, is_equal = check(ZEROS, ZEROS, LARGE, epilogue=epilogue, **options)
    assert (difference == 1).all() and not is_equal.any()


@pytest.mark.one_in(2)
@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_integers_are_summed_before_they_are_rounded(device, dtype):
    d = np.int32([2**24 + 1, -(2**24), 2**31 - 1, 2**31 - 1, -(2**31), -(2**31), 5, 0])
    epilogue = "sum(acc + d0, axis=-1), max(acc + d0, axis=-1)"
    options = {"out_dtype": dtype, "exact": True, "device": device}
    total, greatest = check(ZEROS, ZEROS, d, epilogue=epilogue, **options)
    assert (total == 4).all() and (greatest == greatest.dtype.type(2**31 - 1)).all()


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("dtype", "number"), [(np.int8, 16777217.0), (np.float16, 16777217)])
def test_a_whole_number_among_the_ds_is_not_rounded(device, dtype, number):
    zeros = ZEROS.astype(dtype)
    e = check(zeros, zeros, number, epilogue="acc + d0", out_dtype="i32", exact=True, device=device)
    assert (e == 16777217).all()


def test_a_number_beyond_i32_comes_with_advice_that_keeps_it():
    with pytest.raises(ValueError, match=r"in np.array\(d0, np.float64\)"):
        eg.gemm(ZEROS, ZEROS, 2**31 + 1, epilogue="acc + d0 - 2**31")
    d0 = np.array(2**31 + 1, np.float64)
    assert (eg.gemm(ZEROS, ZEROS, d0, epilogue="acc + d0 - 2**31") == 1).all()


@pytest.mark.parametrize(
    ("ds", "epilogue", "e"),
    [
        (["f32", "f32"], "acc * d0 * d1", "f32"),
        (["i32", "f32"], "gelu((acc + d0) * d1)", "bf16"),
        ([], "rint(acc * 0.01)", "i8"),
        ([], "x = acc * 0.01; x, max(abs(x)), sum(acc > 0)", "f16"),
        (["i32"], "relu(acc + d0), max(acc)", "i32"),
    ],
)
def test_a_quantised_products_epilogue_stays_in_f32(ds, epilogue, e):
    assert eg.Problem(8, 8, 8, a="i8", ds=ds, epilogue=epilogue, e=e).real_type.name == "f32"
