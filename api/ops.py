"""Functions for epilogues, beside operators and NumPy's ufuncs.

Given arrays instead of an epilogue's values they compute in float64 NumPy, so an epilogue is also
an ordinary function.
"""

from typing import Any

import numpy as np

from epigemm.spec.dtypes import dtype_of as _dtype_of
from epigemm.spec.epilogue import tracer as _tracer
from epigemm.spec.epilogue.op_table import OPS as _OPS
from epigemm.spec.epilogue.reductions import REDUCERS as _REDUCERS

__all__ = [
    "argmax", "argmin", "cast", "clip", "erf", "gelu", "gelu_tanh", "hardswish", "logsumexp", "max",
    "min", "relu", "sigmoid", "silu", "softplus", "sum", "where",
]  # fmt: skip


def _is_traced(*values: Any) -> bool:
    return any(isinstance(value, _tracer.Traced) for value in values)


def _apply(name: str, x: Any) -> Any:
    if _is_traced(x):
        return _tracer.apply(name, x)
    with np.errstate(all="ignore"):
        return _OPS[name].reference(np.asarray(x, np.float64))


def _reduce(name: str, x: Any, axis: Any) -> Any:
    if _is_traced(x):
        return _tracer.reduce(name, x, axis)
    return _REDUCERS[name].reference(np.asarray(x, np.float64), axis)


def relu(x: Any) -> Any:
    """`max(x, 0)`. NaN stays NaN."""
    return _apply("relu", x)


def gelu(x: Any) -> Any:
    """`x * (1 + erf(x / sqrt(2))) / 2`."""
    return _apply("gelu", x)


def gelu_tanh(x: Any) -> Any:
    """The tanh form of GELU, which CK calls FastGelu."""
    return _apply("gelu_tanh", x)


def silu(x: Any) -> Any:
    """`x * sigmoid(x)`."""
    return _apply("silu", x)


def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`."""
    return _apply("sigmoid", x)


def hardswish(x: Any) -> Any:
    """`x * clip(x + 3, 0, 6) / 6`."""
    return _apply("hardswish", x)


def softplus(x: Any) -> Any:
    """`log(1 + exp(x))`, without overflow."""
    return _apply("softplus", x)


def erf(x: Any) -> Any:
    """The error function."""
    return _apply("erf", x)


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    """`x` held between two bounds. Either may be None."""
    if _is_traced(x, min, max):
        return _tracer.clip(x, min, max)
    return np.clip(x, min, max)


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    """`if_true` where `condition` holds, else `if_false`."""
    if _is_traced(condition, if_true, if_false):
        return _tracer.where(condition, if_true, if_false)
    return np.where(condition, if_true, if_false)


def cast(x: Any, dtype: Any) -> Any:
    """`x` rounded as a store to `dtype` would round it. The epilogue goes on in its own type."""
    if _is_traced(x):
        return _tracer.cast(x, dtype)
    rounded = _dtype_of(dtype).round(x)
    return rounded if rounded.dtype == bool else rounded.astype(np.float64)


def sum(x: Any, axis: Any = None) -> Any:
    """The sum of the unrounded `x` over the result's `axis`.

    It is an f32 output of its own, so the epilogue must return it and not compute with it.
    """
    return _reduce("sum", x, axis)


def max(x: Any, axis: Any = None) -> Any:
    """The maximum, taken as `sum` is. It is NaN if any term is, and -inf if there are no terms."""
    return _reduce("max", x, axis)


def min(x: Any, axis: Any = None) -> Any:
    """The minimum, taken as `sum` is. It is NaN if any term is, and inf if there are no terms."""
    return _reduce("min", x, axis)


def argmax(x: Any, axis: Any = None) -> Any:
    """The i32 index of the greatest `x` along one axis: the first NaN, or the first of equals."""
    return _reduce("argmax", x, axis)


def argmin(x: Any, axis: Any = None) -> Any:
    """The i32 index of the least `x` along one axis: the first NaN, or the first of equals."""
    return _reduce("argmin", x, axis)


def logsumexp(x: Any, axis: Any = None) -> Any:
    """`log(sum(exp(x)))`, taken as `sum` is. It never overflows, and is -inf if every term is."""
    return _reduce("logsumexp", x, axis)
