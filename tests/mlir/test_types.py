"""Every type of A, B, the Ds and E, alone and mixed."""

import numpy as np
import pytest

import epigemm as eg
from epigemm.spec.dtypes import dtype_of
from tests.helpers import Operands, check, native_type

M, N, K = 40, 80, 96


@pytest.mark.parametrize(
    ("a_type", "b_type", "e_type"),
    [
        ("f16", "f16", "f16"),
        ("bf16", "bf16", "bf16"),
        ("f32", "f32", "f32"),
        ("f64", "f64", "f64"),
        ("f8e4m3fn", "f8e4m3fn", "bf16"),
        ("f8e5m2", "f8e5m2", "bf16"),
        ("i8", "i8", "i32"),
        ("i32", "i32", "i32"),
        ("f16", "i8", "f16"),
        ("i8", "bf16", "bf16"),
        ("f16", "f8e4m3fn", "f16"),
        ("f8e4m3fn", "f8e5m2", "bf16"),
        ("bf16", "f16", "bf16"),
        ("f32", "f64", "f32"),
        ("i8", "i32", "i32"),
    ],
)
@pytest.mark.one_in(12)
def test_products_and_their_default_output(device, config, a_type, b_type, e_type):
    a_type, b_type = native_type(a_type, device), native_type(b_type, device)
    for make in (Operands(exact=True), Operands()):
        a, b, d = make((M, K), a_type), make((K, N), b_type, "C"), make((M, N), e_type)
        e = check(a, b, d, epilogue="acc + d0", exact=make.exact, device=device, config=config)
        assert dtype_of(e.dtype).name == e_type


def test_each_d_has_its_own_type(device, config):
    make = Operands()
    names = ["f16", "bf16", "f32", "f64", "i8", "i32", "f8e4m3fn", "f8e5m2"]
    ds = [make((M, N), native_type(name, device)) for name in names]
    a, b = make((M, K)), make((K, N), layout="C")
    check(a, b, *ds, epilogue="MultiDAdd", out_dtype="f32", device=device, config=config)


def test_fp8_in_and_out_with_scales(device, config):
    make, fp8 = Operands(exact=True), native_type("f8e4m3fn", device)
    a, b = make((M, K), fp8), make((K, N), fp8, "C")
    scales = make((M, 1), "f32"), make((N,), "f32")
    e = check(a, b, *scales, epilogue="acc * d0 * d1", out_dtype=fp8, exact=True, device=device,
              config=config)  # fmt: skip
    assert e.astype(np.float32).max() == float(dtype_of(fp8).info.max)


@pytest.mark.parametrize(("name", "step"), [("f32", 2.0**-22), ("f64", 2.0**-51)])
@pytest.mark.one_in(2)
def test_wide_inputs_are_not_narrowed(device, config, name, step):
    dtype = dtype_of(name).numpy
    a, b, d = np.full((M, K), 1 + step, dtype), np.eye(N, K, dtype=dtype).T, np.zeros((M, N), dtype)
    e = eg.gemm(a, b, d, epilogue="acc + d0", device=device, config=config)
    assert (e == 1 + step).all()


def test_integers_are_exact_past_the_reach_of_f32(device, config):
    a, b = np.full((24, 2048), -127, np.int8), np.full((32, 2048), 127, np.int8).T
    e = eg.gemm(a, b, epilogue="acc * 3 + 2", device=device, config=config)
    assert (e == -127 * 127 * 2048 * 3 + 2).all()


def test_requantising_to_i8(device, config):
    make = Operands()
    a, b, bias = make((M, K), "i8"), make((K, N), "i8", "C"), make((N,), "i32")
    check(a, b, bias, 2.0**-9, epilogue="relu(acc + d0) * d1", out_dtype="i8", exact=True,
          device=device, config=config)  # fmt: skip
