"""Two products in one kernel: a pair of Bs, the summed form, and operands with a step."""

from dataclasses import replace

import numpy as np
import pytest

import epigemm as eg
from epigemm import _gemm
from epigemm.spec.pairs import Addends
from tests.helpers import Operands, assert_gaps_untouched, check, check_groups, poisoned, target_of

# It tells the products apart, and is exact on small integers.
LOPSIDED = "relu(acc0 + d0) * 2 - acc1"
GATED = "silu(acc0) * acc1"
slow = pytest.mark.slow


def pair_of(draw, form, *shape, dtype="f16"):
    *batch, k, n = shape
    if form in ("R", "C"):
        return draw(shape, dtype, form), draw(shape, dtype, form)
    whole = draw((*batch, k, 2 * n), dtype, "R" if "columns" in form else "C")
    if form == "halves":
        return whole[..., :n], whole[..., n:]
    even, odd = whole[..., 0::2], whole[..., 1::2]
    return (odd, even) if "swapped" in form else (even, odd)


@pytest.mark.one_in(2)
@pytest.mark.emulated
@pytest.mark.parametrize("form", ["C", "columns"])
@pytest.mark.parametrize("config", [None, pytest.param(eg.Config(pipeline="linalg"), marks=slow)])
def test_a_pair(device, config, form):
    draw = Operands(exact=True)
    a, b, bias = draw((70, 136)), pair_of(draw, form, 136, 83), draw((83,))
    check(a, b, bias, epilogue=LOPSIDED, device=device, config=config, exact=True)


@pytest.mark.parametrize("form", ["R", "halves", "rows", "swapped columns"])
@pytest.mark.parametrize("m", [1, 5, 20, 300])
@pytest.mark.one_in(16)
def test_layouts_and_heights(device, form, m):
    draw = Operands()
    a, b = draw((m, 520), "bf16"), pair_of(draw, form, 520, 264, dtype="bf16")
    check(a, b, epilogue=GATED, device=device)


@pytest.mark.parametrize("form", ["C", "halves", "rows", "columns", "swapped columns"])
def test_no_layout_of_a_pair_is_copied(form, no_copies):
    draw = Operands(exact=True)
    a, b, bias = draw((70, 136)), pair_of(draw, form, 136, 83), draw((83,))
    for _ in range(2):
        check(a, b, bias, epilogue=LOPSIDED, exact=True)


def test_the_addresses_decide_what_two_stepped_bs_are(device):
    """All these have the same shapes and strides, so they share one call."""
    draw = Operands(exact=True)
    a, w, other, bias = draw((70, 136)), draw((136, 166)), draw((136, 166)), draw((83,))
    even, odd = w[:, 0::2], w[:, 1::2]
    for b in (even, odd), (odd, even), (even, other[:, 1::2]), (odd, odd):
        check(a, b, bias, epilogue=LOPSIDED, device=device, exact=True)


def test_warm_calls_on_tensors_still_look_at_the_addresses(device):
    torch = pytest.importorskip("torch")
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip(f"needs PyTorch with a {device} GPU")
    draw, place = Operands(exact=True), "cpu" if device == "cpu" else "cuda"
    arrays = draw((70, 136)), draw((136, 176)), draw((136, 176)), draw((88,))
    a, w, other, bias = (torch.from_numpy(x).to(place) for x in arrays)
    even, odd = w[:, 0::2], w[:, 1::2]
    for b in 3 * [(even, odd), (odd, even), (even, other[:, 1::2]), w.chunk(2, dim=1)]:
        check(a, b, bias, epilogue=LOPSIDED, exact=True)


def test_warming_a_pair_leaves_nothing_to_compile(compiles):
    draw, epilogue = Operands(exact=True), LOPSIDED
    a, b, bias = draw((70, 136)), pair_of(draw, "columns", 136, 83), draw((83,))
    problem = eg.Problem.like(a, b, bias, epilogue=epilogue)
    eg.warm(replace(problem, m=range(65, 200)), "cpu")
    compiles.clear()
    check(a, b, bias, epilogue=epilogue, exact=True)
    assert not compiles


def test_a_second_b_that_lies_otherwise_is_copied():
    draw = Operands(exact=True)
    a, first, bias = draw((70, 136)), draw((136, 83), layout="C"), draw((83,))
    for second in draw((136, 83)), draw((136, 83), layout="C", gap=8):
        check(a, (first, second), bias, epilogue=LOPSIDED, exact=True)


@pytest.mark.parametrize("form", ["C", pytest.param("swapped columns", marks=slow)])
@pytest.mark.parametrize("pipeline", [None, pytest.param("linalg", marks=slow)])
def test_a_split_batch(device, form, pipeline):
    draw = Operands(exact=True)
    a, b, bias = draw((2, 33, 400)), pair_of(draw, form, 2, 400, 40), draw((2, 1, 40))
    config = eg.Config(pipeline=pipeline, split_k=3)
    check(a, b, bias, epilogue=LOPSIDED, device=device, config=config, exact=True)


@pytest.mark.parametrize("form", ["swapped columns", pytest.param("halves", marks=slow)])
@pytest.mark.parametrize(
    "options",
    [{}, *(pytest.param({"config": x}, marks=slow) for x in
           (eg.Config(pipeline="linalg"), eg.Config(pipeline="unfused"), eg.Config(split_k=2)))],
)  # fmt: skip
def test_groups_with_an_interleaved_bias(device, form, options):
    draw = Operands(exact=True)
    a, b, bias = draw((95, 128)), pair_of(draw, form, 4, 128, 48), draw((4, 1, 96))
    ds, epilogue = (bias[..., 0::2], bias[..., 1::2]), "relu(acc0 + d0) - (acc1 + d1)"
    options = {"epilogue": epilogue, "device": device, "exact": True, **options}
    check_groups(a, b, *ds, offsets=[3, 3, 80, 90], **options)


@pytest.mark.emulated
@pytest.mark.parametrize(
    "pipeline", [None, *(pytest.param(x, marks=slow) for x in ("linalg", "unfused"))]
)
def test_the_summed_form(device, pipeline):
    draw = Operands(exact=True)
    a, b = Addends(draw((70, 136)), draw((70, 136))), pair_of(draw, "R", 136, 83)
    options = {"device": device, "config": eg.Config(pipeline=pipeline), "exact": True}
    check(a, b, draw((70, 83)), epilogue="acc + d0", **options)


@slow
def test_a_slice_of_the_summed_form_runs_over_both_products(device, config):
    draw = Operands(exact=True)
    a, b = Addends(draw((2, 9, 600)), draw((2, 9, 600))), pair_of(draw, "R", 600, 40)
    check(a, b, device=device, config=config, split_k=3, exact=True)


def test_the_summed_form_is_one_launch_that_a_library_holds(tmp_path, monkeypatch, remove_compiler):
    draw = Operands(exact=True)
    a, b = Addends(draw((7, 24)), draw((7, 24))), pair_of(draw, "R", 24, 40)
    problem = eg.Problem.like(a, b)
    assert eg.Problem.from_json(problem.to_json()) == problem
    [path] = eg.build_library([problem], targets=["cpu"], folder=tmp_path)
    assert eg.load(path).artifact.resources.dispatches == 1
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", str(tmp_path))
    remove_compiler()
    np.testing.assert_array_equal(_gemm.summed(a, b), a[0] @ b[0] + a[1] @ b[1])


def rotary(draw, m):
    a, b, cos, sin = draw((m, 64)), pair_of(draw, "rows", 64, 40), draw((m, 40)), draw((m, 40))
    y, epilogue = poisoned((m, 80), gap=8), "acc0 * d0 - acc1 * d1, acc0 * d1 + acc1 * d0"
    return y, (a, b, cos, sin), {"epilogue": epilogue, "out": (y[:, 0::2], y[:, 1::2])}


@pytest.mark.emulated
def test_rotary_embeddings_interleave_their_outputs(device):
    y, operands, options = rotary(Operands(exact=True), 37)
    check(*operands, device=device, exact=True, **options)
    assert_gaps_untouched(y)


def test_interleaved_outputs_are_written_in_place(no_copies):
    _, operands, options = rotary(Operands(exact=True), 37)
    check(*operands, exact=True, **options)


@pytest.mark.parametrize("layout", ["R", pytest.param("C", marks=slow)])
@pytest.mark.one_in(2)
def test_one_product_with_steps(device, config, layout):
    draw = Operands(exact=True)
    a, b, d, y = (
        draw((70, 64)),
        draw((64, 72)),
        draw((140, 144), layout=layout),
        poisoned((70, 144)),
    )
    d = d[:70, 1::2] if layout == "R" else d[1::2, :72]
    ds, options = (d, draw((140, 1))[1::2]), {"device": device, "config": config, "exact": True}
    check(a, b, *ds, epilogue="acc * d0 + d1", out=y[:, 1::2], **options)
    assert np.isnan(y[:, 0::2]).all()


@pytest.mark.parametrize("form", ["C", pytest.param("swapped columns", marks=slow)])
def test_a_loaded_kernel_with_fixed_sizes(device, form):
    draw = Operands(exact=True)
    a, b = draw((128, 128)), pair_of(draw, form, 128, 64)
    problem = eg.Problem.like(a, b, epilogue="acc0 - 2 * acc1, max(acc1, axis=1)")
    kernel = eg.load(eg.compile(problem, target=target_of(device).name), device=device)
    for got, wanted in zip(
        kernel(a, b), eg.reference(a, b, epilogue=problem.epilogue), strict=True
    ):
        np.testing.assert_array_equal(got, wanted)
    with pytest.raises(TypeError, match="takes a tuple of two matrices as b"):
        kernel(a, b[0])


@pytest.mark.parametrize("shape", [(0, 8, 8), (4, 8, 0), (1, 1, 5), (40, 3, 70)], ids=str)
@pytest.mark.parametrize("form", ["C", "columns"])
@pytest.mark.one_in(8)
def test_empty_and_tiny_pairs_return_both_products(device, shape, form):
    (m, n, k), draw = shape, Operands(exact=True)
    a, b = draw((m, k), "f32"), pair_of(draw, form, k, n, dtype="f32")
    assert len(check(a, b, device=device, exact=True)) == 2


@slow
@pytest.mark.parametrize("form", ["C", "R", "swapped columns"])
@pytest.mark.parametrize(
    "shape", [(3, 2500, 700), (20, 1300, 1100), (1100, 700, 900), (900, 5, 300)], ids=str
)
def test_a_pair_with_reductions_over_many_tiles(device, form, shape):
    (m, n, k), draw = shape, Operands(exact=True)
    epilogue = "acc0 * 2 - acc1, argmax(acc0 - acc1, axis=-1), sum(acc1, axis=-2)"
    check(draw((m, k)), pair_of(draw, form, k, n), epilogue=epilogue, device=device, exact=True)


def test_a_new_m_is_resized_with_the_pair_in_its_place():
    draw = Operands(exact=True)
    b, bias = pair_of(draw, "C", 136, 83), draw((83,))
    for m in (70, 71, 136, 83):
        check(draw((m, 136)), b, bias, epilogue=LOPSIDED, exact=True)


@pytest.mark.parametrize(
    ("b", "epilogue", "message"),
    [
        ((np.ones((4, 3), "f4"),) * 3, None, "b is a tuple of 3"),
        ((np.ones((4, 3), "f4"), np.ones((4, 5), "f4")), None, r"b\[1\] has shape \(4, 5\)"),
        ((np.ones((4, 3), "f4"), np.ones((4, 3), "f2")), None, r"b\[1\] is f16"),
        ((np.ones((4, 3), "f4"), None), None, r"b\[1\] is None"),
        ((np.ones((4, 3), "f4"),) * 2, "relu(acc)", "its inputs are acc0, acc1"),
        ((np.ones((4, 3), "f4"),) * 2, "PassThrough", "b is a pair"),
        ((np.ones((4, 3), "f4"),) * 2, lambda acc: acc, "lambda acc0, acc1:"),
        (np.ones((4, 3), "f4"), GATED, "unknown name 'acc0'"),
    ],
)
def test_bad_pairs_are_refused_by_name(b, epilogue, message):
    with pytest.raises(eg.Error, match=message):
        eg.gemm(np.ones((2, 4), "f4"), b, epilogue=epilogue)


@pytest.mark.parametrize(
    ("b", "message"),
    [
        ((eg.Operand("f16"), eg.Operand("f16", "C")), "must be alike"),
        (eg.Operand("f16", step=2), "b has step=2"),
        ((eg.Operand("f16", "C", step=2),) * 2, "double its stride"),
        ((eg.Operand("f16", stride=15, step=2),) * 2, r"at least 2 \* N = 16"),
    ],
)
def test_bad_problems_are_refused_by_name(b, message):
    with pytest.raises(ValueError, match=message):
        eg.Problem(8, 8, 8, b=b)


def test_a_kernel_for_one_form_covers_no_other():
    one, woven = eg.Operand("f16"), eg.Operand("f16", step=2)
    problems = [
        eg.Problem(None, 8, 8, a=a, b=b, ds=["f16"], epilogue="d0")
        for a, b in [(one, one), (one, (one, one)), (one, (woven, woven)), ((one, one), (one, one))]
    ]
    assert [[x.covers(y) for x in problems] for y in problems] == np.eye(4, dtype=bool).tolist()
    assert [eg.Problem.from_json(x.to_json()) for x in problems] == problems
