"""The reference, in float64 NumPy. It shares only the epilogue's graph with the kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from epigemm.spec.arrays.grouped_arguments import arguments_for, as_offsets
from epigemm.spec.arrays.quantized import Format, assembled
from epigemm.spec.arrays.scalars import check_fits_i32, scalar_type
from epigemm.spec.arrays.views import to_numpy
from epigemm.spec.dtypes import I64, DType
from epigemm.spec.epilogue.expressions import EpilogueLike, as_epilogue
from epigemm.spec.epilogue.graph import Epilogue, Kind
from epigemm.spec.epilogue.op_table import Op
from epigemm.spec.epilogue.tracer import is_number
from epigemm.spec.pairs import Addends, accumulator_count
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Extents

Array = NDArray[Any]
_NUMPY_TYPES = {Kind.BOOL: np.bool_, Kind.INTEGER: np.int32, Kind.REAL: np.float64}
_EXACT_IN_F64 = 2**53


def reference(a: Any, b: Any, *ds: Any, epilogue: EpilogueLike = None, offsets: Any = None) -> Any:
    """`epilogue(a @ b, *ds)` as float64 NumPy arrays, with no rounding but that of its casts.

    Operations on integers are done in i32, as the kernels do them. With `offsets`, the arguments
    are those of `eg.grouped_gemm`.
    """
    graph = as_epilogue(epilogue, len(ds), accumulator_count(a, b))
    offsets = None if offsets is None else as_offsets(offsets, a)
    arguments = arguments_for(a, b, ds, offsets, None, graph.reductions)
    accumulator = arguments.accumulator_type
    sides = [
        np.array(d, _NUMPY_TYPES[Kind.of(scalar_type(d, accumulator))])
        if is_number(d)
        else to_numpy(d, f"d{index}")
        for index, d in enumerate(ds)
    ]
    for index, view in enumerate(arguments.ds):
        if view.dtype is I64:
            check_fits_i32(sides[index], f"d{index}")
    graph = arguments.with_logical_flags(graph)
    rows, columns = host_factors(a, b)
    if offsets is None:
        results = apply_epilogue(graph, [product(rows, x) for x in columns], sides)
    else:
        ends = np.maximum.accumulate(to_numpy(offsets, "offsets").clip(0, len(rows)))
        results = _in_groups(graph, rows, columns, sides, ends)
    for index, reduction in enumerate(arguments.reductions):
        if reduction:
            results[index] = reduction.apply(results[index], arguments.result_axes)
            if offsets is not None and reduction.letters == "n":
                results[index][ends[-1] :] = 0
    return tuple(results) if graph.returns_tuple else results[0]


def _in_groups(
    graph: Epilogue, a: Array, bs: Sequence[Array], ds: Sequence[Array], ends: Array
) -> list[Array]:
    """The results of a grouped product, which are zero past the last group and not yet reduced."""
    shape = len(a), bs[0].shape[-1]
    results = [np.zeros(shape) for _ in graph.results]
    for group, rows in enumerate(map(slice, [0, *ends], ends)):
        sides = [d[group] if d.ndim == 3 else np.broadcast_to(d, shape)[rows] for d in ds]
        own = apply_epilogue(graph, [product(a[rows], b[group]) for b in bs], sides)
        for result, values in zip(results, own, strict=True):
            result[rows] = values
    return results


def host_factors(a: Any, b: Any) -> tuple[Array, list[Array]]:
    """A, and the B of each accumulator. The summed form becomes one product of twice the K."""
    bs = [to_numpy(x, "b") for x in (b if type(b) is tuple else [b])]
    if type(a) is not Addends:
        return to_numpy(a, "a"), bs
    rows = np.concatenate([to_numpy(x, "a") for x in a], -1)
    return rows, [np.concatenate(bs, -min(bs[0].ndim, 2))]


def decoded_inputs(problem: Problem, inputs: Sequence[Array], call: Extents) -> list[Array]:
    """A kernel's flat inputs, with each quantised factor's values in place of its codes."""
    if not problem.is_quantized:
        return [*inputs]
    formats = [*map(Format.for_matrix, problem.matrices(call).factors)]
    if any(form and x.dtype == np.float64 for form, x in zip(formats, inputs, strict=False)):
        return [*inputs]  # they are decoded already
    values = [to_numpy(x, "an operand") for x in assembled(formats, inputs)]
    return [*values, *inputs[len(values) :]]


def product(a: Array, b: Array) -> Array:
    """`a @ b` in float64, or for integers in i32."""
    with np.errstate(all="ignore"):
        if a.dtype.kind not in "iu" or b.dtype.kind not in "iu":
            return np.asarray(np.asarray(a, np.float64) @ np.asarray(b, np.float64))
        largest = 2 ** (8 * (a.itemsize + b.itemsize)) * a.shape[-1]
        wide = np.float64 if largest < _EXACT_IN_F64 else np.int64  # BLAS is far faster
        return np.asarray(a.astype(wide) @ b.astype(wide)).astype(np.int64).astype(np.int32)


def apply_epilogue(
    graph: Epilogue, acc: Array | Sequence[Array], ds: Sequence[Array]
) -> list[Array]:
    """Evaluates the epilogue on an accumulator, or a list. Each result is not yet reduced."""
    accumulators = as_list(acc)
    with np.errstate(all="ignore"):
        results = graph.evaluate(NumPyInterpreter(), [widened(x) for x in (*accumulators, *ds)])
    return [np.broadcast_to(x, accumulators[0].shape).astype(np.float64) for x in results]


def as_list(arrays: Array | Sequence[Array]) -> list[Array]:
    return [arrays] if isinstance(arrays, np.ndarray) else [*arrays]


def widened(values: Array) -> tuple[Array, Kind]:
    if values.dtype.kind == "b":
        return np.asarray(values.view(np.uint8) != 0), Kind.BOOL
    kind = Kind.INTEGER if values.dtype.kind in "iu" else Kind.REAL
    if kind is Kind.INTEGER and values.itemsize == 8:
        values = np.clip(values, -(2**31), 2**31 - 1)
    return np.asarray(values, _NUMPY_TYPES[kind]), kind


class NumPyInterpreter:
    """Evaluates an epilogue's graph on NumPy arrays of bool, i32 and f64."""

    def constant(self, value: float, kind: Kind) -> Array:
        return np.array(value, _NUMPY_TYPES[kind])

    def convert(self, value: Array, source: Kind, kind: Kind) -> Array:
        return np.asarray(value).astype(_NUMPY_TYPES[kind])

    def cast(self, value: Array, dtype: DType) -> Array:
        return widened(dtype.round(value))[0]

    def where(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        return np.where(condition, if_true, if_false)

    def apply(self, op: Op, kind: Kind, operands: Sequence[Array]) -> Array:
        result = np.asarray(op.reference(*operands))
        # NumPy gives floats for the rint of integers, and in older releases for floor and ceil.
        return result.astype(np.int32) if kind is Kind.INTEGER and not op.predicate else result
