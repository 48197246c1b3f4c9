"""Emits the arithmetic of a traced epilogue, on scalars or on vectors."""

from collections.abc import Sequence

from epigemm.mlir.dsl.values import Value, constant, where, without_contraction
from epigemm.mlir.numerics.conversions import rounded, widen
from epigemm.mlir.numerics.elementary import Math
from epigemm.spec.dtypes import F32, F64, DType
from epigemm.spec.epilogue.graph import Kind
from epigemm.spec.epilogue.op_table import Op
from epigemm.spec.problem import Problem

# Approximate ops must err by less than the outputs' rounding. Outputs of up to 16 bits get f32
# arithmetic; 32-bit ones get f64, with series cut short.
_BITS_FOR_NARROW, _BITS_FOR_F32, _BITS_FOR_F64 = 20, 34, 53


class EpilogueEmitter:
    """`hardware_math` replaces `Math` where the outputs are narrow enough to hide its error."""

    def __init__(self, problem: Problem, hardware_math: type[Math] = Math) -> None:
        self._problem = problem
        self._real = problem.real_type.mlir
        self._lanes: int | None = None
        if problem.real_type is F64:
            self._math, self._approximate_in = Math(_BITS_FOR_F64, F64), "f64"
        elif problem.widest_output_bits >= 32:
            self._math, self._approximate_in = Math(_BITS_FOR_F32, F32), "f64"
        else:
            self._math, self._approximate_in = hardware_math(_BITS_FOR_NARROW, F32), "f32"

    def __call__(self, accumulators: Sequence[Value], ds: Sequence[Value]) -> list[Value]:
        """Computes the unrounded results from the accumulators and the Ds as they are stored."""
        problem, self._lanes = self._problem, accumulators[0].lanes
        types = [problem.accumulator_type] * len(accumulators)
        types += [d.dtype for d in problem.signature.ds]
        inputs = [
            (widen(stored, dtype, self._real).splat(self._lanes), Kind.of(dtype))
            for stored, dtype in zip([*accumulators, *ds], types, strict=True)
        ]
        with without_contraction():  # or a result's bits would depend on the tile
            return problem.epilogue.evaluate(self, inputs)

    def _type(self, kind: Kind) -> str:
        return {Kind.BOOL: "i1", Kind.INTEGER: "i32", Kind.REAL: self._real}[kind]

    def constant(self, value: float, kind: Kind) -> Value:
        return constant(value, self._type(kind), self._lanes)

    def convert(self, value: Value, source: Kind, kind: Kind) -> Value:
        return value != 0 if kind is Kind.BOOL else value.to(self._type(kind))

    def cast(self, value: Value, dtype: DType) -> Value:
        return rounded(value, dtype, self._real)

    def where(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        return where(condition, if_true, if_false)

    def apply(self, op: Op, kind: Kind, operands: Sequence[Value]) -> Value:
        formula = op.real if kind is Kind.REAL else op.integer
        assert formula
        math, wide = self._math, self._approximate_in
        if op.cancels:
            math, wide = Math(_BITS_FOR_F64, self._problem.real_type), "f64"
        is_approximate = op.approximate and kind is Kind.REAL
        if is_approximate:
            operands = [x.to(wide) for x in operands]
        result: Value = formula(math, *operands)
        return result.to(self._real) if is_approximate else result
