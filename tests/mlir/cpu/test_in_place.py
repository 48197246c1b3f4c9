"""The loops that read B where it lies: dots over each kind of codes, sweeps, and small groups."""

from dataclasses import replace

import numpy as np
import pytest

import epigemm as eg
from epigemm.compiler.build import build
from epigemm.compiler.menu import entry_for
from epigemm.spec.targets.cpu import host_cpu
from tests.formats import WEIGHTS, Format, from_codes
from tests.helpers import Operands, assert_right, check, check_groups

FORMATS = WEIGHTS | {
    "e5m2": Format("f8e5m2", (1, 64)),
    "i8_zeros": Format("i8", (2, 16), "f16", zeros=True),
    "long_blocks": Format("u4", (1, 384), "f32", zeros=True, tensor_scale=True),
}
# K has a ragged end, whole steps, and fewer scales than a vector holds or more.
SHAPES = [(203, 171), (37, 1408), (9, 40), (64, 2261)]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("m", "vector_bytes"), [(1, None), (3, None), (1, 64), (2, 16)])
@pytest.mark.one_in(60)
def test_dots_decode_each_format_at_each_width_of_vector(name, m, vector_bytes):
    """LLVM splits or joins the vectors of another CPU to fit this one."""
    host, draw, kernel = host_cpu(), Operands(exact=True), None
    level = replace(host.level, vector_bytes=vector_bytes or host.level.vector_bytes)
    target = replace(host, level=level, features=host.level.features)
    for n, k in SHAPES:
        a, w = draw((m, k), "bf16"), FORMATS[name]((n, k), exact=True)
        if not kernel:
            call = eg.Problem.like(a, w.T, out_dtype="f32")
            problem, config, _ = entry_for(call, target, eg.Config(), 2)
            kernel = eg.load(build(problem, target, config))
            assert kernel.artifact.config.pipeline == "data_tiled"
        assert_right(kernel(a, w.T), a, w.T, exact=True)


def test_a_weight_that_equals_its_zero_point_gives_exactly_zero():
    codes, zeros = np.full((24, 128), 0x77, np.uint8), np.full((24, 2), 7, np.uint8)
    w = eg.Quantized(codes, np.full((24, 2), 0.3, "f4"), block=(1, 128), dtype="u4", zeros=zeros)
    assert not eg.gemm(Operands()((1, 256), "f32"), w.T).any()


@pytest.mark.parametrize("name", ["u4", "i8"])
@pytest.mark.slow
def test_a_row_major_b_with_a_scale_for_each_column(name):
    for m, n, k in (1, 203, 150), (3, 96, 64), (20, 75, 131):
        w = Format(name, (32, 1), "f16", zeros=True)((k, n), exact=True)
        check(Operands(exact=True)((m, k), "bf16"), w, out_dtype="f32", exact=True)


@pytest.mark.parametrize("layout", ["C", "R"])
@pytest.mark.slow
def test_groups_of_every_small_height(layout):
    draw, offsets = Operands(exact=True), np.cumsum(range(15), dtype=np.int32)
    for n, k in (41, 7), (203, 4200):
        a, b = draw((105, k), "bf16", gap=1), draw((15, k, n), "bf16", layout, 2)
        check_groups(a, b, offsets=offsets, out_dtype="f32", exact=True)


@pytest.mark.parametrize("shape", [(3, 2100), (2100, 3)])
@pytest.mark.one_in(2)
def test_reductions_after_dots(shape):
    draw = Operands(exact=True)
    a, b = draw((shape[0], 70), "f32"), draw((70, shape[1]), "f32", "C")
    check(a, b, epilogue="acc, sum(acc, 0), argmax(acc, 1), max(acc)", exact=True)


@pytest.mark.parametrize("name", ["i4", "awq", "nvfp4"])
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.one_in(6)
def test_one_row_loses_no_element_however_far_below_its_neighbours(name, dtype):
    """Each line of the weight picks one element of the row, so the product must be exact."""
    (codes, block, _, zeros, _), k, random = FORMATS[name], 512, np.random.default_rng(0)
    blocks, zero = (k, k // block[1]), 0 if not zeros else 5
    parts = {"zeros": np.full(blocks, zero)} if zeros else {}
    w = from_codes(zero + 7 * np.eye(k), np.ones(blocks), block, codes, **parts)
    a = Operands()((1, k), dtype)
    for spread in (0, 6, 14 if dtype == "f16" else 90):
        a[0] = random.standard_normal(k) * 2.0 ** random.integers(-spread, spread + 1, k) / 2
        check(a, w.T, out_dtype="f32", exact=True)
    for special in (np.inf, np.nan):
        a[0, 200] = special
        check(a, w.T, out_dtype="f32", exact=True)


def test_a_zero_point_may_be_any_byte():
    a = np.full((1, 128), 1.9921875).astype(Operands()((), "bf16").dtype)
    w = from_codes(np.zeros((256, 128)), np.ones((256, 1)), (1, 128), "u4", zeros=np.c_[:256])
    check(a, w.T, out_dtype="f32", exact=True)
