"""Each op against a formula that shares nothing with the kernel's, in each tier of accuracy.

One kernel holds several ops. Row i of the product is i, and selects the op for that row.
"""

import itertools
import math

import numpy as np
import pytest

import epigemm as eg
from epigemm.spec.checking.tolerance import (
    APPROXIMATION_ERROR,
    APPROXIMATION_UNDERFLOW,
    cancellation_error,
)
from epigemm.spec.dtypes import dtype_of
from epigemm.spec.epilogue.op_table import OPS
from epigemm.spec.epilogue.tracer import function_named

erf, erfc = (np.vectorize(f, otypes=[float]) for f in (math.erf, math.erfc))


def logistic(x):
    return np.where(x < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x)))


def gelu_tanh(x):
    """In extended precision: far in the tail, this formula in f64 is itself off by 2e-13."""
    x, real = np.asarray(x, np.longdouble), np.longdouble
    scale = np.sqrt(8 / np.arccos(real(-1)))
    return (x * logistic(scale * (x + real("0.044715") * x**3))).astype(np.float64)


FORMULAS = {
    "relu": lambda x: np.where(x < 0, 0, x),
    "hardswish": lambda x: x * np.where(x < -3, 0, np.where(x > 3, 1, (x + 3) / 6)),
    "erf": erf,
    "erfc": erfc,
    "sigmoid": logistic,
    "silu": lambda x: x * logistic(x),
    "softplus": lambda x: np.where(x > 50, x, np.log1p(np.exp(x))),
    "gelu": lambda x: x * (erfc(-x * 0.5**0.5) / 2),
    "ldexp": lambda x, y: np.ldexp(x, np.rint(np.nan_to_num(y).clip(-9999, 9999)).astype(int)),
    "frexp_mantissa": lambda x: np.frexp(x)[0],
    "frexp_exponent": lambda x: np.frexp(x)[1],
    "gelu_tanh": gelu_tanh,
}

# The type of the operands, then those of the outputs.
TIERS = {"narrow": ("f32", ("f16", "bf16")), "f32": ("f32", ("f32",)), "f64": ("f64", ("f64",))}

EDGES = [
    0,
    1e-30,
    1e-6,
    0.25,
    0.5,
    1,
    2,
    2.5,
    3,
    9,
    20,
    87,
    89,
    130,
    720,
    65504,
    1e10,
    3e38,
    np.inf,
]


def groups(names, size):
    return [names[start : start + size] for start in range(0, len(names), size)]


EXACT = [name for name, op in OPS.items() if op.real and not op.approximate]
APPROXIMATE = [name for name, op in OPS.items() if op.approximate]
REAL_GROUPS = [*groups(EXACT, 24), *groups(APPROXIMATE, 8)]


def real_samples(dtype, count=512):
    """Every pair of edge values, then random pairs from many binades."""
    edges = [np.nan, *EDGES, *(-x for x in map(float, EDGES))]
    edges += [1e300, -1e300, 1e-300] * (dtype == "f64")
    generator = np.random.default_rng(0)
    scales = 2.0 ** generator.integers(-8, 8, (2, count))
    pairs = np.hstack(
        [np.transpose([*itertools.product(edges, edges)]), generator.normal(0, scales)]
    )
    near_zeros = [(np.log(0.3), np.log(0.7)), (np.log2(0.3), np.log2(0.7)), (355, 0), (52174, 0)]
    pairs = np.hstack([pairs, np.transpose(near_zeros)]) if dtype == "f32" else pairs
    return np.pad(pairs, [(0, 0), (0, -pairs.shape[1] % 64)]).astype(dtype_of(dtype).numpy)


def row_numbers(m, n):
    """A and B whose product has i throughout row i."""
    a, b = np.zeros((m, 16), np.float16), np.ones((n, 16), np.float16).T
    a[:, 0] = range(m)
    return a, b


def selected(functions, acc, x, y):
    result = 0
    for row, function in enumerate(functions):
        result = np.where(acc == row, function(x, y), result)
    return result


def evaluate(functions, x, y, out_types, **options):
    """For each output type, an array whose row i is `functions[i](x, y)`."""

    def epilogue(acc, x, y):
        return (selected(functions, acc, x, y),) * len(out_types)

    a, b = row_numbers(len(functions), len(x))
    return eg.gemm(a, b, x, y, epilogue=epilogue, out_dtype=out_types, **options)


def on_pairs(function, arity):
    return lambda x, y: function(*(x, y)[:arity])


def traced(name):
    return on_pairs(function_named(name), OPS[name].arity)


def exact_values(name, x, y):
    formula = on_pairs(FORMULAS.get(name) or getattr(np, name), OPS[name].arity)
    with np.errstate(all="ignore"):
        return formula(x.astype(np.float64), y.astype(np.float64)).astype(np.float64)


def complaints(name, got, exact, slack, x, y):
    """Where `got` is not the rounding of a value within `slack` of `exact`."""
    dtype = dtype_of(got.dtype)
    with np.errstate(all="ignore"):
        slack = np.where(np.isfinite(exact), slack, 0)
        got, low, high = (
            values.astype(np.float64)
            for values in (got, dtype.round(exact - slack), dtype.round(exact + slack))
        )
    is_right = ((low <= got) & (got <= high)) | (np.isnan(got) & np.isnan(exact))
    return [
        f"{name}({x[i]}, {y[i]}) is {got[i]} in {dtype}, not {exact[i]}"
        for i in np.flatnonzero(~is_right)[:3]
    ]


def check_real_ops(names, tier, **options):
    real, out_types = TIERS[tier]
    x, y = real_samples(real)
    info, wrong = dtype_of(real).info, []
    for output in evaluate([*map(traced, names)], x, y, out_types, **options):
        for name, got in zip(names, output, strict=True):
            exact = exact_values(name, x, y)
            relative, underflow = 2 * float(info.eps), 1
            if OPS[name].approximate:
                relative, underflow = APPROXIMATION_ERROR[output.itemsize], APPROXIMATION_UNDERFLOW
            slack = relative * np.abs(exact) + underflow * float(info.smallest_normal)
            wrong += complaints(name, got, exact, slack, x, y)
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    "tier", [pytest.param(x, marks=[pytest.mark.slow_on_cpu] * (x == "f64")) for x in TIERS]
)
@pytest.mark.parametrize("names", REAL_GROUPS, ids=lambda names: f"{names[0]}-{names[-1]}")
def test_ops_on_floats(device, names, tier):
    check_real_ops(names, tier, device=device)


def test_activations_in_the_linalg_form(device):
    names = ["relu", "hardswish", "gelu", "gelu_tanh", "silu", "softplus"]
    check_real_ops(names, "narrow", device=device, config=eg.Config(pipeline="linalg"))


def test_ops_on_integers_are_exact(device):
    edges = [0, 1, -1, 2, -2, 3, 7, -7, 31, 32, 33, 255, 46341, 2**24 + 1, 2**31 - 1, -(2**31)]
    x, y = np.array([*itertools.product(edges, edges)], np.int32).T.copy()
    names = [name for name, op in OPS.items() if op.integer]
    [output] = evaluate([*map(traced, names)], x, y, ("i32",), device=device)
    for name, got in zip(names, output, strict=True):
        if name == "power":  # NumPy refuses negative powers
            pairs = zip(x.tolist(), y.tolist(), strict=True)
            powers = [pow(p, abs(q), 2**32) if q >= 0 or abs(p) == 1 else 0 for p, q in pairs]
            expected = np.array(powers).astype(np.int32)
        else:
            with np.errstate(all="ignore"):
                expected = on_pairs(FORMULAS.get(name) or getattr(np, name), OPS[name].arity)(x, y)
        np.testing.assert_array_equal(got, expected, err_msg=name)


COMPOSITES = {
    "clip": lambda x, y: np.clip(x, -1, y),
    "round": lambda x, y: np.round(x),
    "modf fraction": lambda x, y: np.modf(x)[0],
    "modf whole": lambda x, y: np.modf(x)[1],
    "frexp": lambda x, y: np.ldexp(np.frexp(x)[0], np.frexp(x)[1] >> 1),
    "divmod": lambda x, y: np.divmod(x, y)[1],
    "halves": lambda x, y: x // 2,
    "remainder of a power of two": lambda x, y: x % -4,
    "square": lambda x, y: x**2,
    "inverse cube": lambda x, y: x**-3,
    "root": lambda x, y: abs(x) ** 0.5,
    "exponential": lambda x, y: 2**x,
    "truth values": lambda x, y: ((x > 0) + (y > 0)) * 1.0 + ~(x < y),
}


def test_functions_made_of_several_ops(device):
    x, y = real_samples("f32")
    [output] = evaluate([*COMPOSITES.values()], x, y, ("f32",), device=device)
    wrong = []
    for (name, function), got in zip(COMPOSITES.items(), output, strict=True):
        with np.errstate(all="ignore"):
            exact = function(x.astype(np.float64), y.astype(np.float64))
        wrong += complaints(name, got, exact, 2.0**-23 * np.abs(exact) + 2.0**-126, x, y)
    assert not wrong, "\n".join(wrong)


@pytest.mark.slow
@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("names", groups(APPROXIMATE, 8), ids=lambda names: names[0])
def test_worst_errors_before_the_store(device, names, tier):
    """Prints each op's worst relative error, which the kernel itself computes. Run it with -s."""
    real, out_types = dtype_of(TIERS[tier][0]), TIERS[tier][1]
    generator, shape = np.random.default_rng(0), (2, 2**16)
    binades = [generator.integers(-x, x, shape) for x in (2, 8, 24, real.info.maxexp - 4)]
    x, y = np.hstack([generator.normal(0, 2.0**e) for e in binades]).astype(real.numpy)
    exact = np.array([exact_values(name, x, y) for name in names])
    reach = 2.0 ** (real.info.maxexp - 32)  # so that the error itself does not underflow
    counts = (1 / reach < np.abs(exact)) & (np.abs(exact) < reach)
    counts &= np.minimum(np.abs(x), np.abs(y)) >= real.info.smallest_normal
    exact[~counts] = 1
    high = exact.astype(real.numpy)
    low = (exact - high).astype(real.numpy)

    def epilogue(acc, x, y, high, low):
        return (selected([*map(traced, names)], acc, x, y) - high - low) / high

    errors = eg.gemm(*row_numbers(len(names), len(x)), x, y, high, low, epilogue=epilogue,
                     out_dtype=out_types[-1], device=device)  # fmt: skip
    sizes = np.where(counts, np.abs(errors.astype(np.float64)), 0)
    for name, size, values in zip(names, sizes, exact, strict=True):
        print(f"{tier:8}{name:12}{size.max():.1e}")
        near_zeros = cancellation_error(OPS[name], values) / np.abs(values)
        assert (size <= APPROXIMATION_ERROR[errors.itemsize] + near_zeros).all(), name
