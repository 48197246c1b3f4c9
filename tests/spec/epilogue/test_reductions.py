"""A new reduction needs only its row to be parsed, stored, computed in NumPy and checked."""

import numpy as np

import epigemm as eg
from epigemm.spec.checking.tolerance import allowed_values, outside
from epigemm.spec.epilogue.reductions import REDUCERS, Reducer


def merge(m, x, y):
    top = m.maximum(x[0], y[0])
    return top, x[1] * m.exp(x[0] - top) + y[1] * m.exp(y[0] - top)


LOGSUMEXP = Reducer(
    identity=(-np.inf, 0.0),
    combine=merge,
    reference=lambda x, axis, keepdims: np.log(np.exp(x).sum(axis, keepdims=keepdims)),
    roundings=128,
    start=lambda m, term: (term, 1.0),
    finish=lambda m, state: state[0] + m.log(state[1]),
)


def test_a_row_with_a_state_of_two_values(monkeypatch):
    monkeypatch.setitem(REDUCERS, "logsumexp", LOGSUMEXP)
    a, b = np.random.default_rng(0).standard_normal((2, 8, 8)).astype(np.float32)
    acc, text = a.astype(np.float64) @ b, "logsumexp(acc, axis=1)"
    wanted = np.logaddexp.reduce(acc, 1, keepdims=True)
    np.testing.assert_allclose(eg.reference(a, b, epilogue=text), wanted[:, 0])

    problem = eg.Problem.like(a, b, epilogue=text)
    assert eg.Problem.from_json(problem.to_json()) == problem
    (allowed,) = allowed_values(problem, acc, np.zeros(()), [])
    assert not outside(problem, wanted.astype(np.float32), allowed).any()
    assert outside(problem, wanted.astype(np.float32) + 0.01, allowed).all()
