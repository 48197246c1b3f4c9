"""Chooses the type of an epilogue's floats: f32, unless it would lose what the caller can see."""

from collections.abc import Sequence

from epigemm.spec.dtypes import BOOL, F32, F64, I32, DType
from epigemm.spec.epilogue.graph import Epilogue, Kind
from epigemm.spec.epilogue.op_table import Op


def real_type(graph: Epilogue, inputs: Sequence[DType], outputs: Sequence[DType]) -> DType:
    """The floating-point type in which to evaluate `graph`.

    It is f64 if any input, output or cast is f64, or if an output would show that f32 had rounded
    an i32. `inputs` are the types of the accumulators and the Ds. A quantised product, whose i32
    sum is scaled by a float D into a float output, stays in f32: the store rounds it as much.
    """
    if F64 in {*inputs, *outputs, *graph.cast_types}:
        return F64
    if I32 not in inputs:
        return F32
    walk = _WideIntegers()
    are_wide = graph.evaluate(walk, [(dtype is I32, Kind.of(dtype)) for dtype in inputs])
    is_summed = any(
        x and not x.reducer.selects_a_term and are_wide[i] for i, x in enumerate(graph.reductions)
    )
    stored = {dtype for i, dtype in enumerate(outputs) if not graph.reduction(i)} or {F32}
    has_only_integers = all(dtype.is_integer for dtype in inputs)
    shows_every_bit = I32 in stored or (has_only_integers and stored & {F32, BOOL})
    return F64 if is_summed or (walk.converts_one and shows_every_bit) else F32


def approximated(graph: Epilogue, inputs: Sequence[DType]) -> list[bool]:
    """Whether each result depends on an approximate op, such as `exp`."""
    return graph.evaluate(_Approximated(), [(False, Kind.of(dtype)) for dtype in inputs])


class _Approximated:
    """An interpreter whose values say whether an approximate op has fed them."""

    def constant(self, value: float, kind: Kind) -> bool:
        return False

    def convert(self, value: bool, source: Kind, kind: Kind) -> bool:
        return value

    def cast(self, value: bool, dtype: DType) -> bool:
        return value

    def where(self, condition: bool, if_true: bool, if_false: bool) -> bool:
        return condition or if_true or if_false

    def apply(self, op: Op, kind: Kind, operands: Sequence[bool]) -> bool:
        return op.approximate or any(operands)


class _WideIntegers:
    """An interpreter whose values say whether they are integers that f32 may not hold."""

    converts_one = False  # whether the graph converts such an integer to a float

    def constant(self, value: float, kind: Kind) -> bool:
        return False

    def convert(self, value: bool, source: Kind, kind: Kind) -> bool:
        self.converts_one |= value and kind is Kind.REAL
        return False

    def cast(self, value: bool, dtype: DType) -> bool:
        return value and dtype is I32

    def where(self, condition: bool, if_true: bool, if_false: bool) -> bool:
        return if_true or if_false

    def apply(self, op: Op, kind: Kind, operands: Sequence[bool]) -> bool:
        return any(operands) and not op.predicate
