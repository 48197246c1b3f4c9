"""The forms of a layer of experts in `scheduled` and `decode`, on each CDNA chip."""

import pytest

import epigemm as eg
from epigemm import _gemm
from epigemm.spec.dtypes import dtype_of
from tests.emulator.cases import PIPELINES, on
from tests.formats import WEIGHTS
from tests.helpers import Operands
from tests.mlir.amd.test_quantized import assert_a_fast_menu
from tests.mlir.amd.test_scheduled import both, cdna
from tests.mlir.parts.test_expert_forms import TOKENS, check_along_k, check_gathered

SIZES = [0, 5, 0, 150, 1]


@cdna
@both
@pytest.mark.parametrize("form", ["R", "C", "awq", "batch_invariant"])
@pytest.mark.one_in(24)
def test_gathered_rows(gpu, pipeline, form):
    draw, (n, k) = Operands(), (70, 352 if form == "awq" else 200)
    if form == "awq":
        pair = tuple(WEIGHTS[form]((len(SIZES), n, k), seed).mT for seed in (1, 2))
    else:
        pair = tuple(draw((len(SIZES), k, n), "bf16", "R" if form == "R" else "C") for _ in "01")
    config = eg.Config(pipeline=pipeline, batch_invariant=form == "batch_invariant")
    options = {"sizes": SIZES, "epilogue": "silu(acc0) * acc1", "device": "hip", "config": config}
    check_gathered(draw((TOKENS, k), "bf16", gap=2), pair, **options)


@on("gfx942")
@pytest.mark.slow
def test_gathered_bytes_beside_wider_weights(gpu):
    draw = Operands()
    x, b = draw((TOKENS, 64), "f8e4m3fnuz"), draw((len(SIZES), 64, 24), "bf16")
    check_gathered(x, b, sizes=SIZES, epilogue=None, device="hip")


@cdna
@both
@pytest.mark.parametrize(
    ("gathered", "m", "n", "layout"),
    [("", 37, 21, "R"), ("a", 40, 21, "R"), ("b", 37, 136, "R"), ("a", 24, 40, "C")],
)
@pytest.mark.parametrize("is_invariant", [False, True])
@pytest.mark.one_in(48)
def test_groups_along_k(gpu, pipeline, gathered, m, n, layout, is_invariant):
    config = eg.Config(pipeline=pipeline, batch_invariant=is_invariant)
    check_along_k([0, 5, 0, 330, 64], m, n, gathered, "bf16", "hip", config, layout)


# The experts, those that a token takes, the width, the hidden features, and how the pair is stored
LAYERS = {
    "qwen3": (128, 8, 2048, 768, "halves"),
    "mixtral": (8, 2, 4096, 14336, "two"),
    "gpt_oss": (32, 4, 2880, 2880, "interleaved"),
}


def products_of_a_layer(monkeypatch, tokens, experts, chosen, width, hidden, form):
    """The problems that `eg.torch.moe` launches, forward and backward. None of them is run."""
    torch, problems = pytest.importorskip("torch", reason="needs PyTorch"), []

    def blank(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)

    def product(inputs, out, options, groups):
        arguments, graph, out_dtype, *_ = _gemm._described(inputs, out, options, groups)
        problems.append(problem := arguments.problem(graph, out_dtype))
        types = (getattr(torch, dtype_of(x.dtype).numpy.name) for x in problem.outputs)
        outputs = tuple(blank(problem.m, problem.n, dtype=x) for x in types)
        return out if out is not None else outputs if outputs[1:] else outputs[0]

    def combined(terms, rows, weights=None, dtype=None, calls=None):
        return blank(len(rows), terms.shape[1], dtype=dtype or terms.dtype)

    monkeypatch.setattr(_gemm, "run", product)
    monkeypatch.setattr("epigemm.torch._moe_passes._combined", combined)
    from epigemm.torch import _moe_passes as passes

    ups = blank(experts, hidden, width).mT, blank(experts, hidden, width).mT
    biases = None, None, None
    if form == "halves":
        ups = blank(experts, 2, hidden, width).permute(1, 0, 3, 2), None
    if form == "interleaved":
        ups = blank(experts, width, hidden, 2).permute(3, 0, 1, 2), None
        biases = blank(experts, hidden), blank(experts, hidden), blank(experts, width)
    ids, x = torch.zeros(tokens, chosen, dtype=torch.int32), blank(tokens, width)
    down = (
        blank(experts, hidden, width) if biases[0] is not None else blank(experts, width, hidden).mT
    )
    layer = passes.Layer(x, ids, blank(tokens, chosen), *ups, down, *biases)
    _, *saved = passes.forward(layer, "silu(acc0) * acc1", saves=True)
    needs = passes.Layer(*(y is not None and y is not ids for y in layer))
    passes.backward(layer, "silu(acc0) * acc1", saved, x, needs)
    return problems


@cdna
@pytest.mark.parametrize("tokens", [16, 4096])
@pytest.mark.parametrize("model", LAYERS)
@pytest.mark.slow
def test_no_kernel_of_a_layer_takes_scratch(monkeypatch, target, tokens, model):
    problems = products_of_a_layer(monkeypatch, tokens, *LAYERS[model])
    assert len(problems) >= 6
    for problem in problems:
        pipelines = ("scheduled", "decode") if problem.is_indirect else PIPELINES[target]
        assert_a_fast_menu(problem, target, pipelines=pipelines)
