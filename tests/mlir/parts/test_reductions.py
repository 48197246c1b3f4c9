"""Sums and maxima of the result, as extra outputs."""

import numpy as np
import pytest

import epigemm as eg
from epigemm._validation import random_inputs, validate
from epigemm.ops import max as amax
from epigemm.ops import sum as total
from tests.helpers import Operands, assert_gaps_untouched, check, poisoned, target_of

slow = pytest.mark.slow
EVERY_SUM = "x = acc + d0; x, sum(x), sum(x, axis=0), sum(x, axis=1)"
EVERY_MAX = "x = acc - 200; x + d0, max(x), max(x, axis=-2), max(x, axis=-1)"  # padding's 0 is more


@pytest.mark.parametrize("epilogue", [EVERY_SUM, EVERY_MAX], ids=["sum", "max"])
@pytest.mark.parametrize("layout", "RC")
@pytest.mark.one_in(9)
def test_along_rows_columns_and_everything(device, config, epilogue, layout):
    draw, (m, n, k) = Operands(exact=True), (531, 277, 16)
    out = [poisoned((m, n), "f16", layout, gap=3), *(poisoned(x, "f32") for x in [(), (n,), (m,)])]
    operands = draw((m, k)), draw((k, n), layout="C"), draw((n,))
    check(*operands, epilogue=epilogue, out=out, config=config, device=device, exact=True)
    assert_gaps_untouched(out[0])


def test_they_see_unrounded_values(device):
    a = np.full((16, 512), 16, np.float16)  # each product is 131072
    narrow, largest, squares = eg.gemm(
        a, a.T, epilogue=lambda acc: (acc, amax(abs(acc)), total(acc * acc, axis=1)),
        out_dtype="i8", device=device,
    )  # fmt: skip
    assert (narrow.dtype, largest.dtype, squares.dtype) == (np.int8, np.float32, np.float32)
    assert (largest.shape, largest, narrow.max()) == ((), 2**17, 127)
    assert squares.tolist() == [2.0**38] * 16


@pytest.mark.slow_on_cpu
def test_the_same_bits_on_every_run_and_for_any_m_if_asked(device):
    draw = Operands()
    a, b = draw((700, 64)), draw((64, 600))
    options = {"epilogue": "x = gelu(acc); x, sum(x * x, axis=1), sum(x)", "device": device}
    runs = [check(a, b, **options), *(eg.gemm(a, b, **options) for _ in range(20))]
    assert len({rows.tobytes() + whole.tobytes() for _, rows, whole in runs}) == 1
    options["config"] = eg.Config(batch_invariant=True)
    np.testing.assert_array_equal(eg.gemm(a[:3], b, **options)[1], check(a, b, **options)[1][:3])


def test_split_k_reduces_the_whole_sums(device):
    draw = Operands(exact=True)
    epilogue = "x = relu(acc); max(x, axis=0), x, sum(x)"
    check(draw((37, 300)), draw((300, 45)), epilogue=epilogue, split_k=3, device=device, exact=True)


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize("form", ["pair", "quantised"])
@pytest.mark.one_in(2)
def test_so_it_does_after_a_staged_linalg_kernel(device, form):
    draw, config = Operands(), eg.Config(pipeline="linalg", split_k=2)
    a, w = draw((37, 256)), draw((2, 45, 256))
    b = (w[0].T, w[1].T) if form == "pair" else eg.quantize(w[0], "i8", block=(1, 64)).T
    x = "acc0 * acc1" if form == "pair" else "acc"
    check(a, b, epilogue=f"x = {x}; x, sum(x, axis=1), max(x)", config=config, device=device)


@pytest.mark.parametrize(
    ("a", "b", "axes"),
    [
        ((3, 20, 8), (3, 8, 24), [1, (0, 1), (1, 2), None]),
        ((2, 3, 20, 8), (8, 24), [-1, (0, 1, 2), None]),  # as more rows of one product
        pytest.param((3, 20, 8), (8, 24), [-2, 2], marks=slow),
        pytest.param((8,), (3, 8, 24), [0, 1, None], marks=slow),
        pytest.param((20, 8), (8,), [0], marks=slow),
    ],
)
@pytest.mark.slow_on_cpu
def test_axes_are_numpys(device, a, b, axes):
    draw = Operands(exact=True)
    a, b = draw(a), draw(b)
    got = eg.gemm(a, b, epilogue=lambda acc: [total(acc, x) for x in axes], device=device)
    for result, axis in zip(got, axes, strict=True):
        np.testing.assert_array_equal(result, (a.astype("f4") @ b).sum(axis), strict=True)


def test_one_kernel_serves_every_m(device):
    problem = eg.Problem(None, 72, 8, ds=[eg.Operand("f16", axes="n")], epilogue=EVERY_SUM)
    kernel = eg.load(eg.compile(problem, target=target_of(device).name), device=device)
    draw = Operands(exact=True)
    b, bias = draw((8, 72), layout="C"), draw((72,))
    for m in (0, 1, 17, 600, 20_001):
        a = draw((m, 8))
        wanted = eg.reference(a, b, bias, epilogue=EVERY_SUM)
        for got, exact in zip(kernel(a, b, bias), wanted, strict=True):
            np.testing.assert_array_equal(got, exact)


@pytest.mark.slow_on_cpu
def test_nan_wins_a_maximum_and_infinities_add(device):
    a, b, d = np.ones((40, 8), "f2"), np.ones((8, 40), "f2"), np.zeros((40, 40), "f4")
    d[3, 5], d[20, 30], d[21] = np.nan, np.inf, -np.inf
    epilogue = "x = acc + d0; max(x, axis=0), max(x, axis=1), max(x), sum(x, axis=0)"
    check(a, b, d, epilogue=epilogue, device=device, exact=True)


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 4), (3, 0, 4), (3, 2, 0)])
def test_empty_products(device, m, n, k):
    a, b = np.ones((m, k), "f4"), np.ones((k, n), "f4")
    epilogue = "x = acc + 1; sum(x, axis=0), max(x, axis=1), max(x), sum(x)"
    columns, rows, largest, whole = eg.gemm(a, b, epilogue=epilogue, device=device)
    assert (columns.tolist(), whole) == ([m] * n, m * n)
    assert (rows.tolist(), largest) == ([1 if n else -np.inf] * m, 1 if m * n else -np.inf)


@pytest.mark.slow_on_cpu
def test_integers_counts_and_f64(device):
    draw = Operands()
    a, b = draw((50, 32), "i8"), draw((32, 20), "i8")
    check(a, b, epilogue="sum(acc > 0), max(acc, axis=1)", device=device, exact=True)
    a, b = draw((50, 32), "f64"), draw((32, 20), "f64")
    wide = check(a, b, epilogue="sum(acc, axis=0)", out_dtype="f64", device=device)
    np.testing.assert_allclose(wide, (a @ b).sum(0), rtol=0, atol=1e-12)


@pytest.mark.slow_on_cpu
def test_out_may_be_strided_or_an_input(device):
    draw = Operands(exact=True)
    a, b, scale = draw((33, 8)), draw((8, 40)), draw((40,), "f32")
    epilogue, spaced = "sum(acc * d0, axis=0), sum(acc, axis=1)", np.full((33, 2), 7, np.float32)
    wanted = eg.reference(a, b, scale, epilogue=epilogue)
    eg.gemm(a, b, scale, epilogue=epilogue, out=(scale, spaced[:, 0]), device=device)
    np.testing.assert_array_equal(scale, wanted[0])
    np.testing.assert_array_equal(spaced, np.stack([wanted[1], np.full(33, 7)], 1))


def test_every_spelling_is_one_problem():
    spellings = [
        lambda acc: (acc, total(acc, 0), amax(acc)),
        lambda acc: (acc, np.sum(acc, axis=-2), np.max(acc)),
        lambda acc: (acc, acc.sum(axis=0), acc.max()),
        lambda acc: (acc, acc.sum(dim=0), acc.amax(dim=(0, 1))),
        "acc, eg.ops.sum(acc, 0), acc.max(axis=(0, -1))",
    ]
    [problem] = {eg.Problem(4, 5, 6, epilogue=x) for x in spellings}
    assert eg.Problem.from_json(problem.to_json()) == problem
    assert [(e.dtype, e.axes) for e in problem.e] == [("f16", "mn"), ("f32", "n"), ("f32", "")]
    x = np.arange(6).reshape(2, 3)
    assert (total(x, 1).tolist(), amax(x)) == ([3, 12], 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epilogue": lambda acc: acc / amax(acc)}, "goes on from a max"),
        ({"epilogue": "sum(sum(acc, axis=0))"}, "goes on from a sum"),
        ({"epilogue": "max(acc, 0)"}, r"write maximum\(x, y\), or max\(x, axis=0\)"),
        ({"epilogue": "sum(acc, axis=3)"}, "cannot be taken of a result with 3 axes"),
        ({"epilogue": "sum(acc, axis=0)"}, "it may run over M, N, both"),
        ({"epilogue": "sum(acc, axis=(1, -2))"}, "cannot be taken"),
        ({"epilogue": "sum(acc, axis=0.5)"}, "the axis of sum is 0.5"),
        ({"epilogue": "acc, sum(acc)", "out_dtype": ("f16", "f16")}, "give f32 or f64"),
        ({"epilogue": "sum(acc)", "out": np.zeros(1, "f4")}, r"the result's is \(\)"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(eg.Error, match=message):
        eg.gemm(np.ones((2, 3, 4), "f2"), np.ones((4, 5), "f2"), **options)


def test_validation_notices_one_missing_row():
    problem = eg.Problem(600, 300, 16, batch=2, epilogue="sum(abs(acc), axis=1), max(acc)")
    a, b = random_inputs(problem, 600)
    acc = a.astype("f8") @ b
    outputs = [abs(acc).sum(1, keepdims=True).astype("f4"), acc.max(keepdims=True).astype("f4")]
    assert validate(problem, [a, b], outputs).passed
    outputs[0][1, 0, 7] -= abs(acc[1, :, 7]).mean()
    assert validate(problem, [a, b], outputs).first_wrong.startswith("row 0, column 7 of batch")
