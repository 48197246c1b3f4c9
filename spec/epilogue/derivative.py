"""Differentiates an epilogue in reverse mode. Each gradient is itself a traced epilogue."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from epigemm.spec.dtypes import DType
from epigemm.spec.epilogue import tracer
from epigemm.spec.epilogue.graph import Epilogue, Kind
from epigemm.spec.epilogue.op_table import Op
from epigemm.spec.epilogue.tracer import Traced, lift


def gradients(
    graph: Epilogue, inputs: Sequence[tuple[Traced, Kind]], seeds: Sequence[Traced | None]
) -> list[Traced | None]:
    """The gradient of each accumulator and D, given that of each result. None stands for zero."""
    tape = _Tape()
    results = graph.evaluate(tape, inputs)
    totals: dict[int, Traced] = {}  # by the identity of a value, which the tape keeps alive

    def add(values: Sequence[Traced], terms: Sequence[Any]) -> None:
        for value, term in zip(values, terms, strict=True):
            if term is not None:
                earlier = totals.get(id(value))
                totals[id(value)] = lift(term) if earlier is None else earlier + term

    add(results, seeds)
    for result, operands, pull_back in reversed(tape.steps):
        if (gradient := totals.get(id(result))) is not None:
            add(operands, pull_back(gradient))
    return [totals.get(id(value)) if kind is Kind.REAL else None for value, kind in inputs]


class _Tape:
    """Traces the epilogue again, and notes how each step hands a gradient to its operands."""

    def __init__(self) -> None:
        self.steps: list[tuple[Traced, Sequence[Traced], Callable[[Traced], Sequence[Any]]]] = []

    def constant(self, value: float, kind: Kind) -> Traced:
        return lift(value)

    def convert(self, value: Traced, source: Kind, kind: Kind) -> Traced:
        if kind is Kind.BOOL:
            return value != 0
        if kind is Kind.REAL and source is Kind.INTEGER and value.op == "constant":
            return lift(float(value.literal))
        return value * (1.0 if kind is Kind.REAL else 1)

    def cast(self, value: Traced, dtype: DType) -> Traced:
        result = tracer.cast(value, dtype)
        if not dtype.is_integer:
            self.steps.append((result, [value], lambda g: [g]))
        return result

    def where(self, condition: Traced, if_true: Traced, if_false: Traced) -> Traced:
        def pull_back(g: Traced) -> list[Traced]:
            return [tracer.where(condition, g, 0.0), tracer.where(condition, 0.0, g)]

        result = tracer.where(condition, if_true, if_false)
        self.steps.append((result, [if_true, if_false], pull_back))
        return result

    def apply(self, op: Op, kind: Kind, operands: Sequence[Traced]) -> Traced:
        result = Traced(op.name, tuple(operands))
        if kind is Kind.REAL and op.derivative:
            self.steps.append((result, operands, partial(_pull_back, op, result, operands)))
        return result


def _pull_back(op: Op, result: Traced, operands: Sequence[Traced], g: Traced) -> Sequence[Any]:
    assert op.derivative
    # As numbers, constants fold: the derivative of x ** 3 has x ** 2 and no test of its exponent.
    values = [np.float64(x.literal) if x.op == "constant" else x for x in operands]
    with np.errstate(all="ignore"):
        terms = op.derivative(_Rows(), g, result, *values)
    return terms if isinstance(terms, tuple) else [terms]


class _Rows:
    """The `m` that a row's derivative is given. It offers each row as a traced function."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(tracer.apply, name)

    def where(self, condition: Any, if_true: Any, if_false: Any) -> Any:
        if isinstance(condition, Traced):
            return tracer.where(condition, if_true, if_false)
        return if_true if condition else if_false
