"""A reduction's row of formulas, applied to a kernel's values.

A *state* sums up some of the terms, as a tuple of values. Each may be a scalar or a vector. All are
floats but the index of argmax or argmin, which is an i32 and lies in memory as a float's bits.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from epigemm.mlir.dsl.memory import BoundMatrix, Position
from epigemm.mlir.dsl.values import (
    Value,
    as_value,
    constant,
    lane_numbers,
    where,
    without_contraction,
)
from epigemm.mlir.numerics.elementary import Math
from epigemm.spec.epilogue.reductions import State, as_tree
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Extents, Matrix
from epigemm.spec.tiling.orientation import Orientation


class Reducing:
    """The reduction whose terms are `terms`."""

    def __init__(self, problem: Problem, terms: Matrix, math: type[Math] = Math) -> None:
        [reduction] = (x.reduction for x in problem.signature if x.binding == terms.binding)
        assert reduction
        real = problem.real_type
        self.letters, self._row, self._real = reduction.letters, reduction.reducer, real.mlir
        self._math, self.width = math(real.info.nmant + 1, real), len(self._row.identity)
        self._types = ["i32" if isinstance(x, int) else real.mlir for x in self._row.identity]
        self._bits, self._is_grouped = f"i{real.bits}", bool(problem.groups)
        self.gives_index = self._row.gives_index

    def identity(self, lanes: int | None) -> State:
        typed = zip(self._row.identity, self._types, strict=True)
        return tuple(constant(x, name, lanes) for x, name in typed)

    def index(self, extents: Extents, batch: Any, m: Any, n: Any) -> Value | None:
        """The index of the term at these coordinates of E, if the reduction has a use for it."""
        if not self.gives_index:
            return None
        index = constant(0)
        for axis, extent, at in ("b", 1, batch), ("m", extents.m, m), ("n", extents.n, n):
            if axis in self.letters and not (axis == "b" and self._is_grouped):
                index = index * as_value(extent) + as_value(at)
        return index

    def start(self, term: Value, index: Value | None = None) -> State:
        state = self._row.start(term, index)
        return tuple(x.splat(term.lanes) if isinstance(x, Value) else term.like(x) for x in state)

    def of_zeros(self, count: Value, first_index: Value | None) -> State:
        """The state of `count` zeros, which is a float. There may be none."""
        state = self._row.of_zeros(self.start(count.like(0), first_index), count)
        return self.masked(state, count > 0)

    def masked(self, state: State, is_real: Value) -> State:
        """Where `is_real` is false, the state becomes that of no terms."""
        return tuple(where(is_real, x, y) for x, y in zip(state, self._row.identity, strict=True))

    def gather(self, states: Sequence[State]) -> State:
        """As `tree`, for states that have one term each, or none.

        For logsumexp it finds their maximum first, which leaves a subtraction, an exponential and
        an addition for each.
        """
        if not self._row.gather or len(states) == 1:
            return self.tree(states)
        with without_contraction():
            return self._row.gather(self._math, [state[0] for state in states])

    def combine(self, x: State, y: State) -> State:
        with without_contraction():  # or the bits would depend on the code around it
            return self._row.combine(self._math, x, y)

    def tree(self, states: Sequence[State]) -> State:
        total: State = as_tree(self.combine, states)
        return total

    def across_lanes(self, state: State) -> State:
        """Combines the lanes of a vector."""
        return self.tree(list(zip(*(x.elements() for x in state), strict=True)))

    def across_threads(
        self, states: Sequence[State], lane: Value, bits: Sequence[int],
        from_lane: Callable[[Value, Value], Value],
    ) -> State:  # fmt: skip
        """Combines each state with those of the lanes of a wave whose numbers differ in `bits`.

        While there are several states, two lanes each go on with half of them, which halves the
        exchanges. The lane that has the bit takes the later half, so a lane ends with one total.
        """
        for bit in bits:
            pairs: Iterable[tuple[State, State]] = zip(states, states, strict=True)
            if half := len(states) // 2:
                pairs = map(partial(_kept_and_sent, lane & bit != 0), states[:half], states[half:])
            states = [
                self.combine(kept, tuple(from_lane(x, lane ^ bit) for x in sent))
                for kept, sent in pairs
            ]
        return states[0]

    def finish(self, state: State) -> Value:
        result: Value = self._row.finish(self._math, state)
        return result

    def as_stored(self, state: State) -> State:
        return tuple(x if x.is_real else x.to(self._bits).bitcast(self._real) for x in state)

    def from_stored(self, stored: State) -> State:
        typed = zip(stored, self._types, strict=True)
        return tuple(x if x.type == name else x.bitcast(self._bits).to(name) for x, name in typed)

    def places(self, states: BoundMatrix, at: Position) -> list[Position]:
        """Where each value of the state at `at` is stored. Each has its own part of the batch."""
        batch, row, column = 0 if self._is_grouped else at[0], *at[1:]
        if self._is_grouped and "m" in self.letters:  # see `intermediates.terms`
            row, column = (
                x + at[0] if y == "m" else x
                for x, y in zip(at[1:], states.matrix.axes, strict=True)
            )
        step = states.matrix.shape[0] // self.width if self.width > 1 else 0
        return [(batch + value * step, row, column) for value in range(self.width)]

    def load(self, states: BoundMatrix, at: Position, **vector: Any) -> State:
        return self.from_stored(tuple(states.load(*x, **vector) for x in self.places(states, at)))

    def store(
        self, states: BoundMatrix, at: Position, state: State, mask: Value | None = None
    ) -> None:
        for value, place in zip(self.as_stored(state), self.places(states, at), strict=True):
            states.store(value, *place, mask=mask)

    def start_run(
        self, extents: Extents, terms: Value, at: Position,
        orientation: Orientation = Orientation(),  # noqa: B008 (it is frozen)
    ) -> State:  # fmt: skip
        """The states of terms that lie along a row from `at` on, one in each lane."""
        batch, row, column = at
        if terms.lanes and self.gives_index:
            column = as_value(column) + lane_numbers(terms.lanes)
        return self.start(terms, self.index(extents, batch, *orientation.pair(row, column)))


def _kept_and_sent(keeps_second: Value, first: State, second: State) -> tuple[State, State]:
    pairs = list(zip(first, second, strict=True))
    kept = tuple(where(keeps_second, y, x) for x, y in pairs)
    return kept, tuple(where(keeps_second, x, y) for x, y in pairs)


class RunningStates:
    """The states of several reductions, one after another in a list that a loop can carry."""

    def __init__(self, reductions: Mapping[int, Reducing], lanes: int | None) -> None:
        self.reductions, self.carry = reductions, list[Value]()
        self._parts: dict[int, slice] = {}  # by the binding of the reduction's output
        for binding, reducing in reductions.items():
            self._parts[binding] = slice(len(self.carry), len(self.carry) + reducing.width)
            self.carry += reducing.identity(lanes)

    def __getitem__(self, binding: int) -> State:
        return tuple(self.carry[self._parts[binding]])

    def take(self, binding: int) -> State:
        """Returns a state, and starts it anew."""
        state = self[binding]
        self.carry[self._parts[binding]] = self.reductions[binding].identity(state[0].lanes)
        return state

    def add(self, binding: int, state: State, mask: Value | None) -> None:
        reducing = self.reductions[binding]
        state = state if mask is None else reducing.masked(state, mask)
        self.carry[self._parts[binding]] = reducing.combine(self[binding], state)
