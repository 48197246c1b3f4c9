"""An f32 product sums each 256 terms of K by themselves, whatever its order and its blocks."""

import numpy as np
import pytest

import epigemm as eg
from tests.helpers import Operands

K = 1100
INVARIANT = eg.Config(batch_invariant=True)


def by_segments(a, b):
    """The product of each segment is one chain of multiply-adds in any kernel."""
    starts = range(0, len(b), 256)
    return sum(eg.gemm(a[:, x : x + 256], b[x : x + 256], config=INVARIANT) for x in starts)


@pytest.mark.parametrize(
    ("m", "layout"),
    [(3, "R"), (11, "R"), (20, "C"), (100, "C")],
    ids=["sweeps", "strips", "streamed", "blocks"],
)
@pytest.mark.one_in(2)
def test_a_long_product_is_as_accurate_as_blas(m, layout):
    """One long sum would be off by over 1e-6, and OpenBLAS is by 4e-7."""
    draw = Operands()
    a, b = draw((m, 8192), "f32"), draw((8192, 96), "f32", layout)
    exact = a.astype(float) @ b
    assert np.linalg.norm(eg.gemm(a, b, split_k=1) - exact) < 4e-7 * np.linalg.norm(exact)


@pytest.mark.parametrize("depth", [48, 400, 768, 2048])
@pytest.mark.parametrize(("m", "layout"), [(2, "R"), (20, "R"), (70, "C")])
@pytest.mark.one_in(6)
def test_the_bits_do_not_follow_the_blocks(m, layout, depth):
    draw = Operands()
    a, b = draw((m, K), "f32"), draw((K, 70), "f32", layout)
    config = eg.Config(tile=(24, 64, depth), split_k=1)
    fixed = eg.load(eg.compile(eg.Problem.like(a, b), target="cpu", config=config))
    for result in fixed(a, b), eg.gemm(a, b, config=config):
        np.testing.assert_array_equal(result, by_segments(a, b))


def test_a_wide_and_shallow_tile_still_fits():
    """Release 0.1 took it, and 256 rows of it would not fit a worker's memory."""
    draw = Operands()
    a, b = draw((96, K), "f32"), draw((K, 4136), "f32")
    config = eg.Config(tile=(96, 4096, 16), split_k=1)
    fixed = eg.load(eg.compile(eg.Problem.like(a, b), target="cpu", config=config))
    np.testing.assert_array_equal(fixed(a, b), by_segments(a, b))


@pytest.mark.slow
@pytest.mark.parametrize(("m", "layout"), [(2, "R"), (20, "R"), (70, "C")])
def test_each_product_of_a_pair_or_a_group_has_its_own(m, layout):
    draw = Operands()
    a, bs = draw((m + 3, K), "f32"), draw((2, K, 70), "f32", layout)
    wanted = [by_segments(a, b) for b in bs]
    pair = eg.gemm(a, tuple(bs), epilogue="acc0, acc1", config=INVARIANT)
    np.testing.assert_array_equal(pair, wanted)
    groups = eg.grouped_gemm(a, bs, offsets=[m, m + 3], config=INVARIANT)
    np.testing.assert_array_equal(groups, np.vstack([wanted[0][:m], wanted[1][m:]]))
