"""The operators under torch.func, torch.export and FlopCounterMode."""

import io

import pytest

import epigemm as eg

torch = pytest.importorskip("torch", reason="needs PyTorch")
F = torch.nn.functional
slow = pytest.mark.slow


def epilogue(acc, d):
    return F.silu(acc + d)


def fused(x, w, d):
    return eg.torch.gemm(x, w, d, epilogue=epilogue)


def plain(x, w, d):
    return epilogue(x @ w, d)


def tensors(*shapes):
    return [torch.randn(shape) for shape in shapes]


def gradient(function):
    return torch.func.grad(lambda *xs: function(*xs).square().sum(), argnums=(0, 1, 2))


TRANSFORMS = {
    "grad": gradient,
    "functionalize": torch.func.functionalize,
    "jacrev": torch.func.jacrev,
    "for each sample": lambda f: torch.vmap(gradient(f), (0, None, None)),
    "second": lambda f: torch.func.grad(lambda *xs: gradient(f)(*xs)[1].square().sum()),
    "compiled": lambda f: torch.compile(gradient(f), backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[slow] * (x != "grad")) for x in TRANSFORMS]
)
def test_a_transform(name):
    operands = tensors((3, 4), (4, 8), (8,))
    got, wanted = (TRANSFORMS[name](f)(*operands) for f in (fused, plain))
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.one_in(14)
@pytest.mark.parametrize(
    ("shapes", "in_dims"),
    [
        ([(5, 3, 4), (4, 8), (8,)], (0, None, None)),
        ([(3, 4), (4, 5, 8), (8,)], (None, 1, None)),
        ([(3, 4), (4, 8), (8, 5)], (None, None, 1)),
        ([(5, 4), (5, 4, 8), (5,)], (0, 0, 0)),
        ([(2, 3, 4), (5, 4), (5, 3)], (None, 0, 0)),
        ([(5, 4), (4,), ()], (0, None, None)),
        ([(5, 3, 4), (2, 4, 8), (2, 1, 8)], (0, None, None)),
    ],
)
@pytest.mark.parametrize("reduces", [False, True])
def test_vmap(shapes, in_dims, reduces):
    def both(acc0, acc1, d):
        y = (acc0 + d) * acc1
        return (y.sum(), y) if reduces else y

    def fused(x, w, d):
        return eg.torch.gemm(x, (w, torch.ones(w.shape)), d, epilogue=both)

    def plain(x, w, d):
        return both(x @ w, x @ torch.ones(w.shape), d)

    operands = tensors(*shapes)
    got, wanted = (torch.vmap(f, in_dims)(*operands) for f in (fused, plain))
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


IDS, LABELS, ENDS = torch.tensor([[0, 1], [1, 1], [2, 0]]), torch.tensor([7, -100, 0]), [1, 1, 3]


def quantized(*shape):
    return eg.quantize(torch.randn(shape), "i8", block=(1, 16))


def experts(x, w, ids=IDS):
    return eg.torch.moe(x, ids, torch.ones(ids.shape), w, w.mT, epilogue="silu(acc)")


def plain_experts(x, w):
    return torch.einsum("tki,tkhi->th", F.silu(torch.einsum("th,tkhi->tki", x, w[IDS])), w[IDS])


def other_operator(name):
    """A function of a [3, 16] and one more tensor, its unfused twin, and that tensor's shape."""
    groups = torch.tensor([0, 2, 2])
    match name:
        case "quantised":
            layer, w = eg.torch.Linear.from_quantized(w := quantized(8, 16)), w.dequantize()
            return lambda x, d: layer(x) * d, lambda x, d: x @ w.T * d, (8,)
        case "loss":
            return (
                lambda x, w: eg.torch.linear_cross_entropy(x, w, LABELS),
                lambda x, w: F.cross_entropy(x @ w.T, LABELS),
                (8, 16),
            )
        case "moe":
            return experts, plain_experts, (3, 16, 8)
        case "grouped":
            return (
                lambda x, w: eg.torch.grouped_gemm(x, w, offsets=ENDS),
                lambda x, w: torch.einsum("tk,tkn->tn", x, w[groups]),
                (3, 16, 8),
            )
        case "quantised groups":
            stack, w = (w := quantized(3, 8, 16)), w.dequantize()
            return (
                lambda x, d: eg.torch.grouped_gemm(x, stack.mT, offsets=ENDS) * d,
                lambda x, d: torch.einsum("tk,tnk->tn", x, w[groups]) * d,
                (8,),
            )


OTHERS = ["quantised", "loss", "moe", "grouped", "quantised groups"]


@pytest.mark.parametrize("name", [pytest.param(x, marks=[slow] * (x != "grouped")) for x in OTHERS])
def test_each_samples_gradient_through_another_operator(name):
    *functions, shape = other_operator(name)
    x, other = tensors((2, 3, 16), shape)

    def of_each(f):
        return torch.vmap(torch.func.grad(lambda *xs: f(*xs).square().sum(), (0, 1)), (0, None))

    torch.testing.assert_close(*(of_each(f)(x, other) for f in functions), rtol=1e-3, atol=1e-3)
    # It has kept none of the transform's tensors.
    torch.testing.assert_close(*(f(x[0], other) for f in functions), rtol=1e-4, atol=1e-4)


@slow
@pytest.mark.parametrize("name", OTHERS)
def test_another_operator_counts_its_flops(name):
    from torch.utils.flop_counter import FlopCounterMode

    function, _, shape = other_operator(name)
    with FlopCounterMode(display=False) as counter:
        function(*tensors((3, 16), shape))
    assert counter.get_total_flops() == 2 * 3 * 16 * 8 * (4 if name == "moe" else 1)


@pytest.mark.parametrize("name", ["loss", "moe", "grouped"])
def test_a_tangent_is_refused(name):
    function, _, shape = other_operator(name)
    operands = (*tensors((3, 16), shape),)
    with pytest.raises(eg.Error, match="no forward-mode derivative"):
        torch.func.jvp(function, operands, operands)


@slow
def test_a_tracer_sees_the_quantising():
    from torch.fx.experimental.proxy_tensor import make_fx

    def function(x):
        return eg.torch.gemm(eg.quantize(x, "i8", block=(1, 16)), w.T)

    w, xs = quantized(8, 16), torch.randn(2, 3, 16)
    for found in (make_fx(function)(xs[0])(xs[1]), torch.vmap(function)(xs)[1]):
        assert torch.equal(found, function(xs[1]))


class Experts(torch.nn.Module):
    forward = staticmethod(experts)


def test_exported_experts_take_any_number_of_tokens():
    tokens, operands = {0: torch.export.Dim("tokens")}, (*tensors((3, 16), (3, 16, 8)), IDS)
    program = torch.export.export(Experts(), operands, dynamic_shapes=(tokens, None, tokens))
    assert torch.ops.epigemm.moe.default in [node.target for node in program.graph.nodes]


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(16, 4))

    def forward(self, x):
        pair = self.weight[:8].T, self.weight[8:].T
        return eg.torch.gemm(x, pair, epilogue=lambda gate, up: F.silu(gate) * up)


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=slow)])
def test_an_exported_program_is_saved_and_takes_any_rows(strict):
    model, file = Gated(), io.BytesIO()
    rows = {"x": {0: torch.export.Dim("rows")}}
    program = torch.export.export(model, (torch.randn(3, 4),), dynamic_shapes=rows, strict=strict)
    torch.export.save(program, file)
    x = torch.randn(5, 4)
    assert torch.equal(torch.export.load(file).module()(x), model(x))


def test_flops_are_counted_as_for_unfused_code():
    from torch.utils.flop_counter import FlopCounterMode

    x = torch.empty(2, 3, 512, device="meta", requires_grad=True)
    gate, up = (torch.empty(512, 8, device="meta", requires_grad=True) for _ in range(2))
    with FlopCounterMode(display=False) as ours:
        eg.torch.gemm(x, (gate, up), epilogue="silu(acc0) * acc1").sum().backward()
    with FlopCounterMode(display=False) as theirs:
        (F.silu(x @ gate) * (x @ up)).sum().backward()
    assert ours.get_total_flops() == theirs.get_total_flops() > 0
