"""`eg.torch` among PyTorch's modes and compilers."""

import pickle

import pytest

import epigemm as eg
from tests.helpers import assert_right, run_script

torch = pytest.importorskip("torch", reason="needs PyTorch")
nn, F = torch.nn, torch.nn.functional

BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


@pytest.fixture
def operands():
    """Those of one layer. Most tests use `gelu(acc + d0)` on them, and so share its kernels."""
    torch._dynamo.reset()
    x, w, bias = (torch.randn(s, dtype=torch.float64) for s in [(4, 8, 8), (8, 8), 8])
    return x.requires_grad_(), w.requires_grad_(), bias.requires_grad_()


def assert_same_with_gradients(got, wanted, leaves):
    torch.testing.assert_close(got, wanted)
    seed = torch.randn_like(got)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, seed) for y in (got, wanted)))


def test_opcheck(operands):
    x, w, bias = operands
    arguments = (x, w.detach().T.requires_grad_(), [bias], "gelu(acc + d0)", "", "")
    eg.torch.gemm(x, w.T, bias, epilogue="gelu(acc + d0)")
    report = torch.library.opcheck(torch.ops.epigemm.gemm.default, arguments)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("spelling", ["text", "lambda", "eg.ops", "layer"])
def test_a_full_graph_compiles(operands, spelling, backend):
    x, w, bias = operands
    layer = eg.torch.Linear(8, 8, epilogue=nn.GELU())
    layer.weight, layer.bias = w, bias = nn.Parameter(w), nn.Parameter(bias)
    function = {
        "text": lambda x: eg.torch.gemm(x, w.T, bias, epilogue="gelu(acc + d0)"),
        "lambda": lambda x: eg.torch.gemm(x, w.T, bias, epilogue=lambda y, b: F.gelu(y.add(b))),
        "eg.ops": lambda x: eg.torch.gemm(x, w.T, bias, epilogue=lambda y, b: eg.ops.gelu(y + b)),
        "layer": layer,
    }[spelling]
    got = torch.compile(function, fullgraph=True, backend=backend)(x)
    assert_same_with_gradients(got, F.gelu(F.linear(x, w, bias)), [x, w, bias])


@pytest.mark.parametrize("backend", BACKENDS)
def test_numbers_among_the_ds_and_sizes_may_change_under_compile(operands, backend):
    x, w, _ = (t.detach() for t in operands)

    def epilogue(acc, alpha):
        return alpha * acc, torch.where(acc > 0, acc, alpha)

    @torch.compile(fullgraph=True, backend=backend)
    def function(x, alpha):
        return eg.torch.gemm(x, w.T, alpha, epilogue=epilogue, out_dtype=torch.float64, split_k=1)

    for step in range(12):  # more than Dynamo would recompile for
        rows, alpha = x[: 2 + step % 2], 0.1 * step
        torch.testing.assert_close(function(rows, alpha), epilogue(rows @ w.T, alpha))


@pytest.mark.slow
def test_gradients_with_symbolic_sizes(operands):
    x, w, bias = operands

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def function(x, w, bias):
        return eg.torch.gemm(x, w.T, bias, epilogue=lambda acc, b: F.gelu(acc + b))

    for count in (4, 3):
        rows = x.detach()[:count].clone().requires_grad_()
        wanted = F.gelu(F.linear(rows, w, bias))
        assert_same_with_gradients(function(rows, w, bias), wanted, [rows, w, bias])


@pytest.mark.filterwarnings("ignore:a number in the epilogue keeps changing")
@pytest.mark.parametrize(
    "scales", [(0.5, 3.0, 0.5), pytest.param((2, 3, 4), marks=pytest.mark.slow)]
)
def test_a_captured_number_is_noticed_under_compile(operands, scales):
    x, w, _ = (t.detach() for t in operands)

    class Scaled(nn.Module):
        def forward(self, x):
            return eg.torch.gemm(x, w.T, epilogue=lambda acc: acc * self.scale)

    model = Scaled()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for model.scale in scales:
        torch.testing.assert_close(compiled(x), x @ w.T * model.scale)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_without_gradients(operands, mode):
    x, w, bias = operands
    with mode():
        y = eg.torch.gemm(x.clone(), w.T, bias, epilogue="gelu(acc + d0)")
    assert not y.requires_grad
    torch.testing.assert_close(y, F.gelu(F.linear(x, w, bias)))


def test_a_dispatch_mode_sees_the_operator(operands):
    x, w, bias = (t.detach() for t in operands)
    trace = torch.fx.experimental.proxy_tensor.make_fx
    graph = trace(lambda x: eg.torch.gemm(x, w.T, bias, epilogue="gelu(acc + d0)"))(x)
    torch.testing.assert_close(graph(2 * x), F.gelu(F.linear(2 * x, w, bias)))


def test_autocast_narrows_the_operands_and_not_their_gradients():
    x, w, bias = (torch.randint(-2, 3, s).float().requires_grad_() for s in [(8, 8), (8, 8), (8,)])
    with torch.autocast("cpu", torch.bfloat16):
        got = eg.torch.gemm(x, w.T, bias, epilogue="acc + d0")
        wanted = F.linear(x, w, bias)
    assert got.dtype == torch.bfloat16
    assert_right(got, x, w.T, bias, epilogue="acc + d0", exact=True)
    seed = torch.randint_like(got, -2, 3)
    grads = (torch.autograd.grad(y, [x, w, bias], seed) for y in (got, wanted))
    torch.testing.assert_close(*grads, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("a", "b", "shape"),
    [((2, 3, 5), (5, 4), (2, 3, 4)), ((5,), (2, 5, 4), (2, 4)), ((3, 5), (5,), (3,))],
)
def test_meta_tensors_get_shapes_and_types(a, b, shape):
    a, b = (torch.empty(x, device="meta", dtype=torch.int8) for x in (a, b))
    y, z = eg.torch.gemm(a, b, 0.5, epilogue="acc, acc * d0", out_dtype=("i32", torch.half))
    assert (y.shape, y.dtype, z.shape, z.dtype) == (shape, torch.int32, shape, torch.half)


def test_linear_takes_ds_has_no_need_of_a_bias_and_pickles(operands):
    x, w, bias = operands
    layer = eg.torch.Linear(8, 8, bias=False, dtype=torch.float64, epilogue="gelu(acc + d0)")
    layer.load_state_dict({"weight": w})
    layer = pickle.loads(pickle.dumps(layer))
    assert "epilogue='gelu(acc + d0)'" in repr(layer)
    assert_same_with_gradients(layer(x, bias), F.gelu(F.linear(x, w, bias)), [x, bias])


@pytest.mark.slow_on_cpu
@torch.no_grad()
def test_a_warm_layer_follows_its_weight_its_bias_and_its_epilogue(place):
    def whole(*shape):
        return torch.randint(-2, 3, shape).to(place, torch.float32)

    layer, x = eg.torch.Linear(8, 8, device=place), whole(4, 8)
    for weight in (whole(8, 8), whole(8, 8), whole(8, 8).T, whole(65)[1:].view(8, 8)):
        layer.weight.data, layer.bias.data = weight, whole(8)
        assert torch.equal(layer(x), F.linear(x, weight, layer.bias))
    layer.weight.data, bias = whole(8, 8), layer.bias
    layer.epilogue = "acc,"
    torch.testing.assert_close(layer(x), (F.linear(x, layer.weight, bias),), rtol=0, atol=0)
    layer.epilogue, layer.bias = "acc + d0", None
    assert torch.equal(layer(x, bias), F.linear(x, layer.weight, bias))
    assert torch.equal(layer(x, 2.0), x @ layer.weight.T + 2)


def test_export_and_tracing_save_no_pre_activation():
    layer, x = eg.torch.Linear(256, 8, epilogue="relu(acc)"), torch.randn(4, 256)
    exported = torch.export.export(layer, (x,))
    assert "epigemm.gemm" in str(exported.graph) and "saved" not in str(exported.graph)
    for model in (exported.module(), torch.jit.trace(layer, x)):
        torch.testing.assert_close(model(x), F.linear(x, layer.weight, layer.bias).relu())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: eg.torch.gemm(x.detach().numpy(), w), "a is array.*call eg.gemm"),
        (lambda x, w: eg.torch.gemm(x, w[:3]), r"b has shape \(3, 8\)"),
        (lambda x, w: eg.torch.gemm(x, w, w[0, :3], epilogue="Add"), "d0 has shape"),
        (lambda x, w: eg.torch.gemm(x, w, None, epilogue="d0 - acc"), "d0 is None"),
        (lambda x, w: eg.torch.gemm(x, w, F.relu), "give it as epilogue="),
        (lambda x, w: eg.torch.gemm(x, w, out_dtype=["f32", "f32"]), "out_dtype has 2"),
        (lambda x, w: eg.torch.gemm(x, w, config="fast"), "give an eg.Config"),
        (lambda x, w: eg.torch.gemm(x, w, split_k=1, config=eg.Config(split_k=2)), "contradicts"),
        (lambda x, w: eg.torch.Linear(8, 8, epilogue=3), "epilogue is 3"),
        (lambda x, w: eg.torch.Linear(8, 8, epilogue="acc + d0")(x), "unknown name 'd0'"),
    ],
)
def test_bad_arguments_are_named(operands, call, message):
    with pytest.raises(eg.Error, match=message):
        call(*operands[:2])


def test_without_pytorch_the_error_says_what_to_install():
    printed = run_script("""
        import sys
        assert "torch" not in sys.modules
        sys.modules["torch"] = None
        try:
            eg.torch
        except eg.Error as error:
            print(error)
    """)
    assert "pip install torch" in printed


@pytest.mark.slow
def test_the_first_use_may_be_inside_a_compiled_function():
    printed = run_script("""
        import torch
        function = torch.compile(lambda x: eg.torch.gemm(x, x), fullgraph=True, backend="aot_eager")
        print(function(torch.ones(4, 4)).sum().item())
    """)
    assert printed == "64.0\n"


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_inverting_a_flag_is_logical(compiled, dtype):
    a = torch.ones(4, 4, dtype=dtype, requires_grad=dtype.is_floating_point)

    def masked(a, flag):
        return eg.torch.gemm(a, a, flag, epilogue="acc * ~d0")

    call = torch.compile(masked, backend="aot_eager", fullgraph=True) if compiled else masked
    assert not call(a, True).any()
    assert (call(a, False) == 4).all()
    if a.requires_grad:
        assert (torch.autograd.grad(call(a, False).sum(), a)[0] == 8).all()
