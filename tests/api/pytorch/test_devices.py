"""`eg.torch` on each GPU."""

import pytest

import epigemm as eg
from tests.helpers import on_gpus

torch = pytest.importorskip("torch", reason="needs PyTorch")
F = torch.nn.functional

SLOW_CYCLES = 400_000_000  # a fifth of a second or so


@pytest.fixture
def operands(place):
    """x, w, the bias and the residual."""
    shapes = [(4, 64, 128), (192, 128), (192,), (4, 64, 192)]
    return [(torch.randn(x) / 3).to(place, torch.bfloat16).requires_grad_() for x in shapes]


def fused(x, w, bias, residual):
    return eg.torch.gemm(x, w.T, bias, residual, 0.5, epilogue="gelu(acc + d0) + d2 * d1")


def plain(x, w, bias, residual):
    return F.gelu(F.linear(x, w, bias)) + 0.5 * residual


def with_gradients(function, operands):
    y = function(*operands)
    seed = (torch.arange(y.numel(), device=y.device) % 7 - 3).to(y.dtype).view(y.shape)
    return y.detach(), *torch.autograd.grad(y, operands, seed)


def assert_as_accurate_as_pytorch(function, operands):
    """The result and each gradient err, in norm, by at most twice what PyTorch's own do."""
    exact = with_gradients(plain, [x.detach().double().requires_grad_() for x in operands])
    ours, theirs = with_gradients(function, operands), with_gradients(plain, operands)
    for got, peer, wanted in zip(ours, theirs, exact, strict=True):
        assert got.dtype == peer.dtype
        assert (got - wanted).norm() <= 2 * (peer - wanted).norm()


@on_gpus
def test_results_and_gradients(operands):
    assert_as_accurate_as_pytorch(fused, operands)


@on_gpus
def test_batches_of_varying_length(operands):
    x, w, bias, residual = (t.detach() for t in operands)
    for length in (64, 50, 37):
        tensors = x[:, :length].clone(), w, bias, residual[:, :length].clone()
        assert_as_accurate_as_pytorch(fused, [t.requires_grad_() for t in tensors])


@on_gpus
def test_a_full_graph_compiles(operands):
    compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
    assert_as_accurate_as_pytorch(compiled, operands)


@on_gpus
def test_a_layer_under_autocast_and_compile(operands, place):
    x, w, bias, _ = operands
    layer = eg.torch.Linear(128, 192, device=place, epilogue=lambda y: F.gelu(y))
    layer.load_state_dict({"weight": w, "bias": bias})
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.autocast(place, torch.bfloat16), torch.no_grad():
        results = layer(x.float()), compiled(x.float())
    wanted = F.gelu(F.linear(x.double(), w.double(), bias.double())).bfloat16()
    torch.testing.assert_close(results, (wanted, wanted))


@on_gpus
def test_both_passes_follow_a_slow_producer_on_a_side_stream(operands, place):
    wanted = with_gradients(fused, operands)
    if place == "cpu":
        pytest.skip("its kernels are built")
    x, *rest = (t.detach().clone().requires_grad_() for t in operands)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        with_gradients(fused, [x, *rest])  # allocating may wait for the device
        x.detach().fill_(float("nan"))
        torch.cuda._sleep(SLOW_CYCLES)
        x.detach().copy_(operands[0].detach())
        got = with_gradients(fused, [x, *rest])
        assert not side.query(), "a call waited for the device"
    side.synchronize()
    assert all(map(torch.equal, got, wanted))


@on_gpus
def test_a_call_can_be_captured_in_a_graph(operands, place):
    x, *rest = (t.detach() for t in operands)
    wanted = fused(x, *rest)
    if place == "cpu":
        pytest.skip("its kernels are built")
    static, graph = torch.zeros_like(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = fused(static, *rest)
    static.copy_(x)
    graph.replay()
    assert torch.equal(got, wanted)


@on_gpus
def test_a_captured_grouped_product_reads_its_offsets_at_each_replay(place, device):
    a, w = (torch.randint(-3, 4, x).to(place, torch.bfloat16) for x in [(300, 64), (4, 96, 64)])
    offsets = torch.tensor([10, 10, 200, 300], device=place)
    options = {"offsets": offsets, "out_dtype": "f32", "device": device}
    eg.grouped_gemm(a, w.mT, **options)
    if place == "cpu":
        pytest.skip("its kernels are built")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = eg.grouped_gemm(a, w.mT, **options)
    # Offsets that nobody has checked are each held between the one before and the rows.
    for given, meant in [([0, 1, 1, 290],) * 2, ([-5, 150, 20, 10**6], [0, 150, 150, 300])]:
        offsets.copy_(torch.tensor(given))
        graph.replay()
        wanted = torch.zeros_like(got)
        for weights, rows in zip(w, map(slice, [0, *meant], meant), strict=True):
            wanted[rows] = a[rows].float() @ weights.T.float()
        assert torch.equal(got, wanted)
