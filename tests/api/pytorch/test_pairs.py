"""A pair of Bs in eg.torch.gemm, the gradients of the newer reductions, and absent Ds."""

import pytest

import epigemm as eg

torch = pytest.importorskip("torch", reason="needs PyTorch")
from tests.api.pytorch.test_backward_plan import Calls, leaves, with_gradients  # noqa: E402

F = torch.nn.functional
slow = pytest.mark.slow
M, N, K = 6, 8, 512  # at this K the pre-activations are saved

# Each takes the pair out of a weight of 2N x K.
LAYOUTS = {
    "two tensors": lambda w: (w[:N].clone().T, w[N:].clone().T),
    "halves": lambda w: (w[:N].T, w[N:].T),
    "halves, swapped": lambda w: (w.T[:, N:], w.T[:, :N]),
    "chunks": lambda w: w.T.chunk(2, 1),
    "interleaved rows": lambda w: (w[0::2].T, w[1::2].T),
    "interleaved columns": lambda w: ((x := w.T.contiguous())[:, 0::2], x[:, 1::2]),
    "overlapping": lambda w: (w[:N].T, w[1 : N + 1].T),
}


def gated(gate, up, bias):
    return F.silu(gate + bias) * up


def assert_as_accurate_as_pytorch(layout, dtype, place, wrap=lambda f: f):
    def plain(x, w, bias):
        return gated(*(x @ b for b in LAYOUTS[layout](w)), bias)

    fused = wrap(lambda x, w, bias: eg.torch.gemm(x, LAYOUTS[layout](w), bias, epilogue=gated))
    for _ in range(2):  # the second pass is replayed
        operands, seed = leaves(place, dtype, (2, M, K), (2 * N, K), (N,)), torch.randn(2, M, N)
        wide = [x.detach().double().requires_grad_() for x in operands]
        exact = with_gradients(plain, wide, seed.to(dtype))
        ours, theirs = (with_gradients(f, operands, seed) for f in (fused, plain))
        for got, peer, wanted in zip(ours, theirs, exact, strict=True):
            assert got.dtype == peer.dtype
            assert (got - wanted).norm() <= 2 * (peer - wanted).norm()


@pytest.mark.parametrize(
    "layout", [pytest.param(x, marks=[slow] * ("columns" in x)) for x in LAYOUTS]
)
def test_a_gated_layer(place, layout):
    assert_as_accurate_as_pytorch(layout, torch.bfloat16, place)


@slow
def test_a_gated_layer_in_f16(place):
    assert_as_accurate_as_pytorch("halves", torch.float16, place)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=slow)])
def test_under_compile(dynamic):
    def compiled(function):
        return torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")

    torch._dynamo.reset()
    assert_as_accurate_as_pytorch("halves", torch.bfloat16, "cpu", compiled)


def test_under_autocast():
    x, w, bias = leaves("cpu", torch.float32, (2, M, K), (2 * N, K), (N,))
    with torch.autocast("cpu"):
        got = eg.torch.gemm(x, LAYOUTS["halves"](w), bias.bfloat16(), epilogue=gated)
    wanted = gated(x @ w[:N].T, x @ w[N:].T, bias)
    assert got.dtype == torch.bfloat16 and (got - wanted).norm() < 0.02 * wanted.norm()
    ours, theirs = (torch.autograd.grad(y.sum(), w)[0] for y in (got, wanted))
    assert ours.dtype == torch.float32 and (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (LAYOUTS["halves"], [7.3106, -35.2319]),
        (LAYOUTS["interleaved rows"], [1.4621, -199.991]),
    ],
)
def test_the_layout_is_the_callers(place, layout, expected):
    w = torch.tensor([1.0, 2, 10, -20], device=place)[:, None].requires_grad_()
    pair = (w[:2].T, w[2:].T) if layout is LAYOUTS["halves"] else layout(w)
    y = eg.torch.gemm(torch.ones(1, 1, device=place), pair, epilogue="silu(acc0) * acc1")
    assert y[0].tolist() == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("layout", ["halves", "halves, swapped", "interleaved rows"])
def test_the_kernels_of_a_step(layout):
    """One forms both gradients, one takes them to A, and nothing is filled with zeros."""
    x, w = leaves("meta", torch.bfloat16, (M, K), (2 * N, K))
    with Calls() as forward:
        y = eg.torch.gemm(x, LAYOUTS[layout](w), epilogue="silu(acc0) * acc1")
    seed = torch.empty_like(y)
    with Calls() as backward:
        torch.autograd.grad(y, [x, w], seed)
    assert forward.ours == [(K, [torch.bfloat16] * 3)] and not forward.others
    assert [(k, len(types)) for k, types in backward.ours] == [(0, 2), (N, 1), (M, 1), (M, 1)]
    assert backward.others == ["aten::stack"]


def test_a_slice_that_is_watched_gets_its_gradient():
    x, w, bias = leaves("cpu", torch.bfloat16, (2, M, K), (2 * N, K), (N,))
    gate, up = LAYOUTS["halves"](w)
    gate.retain_grad()
    y = eg.torch.gemm(x, (gate, up), bias, epilogue=gated)
    y.backward(torch.ones_like(y))
    assert torch.equal(gate.grad, w.grad[:N].T)


@slow
@pytest.mark.parametrize(
    ("a", "b", "epilogue"),
    [
        ((3, 4), (4, 5), "silu(acc0 + d0) * acc1"),
        ((2, 3, 256), (256, 5), "tanh(acc0 + acc1) * d0, acc0"),
        ((4,), (2, 4, 5), "acc1 * d0"),
        ((2, 3, 4), (2, 4, 5), "min(acc0 * acc1, axis=-1), logsumexp(acc0 + d0, axis=-2)"),
        ((3, 4), (4, 5), "logsumexp(acc0 * d0), argmax(acc1, axis=-1), sum(acc1)"),
    ],
)
def test_first_and_second_derivatives(a, b, epilogue):
    def function(a, b0, b1, d):
        return eg.torch.gemm(a, (b0, b1), d, epilogue=epilogue, out_dtype=torch.float64)

    operands = leaves("cpu", torch.float64, a, b, b, (5,))
    assert torch.autograd.gradcheck(function, operands, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, operands, fast_mode=True)


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize("name", ["logsumexp", pytest.param("amin", marks=slow)])
def test_a_reduction_with_ties_infinities_and_large_terms(place, name):
    def reduced(acc, d):
        return getattr(torch, name)(acc + d, -1)

    inf, nan = torch.inf, torch.nan
    rows = [[1, 1, 1, 1], [0, -inf, 0, 2], [-inf] * 4, [1e4, 1e4, -1e4, -1e4], [0, nan, 1, 2]]
    d = torch.tensor(rows, device=place, requires_grad=True)
    x, w = torch.zeros(5, 4, device=place), torch.zeros(4, 4, device=place)
    seed = torch.arange(1.0, 6)
    got = with_gradients(lambda d: eg.torch.gemm(x, w, d, epilogue=reduced), [d], seed)
    wanted = with_gradients(lambda d: reduced(x @ w, d), [d], seed)
    torch.testing.assert_close(got[0], wanted[0], equal_nan=True)
    torch.testing.assert_close(got[1][:4], wanted[1][:4], equal_nan=True, rtol=1e-3, atol=1e-6)


def test_an_index_has_no_gradient():
    x, w = leaves("cpu", torch.float32, (M, 4), (4, N))
    index = eg.torch.gemm(x, w, epilogue="argmax(acc, axis=-1)")
    assert not index.requires_grad and torch.equal(index.long(), (x @ w).argmax(-1))


ABSENT = {
    "text": "relu(acc + d0) * d1",
    "function": lambda acc, bias, scale: F.relu(acc + bias) * scale,
    "test": lambda acc, bias, scale: F.relu(acc if bias is None else acc - 9) * scale,
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ABSENT)
def test_an_absent_d_drops_out(name, compiled):
    def function(x, w, scale):
        return eg.torch.gemm(x, w, None, scale, epilogue=ABSENT[name])

    torch._dynamo.reset()
    call = torch.compile(function, fullgraph=True, backend="eager") if compiled else function
    x, w, scale = (x.detach() for x in leaves("cpu", torch.float32, (M, 4), (4, N), (N,)))
    torch.testing.assert_close(call(x, w, scale), (x @ w).relu() * scale)


def test_a_layer_takes_an_absent_d():
    layer, x = eg.torch.Linear(4, N, epilogue="acc + d0"), torch.randn(M, 4)
    torch.testing.assert_close(layer(x, None), F.linear(x, layer.weight, layer.bias))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: eg.torch.gemm(x, [w, w]), "b is .* or a tuple for a pair"),
        (lambda x, w: eg.torch.gemm(x, (w, w, w)), "b is a tuple of 3"),
        (lambda x, w: eg.torch.gemm(x, (w, None)), r"b\[1\] is None"),
        (lambda x, w: eg.torch.gemm(x, (w, w[:, :2])), "a pair has one shape"),
        (lambda x, w: eg.torch.gemm(x, w, None, epilogue="acc + exp(d0)"), "d0 is None"),
        (lambda x, w: eg.torch.gemm(x, w, None, x, epilogue="acc + d0"), "keeps its place"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(eg.Error, match=message):
        call(*leaves("cpu", torch.float32, (4, 4), (4, 4)))
