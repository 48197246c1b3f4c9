"""A reduction whose state has two values, which neither `sum` nor `max` exercises."""

import numpy as np
import pytest

import epigemm as eg
from epigemm.spec.epilogue.reductions import REDUCERS, Reducer
from tests.helpers import Operands

# Every term counts in the result, and exp(x) alone would underflow.
EPILOGUE = "x = acc / 64 - 200; logsumexp(x, axis=-1), logsumexp(x, axis=-2), logsumexp(x)"


def combine(m, x, y):
    """A state is the greatest term, and the sum of `exp(term - greatest)`."""
    greatest = m.maximum(x[0], y[0])
    # Two empty states would otherwise give exp(-inf + inf), which is NaN.
    sums = [m.where(top == greatest, s, s * m.exp(top - greatest)) for top, s in (x, y)]
    return greatest, sums[0] + sums[1]


LOGSUMEXP = Reducer(
    identity=(-np.inf, 0.0),
    start=lambda m, term: (term, m.minimum(m.maximum(term, 1), 1)),  # a 1 of the term's shape
    combine=combine,
    finish=lambda m, state: state[0] + m.log(state[1]),
    reference=np.logaddexp.reduce,
    roundings=128,
)


@pytest.fixture(autouse=True)
def logsumexp(monkeypatch):
    monkeypatch.setitem(REDUCERS, "logsumexp", LOGSUMEXP)


@pytest.mark.parametrize(
    "options",
    [{"split_k": 1}, {"split_k": 2}, {"config": eg.Config(pipeline="linalg")}],
    ids=["default", "split", "linalg"],
)
def test_logsumexp_of_rows_columns_and_everything(device, options):
    draw = Operands(exact=True)
    a, b = draw((2, 139, 256)), draw((2, 256, 150), layout="C")
    results = eg.gemm(a, b, epilogue=EPILOGUE, device=device, **options)
    x = eg.reference(a, b) / 64 - 200
    for result, axis in zip(results, [-1, -2, None], strict=True):
        np.testing.assert_allclose(result, np.logaddexp.reduce(x, axis), rtol=2e-7)
