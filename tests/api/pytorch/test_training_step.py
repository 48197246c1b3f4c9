"""Every kernel of a transformer layer's training step compiles well for each AMD target.

The step runs on fake tensors, so it has real sizes and costs nothing.
"""

from functools import cache

import pytest

import epigemm as eg
from tests.compiler.test_compile_sweep import assert_compiles_well
from tests.emulator.cases import PIPELINES, slow_unless

torch = pytest.importorskip("torch", reason="needs PyTorch")

WIDTH, HEADS, HIDDEN = 4096, 32, 14336


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    """Keeps the arguments of each call of the operator."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.name() == "epigemm::gemm":
            self.calls.append(arguments)
        return function(*arguments, **options or {})


def layer(x):
    """Attention, then GPT's feed-forward block, then Llama's. Each adds to the residual."""
    linear = eg.torch.Linear
    q, k, v = linear(WIDTH, 3 * WIDTH)(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
    mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    x = linear(WIDTH, WIDTH, epilogue="acc + d0", out_dtype=x.dtype)(mixed, x)

    hidden = linear(WIDTH, 4 * WIDTH, epilogue=torch.nn.GELU())(x)
    x = linear(4 * WIDTH, WIDTH, epilogue="acc + d0", out_dtype=x.dtype)(hidden, x)

    up = linear(WIDTH, HIDDEN, bias=False)(x)
    hidden = linear(WIDTH, HIDDEN, bias=False, epilogue="silu(acc) * d0")(x, up)
    return x + linear(HIDDEN, WIDTH, bias=False)(hidden)


@cache
def problems_of_a_step(dtype, tokens):
    with torch._subclasses.FakeTensorMode(), Recorder() as recorder:
        with torch.autocast("cpu", getattr(torch, dtype)):
            y = layer(torch.empty(2, tokens // 2, WIDTH, requires_grad=True))
        y.square().mean().backward()

    def problem(a, b, ds, epilogue, out_dtypes, config):
        assert not config
        # These tensors are never written, so they take no memory.
        arrays = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in (a, b, *ds)]
        names = out_dtypes.split()
        out_dtype = names if len(names) > 1 else out_dtypes or None
        return eg.Problem.like(*arrays, epilogue=epilogue, out_dtype=out_dtype)

    return list(dict.fromkeys(problem(*call) for call in recorder.calls))


@pytest.mark.parametrize(("dtype", "tokens"), [("bfloat16", 4096), ("float16", 3000)])
def test_the_step_includes_each_weight_gradient(dtype, tokens):
    gradients = {(x.m, x.n, x.k) for x in problems_of_a_step(dtype, tokens) if x.layouts == "CRR"}
    weights = [(3 * WIDTH, WIDTH), (WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)]
    assert gradients >= {(*x, tokens) for x in [*weights, (HIDDEN, WIDTH), (WIDTH, HIDDEN)]}


@pytest.mark.slow
@pytest.mark.parametrize("part", [slow_unless(x == 0, x) for x in range(4)])
@pytest.mark.parametrize(
    ("dtype", "tokens"),
    [
        ("bfloat16", 4096),
        ("float16", 3000),
        slow_unless(False, "bfloat16", 3000),
        slow_unless(False, "float16", 4096),
    ],
)
@pytest.mark.parametrize("target", [slow_unless(x == "gfx942", x) for x in PIPELINES])
def test_every_kernel_has_matrix_instructions_and_no_scratch(target, dtype, tokens, part):
    for problem in problems_of_a_step(dtype, tokens)[part::4]:
        assert_compiles_well(problem, target)
