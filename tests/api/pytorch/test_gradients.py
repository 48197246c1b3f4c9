"""Gradients as the kernels compute them."""

import copy

import pytest

import epigemm as eg
from epigemm.spec.epilogue.op_table import OPS
from epigemm.spec.epilogue.tracer import apply

torch = pytest.importorskip("torch", reason="needs PyTorch")
nn, F = torch.nn, torch.nn.functional
slow = pytest.mark.slow

M, N, K = 3, 4, 5  # shared, so that the tests share the kernels of their plain products


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def assert_gradients_match(epilogue, *tensors):
    """Against the same function of whole tensors."""
    a, b, *ds = tensors
    wanted_for = [x for x in tensors if torch.is_tensor(x) and x.requires_grad]
    ours, theirs = eg.torch.gemm(*tensors, epilogue=epilogue), epilogue(a.double() @ b, *ds)
    torch.testing.assert_close(ours, theirs)
    seeds = [torch.randn_like(x) for x in (ours if isinstance(ours, tuple) else [ours])]
    got, wanted = (
        torch.autograd.grad(y, wanted_for, seeds, materialize_grads=True) for y in (ours, theirs)
    )
    torch.testing.assert_close(got, wanted, rtol=1e-11, atol=1e-11)


@slow
def test_gradcheck_passes_for_every_differentiable_op():
    """All in one kernel. Each has its own weight, so that two faults cannot cancel."""
    rows = [op for op in OPS.values() if op.derivative]

    def epilogue(acc, d):
        def term(op):
            return apply(op.name, *[acc + 1 if op.name == "arccosh" else acc, d][: op.arity])

        return sum((1 + index / 16) * term(op) for index, op in enumerate(rows))

    a, b, d = (0.1 + 0.3 * torch.rand(x, dtype=torch.float64) for x in [(M, K), (K, N), (M, N)])
    inputs = [x.requires_grad_() for x in (a, b, d)]
    assert torch.autograd.gradcheck(lambda *xs: eg.torch.gemm(*xs, epilogue=epilogue), inputs)


@slow
def test_broadcast_ds_numbers_and_several_outputs():
    def epilogue(acc, bias, row_scale, gain, residual, unused, alpha):
        x = alpha * acc * row_scale + bias
        return x, F.gelu(x) * gain + residual.tanh()

    assert_gradients_match(epilogue, *leaves((M, K), (K, N), N, (M, 1), (), (M, N), N), 0.5)


@slow
@pytest.mark.parametrize(
    "shapes",
    [
        [(2, M, K), (K, N), (2, 1, N)],
        [(2, M, K), (2, K, N), (M, N)],
        [(2, 1, M, K), (3, K, N), (3, 1, 1)],
        [(M, K), (2, K, N), (N,)],
        [(K,), (K, N), (N,)],
        [(2, M, K), (K,), (M,)],
        [(K,), (2, K, N), (1,)],
        [(K,), (K,), ()],
        [(0, K), (K, N), (N,)],
        [(M, K), (K, 0), ()],
        [(1, K), (K, N), ()],
        [(2, M, K), (K, 1), ()],
        [(2, M, K), (K, N), (M, 1)],
    ],
    ids=str,
)
def test_batches_and_vectors(shapes):
    assert_gradients_match(lambda acc, d: acc.tanh() * d, *leaves(*shapes))


def test_a_layer_with_one_output_and_a_bias():
    assert_gradients_match(lambda acc, bias: acc + bias, *leaves((M, K), (K, 1), 1))


def weighted(acc, bias, weight):
    return (acc + bias) * weight


@pytest.mark.slow
def test_batches_of_varying_length_share_kernels(compiles):
    def step(rows):
        assert_gradients_match(weighted, *leaves((rows, K), (K, N), N, (rows, 1)))

    for rows in (130, 131, 132):
        step(rows)
    compiles.clear()
    for rows in range(133, 161):
        step(rows)
    assert not compiles


@slow
def test_dynamic_shapes_share_kernels_and_one_graph(compiles):
    layer = torch.compile(eg.torch.gemm, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for rows in (130, 131, 132, 133, 255, 256):
            compiles.clear()
            a, b, *ds = tensors = leaves((rows, K), (K, N), N, (rows, 1))
            ours, theirs = layer(*tensors, epilogue=weighted), weighted(a @ b, *ds)
            got, wanted = (torch.autograd.grad(y.square().sum(), tensors) for y in (ours, theirs))
            torch.testing.assert_close(got, wanted)
            assert rows < 133 or not compiles


@slow
def test_as_many_ds_and_outputs_as_there_can_be():
    def epilogue(acc, *ds):
        x = sum(d * d for d in ds) * acc
        return x, x * x, ds[0] * acc, acc

    assert_gradients_match(epilogue, *leaves((M, K), (K, N), *[(M, N)] * 23, N))


@slow
def test_a_second_derivative():
    def layer(*xs):
        return eg.torch.gemm(*xs, epilogue="tanh(acc + d0)")

    assert torch.autograd.gradgradcheck(layer, leaves((M, K), (K, N), N))


@slow
def test_integer_operands_leave_gradients_for_their_scales():
    a, b = (torch.randint(-9, 9, shape, dtype=torch.int8) for shape in [(M, K), (K, N)])
    scale = torch.rand(N, requires_grad=True)
    types = (torch.float32, torch.int32)
    y, count = eg.torch.gemm(a, b, scale, epilogue="acc * d0, acc", out_dtype=types)
    y.sum().backward()
    assert not count.requires_grad
    assert torch.equal(scale.grad, (a.int() @ b.int()).sum(0).float())


def test_a_network_trains_as_its_twin_does():
    twin = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.GELU()).double()
    layers = [eg.torch.Linear(8, 8, dtype=torch.float64, epilogue=nn.GELU()) for _ in range(2)]
    fused = nn.Sequential(layers[0], nn.Identity(), layers[1])
    fused.load_state_dict(copy.deepcopy(twin.state_dict()))
    x = torch.randn(4, 8, 8, dtype=torch.float64)

    def losses(model):
        optimizer = torch.optim.Adam(model.parameters(), 0.03)
        for _ in range(60):
            optimizer.zero_grad()
            (loss := F.mse_loss(model(x), x.roll(1, -1).relu())).backward()
            optimizer.step()
            yield loss.item()

    got, wanted = list(losses(fused)), list(losses(twin))
    assert got == pytest.approx(wanted, rel=1e-9)
    assert got[-1] < got[0] / 3


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize("form", ["eager", pytest.param("compiled", marks=slow)])
def test_bool_masks_in_and_out(place, form):
    def epilogue(acc, mask, column_mask, bias):
        x = torch.where(~mask, acc + bias, 0.0) * column_mask
        return x, x > 0

    def layer(*xs):
        return eg.torch.gemm(*xs, epilogue=epilogue, out_dtype=(torch.float32, torch.bool))

    if form == "compiled":
        layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    values = (torch.randint(-3, 4, x).to(place, torch.float32) for x in [(M, K), (K, N), (N,)])
    a, b, bias = tensors = [x.requires_grad_() for x in values]
    masks = (torch.rand(M, N) > 0.5).to(place), torch.tensor([True, False, True, True]).to(place)
    ours, theirs = layer(a, b, *masks, bias), epilogue(a @ b, *masks, bias)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    got, wanted = (torch.autograd.grad(y.square().sum(), tensors) for y, _ in (ours, theirs))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def test_forward_mode_is_refused():
    a, b = torch.randn(M, K), torch.randn(K, N)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(eg.Error, match="forward-mode"):
        eg.torch.gemm(torch.autograd.forward_ad.make_dual(a, a), b)


@slow
def test_reductions_pass_gradients_and_ties_share_them():
    def epilogue(acc, bias):
        x = (acc + bias).clamp(max=0.5)
        return x, (x * x).sum(dim=-1), (x * bias).amax(dim=0), (acc - acc + bias).amax(dim=(0, 1))

    a, b, bias = tensors = leaves((M, K), (K, N), N)
    ours = eg.torch.gemm(*tensors, epilogue=epilogue, out_dtype=["f64"] * 4)
    theirs = epilogue(a @ b, bias)
    torch.testing.assert_close(ours, theirs)
    seeds = [torch.randn_like(x) for x in ours]
    got, wanted = (torch.autograd.grad(y, tensors, seeds) for y in (ours, theirs))
    torch.testing.assert_close(got, wanted, rtol=1e-11, atol=1e-11)


@slow
def test_a_reduction_that_the_loss_ignores_under_compile():
    def layer(a, b):
        y, largest = eg.torch.gemm(a, b, epilogue=lambda acc: (acc, acc.abs().max()))
        return y.sum(), largest.detach()

    a, b = leaves((2, M, K), (K, N))
    for function in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        loss, largest = function(a, b)
        torch.testing.assert_close(largest, (a @ b).abs().max().float())
        got, wanted = (torch.autograd.grad(y, (a, b)) for y in (loss, (a @ b).sum()))
        torch.testing.assert_close(got, wanted)
