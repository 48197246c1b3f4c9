"""PyTorch's spellings and the op table's derivatives, against PyTorch itself. Nothing compiles."""

import itertools

import numpy as np
import pytest

import epigemm as eg
from epigemm.spec.checking.reference import apply_epilogue
from epigemm.spec.epilogue.derivative import gradients
from epigemm.spec.epilogue.expressions import as_epilogue
from epigemm.spec.epilogue.graph import Kind
from epigemm.spec.epilogue.op_table import OPS
from epigemm.spec.epilogue.torch_spellings import SPELLINGS
from epigemm.spec.epilogue.tracer import INPUTS, apply, graph_of

torch = pytest.importorskip("torch", reason="needs PyTorch")
F = torch.nn.functional

KINKS = [-3.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 3.0, 6.0]
SMOOTH = [-2.3, -0.7, 0.31, 0.83, 1.9, 4.1]
FLAT = {"sign", "floor", "ceil", "trunc", "rint", "floor_divide", "frexp_exponent"}

UNARY = """
    abs acos acosh asin asinh atan atanh ceil cos cosh deg2rad erf exp exp2 expm1 fix floor frac
    isfinite isinf isnan log log10 log1p log2 logical_not neg positive rad2deg reciprocal relu round
    rsqrt sgn sigmoid sign signbit sin sinh sqrt square tan tanh trunc
"""
BINARY = """
    add atan2 copysign div eq float_power fmax fmin fmod ge gt hypot le logaddexp logaddexp2
    logical_and logical_or logical_xor lt max maximum min minimum mul ne pow remainder sub
"""
ACTIVATIONS = """
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu relu6
    selu sigmoid silu softplus softshrink softsign tanh tanhshrink
"""
FUNCTIONS = {
    **{f"torch.{n}": lambda x, y, n=n: getattr(torch, n)(x) for n in UNARY.split()},
    **{f"x.{n}": lambda x, y, n=n: getattr(x, n)() for n in UNARY.split()},
    **{f"torch.{n}": getattr(torch, n) for n in BINARY.split()},
    **{f"x.{n}": lambda x, y, n=n: getattr(x, n)(y) for n in BINARY.split()},
    **{f"F.{n}": lambda x, y, n=n: getattr(F, n)(x) for n in ACTIVATIONS.split()},
    "tanh gelu": lambda x, y: F.gelu(x, approximate="tanh"),
    "module": lambda x, y: torch.nn.LeakyReLU(0.2)(x),
    "special": lambda x, y: torch.special.expit(x),
    "options": lambda x, y: F.softplus(x, 2, 5) + F.elu(y, 0.5) + F.celu(x, 2.0),
    "threshold": lambda x, y: F.threshold(x, 0.5, 7.0),
    "elu overflow": lambda x, y: F.elu(1000 * x),
    "alpha": lambda x, y: torch.add(x, y, alpha=3).sub(y, alpha=0.5),
    "where": lambda x, y: torch.where(x > y, x * y, 0.5) + x.where(y > 0, y),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, 2.0),
    "clamp": lambda x, y: x.clamp(-1, 2) + torch.clamp(y, min=0.5) + x.clamp_max(1),
    "clamp to a value": lambda x, y: x.clamp(min=y) + 3 * torch.clamp(x, max=y),
    "lerp": lambda x, y: torch.lerp(x, y, 0.25) + torch.addcmul(x, x, y, value=2),
    "powers": lambda x, y: x**2 + y**3 + 2**x + x**0 + y**1,
    "to int": lambda x, y: (1.7 * x).to(torch.int32) + y.bool() * x,
    "rounded division": lambda x, y: torch.div(x, y + 0.25, rounding_mode="trunc"),
    "shared": lambda x, y: (t := x * y) * t.sigmoid() - t / 3,
}


def evaluate(function, x, y):
    """The value, and its gradients for a seed of 1.5."""
    graph = as_epilogue(function, 1)
    found = gradients(graph, [(value, Kind.REAL) for value in INPUTS[:2]], [INPUTS[2]])
    derived = graph_of([0.0 if value is None else value for value in found])
    return *apply_epilogue(graph, x, [y]), *apply_epilogue(derived, x, [y, np.array(1.5)])


def grid(values):
    return np.array(list(itertools.product(values, values))).T


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients_are_pytorchs_at_kinks_too(name):
    points = grid(KINKS + SMOOTH)
    x, y = (torch.tensor(values, requires_grad=True) for values in points)
    z = FUNCTIONS[name](x, y)
    value, *found = evaluate(FUNCTIONS[name], *points)
    np.testing.assert_allclose(value, z.detach().double(), rtol=1e-12, atol=1e-14)
    if z.requires_grad:
        wanted = torch.autograd.grad((1.5 * z).sum(), [x, y], materialize_grads=True)
        for got, slope in zip(found, wanted, strict=True):
            defined = (z.isfinite() & slope.isfinite()).numpy()
            # PyTorch's hardsigmoid has its slope of 1/6 in f32.
            rtol = 2**-24 if name == "F.hardsigmoid" else 1e-11
            np.testing.assert_allclose(got[defined], slope[defined], rtol=rtol, atol=1e-14)


@pytest.mark.parametrize("name", [n for n, op in OPS.items() if op.real and not op.predicate])
def test_each_row_has_the_slope_of_its_reference(name):
    op, step = OPS[name], 1e-6
    assert (op.derivative is None) == (name in FLAT)
    x, y = grid(SMOOTH) * [[1], [1.07]]

    def function(*operands):
        return apply(name, *operands[: op.arity])

    value, *found = evaluate(function, x, y)
    for got, (dx, dy) in zip(found, step * np.eye(2), strict=True):
        rise = evaluate(function, x + dx, y + dy)[0] - evaluate(function, x - dx, y - dy)[0]
        defined = np.isfinite(value)
        assert defined.any()
        np.testing.assert_allclose(got[defined], 1.5 * rise[defined] / (2 * step), 1e-6, 1e-6)


def test_each_spelling_is_a_name_of_pytorchs():
    homes = (torch, torch.Tensor, torch.special, torch._C._nn, F)
    assert not [name for name in SPELLINGS if not any(hasattr(home, name) for home in homes)]


def test_a_torch_spelling_shares_the_kernel_of_its_text():
    def epilogue(acc, bias):
        return F.gelu(acc.add(bias), approximate="tanh").to(torch.bfloat16).clamp(min=0)

    text = "maximum(cast(gelu_tanh(acc + d0), 'bf16'), 0)"
    assert as_epilogue(epilogue, 1) == as_epilogue(text, 1)


@pytest.mark.parametrize(
    ("epilogue", "message"),
    [
        (lambda x: F.softmax(x, -1), "cannot use PyTorch's softmax"),
        (lambda x: x.max(0), r"x.amax\(dim\) to reduce"),
        (lambda x: x.relu_(), "no attribute 'relu_'"),
        (lambda x: torch.ones(3) * x, "pass it as a D"),
        (lambda x: F.gelu(x, approximate="fast"), "approximate is 'fast'"),
        (lambda x: x.to(torch.int64), "int64"),
    ],
)
def test_what_is_not_elementwise_is_refused(epilogue, message):
    with pytest.raises(eg.Error, match=message):
        as_epilogue(epilogue, 0)
