"""Derivatives at huge, tiny and infinite arguments, in the arithmetic of f32 and of f64."""

import itertools
import math

import numpy as np
import pytest

from epigemm.spec.checking.reference import NumPyInterpreter
from epigemm.spec.epilogue.derivative import gradients
from epigemm.spec.epilogue.expressions import as_epilogue
from epigemm.spec.epilogue.graph import Kind
from epigemm.spec.epilogue.op_table import OPS
from epigemm.spec.epilogue.torch_spellings import SPELLINGS
from epigemm.spec.epilogue.tracer import INPUTS, apply, graph_of

INF, SEED = math.inf, 1024.0  # the result's gradient is scaled, as in mixed-precision training
SELU_SCALE = 1.0507009873554805

# The slopes far to the left and far to the right.
LIMITS = {
    "gelu": (0, 1), "gelu_tanh": (0, 1), "silu": (0, 1), "relu": (0, 1), "hardswish": (0, 1),
    "softplus": (0, 1), "sigmoid": (0, 0), "tanh": (0, 0), "erf": (0, 0), "absolute": (-1, 1),
    "torch.mish": (0, 1), "torch.elu": (0, 1), "torch.celu": (0, 1), "torch.selu": (0, SELU_SCALE),
    "torch.softplus": (0, 1), "torch.log_sigmoid": (1, 0), "torch.tanhshrink": (1, 1),
    "torch.hardsigmoid": (0, 0), "torch.hardtanh": (0, 0), "torch.relu6": (0, 0),
    "torch.leaky_relu": (0.01, 1), "torch.softshrink": (1, 1), "torch.hardshrink": (1, 1),
}  # fmt: skip


class Rounding(NumPyInterpreter):
    """Rounds each operation's result to `dtype`, as a kernel does."""

    def __init__(self, dtype):
        self.dtype = dtype

    def apply(self, op, kind, operands):
        result = super().apply(op, kind, operands)
        return result.astype(self.dtype).astype(np.float64) if result.dtype.kind == "f" else result


def function_of_two(name):
    if name.startswith("torch."):
        return lambda x, y: SPELLINGS[name.removeprefix("torch.")](x)
    return lambda *operands: apply(name, *operands[: OPS[name].arity])


def derived(name):
    """The value and both gradients, from x, y and the result's gradient."""
    function = function_of_two(name)
    found = gradients(as_epilogue(function, 1), [(x, Kind.REAL) for x in INPUTS[:2]], [INPUTS[2]])
    return graph_of([function(*INPUTS[:2]), *(0.0 if x is None else x for x in found)])


def evaluate(name, dtype, x, y=0.0, seed=SEED):
    inputs = [(np.asarray(value, np.float64), Kind.REAL) for value in (x, y, seed)]
    with np.errstate(all="ignore"):
        value, dx, dy = np.broadcast_arrays(*derived(name).evaluate(Rounding(dtype), inputs))
    return value, dx / seed, dy / seed


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", LIMITS)
def test_an_activations_slope_has_its_limits(name, dtype):
    largest = float(np.finfo(dtype).max)
    sizes = np.array([1e4, 1e13, 1e20, largest**0.6, largest / 2, INF])
    for sign, limit in zip((-1, 1), LIMITS[name], strict=True):
        np.testing.assert_allclose(evaluate(name, dtype, sign * sizes)[1], limit, rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_other_slopes_have_their_limits(dtype):
    huge = float(np.finfo(dtype).max) ** 0.75
    tiny = 1 / huge
    for name, point, slopes in [
        ("arctan2", (3 * huge, 4 * huge), (4 / 25 * tiny, -3 / 25 * tiny)),
        ("arctan2", (3 * tiny, 4 * tiny), (4 / 25 * huge, -3 / 25 * huge)),
        ("arctan2", (INF, 1), (0, 0)),
        ("arctan2", (1, -INF), (0, 0)),
        ("arctan", (INF, 0), (0, 0)),
        ("arcsinh", (-huge, 0), (tiny, 0)),
        ("arccosh", (huge, 0), (tiny, 0)),
        ("hypot", (3 * huge, -4 * huge), (0.6, -0.8)),
        ("hypot", (3 * tiny, -4 * tiny), (0.6, -0.8)),
        ("hypot", (-INF, 1), (-1, 0)),
        ("divide", (huge, huge), (tiny, -tiny)),
        ("divide", (tiny, tiny), (huge, -huge)),
        ("divide", (1, INF), (0, 0)),
        ("power", (INF, -2), (0, 0)),
        ("power", (0.5, INF), (0, 0)),
        ("power", (2, -INF), (0, 0)),
        ("power", (0.5, huge), (0, 0)),
        ("logaddexp", (-INF, -INF), (0.5, 0.5)),
        ("logaddexp", (INF, 1), (1, 0)),
        ("logaddexp2", (-INF, -INF), (0.5, 0.5)),
        ("logaddexp2", (-huge, huge), (0, 1)),
        ("log10", (tiny, 0), (huge / math.log(10), 0)),
        ("torch.rsqrt", (INF, 0), (0, 0)),
    ]:
        got = evaluate(name, dtype, *point)[1:]
        np.testing.assert_allclose(got, slopes, rtol=1e-6, err_msg=f"{name}{point}")


@pytest.mark.parametrize("name", [name for name, op in OPS.items() if op.derivative])
def test_no_rows_slope_leaves_the_range_of_f32_on_the_way(name):
    """f64 has room for every step at these arguments, so it gives the slope itself."""
    sizes = np.float32([1.2e-38, 1e-30, 1e-20, 1e-10, 0.3, 3, 1e10, 1e20, 1e30, 3e38])
    x, y = np.array(list(itertools.product([*sizes, *-sizes], repeat=2))).T
    (value, *exact), (_, *got) = (evaluate(name, t, x, y, 1.0) for t in (np.float64, np.float32))
    for slope, found in zip(exact, got, strict=True):
        holds = (np.abs(value) < 3.4e38) & (np.abs(slope) < 1e36)
        # f32 cannot tell whether a huge `y - 1` is odd, so power's sign is left out.
        is_wrong = holds & ~np.isclose(abs(found), abs(slope), rtol=1e-4, atol=1e-37)
        assert not is_wrong.any(), (x[is_wrong], y[is_wrong], found[is_wrong], slope[is_wrong])
        assert not np.isnan(slope[np.isfinite(value) & (x > 0)]).any()
