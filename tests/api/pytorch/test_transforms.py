"""The operator under torch.func, torch.export and FlopCounterMode."""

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
