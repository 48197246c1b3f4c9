"""`eg.grouped_gemm`, with offsets and with lists."""

import numpy as np
import pytest

import epigemm as eg
from epigemm._validation import random_inputs, validate
from tests.helpers import (
    Operands,
    assert_gaps_untouched,
    assert_right,
    check_groups,
    poisoned,
    target_of,
)

slow = pytest.mark.slow
SIZES = [0, 5, 0, 0, 600, 1, 128, 33, 0]
EXPERT = "relu(acc + d0) * d1 + d2"  # its bias, the token's weight, and a residual


def experts(sizes, n, k, *, spare=0, dtype="f16", layouts="RCR", gap=0):
    draw, rows, groups = Operands(exact=True), sum(sizes) + spare, len(sizes)
    a, b = draw((rows, k), dtype, layouts[0], gap), draw((groups, k, n), dtype, layouts[1], gap)
    ds = draw((groups, 1, n), "f32"), draw((rows, 1)), draw((rows, n), "f16", layouts[2], gap)
    return a, b, *ds


@pytest.mark.parametrize(
    ("n", "k", "layouts", "gap"),
    [(256, 64, "RCR", 8), (77, 45, "RRR", 3), pytest.param(72, 64, "CCC", 0, marks=slow)],
)
@pytest.mark.one_in(2)
def test_uneven_and_empty_groups(device, config, n, k, layouts, gap):
    operands = experts(SIZES, n, k, spare=9, layouts=layouts, gap=gap)
    out = poisoned(operands[-1].shape, "f16", layouts[2], gap)
    options = {"epilogue": EXPERT, "out": out, "config": config, "device": device, "exact": True}
    check_groups(*operands, offsets=np.cumsum(SIZES), **options)
    assert_gaps_untouched(out)


def test_new_sizes_of_groups_never_recompile(device, compiles):
    """Only the total number of rows bears on the choice among the menu's few kernels."""
    generator, counts = np.random.default_rng(0), []
    for rows in 2 * (300, 1, 0, 17, 2000, 129, 64):
        sizes = generator.multinomial(rows, generator.dirichlet([0.3] * 4)).tolist()
        operands = experts(sizes, 48, 32)
        options = {"epilogue": EXPERT, "device": device, "exact": True}
        check_groups(*operands, offsets=np.cumsum(sizes).tolist(), **options)
        counts.append(len(compiles))
    assert counts[6] == counts[-1] <= 4


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize(
    ("k", "options"),
    [
        (300, {"split_k": 3}),
        (0, {}),
        pytest.param(300, {"split_k": 3, "config": eg.Config(pipeline="linalg")}, marks=slow),
        pytest.param(20, {"config": eg.Config(pipeline="unfused")}, marks=slow),
    ],
)
def test_split_k_and_no_k(device, k, options):
    operands = experts(SIZES, 40, k, spare=3)
    check_groups(*operands, offsets=np.cumsum(SIZES), epilogue=EXPERT, device=device, **options)


@pytest.mark.parametrize("dtype", ["f32", "i8", pytest.param("bf16", marks=slow)])
@pytest.mark.one_in(2)
def test_types_several_outputs_and_a_scale_for_each_group(device, dtype):
    draw = Operands()
    a, b, scales = draw((70, 48), dtype), draw((3, 48, 32), dtype, "C"), draw((3, 1, 1), "f32")
    options = {"epilogue": "x = acc * d0 * d1; x, silu(x)", "out_dtype": ("f32", "bf16")}
    check_groups(a, b, scales, 2.0**-8, offsets=[20, 20, 70], device=device, **options)


@pytest.mark.parametrize("dtype", ["i4", "i8", "u1", ">i4"])
def test_offsets_may_be_any_view_of_integers(dtype):
    offsets = np.array([3, 99, 3, 99, 53, 99, 60], dtype)[::2]
    check_groups(*experts([3, 0, 50, 7], 48, 32), offsets=offsets, epilogue=EXPERT, exact=True)


def test_in_place_and_one_group(device):
    a, b, bias, weight, residual = experts([150], 64, 32)
    wanted = eg.reference(a, b[0], bias[0], weight, residual, epilogue=EXPERT)
    operands = a, b, bias, weight, residual
    got = eg.grouped_gemm(*operands, offsets=[150], epilogue=EXPERT, out=residual, device=device)
    assert got is residual
    np.testing.assert_array_equal(got, wanted)


@pytest.mark.slow_on_cpu
def test_reductions_run_over_all_groups(device):
    a, b, *_ = experts([9, 0, 40], 32, 16, spare=2)
    epilogue = "acc, sum(acc, axis=1), max(abs(acc))"
    e, rows, top = eg.grouped_gemm(a, b, offsets=[9, 9, 49], epilogue=epilogue, device=device)
    np.testing.assert_array_equal(
        e, np.concatenate([a[:9] @ b[0], a[9:49] @ b[2], np.zeros((2, 32))])
    )
    np.testing.assert_array_equal(rows, e.astype("f4").sum(1))
    assert top == abs(e).max()


def test_the_reference_and_the_problem_take_offsets_too():
    a, b = np.ones((5, 2), "f2"), np.arange(6, dtype="f2").reshape(3, 2, 1)
    bias, weight = np.float32([10, 20, 30]).reshape(3, 1, 1), np.arange(5.0)[:, None]
    epilogue = "x = acc0 + acc1 + d0 + d1; x, logsumexp(x + d2, axis=1), min(x)"
    e, rows, least = eg.reference(a, (b, b), bias, weight, 1, offsets=[1, 1, 3], epilogue=epilogue)
    assert (e.T.tolist(), rows.tolist(), least) == ([[12, 49, 50, 0, 0]], [13, 50, 51, 0, 0], 0)

    ds = [eg.Operand("f32", axes="n"), eg.Operand("f16", axes="m"), "f16"]
    like = eg.Problem.like(*experts([3, 7], 48, 32), offsets=[3, 10], epilogue=EXPERT)
    assert like == eg.Problem(10, 48, 32, ds=ds, epilogue=EXPERT, groups=2)


def test_compile_here_and_run_there(device):
    ds = [eg.Operand("f32", axes="n"), eg.Operand("f16", axes="m"), "f16"]
    problem = eg.Problem(None, 48, 32, ds=ds, epilogue=EXPERT, groups=4)
    assert eg.Problem.from_json(problem.to_json()) == problem
    kernel = eg.load(eg.compile(problem, target=target_of(device).name), device=device)
    operands, offsets = experts([3, 0, 50, 7], 48, 32), [3, 3, 53, 60]
    wanted = check_groups(*operands, offsets=offsets, epilogue=EXPERT, device=device, exact=True)
    np.testing.assert_array_equal(kernel(*operands, offsets=offsets), wanted)
    with pytest.raises(TypeError, match="this kernel takes offsets="):
        kernel(*operands)


def test_lists_of_different_problems(device):
    draw, shapes = Operands(), [(5, 24, 16), (0, 24, 16), (70, 9, 33), (1, 24, 16)]
    a, b = [draw((m, k)) for m, _, k in shapes], [draw((k, n)) for _, n, k in shapes]
    residuals, epilogue = [draw((m, n)) for m, n, _ in shapes], "gelu(acc) * d1 + d0"
    results = eg.grouped_gemm(a, b, residuals, 0.5, epilogue=epilogue, device=device)
    for operands in zip(results, a, b, residuals, strict=True):
        assert_right(*operands, 0.5, epilogue=epilogue, device=device)
    assert eg.grouped_gemm([], [], device=device) == []


@pytest.mark.slow_on_cpu
def test_lists_share_the_menus_few_kernels(device, compiles):
    draw = Operands(exact=True)
    w = draw((16, 24))
    for sizes in ([1, 40, 0], [7, 2000, 1], [129, 17, 3, 64]):
        a, ds = [draw((m, 16)) for m in sizes], [draw((m, 24)) for m in sizes]
        results = eg.grouped_gemm(a, w, ds, epilogue="Add", device=device)
        for result, x, d in zip(results, a, ds, strict=True):
            np.testing.assert_array_equal(result, x @ w + d)
    assert len(compiles) <= 4


def test_a_groups_out_may_be_another_groups_input(device):
    draw = Operands(exact=True)
    a, b = [draw((16, 16)) for _ in range(2)], [draw((16, 16)) for _ in range(2)]
    wanted = [x @ y for x, y in zip(a, b, strict=True)]
    results = eg.grouped_gemm(a, b, out=a[::-1], device=device)
    assert results[0] is a[1]
    np.testing.assert_array_equal(results, wanted)


A, B = np.ones((6, 4), "f2"), np.ones((2, 4, 3), "f2")


@pytest.mark.parametrize(
    ("operands", "options", "message"),
    [
        ((A, B), {}, "give a list of arrays, or give offsets="),
        (([A], [B[0]]), {"offsets": [6]}, "for lists, leave offsets out"),
        (([A, A], [B[0]]), {}, r"a has 2 group\(s\), but b has 1"),
        (([A, A], [B[0], B[0].T]), {}, "in group 1, a has shape"),
        (([A], [B[0]]), {"out": A}, "give a list, with an entry for each group"),
        ((A, B[0]), {"offsets": [6]}, r"b \[groups, K, N\]"),
        ((A, B), {"offsets": [0, 2, 6]}, "with no 0 before them"),
        ((A, B), {"offsets": [4, 2]}, "they never fall"),
        ((A, B), {"offsets": [2, 7]}, "go from 0 to a's 6 rows"),
        ((A, B), {"offsets": [-1, 6]}, "go from 0"),
        ((A, B), {"offsets": [2, 2**32 + 6]}, "go from 0"),
        ((A, B), {"offsets": [2.0, 6.0]}, "offsets holds float64; give integers"),
        ((A, B, B[:, 0]), {"offsets": [2, 6], "epilogue": "Add"}, "a D for each group is"),
    ],
)
def test_refusals(operands, options, message):
    with pytest.raises(eg.Error, match=message):
        eg.grouped_gemm(*operands, **options)


def test_validation_notices_a_row_given_to_the_wrong_group():
    problem = eg.Problem(40, 8, 8, e="f32", groups=3)
    a, b, offsets = random_inputs(problem, 40)
    owners = np.searchsorted(offsets.ravel(), np.arange(40), side="right")
    e = np.einsum("mk,mkn->mn", a[0].astype("f8"), b[owners]).astype("f4")[None]
    assert validate(problem, [a, b, offsets], [e]).passed
    e[0, 39] = a[0, 39].astype("f4") @ b[owners[39] - 1]
    assert validate(problem, [a, b, offsets], [e]).first_wrong.startswith("row 39")
