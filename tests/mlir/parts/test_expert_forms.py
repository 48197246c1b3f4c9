"""The internal forms of a grouped product: gathered rows of A, and groups along K.

Each test takes the default config, so it judges whichever main loop takes the form.
"""

from dataclasses import replace

import numpy as np
import pytest

import epigemm as eg
from epigemm import _gemm
from epigemm._validation import random_inputs, validate
from epigemm._warming import arguments_of, menu_requests
from epigemm.compiler.choice import candidates
from epigemm.runtime.devices import open_device
from epigemm.runtime.store.requests import Request
from epigemm.runtime.timing import ResidentProblem
from epigemm.spec.arrays.arguments import as_sequence
from epigemm.spec.arrays.grouped_arguments import Groups
from epigemm.spec.sizes import multiples
from epigemm.spec.targets import target_named
from tests.helpers import Operands, assert_gaps_untouched, assert_right, poisoned

slow = pytest.mark.slow
SIZES = [0, 5, 0, 150, 1, 64, 33, 0]
SPARE, TOKENS = 7, 40
CONFIGS = pytest.mark.parametrize(
    "config",
    [None, *(pytest.param(eg.Config(pipeline=x), marks=slow) for x in ("linalg", "unfused"))],
    ids=["default", "linalg", "unfused"],
)


def routing(sizes, tokens=TOKENS):
    """The ends, each group's rows, and indices. Only the rows past the groups name token 0."""
    ends = np.cumsum(sizes, dtype=np.int32)
    indices = np.random.default_rng(0).integers(1, tokens, ends[-1] + SPARE, np.int32)
    indices[ends[-1] :] = 0
    return ends, [*map(slice, [0, *ends], ends)], indices


def check_gathered(x, b, *ds, sizes, epilogue, device, config=None, out_dtype=None):
    ends, groups, indices = routing(sizes, len(x))
    x[0] = np.nan
    options = epilogue, out_dtype, None, config, device
    results = as_sequence(_gemm.run([x, b, *ds], None, options, Groups(ends, indices, "a")))
    for group, rows in enumerate(groups):
        own = tuple(y[group] for y in b) if isinstance(b, tuple) else b[group]
        sides = [d[group] if d.ndim == 3 else d[rows] for d in ds]
        parts = [y[rows] for y in results]
        assert_right(parts, x[indices[rows]], own, *sides, epilogue=epilogue, device=device)


@CONFIGS
@pytest.mark.parametrize(
    ("n", "k", "layout"),
    [(136, 200, "C"), (72, 64, "R"), (77, 45, "R"), (96, 192, "interleaved")],
)
@pytest.mark.one_in(4)
def test_a_pair_gathers_its_rows(device, config, n, k, layout):
    draw, count = Operands(), len(SIZES)
    whole = draw((count, k, 2 * n), "bf16", layout if len(layout) == 1 else "R")
    whole[[0, 2]] = np.nan  # the weights of empty groups
    pair = (whole[..., 0::2], whole[..., 1::2]) if layout[1:] else (whole[..., :n], whole[..., n:])
    x, bias = draw((TOKENS, k), "bf16", gap=8), draw((count, 1, n), "bf16")
    epilogue = "gate = acc0 + d0; silu(gate) * acc1, gate, acc1"
    check_gathered(x, pair, bias, sizes=SIZES, epilogue=epilogue, device=device, config=config)


@CONFIGS
@pytest.mark.parametrize(("dtype", "layout"), [("bf16", "R"), ("f16", "C"), ("f32", "R")])
@pytest.mark.one_in(3)
def test_the_backward_pass_gathers_under_a_reduction(device, config, dtype, layout):
    draw, rows = Operands(), sum(SIZES) + SPARE
    x, b = draw((TOKENS, 136), dtype), draw((len(SIZES), 136, 160), dtype, layout)
    ds = draw((rows, 160), dtype), draw((rows, 1), "f32")
    epilogue = "acc * d0 * d1, d0 * d1, sum(acc * d0, axis=1)"
    check_gathered(x, b, *ds, sizes=SIZES, epilogue=epilogue, device=device, config=config)


@pytest.mark.parametrize(
    ("sizes", "n", "k"), [([1, 0, 2, 1], 264, 512), ([3], 1, 40), ([600, 2], 256, 72)]
)
@slow
def test_gathering_few_rows_and_many(device, sizes, n, k):
    draw = Operands()
    x, b = draw((2, k), "bf16"), draw((len(sizes), k, n), "bf16", "C")
    check_gathered(x, b, sizes=sizes, epilogue=None, device=device)


def check_along_k(sizes, m, n, gathered, dtype, device, config=None, layout="R"):
    """Each group is run with NaN in all the other groups' lines, then with none."""
    draw, (ends, groups, indices) = Operands(), routing(sizes)
    lines = {x: TOKENS if x == gathered else len(indices) for x in "ab"}
    a, b, scale = draw((m, lines["a"]), dtype, "C"), draw((lines["b"], n), dtype), np.float32(0.5)
    of_a, of_b = (indices if x == gathered else np.arange(len(indices)) for x in "ab")
    a[:, of_a[ends[-1] :]] = b[of_b[ends[-1] :]] = np.nan
    form = Groups(ends, indices if gathered else None, gathered, along_k=True)
    largest = groups[int(np.argmax(sizes))]
    for poisons_largest in (False, True):
        if poisons_largest:  # it must not reach its neighbours, even times zero
            (a.T if gathered == "b" else b)[largest] = np.nan
        out = poisoned((len(sizes), m, n), dtype, layout, gap=8)
        _gemm.run([a, b, scale], out, ("acc * d0 + 1", None, None, config, device), form)
        assert_gaps_untouched(out)
        for group, rows in enumerate(groups):
            if not (poisons_largest and rows == largest):
                factors = a[:, of_a[rows]], b[of_b[rows]]
                assert_right(out[group], *factors, scale, epilogue="acc * d0 + 1", device=device)


@CONFIGS
@pytest.mark.parametrize("gathered", ["", "a", "b"])
@pytest.mark.one_in(3)
def test_each_group_sums_its_own_range_of_k(device, config, gathered):
    check_along_k(SIZES, 72, 40, gathered, "bf16", device, config)


@CONFIGS
@pytest.mark.emulated
@pytest.mark.parametrize("form", ["rows", "a", "b"])
@pytest.mark.one_in(3)
def test_the_array_may_have_more_lines_than_are_gathered(device, config, form):
    sizes, draw = [2, 9], Operands()
    if form == "rows":
        x, b = draw((TOKENS, 5), "f32"), draw((2, 5, 3), "f32")
        check_gathered(x, b, sizes=sizes, epilogue=None, device=device, config=config)
    else:
        check_along_k(sizes, 5, 3, form, "f32", device, config)


def test_a_few_rows_are_gathered_along_k():
    """The CPU reads these along K, and wider factors across it."""
    check_along_k([37, 0, 2], 3, 40, "a", "f32", "cpu")


@pytest.mark.parametrize(
    ("sizes", "m", "n", "gathered", "dtype", "layout"),
    [
        ([1, 0, 2], 8, 72, "b", "bf16", "R"),
        ([130, 3], 264, 272, "a", "bf16", "R"),
        ([3, 130], 264, 272, "b", "bf16", "R"),
        ([70, 3], 37, 21, "a", "f16", "R"),
        ([300], 72, 40, "", "f32", "C"),
        ([2, 9], 1, 1, "b", "f64", "R"),
        ([70, 9], 40, 3, "b", "bf16", "R"),
    ],
)
@slow
def test_groups_along_k_of_other_shapes(device, sizes, m, n, gathered, dtype, layout):
    check_along_k(sizes, m, n, gathered, dtype, device, layout=layout)


@slow
def test_no_offsets_lead_a_group_outside_k(device):
    a, b = np.ones((16, 20), np.float16, order="F"), np.ones((20, 24), np.float16)
    form = Groups(np.array([-5, 7, 3, 2**31 - 1], np.int32), along_k=True)
    sums = _gemm.run([a, b], None, (None, None, None, None, device), form)
    assert sums[:, 0, 0].tolist() == [0, 7, 0, 17]


def forms():
    shared = [eg.Operand("bf16", layout, shared=True) for layout in "CR"]
    along_k = {"a": shared[0], "b": shared[1], "batch": 16, "k_groups": True}
    pair = {"b": (eg.Operand("bf16", "C"),) * 2, "epilogue": "silu(acc0) * acc1"}
    yield eg.Problem(multiples(1), 768, 2048, a="bf16", **pair, groups=16, gathered="a")
    yield from (eg.Problem(768, 2048, multiples(1), **along_k, gathered=x) for x in ("", "a", "b"))


@pytest.mark.parametrize("problem", [*forms()], ids=str)
def test_a_form_is_stored_and_has_a_menu(problem):
    assert eg.Problem.from_json(problem.to_json()) == problem
    call = problem.fixed(problem.typical)
    assert arguments_of(problem, problem.typical).problem(problem.epilogue, None) == call
    assert [x == problem for x in forms()] == [x.covers(call) for x in forms()]
    target = target_named("gfx942")
    kernels = menu_requests(Request(problem, eg.Config(), target))
    assert any(x.problem.covers(call) for x in kernels)
    assert {x.split_k for x in candidates(problem, target, eg.Config())} == {1}


@pytest.mark.parametrize("problem", [*forms()], ids=str)
@slow
def test_the_tuners_check_tells_a_right_result_from_a_wrong_one(problem):
    m, k = (150, 40) if problem.groups else (24, 150)
    call = replace(problem, m=m, n=32, k=k)
    resident = ResidentProblem(
        eg.compile(call, target="cpu"), open_device("cpu"), inputs := random_inputs(call)
    )
    resident.launch(1)
    outputs = resident.outputs()
    assert validate(call, inputs, outputs).passed
    outputs[0][-1, -1, -1] = 1e9
    assert not validate(call, inputs, outputs).passed
