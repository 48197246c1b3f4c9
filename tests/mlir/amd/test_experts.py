"""The forms of a layer of experts in `scheduled` and `decode`, on each CDNA chip."""

import pytest

import epigemm as eg
from tests.formats import WEIGHTS
from tests.helpers import Operands
from tests.mlir.amd.test_quantized import assert_a_fast_menu, operand
from tests.mlir.amd.test_scheduled import both, cdna
from tests.mlir.parts.test_expert_forms import TOKENS, check_along_k, check_gathered

SIZES = [0, 5, 0, 150, 1]


@cdna
@both
@pytest.mark.parametrize("form", ["R", "C", "awq", "batch_invariant"])
@pytest.mark.one_in(12)
def test_gathered_rows(gpu, pipeline, form):
    draw, (n, k) = Operands(), (70, 352 if form == "awq" else 200)
    if form == "awq":
        pair = tuple(WEIGHTS[form]((len(SIZES), n, k), seed).mT for seed in (1, 2))
    else:
        pair = tuple(draw((len(SIZES), k, n), "bf16", "R" if form == "R" else "C") for _ in "01")
    config = eg.Config(pipeline=pipeline, batch_invariant=form == "batch_invariant")
    options = {"sizes": SIZES, "epilogue": "silu(acc0) * acc1", "device": "hip", "config": config}
    check_gathered(draw((TOKENS, k), "bf16", gap=2), pair, **options)


@cdna
@both
@pytest.mark.parametrize(
    ("gathered", "m", "n", "layout"),
    [("", 37, 21, "R"), ("a", 40, 21, "R"), ("b", 37, 136, "R"), ("a", 24, 40, "C")],
)
@pytest.mark.parametrize("is_invariant", [False, True])
@pytest.mark.one_in(24)
def test_groups_along_k(gpu, pipeline, gathered, m, n, layout, is_invariant):
    config = eg.Config(pipeline=pipeline, batch_invariant=is_invariant)
    check_along_k([0, 5, 0, 330, 64], m, n, gathered, "bf16", "hip", config, layout)


def products_of_a_layer(tokens, experts=128, chosen=8, hidden=2048, inner=768):
    """Those that `eg.torch.moe` launches, forward and backward. The sizes are Qwen3-30B's."""
    rows, by_rows, by_columns = tokens * chosen, eg.Operand("bf16"), eg.Operand("bf16", "C")
    grouped, gated = {"a": "bf16", "groups": experts}, "silu(acc0) * acc1"
    first = rows, inner, hidden
    for b in by_columns, operand(WEIGHTS["mxfp4"], "C"), eg.Operand("bf16", step=2):
        yield eg.Problem(*first, **grouped, b=(b, b), gathered="a", epilogue=gated)
    pair, kept = (by_columns, by_columns), f"{gated}, acc0, acc1"
    yield eg.Problem(*first, **grouped, b=pair, gathered="a", epilogue=kept)
    derivative = (
        "s = sigmoid(d0); g = acc * d2; "
        "g * d1 * s * (1 + d0 * (1 - s)), g * d0 * s, d0 * s * d1 * d2, sum(acc * d0 * s * d1, -1)"
    )
    ds = "bf16", "bf16", eg.Operand("f32", axes="m")
    yield eg.Problem(*first, **grouped, b=by_rows, gathered="a", ds=ds, epilogue=derivative)
    a, b = (eg.Operand("bf16", layout, shared=True) for layout in "CR")
    for m, n, gathered in (hidden, inner, "a"), (2 * inner, hidden, "b"), (8, hidden, "b"):
        yield eg.Problem(m, n, rows, a=a, b=b, batch=experts, k_groups=True, gathered=gathered)


@cdna
@pytest.mark.parametrize("tokens", [16, 4096])
@pytest.mark.parametrize("number", range(8))
@pytest.mark.one_in(48)
def test_no_kernel_of_a_layer_takes_scratch(target, tokens, number):
    assert_a_fast_menu([*products_of_a_layer(tokens)][number], target)
