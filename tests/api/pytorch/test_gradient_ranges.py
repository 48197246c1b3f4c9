"""No step of the backward pass overflows, vanishes or rounds where the gradient itself does not."""

import pytest

import epigemm as eg

torch = pytest.importorskip("torch", reason="needs PyTorch")
_backward = pytest.importorskip("epigemm.torch._backward")
_products = pytest.importorskip("epigemm.torch._products")
F = torch.nn.functional
slow = pytest.mark.slow

M, N, K = 4, 8, 128


def full(place, shape, value, dtype=torch.float16):
    return torch.full(shape, value, dtype=dtype, device=place, requires_grad=True)


def assert_all(gradient, value):
    assert gradient.unique().tolist() == [value]


@pytest.mark.slow_on_cpu
def test_a_wide_scale_under_autocast(place):
    a, b, scale = (full(place, x, 1.0, torch.float32) for x in [(M, K), (K, N), (N,)])
    with torch.autocast(place, torch.float16):
        y = eg.torch.gemm(a, b, scale, epilogue="acc * d0")
    (y.float().sum() * 1024).backward()
    assert_all(scale.grad, 524288)
    assert_all(a.grad, 1024 * N)
    assert_all(b.grad, 1024 * M)


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize(
    "shape", [(), (N,), (M, 1), (M, N), (2, 1, N), (2, M, 1), (2, 1, 1), (1, M, N)], ids=str
)
def test_each_way_to_broadcast_a_d(place, shape):
    """Each term is 2**17 + 2**7, which neither 16-bit type holds."""
    a, b = full(place, (2, M, K), 1.0).detach(), full(place, (K, N), 1.0).detach()
    d = full(place, shape, 1.0, torch.float32)
    y = eg.torch.gemm(a, b, d, epilogue="acc * d0")
    y.backward(torch.full_like(y, 1025))
    assert_all(d.grad, 1025 * K * (y.numel() // d.numel()))


@pytest.mark.slow_on_cpu
def test_terms_that_overflow_and_cancel(place):
    a, b, d = full(place, (M, K), 1.0).detach(), full(place, (K, N), 1.0), full(place, (N,), 1.0)
    y = eg.torch.gemm(a, b.detach(), d, epilogue="acc * d0")
    y.backward(torch.tensor([[1024.0], [-1024], [1], [0]]).to(y).repeat(1, N))
    assert_all(d.grad, K)


@pytest.mark.slow_on_cpu
def test_a_wide_bias_before_an_activation_sums_unrounded_terms(place):
    a, b = ((torch.randn(x) / 8).to(place, torch.bfloat16) for x in [(M, K), (K, N)])
    bias = torch.randn(N).to(place).requires_grad_()
    y = eg.torch.gemm(a.requires_grad_(), b, bias, epilogue="gelu(acc + d0)")
    exact, seed = F.gelu(a.double() @ b.double() + bias), torch.randn(M, N).to(y)
    got, wanted = (torch.autograd.grad(x, [a, bias], seed.to(x))[1] for x in (y, exact))
    torch.testing.assert_close(got, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.slow_on_cpu
@pytest.mark.one_in(2)
@pytest.mark.parametrize("power", [20, -28])
@pytest.mark.parametrize(
    "source",
    ["f32 result", "D", *(pytest.param(x, marks=slow) for x in ("constant", "sum", "max", "bf16"))],
)
def test_the_gradient_of_acc_is_beyond_f16(place, source, power, monkeypatch):
    """The operands make up for it, and both of their products still take only f16."""
    large, size, operator, products = 2.0**power, 2.0 ** (-power // 2), _products.operator, []
    monkeypatch.setattr(_products, "operator", lambda *xs: products.append(xs) or operator(*xs))
    a, b = full(place, (M, K), size), full(place, (K, N), size)
    ds, options, seed = {
        "f32 result": ([], {"out_dtype": torch.float32}, large),
        "bf16": ([], {"out_dtype": torch.bfloat16}, large),
        "D": ([large], {"epilogue": "acc * d0"}, 1),
        "constant": ([], {"epilogue": f"acc * {large}"}, 1),
        "sum": ([], {"epilogue": "sum(acc, axis=-1)"}, large),
        "max": ([], {"epilogue": "max(acc, axis=-1)"}, large * N),
    }[source]
    y = eg.torch.gemm(a, b, *ds, **options)
    y.backward(torch.full_like(y, seed))
    assert_all(a.grad, large * size * N)
    assert_all(b.grad, large * size * M)
    assert [(x.dtype, y.dtype) for x, y, *_ in products] == [(torch.float16, torch.float16)] * 2


@pytest.mark.slow_on_cpu
@pytest.mark.parametrize("odd", [0.0, float("inf"), float("nan")])
def test_an_odd_row_leaves_the_others_right(place, odd):
    a, b = full(place, (M, K), 2.0**-10), full(place, (K, N), 2.0**-10)
    y = eg.torch.gemm(a, b, out_dtype=torch.float32)
    y.backward(torch.tensor([[odd], [2.0**20], [1], [0]]).to(y).repeat(1, N))
    wanted = torch.tensor([[odd], [2.0**13], [2.0**-7], [0]]).to(a).repeat(1, K)
    torch.testing.assert_close(a.grad, wanted, rtol=0, atol=0, equal_nan=True)


@slow
def test_a_batch_sums_its_members_before_it_rounds(place):
    a, b = full(place, (M, K), 1.0), full(place, (2, K, N), 2.0**-4).detach()
    y = eg.torch.gemm(a, b, out_dtype=torch.float32)
    y.backward(torch.tensor([2.0**20, 2**10 - 2**20]).to(y).view(2, 1, 1).repeat(1, M, N))
    assert_all(a.grad, 2**6 * N)


@slow
def test_a_scaled_gradient_can_be_compiled_and_derived_again(place):
    def layer(a, b):
        return eg.torch.gemm(a, b, epilogue="acc * 1048576.0", out_dtype=torch.float32).sum()

    a, b = full(place, (M, K), 2.0**-10), full(place, (K, N), 2.0**-10)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_all(torch.autograd.grad(compiled(a, b), a)[0], 2**10 * N)
    [first] = torch.autograd.grad(layer(a, b), a, create_graph=True)
    assert_all(first, 2**10 * N)
    assert_all(torch.autograd.grad(first, b, torch.full_like(a, 2.0**-12))[0], 2**8 * M)


@slow
def test_as_many_ds_as_there_can_be(place):
    a, b = full(place, (M, K), 2.0**-10), full(place, (K, N), 2.0**-10)
    scale, *ones = (full(place, (N,), x, torch.float32) for x in [2.0**20, *[1.0] * 23])
    text = " * ".join(["acc", *(f"d{index}" for index in range(24))])
    eg.torch.gemm(a, b, scale, *(x.detach() for x in ones), epilogue=text).sum().backward()
    assert_all(a.grad, 2**10 * N)
    assert_all(scale.grad, M * K * 2.0**-20)


@pytest.mark.parametrize(
    ("epilogue", "dtype", "kernels"),
    [
        ("acc + d0", torch.float16, 3),
        ("gelu(acc + d0)", torch.float16, 3),
        ("x = acc + d0; where(x > 0, x, 0.01 * x)", torch.float16, 3),
        ("acc * d0", torch.bfloat16, 3),
        ("acc * d0", torch.float16, 4),
        ("exp(acc + d0)", torch.float16, 4),
        ("acc / 1024 + d0", torch.float16, 5),
    ],
)
def test_only_a_steep_or_flat_f16_epilogue_pays_for_scaling(epilogue, dtype, kernels, monkeypatch):
    operator, calls = _products.operator, []
    for module in (_backward, _products):
        monkeypatch.setattr(module, "operator", lambda *xs: calls.append(xs) or operator(*xs))
    operands = [full("meta", x, 1.0, dtype) for x in [(M, K), (K, N), (N,)]]
    eg.torch.gemm(*operands, epilogue=epilogue).sum().backward()
    assert len(calls) == kernels
