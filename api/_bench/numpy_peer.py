"""A problem in NumPy: BLAS for the product, through f32 where NumPy lacks the type."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from epigemm._bench.contenders import Contender, parts
from epigemm.spec.checking.reference import Array
from epigemm.spec.dtypes import BOOL, DType
from epigemm.spec.epilogue.graph import Kind
from epigemm.spec.epilogue.op_table import TANH_GELU_CUBIC, TANH_GELU_SCALE, Op
from epigemm.spec.problem import Problem


def _gelu_tanh(x: Array) -> Array:
    y = np.square(x)
    y *= TANH_GELU_SCALE * TANH_GELU_CUBIC
    y += TANH_GELU_SCALE
    y *= x
    np.tanh(y, out=y)
    y += 1
    y *= x
    y *= 0.5
    return y


def _denominator(x: Array) -> Array:
    y = np.negative(x)
    np.exp(y, out=y)
    y += 1
    return y


# The references are written for accuracy. These are what one would write for speed.
_FAST: dict[str, Callable[..., Array]] = {
    "gelu_tanh": _gelu_tanh,
    "sigmoid": lambda x: np.reciprocal(y := _denominator(x), out=y),
    "silu": lambda x: np.divide(x, y := _denominator(x), out=y),
}


class _Interpreter:
    def __init__(self, acc: Array, may_overwrite: bool) -> None:
        self._acc, self._may_overwrite = acc, may_overwrite

    def constant(self, value: float, kind: Kind) -> Any:
        return value

    def convert(self, value: Any, source: Kind, kind: Kind) -> Any:
        return value != 0 if kind is Kind.BOOL else value

    def cast(self, value: Array, dtype: DType) -> Array:
        return _stored(value, dtype).astype(value.dtype)

    def where(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        return np.where(condition, if_true, if_false)

    def apply(self, op: Op, kind: Kind, operands: Sequence[Any]) -> Any:
        function: Any = _FAST.get(op.name, op.reference)
        if op.name == "relu":
            function, operands = np.maximum, [*operands, 0]
        is_chain = self._may_overwrite and any(x is self._acc for x in operands)
        if is_chain and isinstance(function, np.ufunc) and kind is Kind.REAL and not op.predicate:
            return function(*operands, out=self._acc)
        return function(*operands)


def _stored(value: Array, dtype: DType) -> Array:
    if dtype is BOOL:
        return np.asarray(value != 0)
    if dtype.is_integer or dtype.is_fp8:
        value = np.rint(value) if dtype.is_integer else value
        value = np.clip(value, dtype.info.min, dtype.info.max)
    return value.astype(dtype.numpy, copy=False)


def numpy(problem: Problem, operands: Sequence[Array]) -> Contender:
    wide, graph = problem.real_type.numpy, problem.epilogue
    uses = [*graph.results, *(index for node in graph.nodes for index in node.operands)]
    types = [e.dtype for e in problem.signature.outputs]
    is_tree = len(uses) == len(set(uses))

    def run(a: Array, b: Array, *ds: Array) -> list[Array]:
        acc = a.astype(wide, copy=False) @ b.astype(wide, copy=False)
        inputs = [
            (x, Kind.BOOL) if x.dtype == bool else (x.astype(wide, copy=False), Kind.REAL)
            for x in (*parts(problem, acc), *ds)
        ]
        with np.errstate(all="ignore"):
            results = graph.evaluate(_Interpreter(acc, is_tree), inputs)
        return list(map(_stored, results, types))

    return run
