"""Python functions as epilogues."""

import functools
import math

import numpy as np
import pytest

import epigemm as eg
from epigemm.spec.epilogue.expressions import as_epilogue
from epigemm.spec.limits import MAX_DS, MAX_EPILOGUE_NODES

BIAS = np.ones(8)


@pytest.mark.parametrize(
    ("epilogue", "advice"),
    [
        (lambda acc, d: acc if acc > 0 else d, "np.where(acc > 0, x, y)"),
        (lambda acc, d: acc > 0 and d > 0, "(acc > 0) & (d0 > 0)"),
        (lambda acc, d: 0 < acc < 6, "(acc > 0) & (d0 > 0)"),
        (lambda acc, d: max(acc, d), "np.maximum(x, y)"),
        (lambda acc, d: math.exp(acc), "np.exp(x)"),
        (lambda acc, d: math.floor(acc), "np.exp(x)"),
        (lambda acc, d: float(acc), "eg.ops.cast"),
        (lambda acc, d: np.float16(acc), "eg.ops.cast"),
        (lambda acc, d: acc + BIAS, "pass it as a D"),
        (lambda acc, d: BIAS * acc, "pass it as a D"),
        (lambda acc, d: np.maximum(acc, BIAS), "pass it as a D"),
        (lambda acc, d: acc * d[:, None], "scale[:, None]"),
        (lambda acc: acc, "lambda acc, d0: ..."),
        (lambda acc, d, e: acc, "lambda acc, d0: ..."),
        (np.tanh, "lambda acc, d0: ..."),
        (lambda acc, d: None, "gives None"),
        (lambda acc, d: acc * 1j, "gives 1j"),
        (lambda acc, d: (), "return 1 to 4"),
        (lambda acc, d: (acc,) * 5, "return 1 to 4"),
        (lambda acc, d: acc.cumsum(), "eg.ops"),
        (lambda acc, d: acc @ d, "eg.ops"),
        (lambda acc, d: np.cumsum(acc), "no function 'cumsum'"),
        (lambda acc, d: np.add.reduce(acc), "elementwise"),
        (lambda acc, d: np.nextafter(acc, d), "depends on a float type"),
        (lambda acc, d: np.spacing(acc), "depends on a float type"),
        (lambda acc, d: eg.ops.cast(acc, "fp8"), "f8e4m3fn or f8e4m3fnuz"),
        (lambda acc, d: acc.astype(np.uint16), "use one of f16"),
        (lambda acc, d: acc & d, "(acc > 0) & (d0 > 0)"),
        (lambda acc, d: acc > 0 & d > 0, "(acc > 0) & (d0 > 0)"),
        (42, "give a function or a string"),
        (None, "epilogue='acc + d0'"),
    ],
)
def test_a_mistake_shows_the_working_spelling(epilogue, advice):
    with pytest.raises(eg.Error) as caught:
        eg.Problem(8, 8, 8, ds=["f16"], epilogue=epilogue)
    assert isinstance(caught.value, TypeError | ValueError)
    assert advice in str(caught.value)


def test_torch_functions_and_tensors_are_explained():
    torch = pytest.importorskip("torch")
    with pytest.raises(eg.Error, match="softmax"):
        as_epilogue(lambda acc: torch.nn.functional.softmax(acc, -1), 0)
    with pytest.raises(TypeError, match="pass it as a D"):
        as_epilogue(lambda acc: torch.ones(8) * acc, 0)


def test_the_functions_own_exception_is_not_hidden():
    with pytest.raises(KeyError, match="alpha"):
        as_epilogue(lambda acc: acc * {}["alpha"], 0)


def test_every_elementwise_ufunc_is_taken_or_refused_with_a_reason():
    refused = set()
    for ufunc in {x for x in vars(np).values() if isinstance(x, np.ufunc) and not x.signature}:
        try:
            as_epilogue(lambda *operands, ufunc=ufunc: ufunc(*operands), ufunc.nin - 1)
        except eg.Error:
            refused.add(ufunc.__name__)
    assert refused == {"nextafter", "spacing", "isnat"}


def scaled(acc, d, scale=1):
    acc *= scale
    return acc + d


@pytest.mark.parametrize(
    ("function", "text"),
    [
        (lambda x, bias: eg.ops.relu(x + bias), "AddRelu"),
        (lambda *values: values[0] * values[1], "MultiDMultiply"),
        (functools.partial(scaled, scale=np.float32(0.5)), "acc * 0.5 + d0"),
        (np.add, "acc + d0"),
        (lambda acc, d: (acc + d) * (acc + d), "x = acc + d0; x * x"),
        (lambda acc, d: [np.exp(d), acc][1], "acc"),
        (lambda acc, d: np.less(2, acc) * abs(d), "(2 < acc) * np.abs(d0)"),
        (lambda acc, d: acc / np.sqrt(2) * 2**-3, "acc / sqrt(2) * 2 ** -3"),
        (lambda acc, d: np.clip(acc, a_min=None, a_max=6), "clip(acc, max=6)"),
        (lambda acc, d: acc.clip(0).astype(np.float16), "acc.clip(0, None).astype(np.float16)"),
        (lambda acc, d: eg.ops.where(d > 0, acc, np.zeros_like(d) - 1), "acc if d0 > 0 else -1"),
        (lambda acc, d: divmod(acc, d)[1] + math.pi, "divmod(acc, d0)[1] + math.pi"),
    ],
)
def test_equal_spellings_have_one_graph(function, text):
    assert as_epilogue(function, 1) == as_epilogue(text, 1)


def test_numbers_that_compare_equal_are_told_apart():
    graphs = {as_epilogue(lambda acc, x=x: acc * x, 0) for x in (0, 0.0, -0.0, False, 1e-300)}
    assert len(graphs) == 5


def test_limits():
    def chain(acc):
        return functools.reduce(lambda x, _: -x, range(MAX_EPILOGUE_NODES + 5000), acc)

    with pytest.raises(ValueError, match=f"more than {MAX_EPILOGUE_NODES} operations"):
        as_epilogue(chain, 0)
    with pytest.raises(ValueError, match=f"the limit is {MAX_DS}"):
        as_epilogue("MultiDAdd", MAX_DS + 1)


def test_an_epilogue_is_also_an_ordinary_function():
    def epilogue(acc):
        x = eg.ops.clip(eg.ops.gelu(acc), None, 2)
        return eg.ops.cast(eg.ops.where(x > 0, eg.ops.softplus(x), eg.ops.erf(x)), "bf16")

    a = np.linspace(-3, 3, 16).reshape(4, 4)
    np.testing.assert_array_equal(epilogue(a @ a), eg.reference(a, a, epilogue=epilogue))
