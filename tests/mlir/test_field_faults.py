"""Faults that users of other GEMM libraries have reported, each as a small input."""

import numpy as np
import pytest

import epigemm as eg
from epigemm.compiler.choice import candidates
from tests.helpers import Operands, assert_right, check, poisoned, target_of


def random_factors(m, n, k, dtype="f16"):
    make = Operands()
    return make((m, k), dtype), make((k, n), dtype, "C")


def test_partial_sums_are_not_kept_in_low_precision(device):
    a, b = random_factors(32, 512, 7168, "bf16")
    exact = eg.reference(a, b)
    whole, split = (
        np.linalg.norm(check(a, b, split_k=split_k, device=device).astype(np.float64) - exact)
        for split_k in (1, 16)
    )
    assert split <= 1.001 * whole  # a few elements round the other way


def test_the_epilogue_is_not_applied_to_each_slice(device, config):
    a, b, d = (np.ones(shape, np.float16) for shape in [(16, 128), (128, 16), (16, 16)])
    b[64:] = -1
    e = eg.gemm(a, b, d, epilogue="relu(acc + d0)", split_k=2, device=device, config=config)
    assert (e == 1).all()


@pytest.mark.one_in(3)
@pytest.mark.parametrize("split_k", [3, 7, 64])
def test_more_slices_than_k_can_fill(device, config, split_k):
    check(*random_factors(4, 64, 40), split_k=split_k, device=device, config=config)


def test_neither_output_nor_workspace_need_be_zero(device, config):
    a, b = random_factors(1, 256, 4096)
    options = {"split_k": 16, "device": device, "config": config}
    results = set()
    for _ in range(3):
        eg.gemm(np.full_like(a, np.nan), b, **options)  # leaves NaN in the workspace
        results.add(check(a, b, out=poisoned((1, 256)), **options).tobytes())
    assert len(results) == 1


@pytest.mark.one_in(2)
@pytest.mark.parametrize("shape", [(1, 256, 4096), (64, 64, 4096)], ids=str)
def test_split_k_is_not_dropped(device, shape):
    a, b = random_factors(*shape)
    whole, split = (
        eg.compile(eg.Problem.like(a, b), target=target_of(device).name, config=config)
        for config in (eg.Config(split_k=1), eg.Config(split_k=4))
    )
    for artifact in (whole, split):
        assert_right(eg.load(artifact, device=device)(a, b), a, b)
    assert (whole.config.split_k, split.config.split_k) == (1, 4)
    assert whole.assembly != split.assembly


def test_ds_are_indexed_rightly_when_m_differs_from_n(device, config):
    make = Operands(1)
    ds = make((128, 256)), make((128, 256)), make((256,))
    check(*random_factors(128, 256, 64), *ds, epilogue="acc * d0 - d1 + d2", device=device,
          config=config)  # fmt: skip


@pytest.mark.one_in(3)
@pytest.mark.parametrize("layout", "RC")
@pytest.mark.parametrize("shape", [(8, 1), (1, 8), (8,)], ids=str)
def test_bias_runs_along_the_right_axis(device, shape, layout):
    zeros, bias = np.zeros((8, 8), np.float16), np.arange(8, dtype=np.float16).reshape(shape)
    out = poisoned((8, 8), layout=layout)
    eg.gemm(zeros, zeros, bias, epilogue="acc + d0", out=out, device=device)
    np.testing.assert_array_equal(out, zeros + bias)


@pytest.mark.slow_on_cpu
def test_a_scalar_is_not_baked_into_a_cached_kernel(device):
    a, b, d = (np.ones(shape, np.float32) for shape in [(2, 3), (3, 2), (2, 2)])

    def captures_s(acc, d):
        return eg.ops.relu(s * acc + s * d)

    for s in (0.5, 2.0, 0.5):
        given = eg.gemm(a, b, d, s, epilogue="relu(d1 * acc + d1 * d0)", device=device)
        captured = eg.gemm(a, b, d, epilogue=captures_s, device=device)
        assert (given == 4 * s).all() and (captured == 4 * s).all()


def test_the_accumulator_is_not_rounded_before_the_epilogue(device, config):
    a, b = np.full((16, 512), 16, np.float16), np.full((16, 512), 16, np.float16).T
    d0, d1 = np.full((16, 16), 2.0**-8, np.float16), np.ones((16, 16), np.float16)
    e = eg.gemm(a, b, d0, d1, epilogue="acc * d0 * d1", device=device, config=config)
    assert (e == 512).all()


def test_a_ragged_shape_with_an_epilogue(device):
    d = Operands(1)((1024, 196))
    check(*random_factors(1024, 196, 1024), d, epilogue="relu(acc + d0)", device=device)


@pytest.mark.slow_on_cpu
def test_a_hand_set_tiling_is_right_or_refused(device):
    a, b = np.ones((64, 64), np.float32), np.ones((64, 16), np.float32)
    configs = candidates(eg.Problem.like(a, b), target_of(device), eg.Config())
    tiles = [(16, 16, 16), (64, 32, 16), (48, 64, 32), (7, 5, 3), (256, 256, 256)]
    for config in [*configs, *(eg.Config(tile=tile) for tile in tiles)]:
        try:
            e = eg.gemm(a, b, device=device, config=config)
        except ValueError as refusal:
            assert config not in configs and "tile" in str(refusal)
        else:
            assert (e == 64).all(), config


def test_a_skinny_shape(device):
    check(*random_factors(8, 4096, 4096), device=device)


def test_the_layout_of_a_gated_weight_is_not_assumed(device):
    a, w = np.ones((1, 1), np.float32), np.array([[1, 2, 10, -20]], np.float32)
    options = {"epilogue": "silu(acc0) * acc1", "device": device}
    halves = eg.gemm(a, (w[:, :2], w[:, 2:]), **options)
    interleaved = eg.gemm(a, (w[:, 0::2], w[:, 1::2]), **options)
    np.testing.assert_allclose(halves, [[7.3106, -35.2319]], rtol=2e-5)
    np.testing.assert_allclose(interleaved, [[1.4621, -199.991]], rtol=2e-5)
