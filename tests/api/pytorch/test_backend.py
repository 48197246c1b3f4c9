"""`torch.compile(..., backend="epigemm")`: what it fuses, and that programs keep their meaning."""

import random
import tomllib
from pathlib import Path

import pytest

import epigemm as eg
from tests.api.pytorch.backend_helpers import (
    F,
    assert_same,
    block,
    block_operands,
    compiled,
    tensors,
    with_gradients,
)
from tests.helpers import on_gpus, run_script

torch = pytest.importorskip("torch", minversion="2.11", reason="needs PyTorch 2.11")
from epigemm.torch._inductor import backend  # noqa: E402

pytestmark = pytest.mark.usefixtures("log")
slow = pytest.mark.slow


def used_twice(x, w):
    y = x @ w
    return y.relu(), y.cumsum(0)


def changed_in_place(x, w, d):
    y = (x @ w).add_(d).relu_()
    x.mul_(2), d.copy_(y)
    return y + d


def late_operand(x, w):
    y = x @ w
    return y.flip(0) + y


X, W, V = (6, 8), (8, 16), (16,)
CASES = {
    "views": (lambda *xs: F.linear(*xs).relu(), [(2, 3, 8), (16, 8), V], ["relu(acc + d0)"]),
    "pair": (
        lambda x, g, u: F.silu(x @ g) * (x @ u), [(2, 3, 8), W, W],
        ["(acc0 * sigmoid(acc0)) * acc1"],
    ),
    "halves": (
        lambda *xs: torch.mul(*F.linear(*xs).chunk(2, -1)), [(2, 3, 8), (16, 8), V],
        ["(acc0 + d0) * (acc1 + d1)"],
    ),
    "even and odd": (lambda x, w: (y := x @ w)[:, ::2] * y[:, 1::2], [X, W], ["acc0 * acc1"]),
    "halves that stay apart": (
        lambda x, w: tuple([y.relu() for y in (x @ w).split(8, 1)]), [X, W], ["acc"]
    ),
    "sum of two": (lambda x, y, g, u: (x @ g + y @ u).relu(), [X, X, W, W], ["relu(acc)"]),
    "used twice": (used_twice, [X, W], ["acc, relu(acc)"]),
    "alpha and beta": (
        lambda c, x, w: torch.baddbmm(c, x, w, alpha=0.5, beta=3), [V, (2, *X), (2, *W)],
        ["(acc * 0.5) + (d0 * 3)"],
    ),
    "transposed": (lambda x, w, d: (x @ w).T * d, [X, W, (6,)], ["acc * d0"]),
    "heads": (
        lambda x, w, d: (x @ w).view(2, 3, 4, 4).transpose(1, 2) * d, [X, W, (4, 1, 4)],
        ["acc * d0"],
    ),
    "a row for each sequence": (
        lambda x, w, d: (x @ w) * d, [(2, 3, 8), W, (2, 1, 16)], ["acc * d0"]
    ),
    "part of a row": (lambda x, w, d: (x @ w).view(6, 4, 4) * d, [X, W, (4,)], ["acc * d0"]),
    "a gate for each head": (
        lambda x, w, d: (x @ w).view(2, 3, 4, 4).transpose(1, 2) * d, [X, W, (2, 4, 3, 1)],
        ["acc * d0"],
    ),
    "one D repeated in two ways": (
        lambda x, w, d: ((x @ w).view(6, 4, 4) * d).view(6, 2, 4, 2) + d, [X, W, (4, 1)],
        ["(acc * d0) + d1"],
    ),
    "across the rows": (lambda x, w, d: (x @ w).view(4, 24) * d, [X, W, (24,)], ["acc * d0"]),
    "a larger D": (lambda x, w, d: x @ w + d, [X, W, (3, 6, 16)], ["acc"]),
    "other strides": (lambda x, w, d: d.T * (x @ w), [X, W, (16, 6)], ["d0 * acc"]),
    "a column-major residual": (
        lambda x, w, d: (y := d.mT + x @ w) + y.cumsum(1) @ w.T @ w, [(2, 3, 8), W, (2, 16, 3)],
        ["d0 + acc", "acc", "d0 + acc"],
    ),
    "strides that are looked at": (
        lambda x, w, d: (d * (x @ w).T)[1:].as_strided((4, 4), (4, 1)).relu(), [X, W, (16, 6)],
        None,
    ),
    "bytes that are looked at": (
        lambda x, w, d: torch.view_as_complex((d + (x @ w).T).float().view(16, 3, 2)).abs(),
        [X, W, (16, 6)], None,
    ),
    "its own transpose": (lambda x, w: (y := x @ w) + y.T, [(16, 8), W], ["acc"]),
    "an addend from its partner": (
        lambda x, g, u: torch.addmm((y := x @ g).T, x, u) * y, [(16, 8), W, W], None
    ),
    "a late operand": (late_operand, [X, W], ["acc"]),
    "reductions": (
        lambda x, w: ((y := x @ w).sum(0), y.amax(-1, keepdim=True), y.mean()), [X, W],
        ["sum(acc, axis=0), max(acc, axis=1), sum(acc * 0.010416666666666666, axis=(0, 1))"],
    ),
    "promotion": (lambda x, w, d: x @ w + d.double(), [X, W, V], ["acc"]),
    "a mask": (lambda x, w, d: (x @ w).masked_fill(d > 0, -1), [X, W, V], ["where(d0, -1.0, acc)"]),
    "integers": (lambda x, w: (x @ w * 4).long(), [X, W], ["acc * 4"]),
    "in place": (changed_in_place, [X, W, (6, 16)], None),
    "misaligned": (lambda x, w: (x[:, 1:] @ w[1:, ::2]).relu(), [X, W], ["relu(acc)"]),
    "one row": (lambda x, w, b: (x @ w + b).exp().sum(-1), [(1, 1, 8), W, V], None),
}  # fmt: skip


@pytest.mark.one_in(16)
@pytest.mark.parametrize("name", CASES)
def test_a_graph_keeps_its_meaning(name, log):
    function, shapes, epilogues = CASES[name]
    assert_same(function, *tensors(*shapes))
    assert log.fused() == epilogues if epilogues else log.fused()


@slow
@pytest.mark.parametrize("name", CASES)
def test_so_it_does_beside_inductors_kernels(place, name):
    function, shapes, _ = CASES[name]
    assert_same(function, *tensors(*shapes, dtype=torch.bfloat16, place=place), generates=True)


def test_an_addend_is_not_read_when_beta_is_0(place, log):
    x, w = torch.ones(1, 4, device=place), torch.ones(4, 32, device=place)
    nans = torch.full((32,), torch.nan, device=place)
    y = compiled(lambda: torch.addmm(nans, x, w, beta=0, alpha=0.25))()
    assert (y == 1).all() and log.fused() == ["acc * 0.25"]


@slow
def test_results_alias_as_in_eager_mode():
    def function(x, w):
        y = (x @ w).relu()
        return y, y.view(-1), y.clone()

    y, view, copy = compiled(function, generates=True)(*tensors(X, W))
    assert y.data_ptr() == view.data_ptr() != copy.data_ptr()


@slow
def test_random_ops_keep_their_order(log):
    def function(x, w):
        y = x @ w
        first = torch.rand_like(y)
        return F.dropout(y.relu(), 0.5) + first, torch.rand(3)

    operands, results, options = tensors(X, W), [], {"fallback_random": True}
    # PyTorch 2.11's Inductor by itself draws them in another order than eager mode.
    peer = function if torch.__version__ >= "2.13" else torch.compile(function, options=options)
    for each in (peer, compiled(function, options=options)):
        torch.manual_seed(1)
        results.append(each(*operands))
    torch.testing.assert_close(*results)
    assert log.fused()


@slow
def test_products_in_the_branches_of_a_cond(log):
    def function(x, w):
        return torch.cond(x.sum() > 0, lambda: (x @ w).relu(), lambda: (x @ w) * 2)

    x, w = tensors(X, W)
    for each in (x.abs(), -x.abs()):
        assert_same(function, each, w, generates=True, dynamic=True)
    assert sorted(log.fused()) == ["acc * 2", "relu(acc)"]


@slow
def test_a_scaled_product(log):
    def function(x, w, of_x, of_w, bias):
        return torch._scaled_mm(x, w.T, of_x, of_w, bias, out_dtype=torch.bfloat16).relu()

    x, w = tensors((16, 32), (16, 32), dtype=torch.float8_e4m3fn)
    scales, [bias] = [torch.tensor(0.5), torch.tensor(3.0)], tensors(V, dtype=torch.bfloat16)
    wanted = (1.5 * x.float() @ w.float().T + bias).relu().bfloat16()
    torch.testing.assert_close(compiled(function)(x, w, *scales, bias), wanted)
    assert log.fused() == ["relu(((acc * d0) * d1) + d2)"]


def test_a_custom_op_is_not_taken_for_its_namesake(log):
    with torch.library._scoped_library("namesake", "DEF") as library:
        library.define("relu(Tensor x) -> Tensor", tags=[torch.Tag.pointwise])
        library.impl("relu", lambda x: x.relu() ** 2, "CompositeExplicitAutograd")
        assert_same(lambda x, w: torch.ops.namesake.relu(x @ w), *tensors(X, W))
    assert log.fused() == ["acc"]


def random_program(seed):
    """Each step takes values from before it. Its shapes are such that many steps fit together."""
    steps = [
        lambda x, y: x @ y, lambda x, y: x @ y.mT, lambda x, y: F.linear(x, y, y[..., 0]),
        lambda x, y: x + y, lambda x, y: x * y, lambda x, y: torch.where(x > 0.1, y, x),
        lambda x, y: x - y[..., :1, :], lambda x, y: x * y[..., :1], lambda x, y: F.gelu(x),
        lambda x, y: F.silu(x) * y, lambda x, y: x.tanh(), lambda x, y: x.mT,
        lambda x, y: x.reshape(2, -1, x.shape[-1]), lambda x, y: x.reshape(-1, 4),
        lambda x, y: x[None].expand(2, *x.shape), lambda x, y: x.double(), lambda x, y: x.float(),
        lambda x, y: x.add_(y.clone()), lambda x, y: x.relu_(), lambda x, y: x[..., :2].mul_(0.5),
        lambda x, y: x.unflatten(-1, (2, -1)), lambda x, y: x.flatten(-2),
        lambda x, y: x.sum(-1, keepdim=True), lambda x, y: x.amax(-2, keepdim=True),
    ]  # fmt: skip
    rng, operands = random.Random(seed), tensors((4, 8), (8, 8), (8, 8), (2, 4, 8), (4, 4))
    values, program = [x.clone() for x in operands], []
    while len(program) < 14:
        step = rng.choice(steps[:3] if len(program) % 5 == 0 else steps)
        first = len(values) - 1 if rng.random() < 0.6 else rng.randrange(len(values))
        second = rng.randrange(len(values))
        try:
            values.append(step(values[first], values[second]))
        except (RuntimeError, IndexError):
            continue
        program.append((step, first, second))
    kept = sorted({len(values) - 1, *rng.sample(range(len(operands), len(values)), 3)})

    def function(*values):
        values = list(values)
        for step, first, second in program:
            values.append(step(values[first], values[second]))
        return tuple([values[index] for index in kept])

    return function, operands


@pytest.mark.one_in(36)
@pytest.mark.parametrize("seed", range(36))
def test_random_graphs(seed):
    function, operands = random_program(seed)
    assert_same(function, *operands)


@slow
def test_training_at_changing_lengths_compiles_once(compiles, log):
    function, counts = compiled(block, dynamic=True), []
    for length in (20, 21, 26):
        operands = block_operands((2, length), 8, 32)
        got, wanted = with_gradients(function, operands), with_gradients(block, operands)
        torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)
        counts.append((len(log.fused()), len(compiles)))
    assert len(set(counts)) == 1


@slow
def test_a_repeated_operand_adds_no_guard(place, log):
    def function(x, w, of_position, of_head):
        return (x @ w).unflatten(-1, (4, 4)).transpose(1, 2) * of_position * of_head

    ours = compiled(function, generates=True, dynamic=True)
    for batch, length in (2, 5), (3, 7), (4, 4):
        operands = tensors((batch, length, 8), W, (length, 4), (4, 1, 1), place=place)
        torch.testing.assert_close(ours(*operands), function(*operands))
    assert log.fused() == ["(acc * d0) * d1"]


def test_the_residual_sum_is_saved_and_not_its_product(log):
    def function(x, w, gain):
        return (x + x @ w) * gain

    operands = [x.requires_grad_() for x in tensors(X, (8, 8), (8,))]
    compiled(function)(*operands)
    assert log.fused() == ["t0 = d0 + acc; t0, t0 * d1"]


def test_without_the_compiler_a_product_is_left(log, remove_compiler):
    remove_compiler()
    assert_same(lambda x, w: (x @ w).relu(), *tensors(X, W))
    assert log.left() == ["no library has its kernel, and iree-base-compiler is not installed"]


@slow
@pytest.mark.filterwarnings("error:a number in the epilogue")
def test_layers_that_differ_only_in_a_constant_get_no_advice(log):
    def function(x, w):
        for scale in (0.11, 0.22, 0.33, 0.44, 0.55):
            x = x @ w * scale
        return x

    assert_same(function, *tensors(X, (8, 8)))
    assert len(set(log.fused())) == 5


def test_a_users_pass_still_runs(log):
    seen = []
    options = {"post_grad_custom_pre_pass": lambda graph: seen.append(str(graph))}
    assert_same(lambda x, w: (x @ w).relu(), *tensors(X, W), options=options)
    assert "aten.mm" in seen[0] and log.fused() == ["relu(acc)"]


def test_a_bad_option_and_an_old_pytorch_are_named(monkeypatch):
    with pytest.raises(eg.Error, match=r"epigemm\.fuse is 'often'; use one of auto, always"):
        backend(None, [], options={"epigemm.fuse": "often"})
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    with pytest.raises(eg.Error, match=r"needs PyTorch 2\.11 or later, and this is 2\.9\.1"):
        backend(None, [])


def test_the_package_declares_the_backend():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    declared = project["entry-points"]["torch_dynamo_backends"]
    assert declared == {"epigemm": f"{backend.__module__}:{backend.__name__}"}


@slow
def test_a_new_process_finds_the_backend_and_its_cached_graphs(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    script = """
        import torch
        options = {"epigemm.fuse": "%s", "fallback_by_default": True}
        f = torch.compile(lambda x: (x @ x).relu(), backend="epigemm", options=options)
        x = torch.ones(8, 8, requires_grad=True)
        f(x).sum().backward()
        hits = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]
        print(x.grad.mean().item(), hits)
    """
    printed = [run_script(script % policy) for policy in ("always", "always", "auto")]
    assert printed == ["16.0 0\n", "16.0 2\n", "16.0 0\n"]


@on_gpus
@pytest.mark.parametrize("through", ["backend", "operator"])
def test_as_cuda_graphs(place, through):
    def plain(x, w):
        return F.gelu(x @ w)

    if place == "cpu":
        pytest.skip("needs a GPU")
    if through == "backend":
        function = compiled(plain, generates=True, options={"triton.cudagraphs": True})
    else:
        function = torch.compile(
            lambda x, w: eg.torch.gemm(x, w, epilogue=F.gelu), mode="reduce-overhead"
        )
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        operands = tensors((64, 4096), (4096, 64), dtype=torch.bfloat16, place=place)
        operands = [(x / 4).requires_grad_() for x in operands]
        got, wanted = with_gradients(function, operands), with_gradients(plain, operands)
        torch.testing.assert_close(got, wanted, rtol=3e-2, atol=3e-2)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
