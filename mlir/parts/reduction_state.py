"""A reduction's row of formulas, applied to a kernel's values.

A *state* sums up some of the terms, as a tuple of values. Each may be a scalar or a vector.
"""

from collections.abc import Sequence
from typing import Any

from epigemm.mlir.dsl.memory import BoundMatrix, Position
from epigemm.mlir.dsl.values import Value, constant, where
from epigemm.mlir.numerics.elementary import Math
from epigemm.spec.epilogue.reductions import State
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Matrix


class Reducing:
    """The reduction whose terms are `terms`."""

    def __init__(self, problem: Problem, terms: Matrix, math: type[Math] = Math) -> None:
        [reduction] = (x.reduction for x in problem.signature if x.binding == terms.binding)
        assert reduction
        real = problem.real_type
        self.letters, self._row, self._real = reduction.letters, reduction.reducer, real.mlir
        self._math, self.width = math(real.info.nmant + 1, real), len(self._row.identity)

    def identity(self, lanes: int | None) -> State:
        return tuple(constant(x, self._real, lanes) for x in self._row.identity)

    def start(self, term: Value) -> State:
        return self._row.start(self._math, term)

    def masked(self, state: State, is_real: Value) -> State:
        """Where `is_real` is false, the state becomes that of no terms."""
        return tuple(where(is_real, x, y) for x, y in zip(state, self._row.identity, strict=True))

    def combine(self, x: State, y: State) -> State:
        return self._row.combine(self._math, x, y)

    def tree(self, states: Sequence[State]) -> State:
        """Combines the states as a balanced tree, which keeps rounding errors small."""
        if len(states) == 1:
            return states[0]
        half = len(states) // 2
        return self.combine(self.tree(states[:half]), self.tree(states[half:]))

    def finish(self, state: State) -> Value:
        result: Value = self._row.finish(self._math, state)
        return result

    def places(self, states: BoundMatrix, at: Position) -> list[Position]:
        """Where each value of the state at `at` is stored. Each has its own part of the batch."""
        batch, row, column = at
        step = states.matrix.shape[0] // self.width if self.width > 1 else 0
        return [(batch + value * step, row, column) for value in range(self.width)]

    def load(self, states: BoundMatrix, at: Position, **vector: Any) -> State:
        return tuple(states.load(*place, **vector) for place in self.places(states, at))

    def store(
        self, states: BoundMatrix, at: Position, state: State, mask: Value | None = None
    ) -> None:
        for value, place in zip(state, self.places(states, at), strict=True):
            states.store(value, *place, mask=mask)
