"""Decides whether a kernel's output is right, element by element.

The accumulator may be off by a bound that comes from K and the types. That interval is carried
through the epilogue, widened by each operation's own rounding, and then rounded as the store
rounds. So the check is as tight as the arithmetic, also across steps such as `acc > 0`.
"""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from epigemm.spec.checking.reference import Array, NumPyInterpreter, as_list, widened
from epigemm.spec.dtypes import BF16, BOOL, F16, F32, F64, DType, dtype_of
from epigemm.spec.epilogue.graph import Kind
from epigemm.spec.epilogue.op_table import OPS, Op
from epigemm.spec.epilogue.reductions import Reduction
from epigemm.spec.problem import Problem
from epigemm.spec.targets.hardware import MatrixErrors, Target

# The relative error of transcendental functions, by the bytes in an element of the widest output.
APPROXIMATION_ERROR = {1: 2.0**-14, 2: 2.0**-14, 4: 2.0**-23, 8: 2.0**-42}
# They may also give 0 for a result within this factor of the least normal number: in
# `x * sigmoid(x)` the second factor underflows before the product would.
APPROXIMATION_UNDERFLOW = 128
# A scale that is subnormal in f32 may be taken as 0. No code makes a larger weight of one.
_FLUSHED_WEIGHT = 2.0**-110

_HAS_POLE_AT_ZERO = {
    "divide", "reciprocal", "power", "float_power", "floor_divide", "arctan2", "frexp_exponent",
}  # fmt: skip
# These activations are not monotonic. Each has its minimum at this x.
_LOWEST_AT = {"silu": -1.278464542761074, "gelu": -0.751791524693564,
              "gelu_tanh": -0.752461422071016, "hardswish": -1.5}  # fmt: skip
# Each key is a sawtooth function, which jumps wherever the op that it maps to changes value.
_TOOTH_OF = {
    "remainder": "floor_divide",
    "fmod": "floor_divide",
    "frexp_mantissa": "frexp_exponent",
}


def accumulator_error(
    problem: Problem, a: Array, b: Array, acc: Array, target: Target | None = None,
    tf32: bool = False,
) -> Array:  # fmt: skip
    """How far the accumulator may lie from the exact `acc`, on `target` if that is known.

    Rounding errors grow as sqrt(K). Matrix instructions truncate, a bias that grows as K.
    `tf32` is that field of the kernel's config.
    """
    if problem.accumulator_type.is_integer:
        return np.zeros(())
    known = _matrix_errors(problem, target)
    with np.errstate(all="ignore"):
        a_norms, b_norms = _line_norms(a, b)
        rounding = float(problem.accumulator_type.info.eps) / 2
        k = a.shape[-1]
        norms, root_k = a_norms * b_norms, math.sqrt(k)
        error = rounding * (2 * root_k * norms + k / 4 * np.abs(acc))
        if k and known.short_sum_error:
            error += known.short_sum_error * (norms / root_k + np.abs(acc))
        error *= known.bias_factor
        if tf32 and target and target.tf32_error and problem.product_type is F32:
            # A subnormal factor is rounded at the same place as the least normal one.
            tiny = float(F32.info.smallest_normal)
            x, y = (np.abs(np.asarray(z, np.float64)) + tiny for z in (a, b))
            error += target.tf32_error * (x @ y)
        if problem.is_quantized:
            error += _decoding_error(problem, a, b, a_norms, b_norms)
        if known.flushes_subnormals:
            a_lost, b_lost = _line_norms(*(_subnormals(x, problem.product_type) for x in (a, b)))
            error += a_lost * b_norms + a_norms * b_lost
            error += np.minimum(norms, k * float(F32.info.smallest_normal))
        return np.asarray(np.where(np.isfinite(acc), error, 0))


def _decoding_error(problem: Problem, a: Array, b: Array, a_norms: Array, b_norms: Array) -> Array:
    """Scales are applied in f32, and beside a 16-bit float each true weight may be rounded once."""
    error = 4 * float(F32.info.eps) * a_norms * b_norms
    flushed = _FLUSHED_WEIGHT * math.sqrt(a.shape[-1])
    error += flushed * (a_norms * bool(problem.b.block) + b_norms * bool(problem.a.block))
    if (dtype := problem.product_type).bits > 16:
        return np.asarray(error)
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    a, b = (a - dtype.round(a), b) if problem.a.block else (a, b - dtype.round(b))
    return np.asarray(error + np.abs(a) @ np.abs(b))


def may_sum_inexactly(problem: Problem, a: Array, b: Array, target: Target) -> bool:
    """Whether `target` may miss a sum of these operands that IEEE arithmetic gives exactly."""
    known = _matrix_errors(problem, target)
    return known.bias_factor > 1 or (
        known.flushes_subnormals and any(_subnormals(x, problem.product_type).any() for x in (a, b))
    )


def _matrix_errors(problem: Problem, target: Target | None) -> MatrixErrors:
    """How the matrix instruction that `target` uses for these types departs from IEEE sums."""
    is_fp8 = all(dtype_of(x.dtype).is_fp8 for x in (problem.a, problem.b))
    if target and is_fp8 and target.fp8_errors:
        return target.fp8_errors
    may_be_half = problem.product_type in (F16, BF16) or problem.is_quantized
    return target.half_errors if target and may_be_half else MatrixErrors()


def _subnormals(values: Array, dtype: DType) -> Array:
    """`values`, with 0 in place of each that is not subnormal in `dtype`."""
    values = np.asarray(values, np.float64)
    return np.where(np.abs(values) < float(dtype.info.smallest_normal), values, 0)


def cancellation_error(op: Op, result: Array) -> Array:
    """The absolute error allowed near the zeros of an op that cancels, and the poles of tan."""
    return np.asarray(2.0**-50 * op.cancels * (1 + (result**2 if op.name == "tan" else 0)))


class Interval(NamedTuple):
    """The least and the greatest value that a correct kernel may compute for each element."""

    low: Array
    high: Array
    unknown: Any = False  # where the value may be anything: at a pole, or at the edge of a domain

    @property
    def ends(self) -> tuple[Array, ...]:
        return (self.low,) if self.low is self.high else (self.low, self.high)


def allowed_values(
    problem: Problem, acc: Array | Sequence[Array], error: Array | Sequence[Array],
    ds: Sequence[Array],
) -> list[Interval]:  # fmt: skip
    """The interval of each output before the store rounds it. A pair has two of `acc` and `error`.

    A reduction is taken over all of `acc`, and keeps its axes with extent 1.
    """
    terms = allowed_terms(problem, acc, error, ds)
    reductions = map(problem.epilogue.reduction, range(len(terms)))
    return [reduced(problem, x, y) if x else y for x, y in zip(reductions, terms, strict=True)]


def allowed_terms(
    problem: Problem, acc: Array | Sequence[Array], error: Array | Sequence[Array],
    ds: Sequence[Array],
) -> list[Interval]:  # fmt: skip
    """The same before any reduction, whose terms have the shape of `acc`."""
    accumulators = as_list(acc)
    with np.errstate(all="ignore"):
        inputs = [(Interval(x, x), kind) for x, kind in map(widened, (*accumulators, *ds))]
        for index, (exact, slack) in enumerate(zip(accumulators, as_list(error), strict=True)):
            if slack.any():
                inputs[index] = Interval(exact - slack, exact + slack), Kind.REAL
        results = problem.epilogue.evaluate(_Intervals(problem), inputs)
    return [
        Interval(*(np.broadcast_to(x, accumulators[0].shape) for x in result))
        if problem.epilogue.reduction(index)
        else result
        for index, result in enumerate(results)
    ]


def reduced(problem: Problem, reduction: Reduction, terms: Interval) -> Interval:
    """A value's bounds come from reducing the terms' bounds, so it must not fall as they rise."""
    axes, reducer = "b" * (terms.low.ndim - 2) + "mn", reduction.reducer
    unknown = np.asarray(terms.unknown.any(reduction.axis_numbers(axes), keepdims=True))
    if reducer.gives_index:
        return Interval(*_possible_winners(reduction, terms, axes), unknown)
    eps = float(problem.real_type.info.eps)
    with np.errstate(all="ignore"):
        low, high = _widened(terms.low, terms.high, eps * reducer.roundings)
    low, high = low - eps * reducer.roundings_of_one, high + eps * reducer.roundings_of_one
    low, high = (reduction.apply(x, axes, keepdims=True) for x in (low, high))
    return Interval(low, high, unknown | (np.isnan(low) != np.isnan(high)))


def _possible_winners(reduction: Reduction, terms: Interval, axes: str) -> tuple[Array, Array]:
    """The first and the last index that argmax or argmin may give."""
    numbers, sign = reduction.axis_numbers(axes), reduction.reducer.direction
    largest = np.finfo(np.float64).max
    worst, best = (
        np.nan_to_num(sign * x.astype(np.float64), nan=np.inf, posinf=largest, neginf=-largest)
        for x in (terms.low, terms.high)[::sign]
    )
    shape = [n if axis in numbers else 1 for axis, n in enumerate(worst.shape)]
    indices = np.arange(math.prod(shape)).reshape(shape)
    # The term that is surest to be good rules out those that cannot beat it, nor tie before it.
    bar = worst.max(numbers, keepdims=True)
    surest = np.where(worst == bar, indices, indices.size).min(numbers, keepdims=True)
    may_win = (best > bar) | ((best == bar) & (indices <= surest))
    first = np.where(may_win, indices, indices.size).min(numbers, keepdims=True)
    return first, np.where(may_win, indices, 0).max(numbers, keepdims=True)


def outside(problem: Problem, output: Array, allowed: Interval) -> Array:
    """A mask of the elements of an output that no allowed rounding explains."""
    with np.errstate(all="ignore"):
        low, high, unknown = _Intervals(problem).cast(allowed, dtype_of(output.dtype))
        got = output.astype(np.float64)
        is_right = ((low <= got) & (got <= high)) | (np.isnan(got) & np.isnan(low)) | unknown
    return np.asarray(~is_right)


def _widened(low: Array, high: Array, relative: float) -> tuple[Array, Array]:
    return (
        np.minimum(low * (1 - relative), low * (1 + relative)),
        np.maximum(high * (1 - relative), high * (1 + relative)),
    )


class _Intervals:
    """Interval arithmetic: it evaluates each op at its operands' ends and any extremum inside."""

    def __init__(self, problem: Problem) -> None:
        self._exact = NumPyInterpreter()
        self._info = problem.real_type.info
        widest_bits = 64 if problem.real_type is F64 else problem.widest_output_bits
        self._approximation = APPROXIMATION_ERROR[widest_bits // 8]

    def _rounded(self, x: Interval, relative: float, underflow: float = 1) -> Interval:
        # The CPU flushes subnormal results, and an f32 overflows where the reference does not.
        tiny, huge = underflow * float(self._info.smallest_normal), float(self._info.max)
        low, high = _widened(x.low, x.high, relative)
        low, high = low - tiny * (x.low != 0), high + tiny * (x.high != 0)
        low, high = np.where(low < -huge, -np.inf, low), np.where(high > huge, np.inf, high)
        return Interval(low, high, x.unknown)

    def _stored(self, value: Array) -> Interval:
        """The interval from `value` to its rounding in the epilogue's floating-point type."""
        stored = value.astype(self._info.dtype).astype(np.float64)
        if np.array_equal(stored, value, equal_nan=True):
            return Interval(value, value)
        return Interval(np.minimum(stored, value), np.maximum(stored, value))

    def constant(self, value: float, kind: Kind) -> Interval:
        exact = self._exact.constant(value, kind)
        return self._stored(exact) if kind is Kind.REAL else Interval(exact, exact)

    def convert(self, value: Interval, source: Kind, kind: Kind) -> Interval:
        hull = _hull([self._exact.convert(end, source, kind) for end in value.ends], [value])
        if kind is Kind.REAL:
            return hull._replace(low=self._stored(hull.low).low, high=self._stored(hull.high).high)
        if kind is Kind.BOOL:
            return hull._replace(low=hull.low & ~_holds_zero(value))
        return hull

    def cast(self, value: Interval, dtype: DType) -> Interval:
        if dtype is BOOL:
            return self.convert(value, Kind.REAL, Kind.BOOL)
        ends = list(value.ends)
        if self._info.bits == 64 and dtype in (F32, BF16):  # it may underflow on the way
            ends += [np.where(np.abs(end) < F32.info.smallest_normal, 0, end) for end in ends]
        return _hull([self._exact.cast(end, dtype) for end in ends], [value])

    def where(self, condition: Interval, if_true: Interval, if_false: Interval) -> Interval:
        choices = zip(if_true[:2], if_false[:2], strict=True)
        corners = [np.where(test, x, y) for x, y in choices for test in condition.ends]
        unknown = (if_true.unknown & condition.high) | (if_false.unknown & ~condition.low)
        hull = _hull(corners, [condition])
        return hull._replace(unknown=hull.unknown | unknown)

    def apply(self, op: Op, kind: Kind, operands: Sequence[Interval]) -> Interval:
        points = list(itertools.product(*(x.ends for x in operands)))
        if len(points) > 1:  # most kinks and peaks are at zero, or where two operands meet
            peak = _LOWEST_AT.get(op.name, 0)
            points.append(tuple(np.clip(peak, x.low, x.high).astype(x.low.dtype) for x in operands))
            if op.predicate and len(operands) == 2:
                x, y = operands
                points.append((np.clip(y.low, x.low, x.high), np.clip(x.low, y.low, y.high)))
        hull = _hull([self._exact.apply(op, kind, point) for point in points], operands)
        if op.name in ("sin", "cos", "tan"):
            hull = _across_a_turning_point(op, operands[0], hull)
        if op.name in _TOOTH_OF:
            teeth = _hull([OPS[_TOOTH_OF[op.name]].reference(*point) for point in points], operands)
            hull = hull._replace(unknown=hull.unknown | (teeth.low < teeth.high))
        if op.name in _HAS_POLE_AT_ZERO:
            pole = operands[-1] if "divide" in op.name else operands[0]
            spans_pole = _holds_zero(pole) & (pole.low < pole.high)
            hull = hull._replace(unknown=hull.unknown | spans_pole)
        if op.predicate or kind is not Kind.REAL:
            return hull
        if op.cancels:
            slack = cancellation_error(op, hull.low)
            hull = hull._replace(low=hull.low - slack, high=hull.high + slack)
        if op.approximate:
            return self._rounded(hull, self._approximation, APPROXIMATION_UNDERFLOW)
        return self._rounded(hull, float(self._info.eps))


def _across_a_turning_point(op: Op, x: Interval, corners: Interval) -> Interval:
    """Widens the interval of sin, cos or tan where `x` spans a peak or a pole."""
    slope = np.sin if op.name == "cos" else np.cos
    turns = slope(x.low) * slope(x.high) < 0
    is_wide = x.high - x.low > 1
    if op.name == "tan":
        return corners._replace(unknown=corners.unknown | turns | is_wide)
    low = np.where(is_wide | (turns & (corners.low < 0)), -1, corners.low)
    high = np.where(is_wide | (turns & (corners.high > 0)), 1, corners.high)
    return corners._replace(low=low, high=high)


def _holds_zero(x: Interval) -> Array:
    return np.asarray((x.low <= 0) & (x.high >= 0))


def _hull(corners: Sequence[Array], operands: Sequence[Interval]) -> Interval:
    """The least interval that holds all of `corners`. It is unknown wherever an operand is."""
    unknown = reduce(np.logical_or, [x.unknown for x in operands])
    if len(corners) == 1:
        return Interval(corners[0], corners[0], unknown)
    low, high = reduce(np.minimum, corners), reduce(np.maximum, corners)
    if low.dtype.kind == "f" and np.isnan(low).any():
        unknown = unknown | (np.isnan(low) & ~np.isnan(reduce(np.fmin, corners)))
    return Interval(low, high, unknown)


def _line_norms(a: Array, b: Array) -> tuple[Array, Array]:
    """The 2-norms of A's rows and of B's columns, which broadcast to the product's shape."""
    return _norms(a)[..., :, None], _norms(b.swapaxes(-1, -2))[..., None, :]


def _norms(rows: Array) -> Array:
    rows = np.asarray(rows, np.float64)
    return np.asarray(np.sqrt(np.einsum("...k,...k->...", rows, rows)))
