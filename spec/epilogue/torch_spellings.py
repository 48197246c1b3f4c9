"""PyTorch's elementwise functions and methods, in terms of the op table.

They are found by name, so this never imports PyTorch. Where PyTorch's gradient at a kink differs
from that of the nearest row, the function is spelled with `where`, which gives it.
"""

from collections.abc import Callable
from typing import Any

from epigemm.spec.epilogue.reductions import REDUCERS
from epigemm.spec.epilogue.tracer import (
    DROPOUT_AS_A_MASK,
    SPELLINGS,
    Traced,
    apply,
    cast,
    clip,
    lift,
    reduce,
    where,
)
from epigemm.spec.errors import UsageError, not_one_of

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

_SAME_NAME = """
    absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and bitwise_or bitwise_xor
    ceil copysign cos cosh deg2rad erf erfc exp exp2 expm1 float_power floor floor_divide fmax fmin
    fmod gcd greater greater_equal heaviside hypot isfinite isinf isnan lcm less less_equal log
    log10 log1p log2 logaddexp logaddexp2 logical_and logical_not logical_or logical_xor maximum
    minimum multiply negative not_equal positive rad2deg reciprocal remainder sigmoid signbit sin
    sinh sqrt square tan tanh trunc
"""
_OTHER_NAME = {
    "abs": "absolute", "acos": "arccos", "acosh": "arccosh", "asin": "arcsin", "asinh": "arcsinh",
    "atan": "arctan", "atan2": "arctan2", "atanh": "arctanh", "bitwise_left_shift": "left_shift",
    "bitwise_not": "invert", "bitwise_right_shift": "right_shift", "eq": "equal",
    "expit": "sigmoid", "fix": "trunc", "ge": "greater_equal", "gt": "greater", "le": "less_equal",
    "lt": "less", "mul": "multiply", "ne": "not_equal", "neg": "negative", "true_divide": "divide",
}  # fmt: skip
_CONVERSIONS = {"half": "f16", "bfloat16": "bf16", "float": "f32", "double": "f64", "int": "i32",
                "char": "i8", "byte": "u8", "bool": "bool"}  # fmt: skip
_DROPOUTS = """
    dropout dropout1d dropout2d dropout3d alpha_dropout feature_dropout feature_alpha_dropout
"""


def _row(name: str) -> Callable[..., Any]:
    return lambda *operands: apply(name, *operands)


def _activation(name: str) -> Callable[..., Any]:
    return lambda x, inplace=False: apply(name, x)


def _conversion(dtype: str) -> Callable[..., Any]:
    return lambda x: _to(x, dtype)


def _to(x: Any, dtype: Any) -> Any:
    name = str(dtype).removeprefix("torch.")
    is_integer = name in ("i8", "u8", "i32", "int8", "uint8", "int32")
    return cast(apply("trunc", x) if is_integer else x, dtype)


def _scaled(x: Any, factor: Any) -> Any:
    return x if not isinstance(factor, Traced) and factor == 1 else x * factor


def _add(x: Any, other: Any, *, alpha: Any = 1) -> Any:
    return lift(x) + _scaled(other, alpha)


def _subtract(x: Any, other: Any, *, alpha: Any = 1) -> Any:
    return lift(x) - _scaled(other, alpha)


def _divide(x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode not in (None, "floor", "trunc"):
        raise not_one_of("rounding_mode", rounding_mode, ["None", "'floor'", "'trunc'"])
    if rounding_mode == "trunc":
        return apply("trunc", lift(x) / other)
    return lift(x) // other if rounding_mode else lift(x) / other


def _reduction(op: str) -> Callable[..., Any]:
    def along(x: Any, dim: Any = None, *, axis: Any = None, **options: Any) -> Any:
        if options:
            raise UsageError(
                f"{op} takes only an axis, not {' or '.join(options)}; reshape or convert the "
                "result after the call"
            )
        return reduce(op, x, axis if dim is None else dim)

    return along


def _extreme(name: str) -> Callable[..., Any]:
    def of_two(x: Any, other: Any = None, **options: Any) -> Any:
        if other is None and options.keys() <= {"axis"}:
            return reduce(name[:3], x, **options)
        if options or not isinstance(other, Traced):  # with a dim, PyTorch gives indices too
            reducing = f"x.a{name[:3]}(dim) to reduce, and x.arg{name[:3]}(dim) for the index"
            raise UsageError(f"write torch.{name}(x, y), x.clamp(), or {reducing}")
        return apply(name, x, other)

    return of_two


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    """Clamps `x`. Where it equals a bound it gets the whole gradient, as in PyTorch."""
    if not isinstance(min, Traced) and not isinstance(max, Traced):
        return clip(x, min, max)
    if min is not None:
        x = where((x >= min) | (x != x), x, min)
    return x if max is None else where((x <= max) | (x != x), x, max)


def _hardtanh(x: Any, min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> Any:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate not in ("none", "tanh"):
        raise not_one_of("approximate", approximate, ["'none'", "'tanh'"])
    return apply("gelu_tanh" if approximate == "tanh" else "gelu", x)


def _elu(x: Any, alpha: Any = 1.0, inplace: bool = False) -> Any:
    # An overflow on the side not taken would make the gradient 0 * inf.
    return where(x > 0, x, _scaled(apply("expm1", where(x > 0, 0.0, x)), alpha))


def _softplus(x: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    sharpened = _scaled(x, beta)
    return where(sharpened > threshold, x, _scaled(apply("softplus", sharpened), 1 / beta))


def _threshold(x: Any, threshold: Any, value: Any, inplace: bool = False) -> Any:
    return where(x <= threshold, value, x)


def _dropout(
    x: Any, p: Any = 0.5, training: bool = True, inplace: bool = False, *, train: bool = True
) -> Any:
    if training and train and p != 0:
        raise UsageError(
            f"an epilogue draws no random numbers, so it has dropout (p={p}) only in evaluation "
            f"mode; to train, write {DROPOUT_AS_A_MASK}"
        )
    return x


def _sign(x: Any) -> Any:
    return where(x != x, 0, apply("sign", x))


SPELLINGS |= {
    **{name: _reduction(name) for name in REDUCERS},
    **{name: _row(name) for name in _SAME_NAME.split()},
    **{name: _row(row) for name, row in _OTHER_NAME.items()},
    **{name: _conversion(dtype) for name, dtype in _CONVERSIONS.items()},
    **{name: _activation(name) for name in ("relu", "silu", "hardswish")},
    **dict.fromkeys(_DROPOUTS.split(), _dropout),
    "to": _to,
    "type": _to,
    # Arithmetic
    "add": _add,
    "sub": _subtract,
    "subtract": _subtract,
    "div": _divide,
    "divide": _divide,
    "pow": lambda x, exponent: apply("power", x, exponent),
    "rsqrt": lambda x: 1 / apply("sqrt", x),
    "frac": lambda x: x - apply("trunc", x),
    "round": lambda x, decimals=0: x.__round__(decimals),
    "sign": _sign,
    "sgn": _sign,
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "addcmul": lambda x, y, z, value=1: x + _scaled(y, value) * z,
    "addcdiv": lambda x, y, z, value=1: x + _scaled(y, value) / z,
    "zeros_like": lambda x: lift(0),
    "ones_like": lambda x: lift(1),
    "full_like": lambda x, fill_value: lift(fill_value),
    # Selection
    "where": lambda x, condition, other: where(condition, x, other),  # the method's order
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "max": _extreme("maximum"),
    "amax": _reduction("max"),
    "min": _extreme("minimum"),
    "amin": _reduction("min"),
    "clamp": _clamp,
    "clip": _clamp,
    "clamp_min": lambda x, min: _clamp(x, min),
    "clamp_max": lambda x, max: _clamp(x, None, max),
    # Activations
    "gelu": _gelu,
    "elu": _elu,
    "celu": lambda x, alpha=1.0, inplace=False: _scaled(_elu(_scaled(x, 1 / alpha)), alpha),
    "selu": lambda x, inplace=False: _SELU_SCALE * _elu(x, _SELU_ALPHA),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: where(x > 0, x, x * negative_slope),
    "hardtanh": _hardtanh,
    "relu6": lambda x, inplace=False: _hardtanh(x, 0.0, 6.0),
    "hardsigmoid": lambda x, inplace=False: _hardtanh(x + 3, 0.0, 6.0) / 6,
    "softplus": _softplus,
    "mish": lambda x, inplace=False: x * apply("tanh", apply("softplus", x)),
    "log_sigmoid": lambda x: -apply("softplus", -x),
    "softsign": lambda x: x / (1 + abs(x)),
    "tanhshrink": lambda x: x - apply("tanh", x),
    "hardshrink": lambda x, lambd=0.5: where(abs(x) <= lambd, 0.0, x),
    "softshrink": lambda x, lambd=0.5: where(abs(x) <= lambd, 0.0, x - apply("copysign", lambd, x)),
    "threshold": _threshold,
}
