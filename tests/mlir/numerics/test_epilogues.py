"""Every way to spell an epilogue, on a device."""

import math

import numpy as np
import pytest

import epigemm as eg
from epigemm.spec.epilogue.expressions import CK_EPILOGUES, CK_FOLDS
from tests.helpers import Operands, assert_right, check

M, N, K = 40, 72, 48


def factors(make, dtype="f16"):
    return make((M, K), dtype), make((K, N), dtype, "C")


def plain(*arrays):
    return [x.astype(np.float64) for x in arrays]


@pytest.mark.parametrize("count", [0, 1, 5, 16])
@pytest.mark.one_in(2)
def test_any_number_of_ds(device, config, count):
    make = Operands(exact=True)
    a, b = factors(make)
    shapes = [(M, N), (N,), (M, 1), ()]
    types = ["f16", "f32", "bf16", "i8", "i32"]
    ds = [make(shapes[i % 4], types[i % 5]) for i in range(count)]

    def weighted(acc, *ds):
        return acc + sum((i + 1) * d for i, d in enumerate(ds))

    e = eg.gemm(a, b, *ds, epilogue=weighted, device=device, config=config)
    np.testing.assert_array_equal(e, weighted(np.matmul(*plain(a, b)), *plain(*ds)))


def fastgelu(x):
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def hardswish(x):
    return x * np.minimum(np.maximum(x + 3, 0), 6) / 6


CK_FORMULAS = {
    "PassThrough": lambda c: c,
    "Add": lambda c, d0: c + d0,
    "Subtract": lambda c, d0: c - d0,
    "Multiply": lambda c, d0: c * d0,
    "AddRelu": lambda c, d0: np.maximum(c + d0, 0),
    "AddSilu": lambda c, d0: (c + d0) / (1 + np.exp(-(c + d0))),
    "AddFastGelu": lambda c, d0: fastgelu(c + d0),
    "AddHardswish": lambda c, d0: hardswish(c + d0),
    "MultiplyFastGelu": lambda c, d0: fastgelu(c * d0),
    "AddAdd": lambda c, d0, d1: c + d0 + d1,
    "MultiplyMultiply": lambda c, d0, d1: c * d0 * d1,
    "AddMultiply": lambda c, d0, d1: (c + d0) * d1,
    "MultiplyAdd": lambda c, d0, d1: c * d0 + d1,
    "AddReluAdd": lambda c, d0, d1: np.maximum(c + d0, 0) + d1,
    "AddHardswishAdd": lambda c, d0, d1: hardswish(c + d0) + d1,
    "AddAddFastGelu": lambda c, d0, d1: fastgelu(c + d0 + d1),
    "MultiplyAddFastGelu": lambda c, d0, d1: fastgelu(c * d0 + d1),
    "MultiDAdd": lambda c, d0, d1, d2: c + d0 + d1 + d2,
    "MultiDMultiply": lambda c, d0, d1, d2: c * d0 * d1 * d2,
}


@pytest.mark.parametrize("name", [*CK_EPILOGUES, *CK_FOLDS])
@pytest.mark.one_in(24)
def test_ck_names(device, name):
    make, formula = Operands(), CK_FORMULAS[name]
    a, b = factors(make)
    ds = [make((M, N)) for _ in range(formula.__code__.co_argcount - 1)]
    check(a, b, *ds, epilogue=name, device=device)
    np.testing.assert_allclose(
        eg.reference(a, b, *ds, epilogue=name),
        formula(np.matmul(*plain(a, b)), *plain(*ds)),
        rtol=1e-12,
        atol=1e-12,
    )


def test_a_string_and_its_lambda_give_the_same_bits(device):
    make = Operands()
    arrays = *factors(make), make((N,)), make((M, N))
    from_text = check(*arrays, epilogue="gelu(acc + d0) + d1", device=device)
    from_lambda = eg.gemm(
        *arrays, epilogue=lambda acc, bias, res: eg.ops.gelu(acc + bias) + res, device=device
    )
    assert from_text.tobytes() == from_lambda.tobytes()


@pytest.mark.one_in(2)
def test_comparisons_and_selection(device, config):
    make = Operands(exact=True)
    a, b, d = *factors(make), make((M, N))

    def epilogue(acc, d):
        inside = (acc > -9) & ~(acc >= 9) | (d == 2)
        return np.where(inside, np.clip(acc, -2, d), abs(acc) // 4) + 100 * (acc != d) + d % 2

    e = eg.gemm(a, b, d, epilogue=epilogue, device=device, config=config)
    np.testing.assert_array_equal(e, epilogue(np.matmul(*plain(a, b)), *plain(d)))


@pytest.mark.one_in(2)
def test_scalars_are_read_at_run_time(device, config):
    make = Operands(exact=True)
    a, b, d = *factors(make), make((M, N))
    for alpha, beta in [(0.5, 2), (-3, 0.25), (np.float32(4), True), (0.0, math.inf)]:
        check(a, b, alpha, d, beta, epilogue="d0 * acc + d2 * d1", exact=True, device=device,
              config=config)  # fmt: skip


@pytest.mark.one_in(2)
@pytest.mark.parametrize("scalar", [2**24 + 1, 0.5])
def test_a_scalar_beside_integers_keeps_its_kind(device, scalar):
    a, b = factors(Operands(), "i8")
    e = eg.gemm(a, b, scalar, epilogue="acc + d0", device=device)
    np.testing.assert_array_equal(e, np.rint(np.matmul(*plain(a, b)) + scalar))


@pytest.mark.one_in(2)
def test_several_outputs_each_with_its_type(device, config):
    make = Operands()
    a, b, bias = *factors(make), make((N,))

    def epilogue(acc, bias):
        x = acc + bias
        return x, eg.ops.silu(x), x > 0, 30 * x

    types = ("f32", "f16", "i8", "i8")
    results = check(a, b, bias, epilogue=epilogue, out_dtype=types, device=device, config=config)
    assert [x.dtype for x in results] == [np.float32, np.float16, np.int8, np.int8]
    assert (results[3].min(), results[3].max()) == (-128, 127)


def test_outputs_in_different_layouts(device, config):
    make = Operands()
    a, b = factors(make)
    out = make((M, N), "f16", "C", gap=8), make((M, N), "bf16", "R", gap=3)
    results = check(a, b, epilogue="acc, relu(acc)", out=out, device=device, config=config)
    assert results[0] is out[0] and results[1] is out[1]


def test_a_tuple_of_one_stays_a_tuple(device):
    a, b = factors(Operands())
    assert isinstance(check(a, b, epilogue=lambda acc: (acc,), device=device), tuple)


@pytest.mark.parametrize(
    ("real", "types"), [("f32", ["bf16", "f16", "f8e4m3fn", "i8"]), ("f64", ["f32", "f16", "bf16"])]
)
@pytest.mark.one_in(2)
def test_casts_round_inside_the_epilogue(device, config, real, types):
    a, b, d = *factors(Operands(exact=True)), Operands()((M, N), "f16" if real == "f32" else real)

    def epilogue(acc, d):
        return tuple((acc * d).astype(name) - acc * d for name in types)

    d = d if real == "f32" else np.round(d * 2.0**40) / 2.0**40  # so that acc * d is exact
    errors = check(a, b, d, epilogue=epilogue, out_dtype=real, exact=True, device=device,
                   config=config)  # fmt: skip
    assert all(error.any() for error in errors)


@pytest.mark.parametrize("epilogue", ["2 * d0", "7"])
def test_an_epilogue_may_ignore_its_inputs(device, epilogue):
    make = Operands()
    check(*factors(make), make((M, N)), epilogue=epilogue, exact=True, device=device)


@pytest.mark.one_in(2)
def test_nan_and_infinity_pass_through(device, config):
    make = Operands(exact=True)
    a, b, d = *factors(make), make((M, N))
    a[1, 5], a[2, 7], b[7], d[3, 3], d[4, 4] = np.nan, np.inf, 1, np.nan, np.inf
    e = eg.gemm(a, b, d, epilogue="relu(acc) + 0 * d0", device=device, config=config)
    assert np.isnan(e[1]).all() and np.isposinf(e[2]).all()
    assert np.isnan(e[3, 3]) and np.isnan(e[4, 4]) and np.isnan(e).sum() == N + 2
    assert_right(e, a, b, d, epilogue="relu(acc) + 0 * d0", exact=True)


def test_outputs_may_be_equal(device):
    draw, config = Operands(), eg.Config(pipeline="linalg")
    options = {"epilogue": "acc, acc * 1.0, 2.0, 2.0", "config": config, "device": device}
    check(draw((33, 16)), draw((16, 40)), **options)
