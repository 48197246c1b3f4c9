"""What a training step launches: the saved pre-activation, the replayed pass, and no copies."""

import pytest

import epigemm as eg
from tests.helpers import on_gpus

torch = pytest.importorskip("torch", reason="needs PyTorch")
F = torch.nn.functional
slow = pytest.mark.slow

M, N, K = 24, 128, 2048  # a K at which every type's pre-activation is saved


class Calls(torch.utils._python_dispatch.TorchDispatchMode):
    """Keeps the K and the outputs' types of each of our kernels, and the names of PyTorch's."""

    def __init__(self):
        super().__init__()
        self.ours, self.others = [], []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        results = function(*arguments, **options or {})
        if function.name() == "epigemm::gemm":
            self.ours.append((arguments[0].shape[-1], [x.dtype for x in results]))
        elif torch.is_tensor(results) and not function.is_view:
            self.others.append(function.name())
        return results


def leaves(place, dtype, *shapes):
    return [(torch.randn(x) / 4).to(place, dtype).requires_grad_() for x in shapes]


def step_on_meta(epilogue, *operands, **options):
    with Calls() as forward:
        y = eg.torch.gemm(*operands, epilogue=epilogue, **options)
    seed = torch.empty_like(y)
    with Calls() as backward:
        torch.autograd.grad(y, [x for x in operands if x.requires_grad], seed)
    return forward, backward


def with_gradients(function, operands, seed):
    y = function(*operands)
    return y.detach(), *torch.autograd.grad(y, operands, seed.to(y))


@pytest.mark.parametrize(
    ("epilogue", "d", "k", "saves", "depths", "others"),
    [
        ("acc + d0", (M, N), K, False, [N, M], []),
        ("acc + d0", (N,), K, False, [M, N, M], ["aten::new_ones"]),
        ("silu(acc) * d0", (M, N), K, True, [0, N, M], []),
        ("silu(acc) * d0", (M, N), 32, False, [32, N, M], []),
        ("gelu(acc + d0)", (N,), K, True, [0, M, N, M], ["aten::new_ones"]),
        ("acc + relu(d0)", (M, N), K, False, [0, N, M], []),
    ],
)
def test_the_kernels_of_a_step(epilogue, d, k, saves, depths, others):
    x, w, d = leaves("meta", torch.bfloat16, (M, k), (N, k), d)
    forward, backward = step_on_meta(epilogue, x, w.T, d)
    assert forward.ours == [(k, [torch.bfloat16] * (1 + saves))]
    assert ([depth for depth, _ in backward.ours], backward.others) == (depths, others)


def test_no_number_of_rows_is_padded():
    for rows in (3000, 2900, 1501, 7):
        _, backward = step_on_meta(None, *leaves("meta", torch.bfloat16, (rows, K), (K, N)))
        assert ([depth for depth, _ in backward.ours], backward.others) == ([N, rows], [])


@pytest.mark.parametrize(
    ("epilogue", "operands", "d", "options", "saved"),
    [
        ("gelu(acc + d0)", torch.float16, torch.float16, {}, [torch.float16]),
        ("acc * d0", torch.float16, torch.float16, {}, [torch.float32]),
        ("gelu(acc + d0)", torch.bfloat16, torch.float32, {}, [torch.float32]),
        ("gelu(acc) + d0", torch.bfloat16, torch.float32, {}, [torch.bfloat16]),
        ("gelu(acc + d0)", torch.bfloat16, torch.bfloat16, {"out_dtype": "f32"}, [torch.float32]),
        ("gelu(acc + d0)", torch.bfloat16, torch.bfloat16, {"split_k": 1}, []),
        ("sum(gelu(acc + d0), axis=-1)", torch.bfloat16, torch.bfloat16, {}, []),
    ],
)
def test_what_is_saved(epilogue, operands, d, options, saved):
    tensors = *leaves("meta", operands, (M, 2 * K), (2 * K, N)), *leaves("meta", d, (N,))
    forward, _ = step_on_meta(epilogue, *tensors, **options)
    assert forward.ours[0][1][1:] == saved


@pytest.mark.parametrize(
    ("epilogue", "dtype", "d_type", "is_vector", "least_k"),
    [
        ("silu(acc) * d0", torch.bfloat16, torch.bfloat16, False, 512),
        ("gelu(acc + d0)", torch.bfloat16, torch.bfloat16, True, 512),
        ("gelu(acc) + d0", torch.bfloat16, torch.float32, True, 512),
        ("gelu(acc + d0)", torch.bfloat16, torch.float32, True, 2048),
        ("silu(acc) * d0", torch.float16, torch.float16, False, 2048),
        ("gelu(acc + d0)", torch.float32, torch.float32, True, 256),
    ],
)
def test_the_least_k_is_the_manuals(epilogue, dtype, d_type, is_vector, least_k):
    from epigemm.torch._pre_activation import _saving

    operands = (dtype, True, False), (dtype, True, False), (d_type, True, is_vector)
    assert _saving(epilogue, "", operands)[2] == least_k


def test_nothing_is_saved_for_a_gradient_that_nobody_needs():
    x, w, scale = leaves("meta", torch.bfloat16, (M, K), (K, N), (N,))
    forward, _ = step_on_meta("acc * d0", x, w, scale.detach())
    assert forward.ours == [(K, [torch.bfloat16])]


LAYERS = {
    "gelu": (lambda acc, bias, up: F.gelu(acc + bias) + up),
    "swiglu": (lambda acc, bias, up: F.silu(acc) * up + bias),
    "bias used twice": (lambda acc, bias, up: torch.tanh(up - (acc + bias)) * bias),
}


def assert_as_accurate_as_pytorch(name, dtype, place, wrap=lambda f: f):
    """In norm, on a cold call and then a warm one with other values."""

    def plain(x, w, *ds):
        return LAYERS[name](x @ w.T, *ds)

    fused = wrap(lambda x, w, *ds: eg.torch.gemm(x, w.T, *ds, epilogue=LAYERS[name]))
    for _ in range(2):
        operands = leaves(place, dtype, (2, M, K), (N, K), (N,), (2, M, N))
        seed = torch.randn(2, M, N).to(dtype)
        exact = with_gradients(
            plain, [x.detach().double().requires_grad_() for x in operands], seed
        )
        ours, theirs = (with_gradients(f, operands, seed) for f in (fused, plain))
        for got, peer, wanted in zip(ours, theirs, exact, strict=True):
            assert got.dtype == peer.dtype
            assert (got - wanted).norm() <= 1.5 * (peer - wanted).norm()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("gelu", torch.bfloat16),
        ("swiglu", torch.bfloat16),
        pytest.param("bias used twice", torch.bfloat16, marks=slow),
        pytest.param("gelu", torch.float16, marks=slow),
        pytest.param("swiglu", torch.float16, marks=slow),
    ],
    ids=str,
)
def test_gradients_from_the_pre_activation(place, name, dtype):
    assert_as_accurate_as_pytorch(name, dtype, place)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=slow)])
def test_under_compile(place, dynamic):
    def compiled(function):
        return torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")

    torch._dynamo.reset()
    assert_as_accurate_as_pytorch("swiglu", torch.bfloat16, place, compiled)


def test_a_layer_with_dynamic_shapes_saves_in_one_graph():
    graphs, layer = [], eg.torch.Linear(K, N, device="meta", epilogue="gelu(acc)")
    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for rows in (24, 300):
        assert compiled(torch.empty(rows, K, device="meta")).shape == (rows, N)
    assert ["is saved" in str(x.graph) for x in graphs] == [True]


def test_under_checkpointing_and_a_default_device(place):
    from torch.utils.checkpoint import checkpoint

    def checkpointed(function):
        return lambda *xs: checkpoint(function, *xs, use_reentrant=False)

    with torch.device("cpu"):
        assert_as_accurate_as_pytorch("swiglu", torch.bfloat16, place, checkpointed)


@slow
def test_several_outputs_a_reduction_and_a_second_derivative():
    def epilogue(acc, bias):
        y = torch.tanh(bias - acc)
        return y * bias, (y * y).sum(dim=-1)

    a, b, bias = tensors = leaves("cpu", torch.float64, (3, K), (K, 4), (4,))
    sides = eg.torch.gemm(*tensors, epilogue=epilogue, out_dtype=["f64"] * 2), epilogue(a @ b, bias)
    losses = [y.square().sum() + z.square().sum() for y, z in sides]
    torch.testing.assert_close(
        *(torch.autograd.grad(x, tensors, retain_graph=True) for x in losses)
    )
    firsts = [torch.autograd.grad(x, a, create_graph=True)[0] for x in losses]
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), tensors) for x in firsts))


@pytest.mark.slow_on_cpu
def test_a_bias_that_cancels_the_product_is_added_before_rounding(place):
    a, b = (torch.ones(x, device=place, dtype=torch.bfloat16) for x in [(M, K), (K, N)])
    a[:, 0], bias = 2, torch.full((N,), -K, device=place, dtype=torch.bfloat16)
    eg.torch.gemm(a, b, bias.requires_grad_(), epilogue="relu(acc + d0)").sum().backward()
    assert bias.grad.unique().tolist() == [M]  # bf16 would round acc, which is K + 1, to K


@slow
def test_a_pre_activation_beyond_f16(place):
    a, b = (torch.full(x, 16.0, device=place, dtype=torch.float16) for x in [(M, K), (K, N)])
    scale = torch.full((M, N), 2.0**-10, device=place, dtype=torch.float16, requires_grad=True)
    y = eg.torch.gemm(a, b, scale, epilogue="acc * d0")
    y.backward(torch.full_like(y, 2.0**-8))
    assert scale.grad.unique().tolist() == [K]


@pytest.mark.slow_on_cpu
def test_a_residual_that_is_also_a(place):
    x, w = (torch.randint(-2, 3, s).to(place, torch.bfloat16) for s in [(2, M, N), (N, N)])
    operands, seed = [x.requires_grad_(), w.requires_grad_()], torch.randint(-2, 3, (2, M, N))

    def fused(x, w):
        return eg.torch.gemm(x, w.T, x, epilogue="acc + d0")

    wanted = with_gradients(lambda x, w: x + x @ w.T, operands, seed)
    torch.testing.assert_close(with_gradients(fused, operands, seed), wanted, rtol=0, atol=0)
    x, w = leaves("meta", torch.bfloat16, (M, N), (N, N))
    assert not step_on_meta("acc + d0", x, w.T, x)[1].others


@pytest.mark.slow_on_cpu
def test_a_warm_pass_takes_gradients_and_saved_tensors_in_any_layout(place):
    """Each case is run twice, so that one replays what the other recorded."""

    def whole(*shape):
        return torch.randint(-2, 3, shape).to(place, torch.float32)

    operands = [whole(*x).requires_grad_() for x in [(M, N), (N, N), (N,)]]
    seeds = [whole(M, N), whole(N, M).T, whole(N).expand(M, N), whole(M * N + 1)[1:].view(M, N)]
    transposing = torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.t().contiguous(), lambda x: x.t()
    )

    def fused(x, w, bias):
        return eg.torch.gemm(x, w.T, bias, epilogue="acc + d0")

    for seed in [*seeds, torch._neg_view(seeds[0])] * 2:
        wanted = with_gradients(F.linear, operands, seed)
        torch.testing.assert_close(with_gradients(fused, operands, seed), wanted, rtol=0, atol=0)
    with transposing:
        torch.testing.assert_close(with_gradients(fused, operands, seed), wanted, rtol=0, atol=0)


def test_a_warm_step_never_calls_the_operator(place):
    x, w, up = operands = leaves(place, torch.bfloat16, (M, K), (N, K), (M, N))

    def step():
        y = eg.torch.gemm(x, w.T, up, epilogue="silu(acc) * d0")
        return torch.autograd.grad(y, operands, torch.ones_like(y))

    cold = step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        warm = step()
    names = {event.name for event in profile.events()}
    assert "EpigemmGemmBackward" in names and "epigemm::gemm" not in names
    assert all(map(torch.equal, cold, warm))


def test_changing_the_result_in_place_is_allowed_and_an_operand_is_noticed():
    x, w, up = leaves("cpu", torch.bfloat16, (M, K), (N, K), (M, N))
    y = eg.torch.gemm(x, w.T, up, epilogue="silu(acc) * d0").mul_(2)
    y.backward(torch.ones_like(y), retain_graph=True)
    up.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(torch.ones_like(y))


@on_gpus
def test_a_whole_step_can_be_captured_in_a_graph(place):
    x, w, bias = operands = leaves(place, torch.bfloat16, (M, K), (N, K), (N,))

    def step():
        y = eg.torch.gemm(x, w.T, bias, epilogue="gelu(acc + d0)")
        return torch.autograd.grad(y, operands, y.detach())

    step()
    if place == "cpu":
        pytest.skip("its kernels are built")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = step()
    x.detach().mul_(2)
    graph.replay()
    assert all(map(torch.equal, got, step()))
