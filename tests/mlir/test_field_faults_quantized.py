"""Faults that other libraries had in quantised products. A is ones, unless it says otherwise."""

import ml_dtypes
import numpy as np
import pytest

import epigemm as eg
from tests.formats import from_codes, table_of
from tests.helpers import target_of

ONE = 0x38  # in e4m3fn


def ones(*shape):
    return np.ones(shape, ml_dtypes.bfloat16)


def assert_equal(result, expected, device):
    is_exact = target_of(device).half_errors.bias_factor == 1
    np.testing.assert_allclose(result, np.float32(expected), rtol=0 if is_exact else 1e-4)


@pytest.mark.one_in(4)
@pytest.mark.parametrize("split_k", [1, 2])
@pytest.mark.parametrize("is_a_quantised", [False, True])
def test_the_last_short_block_of_k_keeps_its_scale(split_k, is_a_quantised, device):
    w = from_codes(np.full((16, 192), ONE), [[1, 4]], (128, 128), "f8e4m3fn")
    a = from_codes(np.full((1, 192), ONE), [[1, 1]], (1, 128), "f8e4m3fn")
    a = a if is_a_quantised else ones(1, 192)
    result = eg.gemm(a, w.T, out_dtype="f32", split_k=split_k, device=device)
    assert_equal(result, np.full((1, 16), 384), device)


def test_no_waves_scale_leaks_into_the_next(device):
    a = from_codes(np.full((256, 128), ONE), [[2], [4]], (128, 128), "f8e4m3fn")
    w = from_codes(np.full((128, 128), ONE), [[1], [2]], (64, 128), "f8e4m3fn")
    result = eg.gemm(a, w.T, out_dtype="f32", device=device)
    assert_equal(result, np.kron([[256, 512], [512, 1024]], np.ones((128, 64))), device)


def test_e8m0_codes_are_exponents(device):
    w = from_codes(np.full((4, 32), 2), [[127], [134], [103], [255]], (1, 32), "f4e2m1", "e8m0")
    result = eg.gemm(ones(1, 32), w.T, out_dtype="f32", device=device)
    assert_equal(result, [[32, 4096, 2**-19, np.nan]], device)


def test_fp4_has_a_zero_and_a_subnormal(device):
    w = from_codes(np.arange(32)[None] % 16, [[127]], (1, 32), "f4e2m1", "e8m0")
    result = eg.gemm(np.eye(16, 32, dtype=ml_dtypes.bfloat16), w.T, out_dtype="f32", device=device)
    positive = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    assert [*table_of("f4e2m1")] == [*positive, *(-x for x in positive)]
    assert_equal(result[:, 0], table_of("f4e2m1"), device)


def test_a_zero_point_does_not_wrap(device):
    w = from_codes(np.full((8, 32), 5), np.ones((8, 1)), (1, 32), "u4", zeros=np.zeros((8, 1)))
    assert_equal(eg.gemm(ones(1, 32), w.T, out_dtype="f32", device=device), [[160] * 8], device)
