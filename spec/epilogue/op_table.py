"""Every operation that an epilogue may use: one row each.

A row has the float64 reference and the formulas that a kernel evaluates. A formula takes `m`, the
kernel's mathematics (`Math` in `mlir/numerics`), and values that have Python's operators.
Rows are named after NumPy's ufuncs where there is one, which is how the tracer finds them.

A row's `derivative` takes `m`, which has the rows as functions, the gradient `g` of the result, the
result `z` and the operands. It gives each operand's gradient, with PyTorch's choice at a kink.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Formula = Callable[..., Any]

LN2, LN10, PI = math.log(2), math.log(10), math.pi
TANH_GELU_SCALE, TANH_GELU_CUBIC = math.sqrt(2 / PI), 0.044715


@dataclass(frozen=True)
class Op:
    """A row of the table. `real` and `integer` are the formulas that a kernel evaluates."""

    name: str
    reference: Callable[..., Any]
    real: Formula | None  # None: the op takes integers only
    integer: Formula | None = None  # None: integers are converted to floats first
    derivative: Formula | None = None  # None: the result is constant between its jumps
    approximate: bool = False  # evaluated to the accuracy that the outputs need
    cancels: bool = False  # near its zeros it is a difference of larger numbers, so it needs f64
    predicate: bool = False  # gives a truth value
    closed_on_bools: bool = False  # truth values in, a truth value out, as in NumPy

    @property
    def arity(self) -> int:
        formula: Any = self.real or self.integer
        return int(formula.__code__.co_argcount) - 1


def _ufunc(
    reference: np.ufunc, real: Formula | None, integer: Any = None, d: Any = None, **flags: bool
) -> Op:
    return Op(reference.__name__, reference, real, integer, d, **flags)


def _exact(reference: np.ufunc, formula: Formula, d: Any = None, **flags: bool) -> Op:
    """An op whose one formula serves floats and integers."""
    return _ufunc(reference, formula, formula, d, **flags)


def _test(reference: np.ufunc, formula: Formula) -> Op:
    return _exact(reference, formula, predicate=True)


def _smooth(reference: np.ufunc, formula: Formula, d: Formula) -> Op:
    return _ufunc(reference, formula, d=d, approximate=True)


def _cancelling(reference: np.ufunc, formula: Formula, d: Formula) -> Op:
    return _ufunc(reference, formula, d=d, approximate=True, cancels=True)


def _activation(name: str, reference: Callable[..., Any], formula: Formula, d: Formula) -> Op:
    return Op(name, reference, formula, derivative=d, approximate=True)


def _same(m: Any, x: Any) -> Any:
    return x


def _sigmoid(x: Any) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def _elementwise(function: Callable[[float], float]) -> Callable[[Any], Any]:
    return np.vectorize(function, otypes=[np.float64])


_erf, _erfc = _elementwise(math.erf), _elementwise(math.erfc)


def _power(x: Any, y: Any) -> Any:
    """`np.power`, except that a negative power of an integer truncates toward 0, with no error."""
    if np.asarray(x).dtype.kind != "i":
        return np.power(x, y)
    return np.where(y >= 0, np.power(x, np.maximum(y, 0)), np.power(x, y & 1) * (np.abs(x) == 1))


def _ldexp(x: Any, exponent: Any) -> Any:
    """`np.ldexp`, for an exponent that has been promoted to a float."""
    whole = np.rint(np.clip(np.nan_to_num(exponent), -(2**16), 2**16)).astype(np.int32)
    return np.ldexp(x, whole)


def _tanh_gelu_argument(x: Any) -> Any:
    return x * (TANH_GELU_SCALE + TANH_GELU_SCALE * TANH_GELU_CUBIC * (x * x))


def _slope(slope: float) -> Formula:
    return lambda m, g, z, x: g if slope == 1 else g * slope


def _to_either(m: Any, g: Any, is_first: Any) -> tuple[Any, Any]:
    return m.where(is_first, g, 0.0), m.where(is_first, 0.0, g)


def _to_winner(m: Any, g: Any, x: Any, y: Any, x_loses: Any, y_loses: Any) -> tuple[Any, Any]:
    """The gradients of a maximum or minimum.

    On a tie each operand gets half, as in torch.maximum. If one is a constant, the other gets all
    of it, as in torch.clamp.
    """
    share = g if np.isscalar(x) or np.isscalar(y) else m.where(x == y, 0.5 * g, g)
    return m.where(x_loses, 0.0, share), m.where(y_loses, 0.0, share)


def _bounded(m: Any, x: Any) -> Any:
    """Clamps `x` to avoid inf * 0. Its cofactor is exactly 0 beyond this bound, even in f64."""
    return m.minimum(m.maximum(x, -1000.0), 1000.0)


def _saturating(m: Any, g: Any, slope: Any) -> Any:
    """`g * slope`, but 0 wherever the slope is 0, since `g` may be infinite in `x * tanh(x)`."""
    return m.where(slope == 0, 0.0, g * slope)


def _d_power(m: Any, g: Any, z: Any, x: Any, y: Any) -> tuple[Any, Any]:
    lowered = x if np.isscalar(y) and y == 2 else m.power(x, y - 1)
    factor = m.where(m.isinf(y), m.sign(y), y)  # `lowered` is then 0 or infinite already
    return (
        m.where(y == 0, 0.0, g * (factor * lowered)),
        m.where(((x == 0) & (y >= 0)) | (z == 0), 0.0, g * (z * m.log(x))),
    )


def _d_hypot(m: Any, g: Any, z: Any, x: Any, y: Any) -> tuple[Any, ...]:
    return tuple(g * m.where(m.isinf(leg), m.sign(leg), leg / z) for leg in (x, y))


def _gap(m: Any, x: Any, y: Any) -> Any:
    """`x - y`, but 0 between equal infinities, such as two masked logits."""
    return m.where((x == y) & m.isinf(x), 0.0, x - y)


def _d_arctan2(m: Any, g: Any, z: Any, y: Any, x: Any) -> tuple[Any, Any]:
    radius = m.hypot(x, y)  # its square overflows and underflows long before the slopes do
    is_flat = (radius == 0) | m.isinf(radius)
    of_y, of_x = (m.where(is_flat, 0.0, g * (leg / radius / radius)) for leg in (x, -y))
    return of_y, of_x


def _d_silu(m: Any, g: Any, z: Any, x: Any) -> Any:
    gate = m.sigmoid(x)
    return g * (gate * (1 + _bounded(m, x) * (1 - gate)))


def _d_gelu(m: Any, g: Any, z: Any, x: Any) -> Any:
    density = m.exp(-0.5 * (x * x)) * (1 / math.sqrt(2 * PI))
    return g * (0.5 * m.erfc(x * -math.sqrt(0.5)) + _bounded(m, x) * density)


def _d_gelu_tanh(m: Any, g: Any, z: Any, x: Any) -> Any:
    gate, x = m.sigmoid(2 * _tanh_gelu_argument(x)), _bounded(m, x)
    inner = 2 * TANH_GELU_SCALE + 6 * TANH_GELU_SCALE * TANH_GELU_CUBIC * (x * x)
    return g * (gate + gate * (1 - gate) * x * inner)


# fmt: off
_ROWS = (
    # Arithmetic
    _exact(np.add,      lambda m, x, y: x + y, lambda m, g, z, x, y: (g, g), closed_on_bools=True),
    _exact(np.subtract, lambda m, x, y: x - y, lambda m, g, z, x, y: (g, -g)),
    _exact(np.multiply, lambda m, x, y: x * y, lambda m, g, z, x, y: (g * y, g * x),
           closed_on_bools=True),
    _ufunc(np.divide,   lambda m, x, y: x / y, d=lambda m, g, z, x, y: (g / y, -g * (z / y))),
    _exact(np.negative, lambda m, x: -x,       lambda m, g, z, x: -g),
    _exact(np.positive, _same,                 _slope(1)),
    _exact(np.conjugate, _same,                _slope(1)),
    _exact(np.absolute, lambda m, x: abs(x),   lambda m, g, z, x: g * m.sign(x),
           closed_on_bools=True),
    _ufunc(np.fabs,     lambda m, x: abs(x),   d=lambda m, g, z, x: g * m.sign(x)),
    _exact(np.square,   lambda m, x: x * x,    lambda m, g, z, x: g * (2 * x)),
    _ufunc(np.sqrt,     lambda m, x: m.sqrt(x), d=lambda m, g, z, x: g / (2 * z)),
    _ufunc(np.reciprocal, lambda m, x: 1 / x,  d=lambda m, g, z, x: -g * (z * z)),
    _exact(np.sign,     lambda m, x: m.where(x > 0, 1, m.where(x < 0, -1, abs(x)))),
    _ufunc(np.copysign, lambda m, x, y: m.copysign(x, y),
           d=lambda m, g, z, x, y: (g * (m.sign(x) * m.sign(z)), None)),
    _ufunc(np.heaviside, lambda m, x, y: m.where(x == 0, y, m.where(x > 0, 1, m.maximum(x, 0))),
           d=lambda m, g, z, x, y: (None, m.where(x == 0, g, 0.0))),
    _exact(np.floor_divide, lambda m, x, y: m.divmod(x, y)[0]),
    _exact(np.remainder,    lambda m, x, y: m.divmod(x, y)[1],
           lambda m, g, z, x, y: (g, -g * (x // y))),
    _exact(np.fmod,         lambda m, x, y: m.fmod(x, y),
           lambda m, g, z, x, y: (g, -g * m.rint((x - z) / y))),
    _ufunc(np.floor,    lambda m, x: m.floor(x), _same),
    _ufunc(np.ceil,     lambda m, x: -m.floor(-x), _same),
    _ufunc(np.trunc,    lambda m, x: m.copysign(m.floor(abs(x)), x), _same),
    _ufunc(np.rint,     lambda m, x: m.rint(x), _same),
    Op("ldexp", _ldexp, lambda m, x, y: m.ldexp(x, y),
       derivative=lambda m, g, z, x, y: (m.ldexp(g, y), None)),
    Op("frexp_mantissa", lambda x: np.frexp(x)[0],       lambda m, x: m.frexp(x)[0],
       derivative=lambda m, g, z, x: m.ldexp(g, -m.frexp_exponent(x))),
    Op("frexp_exponent", lambda x: np.frexp(x)[1] * 1.0, lambda m, x: m.frexp(x)[1]),
    _ufunc(np.degrees,  lambda m, x: x * (180 / PI), d=_slope(180 / PI)),
    _ufunc(np.rad2deg,  lambda m, x: x * (180 / PI), d=_slope(180 / PI)),
    _ufunc(np.radians,  lambda m, x: x * (PI / 180), d=_slope(PI / 180)),
    _ufunc(np.deg2rad,  lambda m, x: x * (PI / 180), d=_slope(PI / 180)),

    # Selection
    _exact(np.maximum, lambda m, x, y: m.maximum(x, y),
           lambda m, g, z, x, y: _to_winner(m, g, x, y, x < y, x > y), closed_on_bools=True),
    _exact(np.minimum, lambda m, x, y: m.minimum(x, y),
           lambda m, g, z, x, y: _to_winner(m, g, x, y, x > y, x < y), closed_on_bools=True),
    _exact(np.fmax,    lambda m, x, y: m.where((x >= y) | (y != y), x, y),
           lambda m, g, z, x, y: _to_either(m, g, (x >= y) | (y != y)), closed_on_bools=True),
    _exact(np.fmin,    lambda m, x, y: m.where((x <= y) | (y != y), x, y),
           lambda m, g, z, x, y: _to_either(m, g, (x <= y) | (y != y)), closed_on_bools=True),

    # Tests
    _test(np.less,          lambda m, x, y: x < y),
    _test(np.less_equal,    lambda m, x, y: x <= y),
    _test(np.greater,       lambda m, x, y: x > y),
    _test(np.greater_equal, lambda m, x, y: x >= y),
    _test(np.equal,         lambda m, x, y: x == y),
    _test(np.not_equal,     lambda m, x, y: x != y),
    _test(np.logical_and,   lambda m, x, y: (x != 0) & (y != 0)),
    _test(np.logical_or,    lambda m, x, y: (x != 0) | (y != 0)),
    _test(np.logical_xor,   lambda m, x, y: (x != 0) ^ (y != 0)),
    _test(np.logical_not,   lambda m, x: x == 0),
    _test(np.isnan,         lambda m, x: x != x),
    _ufunc(np.isinf,        lambda m, x: abs(x) == math.inf, predicate=True),
    _ufunc(np.isfinite,     lambda m, x: abs(x) < math.inf, predicate=True),
    _ufunc(np.signbit,      lambda m, x: m.signbit(x), predicate=True),

    # Integers and their bits
    _ufunc(np.gcd,         None, lambda m, x, y: m.gcd(x, y)),
    _ufunc(np.lcm,         None, lambda m, x, y: m.lcm(x, y)),
    Op("bitwise_count", lambda x: np.bitwise_count(x).astype(np.int32), None,
       lambda m, x: m.count_ones(abs(x))),
    _ufunc(np.bitwise_and, None, lambda m, x, y: x & y, closed_on_bools=True),
    _ufunc(np.bitwise_or,  None, lambda m, x, y: x | y, closed_on_bools=True),
    _ufunc(np.bitwise_xor, None, lambda m, x, y: x ^ y, closed_on_bools=True),
    _ufunc(np.invert,      None, lambda m, x: ~x),
    _ufunc(np.left_shift,  None, lambda m, x, y: m.where(y & ~31 == 0, x << (y & 31), 0)),
    _ufunc(np.right_shift, None, lambda m, x, y: x >> m.where(y & ~31 == 0, y, 31)),

    # Exponentials and logarithms
    _smooth(np.exp,   lambda m, x: m.exp(x),        lambda m, g, z, x: g * z),
    _smooth(np.exp2,  lambda m, x: m.exp2(x),       lambda m, g, z, x: g * (z * LN2)),
    _smooth(np.expm1, lambda m, x: m.expm1(x),      lambda m, g, z, x: g * m.exp(x)),
    _smooth(np.log,   lambda m, x: m.log(x),        lambda m, g, z, x: g / x),
    _smooth(np.log2,  lambda m, x: m.log2(x),       lambda m, g, z, x: g * (1 / LN2) / x),
    _smooth(np.log10, lambda m, x: m.log(x) / LN10, lambda m, g, z, x: g * (1 / LN10) / x),
    _smooth(np.log1p, lambda m, x: m.log1p(x),      lambda m, g, z, x: g / (1 + x)),
    _smooth(np.cbrt,  lambda m, x: m.cbrt(x),       lambda m, g, z, x: g / (3 * (z * z))),
    _smooth(np.hypot, lambda m, x, y: m.hypot(x, y), _d_hypot),
    _cancelling(np.logaddexp, lambda m, x, y: m.maximum(x, y) + m.log1p(m.exp(-m.distance(x, y))),
                lambda m, g, z, x, y: (g * m.sigmoid(_gap(m, x, y)),
                                       g * m.sigmoid(-_gap(m, x, y)))),
    _cancelling(np.logaddexp2,
                lambda m, x, y: m.maximum(x, y) + m.log1p(m.exp2(-m.distance(x, y))) / LN2,
                lambda m, g, z, x, y: (g / (1 + m.exp2(-_gap(m, x, y))),
                                       g / (1 + m.exp2(_gap(m, x, y))))),
    _smooth(np.float_power, lambda m, x, y: m.power(x, y), _d_power),
    Op("power", _power, lambda m, x, y: m.power(x, y), lambda m, x, y: m.integer_power(x, y),
       _d_power, approximate=True),

    # Circular and hyperbolic functions
    _cancelling(np.sin, lambda m, x: m.sin_cos(x)[0], lambda m, g, z, x: g * m.cos(x)),
    _cancelling(np.cos, lambda m, x: m.sin_cos(x)[1], lambda m, g, z, x: -g * m.sin(x)),
    _cancelling(np.tan, lambda m, x: m.sin_cos(x)[0] / m.sin_cos(x)[1],
                lambda m, g, z, x: g * (1 + z * z)),
    _smooth(np.arctan,  lambda m, x: m.arctan2(x, x.like(1)), lambda m, g, z, x: g / (1 + x * x)),
    _smooth(np.arctan2, lambda m, y, x: m.arctan2(y, x), _d_arctan2),
    _smooth(np.arcsin,  lambda m, x: m.arctan2(x, m.sqrt((1 - x) * (1 + x))),
            lambda m, g, z, x: g / m.sqrt((1 - x) * (1 + x))),
    _smooth(np.arccos,  lambda m, x: m.arctan2(m.sqrt((1 - x) * (1 + x)), x),
            lambda m, g, z, x: -g / m.sqrt((1 - x) * (1 + x))),
    _smooth(np.sinh,    lambda m, x: m.sinh(x), lambda m, g, z, x: g * m.cosh(x)),
    _smooth(np.cosh,    lambda m, x: m.half_exp(x) + m.half_exp(-x),
            lambda m, g, z, x: g * m.sinh(x)),
    _smooth(np.tanh,    lambda m, x: m.tanh(x), lambda m, g, z, x: _saturating(m, g, 1 - z * z)),
    _smooth(np.arcsinh, lambda m, x: m.arcsinh(x), lambda m, g, z, x: g / m.hypot(x, 1.0)),
    _smooth(np.arccosh, lambda m, x: m.arcsinh(m.sqrt(x - 1) * m.sqrt(x + 1)),
            lambda m, g, z, x: g / (m.sqrt(x - 1) * m.sqrt(x + 1))),
    _smooth(np.arctanh, lambda m, x: m.copysign(m.log1p(2 * abs(x) / (1 - abs(x))) / 2, x),
            lambda m, g, z, x: g / ((1 - x) * (1 + x))),

    # Activations
    Op("relu", lambda x: np.maximum(x, 0), lambda m, x: m.maximum(x, 0),
       lambda m, x: m.maximum(x, 0), lambda m, g, z, x: m.where(x <= 0, 0.0, g)),
    Op("hardswish", lambda x: x * np.clip(x + 3, 0, 6) / 6,
       lambda m, x: x * (m.minimum(m.maximum(x + 3, 0), 6) * (1 / 6)),
       derivative=lambda m, g, z, x: m.where(x <= -3, 0.0, m.where(x < 3, g * (x / 3 + 0.5), g))),
    _activation("erf",      _erf,                         lambda m, x: m.erf(x),
                lambda m, g, z, x: g * (m.exp(-(x * x)) * (2 / math.sqrt(PI)))),
    _activation("erfc",     _erfc,                        lambda m, x: m.erfc(x),
                lambda m, g, z, x: g * (m.exp(-(x * x)) * (-2 / math.sqrt(PI)))),
    _activation("sigmoid",  _sigmoid,                     lambda m, x: m.sigmoid(x),
                lambda m, g, z, x: _saturating(m, g, z * (1 - z))),
    _activation("silu",     lambda x: x * _sigmoid(x),    lambda m, x: x * m.sigmoid(x), _d_silu),
    _activation("softplus", lambda x: np.logaddexp(0, x),
                lambda m, x: m.maximum(x, 0) + m.log1p(m.exp(-abs(x))),
                lambda m, g, z, x: _saturating(m, g, m.sigmoid(x))),
    _activation("gelu", lambda x: x / 2 * _erfc(-x / math.sqrt(2)),
                lambda m, x: 0.5 * x * m.erfc(x * -math.sqrt(0.5)), _d_gelu),
    _activation("gelu_tanh", lambda x: x * _sigmoid(2 * _tanh_gelu_argument(x)),
                lambda m, x: x * m.sigmoid(2 * _tanh_gelu_argument(x)), _d_gelu_tanh),
)
# fmt: on

OPS = {op.name: op for op in _ROWS}
