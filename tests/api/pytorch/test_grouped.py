"""`eg.torch.grouped_gemm` and its gradients."""

import pytest

import epigemm as eg

torch = pytest.importorskip("torch", reason="needs PyTorch")
F, slow = torch.nn.functional, pytest.mark.slow
ENDS, ROWS = [3, 3, 20, 21], 24


def plain(a, b, *ds, offsets, epilogue=lambda acc: acc):
    """Rows past the last group are zero."""
    parts = []
    for group, rows in enumerate(map(slice, [0, *offsets], offsets)):
        sides = [
            d[group] if d.ndim == 3 else d[rows] if d.shape[:1] == a.shape[:1] else d for d in ds
        ]
        products = [a[rows].double() @ x[group].double() for x in (b if type(b) is tuple else [b])]
        parts.append(epilogue(*products, *(d.double() for d in sides)))
    return F.pad(torch.cat(parts), (0, 0) * (parts[0].ndim - 1) + (0, len(a) - offsets[-1]))


def leaves(*shapes, place="cpu", dtype=torch.float32):
    return [torch.randn(x).to(place, dtype).requires_grad_() for x in shapes]


def check(call, tensors, function=eg.torch.grouped_gemm, tolerance=None):
    found, wanted = call(function), call(plain)
    g = torch.randn_like(found)
    g[ENDS[-1] :] = torch.nan  # no gradient may come from the rows past the last group
    pairs = zip(
        *([x, *torch.autograd.grad(x, tensors, g.to(x.dtype))] for x in (found, wanted)),
        strict=True,
    )
    for x, y in pairs:
        limit = tolerance or max(3 * torch.finfo(found.dtype).eps, 2e-6)
        assert (
            x.shape == y.shape and torch.dist(x.double(), y.double()) <= limit * y.double().norm()
        )


@pytest.mark.slow_on_cpu
def test_an_empty_expert_gets_no_gradient(place):
    a, b = torch.ones(4, 8, device=place), torch.ones(3, 8, 2, device=place)
    offsets = torch.tensor([1, 1, 3], device=place)
    eg.torch.grouped_gemm(a.requires_grad_(), b.requires_grad_(), offsets=offsets).sum().backward()
    assert [x.unique().item() for x in b.grad] == [1, 0, 2]
    assert [x.unique().item() for x in a.grad] == [2, 2, 2, 0]


def expert(acc, bias, weight, residual, shared):
    return F.gelu(acc + bias) * weight + residual + shared


@pytest.mark.parametrize(
    ("dtype", "k"), [(torch.float32, 40), (torch.bfloat16, 520), (torch.float16, 40)], ids=str
)
@slow
def test_gradients_of_each_kind_of_d(place, dtype, k):
    """With a long K the pre-activation is saved. In f16 the gradient of `acc` is scaled."""
    shapes = (ROWS, k), (4, 48, k), (4, 1, 48), (ROWS, 1), (ROWS, 48), (48,)
    a, w, *ds = tensors = leaves(*shapes, place=place, dtype=dtype)
    check(lambda f: f(a * k**-0.5, w.mT, *ds, offsets=ENDS, epilogue=expert), tensors)


@pytest.mark.parametrize("cut", [(slice(48), slice(48, 96)), (slice(0, 96, 2), slice(1, 96, 2))])
@slow
def test_gradients_of_a_pair(place, cut):
    a, w = tensors = leaves((ROWS, 40), (4, 40, 96), place=place)
    options = {"offsets": ENDS, "epilogue": lambda gate, up: F.silu(gate) * up}
    check(lambda f: f(a, (w[..., cut[0]], w[..., cut[1]]), **options), tensors)


@pytest.mark.parametrize("compiles", [False, True])
@slow
def test_gradients_flow_through_a_quantised_pair(place, compiles):
    torch.compiler.reset()
    a, bias, w = leaves((ROWS, 64), (4, 1, 48), (4, 96, 64), place=place, dtype=torch.bfloat16)
    stack = eg.quantize(w.detach() / 8, "i4", block=(1, 32))
    options = {
        "offsets": torch.tensor(ENDS, device=place),
        "epilogue": lambda x, y, d: F.silu(x + d) * y,
    }

    def call(function):
        own = stack.dequantize("bf16") if function is plain else stack
        return function(a, (own[:, :48].mT, own[:, 48:].mT), bias, **options)

    ours = eg.torch.grouped_gemm
    check(
        call,
        [a, bias],
        torch.compile(ours, backend="aot_eager", fullgraph=True) if compiles else ours,
    )
    with torch.no_grad():
        torch.testing.assert_close(call(ours).double(), call(plain), rtol=0.02, atol=0.02)


@pytest.mark.parametrize("reduction", ["sum", "logsumexp"])
@slow
def test_gradients_through_a_reduction(reduction):
    a, b = tensors = leaves((ROWS, 40), (4, 40, 48))
    check(lambda f: f(a, b, offsets=ENDS, epilogue=lambda acc: getattr(acc, reduction)(1)), tensors)
    with pytest.raises(ValueError, match="no gradient through max"):
        eg.torch.grouped_gemm(a, b, offsets=ENDS, epilogue="max(acc, axis=1)").sum().backward()


@slow
def test_gradcheck_twice(place):
    tensors = leaves((7, 3), (3, 3, 4), (3, 1, 4), place=place, dtype=torch.float64)

    def call(*operands):
        return eg.torch.grouped_gemm(*operands, offsets=[2, 2, 6], epilogue="tanh(acc + d0)")

    assert torch.autograd.gradcheck(call, tensors)
    assert torch.autograd.gradgradcheck(call, tensors)


def test_opcheck():
    a, b = leaves((4, 8), (3, 8, 2))
    arguments = a, b, [], torch.tensor([1, 1, 3]), "acc", "", ""
    torch.library.opcheck(torch.ops.epigemm.grouped_gemm.default, arguments)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@slow
def test_it_compiles_whole_under_autocast(place, backend):
    torch.compiler.reset()
    a, w, bias = tensors = leaves((ROWS, 40), (4, 48, 40), (4, 1, 48), place=place)

    @torch.compile(backend=backend, fullgraph=True)
    def layer(a, b, bias, offsets, epilogue):
        with torch.autocast(place, torch.bfloat16):
            return eg.torch.grouped_gemm(
                a, b, bias, None, offsets=offsets, epilogue="silu(acc + d0 + d1)"
            )

    options = {"offsets": torch.tensor(ENDS, device=place), "epilogue": lambda x, y: F.silu(x + y)}
    assert layer(a, w.mT, bias, **options).dtype == torch.bfloat16
    check(lambda f: f(a, w.mT, bias, **options), tensors, layer)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [([3, 2, 4], "never fall"), (torch.tensor([1.0, 2, 3]), "integers"), (None, "offsets is None")],
)
def test_bad_offsets_are_refused(offsets, message):
    with pytest.raises(eg.Error, match=message):
        eg.torch.grouped_gemm(*leaves((4, 8), (3, 8, 2)), offsets=offsets)
