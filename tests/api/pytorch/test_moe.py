"""`eg.torch.moe`. Most cases share one set of f32 kernels, since their sizes are open."""

import itertools
import re
import socket
from dataclasses import replace
from pathlib import Path

import pytest

import epigemm as eg
from epigemm import _gemm, _routines
from epigemm.compiler.menu import entry_for
from epigemm.runtime.store.requests import parse_request
from epigemm.spec.routines import RoutineProblem
from epigemm.spec.targets import target_named
from tests.helpers import on_gpus, python

torch = pytest.importorskip("torch", reason="needs PyTorch")
F = torch.nn.functional
ROOT, slow = Path(__file__).parents[3], pytest.mark.slow


def swiglu(gate, up):
    return F.silu(gate) * up


def plain(x, ids, weights, up, down, epilogue=swiglu, up_bias=None, down_bias=None):
    """A loop over the experts, in f64."""
    ups, biases = (y if isinstance(y, tuple) else (y,) for y in (up, up_bias))
    y = x.double() * 0
    for expert in range(len(down)):
        tokens, choices = torch.where(ids == expert)
        if len(tokens):
            pre = [x[tokens].double() @ w[expert].double() for w in ups]
            if up_bias is not None:
                pre = [z + bias[expert] for z, bias in zip(pre, biases, strict=True)]
            terms = epilogue(*pre) @ down[expert].double()
            terms = terms if down_bias is None else terms + down_bias[expert]
            y = y.index_add(0, tokens, terms * weights[tokens, choices, None])
    return y


PAIRS = {  # the shape of what is stored, from E, H and I, and the pair as views of it
    "halves": (lambda e, h, i: (e, 2 * i, h), lambda w, i: (w[:, :i].mT, w[:, i:].mT)),
    "two": (lambda e, h, i: (2, e, h, i), lambda w, i: (w[0] * 1, w[1] * 1)),
    "interleaved": (lambda e, h, i: (e, h, 2 * i), lambda w, i: (w[..., 0::2], w[..., 1::2])),
    "swapped": (lambda e, h, i: (e, h, 2 * i), lambda w, i: (w[..., 1::2], w[..., 0::2])),
    "rows": (lambda e, h, i: (e, 2 * i, h), lambda w, i: (w[:, 0::2].mT, w[:, 1::2].mT)),
    "one": (lambda e, h, i: (e, h, i), lambda w, i: w),
}


class Case:
    def __init__(
        self, place="cpu", dtype=torch.float32, pair="halves", biases=False, tokens=40, choices=3,
        experts=6, width=72, hidden=80,
    ):  # fmt: skip
        shapes = [(tokens, width), (tokens, choices), PAIRS[pair][0](experts, width, hidden)]
        shapes += [(experts, width, hidden), *[(experts, 2 * hidden), (experts, width)] * biases]
        scales = 1, 1, width**-0.5, max(hidden, 1) ** -0.5, 1, 1
        drawn = (torch.randn(x) * scale for x, scale in zip(shapes, scales, strict=False))
        self.leaves = [x.to(place, dtype).requires_grad_() for x in drawn]
        self.ids = torch.randint(experts, (tokens, choices)).to(place)
        self.pair, self.hidden = pair, hidden

    def __call__(self, layer, *leaves):
        x, weights, up, down, *biases = leaves or self.leaves
        options = {"epilogue": F.gelu} if self.pair == "one" else {}
        if biases:
            halves = biases[0][:, 0::2], biases[0][:, 1::2]
            options |= {"up_bias": halves[0] if self.pair == "one" else halves}
            options |= {"down_bias": biases[1]}
        return layer(x, self.ids, weights, PAIRS[self.pair][1](up, self.hidden), down.mT, **options)

    def results(self, layer=eg.torch.moe):
        y, wanted = self(layer), [x for x in self.leaves if x.requires_grad]
        g = torch.arange(y.numel(), device=y.device).reshape(y.shape) % 7 - 2.0
        grads = torch.autograd.grad(y, wanted, g.to(y.dtype), allow_unused=True)
        pairs = zip(grads, wanted, strict=True)
        return [y, *(torch.zeros_like(x) if grad is None else grad for grad, x in pairs)]

    def check(self, layer=eg.torch.moe, dtype=None):
        found, eps = self.results(layer), torch.finfo(dtype or self.leaves[0].dtype).eps
        for x, y in zip(found, self.results(plain), strict=True):
            assert x.shape == y.shape
            assert torch.dist(x.double(), y.double()) <= max(2 * eps, 2e-6) * y.double().norm()
        return found


def test_the_layer_and_its_gradients(place, no_copies):
    case = Case(place, torch.float32 if place == "cpu" else torch.bfloat16)
    first = case.check()
    assert all(map(torch.equal, first, case.results())), "the bits changed"
    assert first[3].stride() == case.leaves[2].stride()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("pair", PAIRS)
@slow
def test_pairs_in_any_layout_with_biases(place, pair, dtype):
    Case(place, dtype, pair, biases=True).check()


@on_gpus
@pytest.mark.parametrize("pair", ["halves", "two", "interleaved"])
@slow
def test_each_kernel_on_a_gpu_that_pytorch_cannot_see(device, pair, monkeypatch):
    """The tensors stay on the host, so an emulator can run the whole layer."""
    product, routine = _gemm.run, _routines.run
    monkeypatch.setattr(_routines, "run", lambda *given: routine(*given, device))
    monkeypatch.setattr(
        _gemm,
        "run",
        lambda inputs, out, options, groups: product(inputs, out, (*options[:-1], device), groups),
    )
    case = Case(dtype=torch.bfloat16, pair=pair, biases=pair != "halves", experts=3)
    case.ids[::4, 0] = 3
    case.check()


@pytest.mark.parametrize("routing", ["empty", "one", "twice", "outside", "none"])
def test_awkward_routings(place, routing):
    case = Case(place, torch.float32 if place == "cpu" else torch.bfloat16)
    ids, (_, weights, up, down) = case.ids, case.leaves
    ids[ids == 2] = 3
    if routing == "one":
        ids[:] = 4
    if routing == "twice":
        ids[:, 1] = ids[:, 0]
    if routing in ("outside", "none"):
        ids[::2, 0], ids[::3, 1], ids[5], ids[7] = -1, 6, 2**32 + 1, -(2**40)
        ids[:] = 6 if routing == "none" else ids
    with torch.no_grad():
        up[2] = down[2] = weights[(ids < 0) | (ids > 5)] = torch.nan
    poison = [torch.full((2**x,), torch.nan, device=place) for x in range(6, 18) for _ in range(4)]
    del poison  # the allocator hands this memory out again
    _, _, _, of_up, of_down = case.check()
    assert not of_up[2].any() and not of_down[2].any()


@pytest.mark.parametrize(("tokens", "choices"), [(0, 3), (5, 0)])
def test_no_slots(place, tokens, choices):
    assert not any(
        x.any() for x in Case(place, biases=True, tokens=tokens, choices=choices).check()
    )


@pytest.mark.parametrize(
    "sizes",
    [
        {"tokens": 1},
        {"tokens": 1, "choices": 1, "experts": 1},
        {"tokens": 3, "hidden": 0},
        {"tokens": 3, "width": 1, "hidden": 1},
        {"tokens": 33, "width": 37, "hidden": 21, "choices": 9},
        {"tokens": 700, "width": 256, "hidden": 384, "experts": 5},
    ],
    ids=str,
)
@slow
def test_other_sizes(place, sizes):
    Case(place, torch.bfloat16, biases=True, **sizes).check()


@pytest.mark.parametrize(
    "pair", ["halves", pytest.param("interleaved", marks=slow), pytest.param("one", marks=slow)]
)
def test_repeated_inference_follows_its_arguments(place, pair):
    dtype = torch.float32 if place == "cpu" else torch.bfloat16
    for _ in range(3):
        case = Case(place, dtype, pair, biases=pair != "halves")
        with torch.no_grad():
            y, wanted = case(eg.torch.moe), case(plain)
        assert (
            torch.dist(y.double(), wanted) <= max(2 * torch.finfo(dtype).eps, 2e-6) * wanted.norm()
        )
    assert case(eg.torch.moe).requires_grad


def test_new_routings_and_lengths_never_compile(compiles):
    Case().check()
    count = len(compiles)
    for tokens in (40, 41, 47):
        Case(tokens=tokens).check()
    assert len(compiles) == count


@pytest.mark.slow_on_cpu
def test_the_bias_is_weighted_too(place):
    """Each expert's product is 4."""
    x, up, down = (torch.ones(y, device=place) for y in ((1, 1), (2, 1, 4), (2, 4, 1)))
    ids, weights, bias = (
        torch.tensor(y, device=place) for y in ([[0, 1]], [[0.25, 0.75]], [[10.0], [20]])
    )
    assert eg.torch.moe(x, ids, weights, up, down, epilogue="acc", down_bias=bias).item() == 21.5


@pytest.mark.parametrize("wanted", range(6))
@slow
def test_one_gradient_alone(wanted):
    case = Case(pair="two", biases=True)
    for index, leaf in enumerate(case.leaves):
        leaf.requires_grad_(index == wanted)
    case.check()


@slow
def test_gradcheck(place):
    case = Case(
        place, torch.float64, biases=True, tokens=5, choices=2, experts=3, width=4, hidden=3
    )
    case.ids[0, 0] = 3
    assert torch.autograd.gradcheck(lambda *x: case(eg.torch.moe, *x), case.leaves)


def test_opcheck():
    case = Case()
    x, weights, up, down = case.leaves
    both = up.detach().mT.unflatten(-1, (2, -1)).movedim(-2, 0).requires_grad_()
    tensors = x, case.ids, weights, both, None, down.detach().mT.requires_grad_(), None, None, None
    torch.library.opcheck(
        torch.ops.epigemm.moe.default, (*tensors, [], "", "silu(acc0) * acc1", True)
    )


@pytest.mark.parametrize(
    ("backend", "pair"),
    [
        ("aot_eager", "halves"),
        *(pytest.param("inductor", x, marks=slow) for x in ("halves", "interleaved", "one")),
    ],
)
def test_it_compiles_whole_for_any_length(place, backend, pair):
    torch.compiler.reset()
    dtype = torch.float32 if place == "cpu" else torch.bfloat16
    layer = torch.compile(eg.torch.moe, backend=backend, fullgraph=True, dynamic=True)
    for tokens in (40, 45):
        with torch._dynamo.config.patch(error_on_recompile=True):
            Case(place, dtype, pair, biases=pair != "halves", tokens=tokens).check(layer)


@slow
def test_autocast(place):
    case = Case(place, biases=True)

    def layer(*tensors, **options):
        with torch.autocast(place, torch.bfloat16):
            return eg.torch.moe(*tensors, **options)

    y, *grads = case.check(layer, torch.bfloat16)
    with torch.no_grad():
        assert [case(x).dtype for x in (eg.torch.moe, layer) * 2] == [torch.float32, y.dtype] * 2
    assert y.dtype == torch.bfloat16 and {x.dtype for x in grads} == {torch.float32}


@pytest.mark.parametrize(
    ("dtype", "block", "pair"),
    [
        ("i4", (1, 32), "halves"),
        ("f8e4m3fn", (16, 16), "halves"),
        ("f4e2m1", (1, 32), "rows"),
        ("i8", (1, -1), "one"),
    ],
)
@slow
def test_quantised_experts_are_frozen(place, dtype, block, pair):
    case = Case(place, torch.bfloat16, pair, biases=True, width=96, hidden=64)
    up, down = case.leaves[2:4]
    stored = up.detach() if pair != "one" else up.detach().mT.contiguous()
    first, second = (eg.quantize(w, dtype, block=block) for w in (stored, down.detach()))
    first = first.mT if pair == "one" else first
    case.leaves[2:4] = first.dequantize("bf16"), second.dequantize("bf16")

    def quantised(x, ids, weights, *_, **given):
        return layer(x, ids, weights, PAIRS[pair][1](first, 64), second.mT, **given)

    torch.compiler.reset()
    for layer in (eg.torch.moe, torch.compile(eg.torch.moe, backend="aot_eager", fullgraph=True)):  # noqa: B007
        y, *_ = case.check(quantised)
    layer = eg.torch.moe
    with torch.no_grad():
        torch.testing.assert_close(case(quantised), y)


def test_only_the_routing_and_the_pre_activations_are_saved():
    case, saved = Case(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        case(eg.torch.moe)
    given = {x.untyped_storage().data_ptr() for x in (*case.leaves, case.ids)}
    own = [x for x in saved if x.untyped_storage().data_ptr() not in given]
    assert [x.shape for x in own if x.is_floating_point()] == [(120, 80)] * 2


@pytest.mark.parametrize("device", ["cuda", "hip"], indirect=True)
def test_a_graph_replays_new_routings(place):
    if place == "cpu":
        pytest.skip("a prebuild captures nothing")
    case, graph, stream = Case(place, torch.bfloat16), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        case.results()
    with torch.cuda.graph(graph, stream=stream):
        captured = [x.detach() for x in case.results()]
    case.ids.copy_(torch.randint(-1, 7, case.ids.shape))
    graph.replay()
    assert all(map(torch.equal, captured, case.check()))


def test_very_many_tokens_run_in_parts(monkeypatch):
    monkeypatch.setattr("epigemm.torch._moe.MAX_GATHERED_BYTES", 40 * 72 * 4)
    Case(tokens=80).check()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 4, 8)}, r"x has shape \(2, 4, 8\)"),
        ({"ids": torch.zeros(4, 2)}, "ids holds torch.float32"),
        ({"ids": [[0, 1]] * 4}, "ids is .* give a torch.Tensor"),
        ({"weights": torch.ones(4, 3)}, r"weights has shape \(4, 3\).*\[T, k\] = \(4, 2\)"),
        ({"up": torch.ones(3, 8, 16)}, "give its activation"),
        ({"up": (torch.ones(3, 8, 16),) * 3}, "a tuple of two"),
        ({"up": (torch.ones(3, 8, 16), torch.ones(3, 8, 16).half())}, "a pair has one type"),
        ({"down": torch.ones(3, 8, 16)}, r"down has shape \(3, 8, 16\).*pass w.mT"),
        ({"down": torch.ones(3, 16, 8, device="meta")}, "down is on meta"),
        ({"up_bias": torch.ones(3, 16)}, "up_bias must be a pair"),
        ({"down_bias": torch.ones(8)}, r"down_bias has shape \(8,\)"),
        ({"epilogue": "acc0, acc1"}, "must return one value"),
        ({"epilogue": "acc0 + d0"}, "d0"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {"x": torch.ones(4, 8), "ids": torch.zeros(4, 2).long(), "weights": torch.ones(4, 2)}
    good |= {"up": (torch.ones(3, 8, 16),) * 2, "down": torch.ones(3, 16, 8)}
    with pytest.raises(eg.Error, match=message):
        eg.torch.moe(**good | change)


def test_a_second_derivative_is_refused():
    case = Case()
    [of_x] = torch.autograd.grad(case(eg.torch.moe).sum(), case.leaves[0], create_graph=True)
    with pytest.raises(ValueError, match="no second derivative"):
        of_x.sum().backward()


@slow
def test_two_ranks_match_the_unsplit_layer(monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    done = python(ROOT / "examples/expert_parallel.py", 2)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("of 2 matches the unsplit layer") == 2


@slow
def test_the_benchmark_runs_at_small_sizes():
    flags = "--device cpu --dtype float32 --shape 6 3 72 80 --tokens 40 --rounds 1 --turn 1"
    done = python(ROOT / "benchmarks/moe_layer.py", *flags.split())
    assert done.returncode == 0, done.stderr
    assert len(re.findall(r"^given \w+ 40 .* score \d", done.stdout, re.M)) == 2


@slow
def test_the_manuals_examples_work():
    pytest.importorskip("transformers", reason="needs transformers")
    text = (ROOT / "docs/experts.md").read_text(encoding="utf-8")
    blocks, names = re.findall(r"^```python\n(.*?)^```", text, re.M | re.S), {}
    assert blocks
    for block in blocks:
        exec(compile(block, "experts.md", "exec"), names)


@pytest.mark.parametrize("target", ["gfx942", "gfx950"])
@slow
def test_a_real_layers_kernels_use_matrix_instructions_and_no_scratch(
    target, tmp_path, monkeypatch
):
    """The layer is recorded on the CPU with few experts, and built at Qwen3's sizes."""
    monkeypatch.setenv("EPIGEMM_RECORD", str(record := tmp_path / "record.jsonl"))
    _gemm.forget()
    Case(dtype=torch.bfloat16, tokens=8, choices=8, experts=2, width=2048, hidden=768).results()
    problems = [parse_request(line)[0] for line in record.read_text(encoding="utf-8").splitlines()]
    products = [x for x in problems if not isinstance(x, RoutineProblem)]
    assert len(products) >= 5 and len(problems) > len(products)
    for routine in {*problems} - {*products}:
        assert not eg.compile(routine, target=target).resources.scratch_bytes
    place = target_named(target)
    for problem, slots in itertools.product(products, (128, 32768)):
        sizes = {"m": slots, "groups": 128}
        if problem.k_groups:  # for `down` and for the pair, as they are stored
            sizes = {"m": 2048 if problem.n == 768 else 1536, "k": slots, "batch": 128}
        call = (sized := replace(problem, **sizes)).fixed(sized.typical)
        entry = entry_for(call, place, eg.Config(), place.rates.units)
        resources = eg.compile(entry.problem, target=target, config=entry.config).resources
        assert "mfma" in resources.instruction and not resources.scratch_bytes, entry
