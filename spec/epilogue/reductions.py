"""Reductions of an epilogue's value: one row for each, and the axes that they may run over."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epigemm.spec.errors import UsageError, UsageTypeError, brief

State = tuple[Any, ...]


@dataclass(frozen=True)
class Reducer:
    """A row of `REDUCERS`: a reduction that lanes, tiles and kernels can each do a part of.

    A partial result is a state, which is a tuple of floats. `start` makes one from a term,
    `combine` merges two, and `finish` gives the result. As in the op table, each formula takes `m`,
    which has the kernel's mathematical functions.
    """

    identity: State  # the state of no terms
    combine: Callable[[Any, State, State], State]
    reference: Callable[..., Any]  # takes an array, `axis` and `keepdims`
    roundings: int  # how many units in the last place it may cost each term
    selects_a_term: bool = False  # its result is one of its terms, so errors do not add up
    start: Callable[[Any, Any], State] = lambda m, term: (term,)
    finish: Callable[[Any, State], Any] = lambda m, state: state[0]


REDUCERS = {
    # The kernels add in short chains, so a term passes through few roundings.
    "sum": Reducer((0.0,), lambda m, x, y: (x[0] + y[0],), np.sum, roundings=128),
    "max": Reducer(
        (-math.inf,),
        lambda m, x, y: (m.maximum(x[0], y[0]),),
        lambda x, axis=None, keepdims=False: np.max(x, axis, keepdims=keepdims, initial=-math.inf),
        roundings=1,
        selects_a_term=True,
    ),
}

_LETTERS = ("n", "m", "mn", "bm", "bmn")  # b is the batch, however many axes it has


class Reduction(NamedTuple):
    """One use of a reduction in an epilogue: its row's name, and the axes that it runs over.

    `axis` is as NumPy takes it until the result's rank is known. `over` then turns it into letters
    such as "mn", which is the form that a Problem holds.
    """

    op: str
    axis: tuple[int, ...] | str | None

    @staticmethod
    def of(op: str, axis: Any) -> "Reduction":
        if axis is None or (isinstance(axis, str) and axis in _LETTERS):
            return Reduction(op, axis)
        try:
            given = axis if isinstance(axis, tuple | list) else [axis]
            return Reduction(op, tuple([operator.index(number) for number in given]))
        except TypeError:
            raise UsageTypeError(
                f"the axis of {op} is {brief(axis)}; give a number, a tuple of them, or None"
            ) from None

    def over(self, axes: str) -> "Reduction":
        """Turns `axis` into letters, for a result whose axes are `axes`, such as "bbmn"."""
        if isinstance(self.axis, str):
            chosen = self.axis
        elif self.axis is None:
            chosen = "bmn"
        else:
            numbers = {
                number % len(axes) for number in self.axis if -len(axes) <= number < len(axes)
            }
            chosen = "".join(axes[number] for number in numbers)
            if len(numbers) != len(self.axis) or chosen.count("b") not in (0, axes.count("b")):
                raise self._refusal(axes)
        letters = "".join(x for x in "mn" if x in chosen or x not in axes)
        letters = "b" * ("b" in chosen if "b" in axes else "m" in letters) + letters
        if letters not in _LETTERS:
            raise self._refusal(axes)
        return self._replace(axis=letters)

    def _refusal(self, axes: str) -> UsageError:
        return UsageError(
            f"{self.spelled('x')} cannot be taken of a result with {len(axes)} axes; it may run "
            "over M, N, both, the batch and M, or everything"
        )

    @property
    def reducer(self) -> Reducer:
        return REDUCERS[self.op]

    @property
    def letters(self) -> str:
        assert isinstance(self.axis, str)
        return self.axis

    def spelled(self, operand: str) -> str:
        axis = self.axis[0] if isinstance(self.axis, tuple) and len(self.axis) == 1 else self.axis
        return f"{self.op}({operand}{'' if axis is None else f', axis={axis!r}'})"

    def axis_numbers(self, axes: str) -> tuple[int, ...]:
        """Its `axis` as NumPy takes it, for an array whose axes are `axes`."""
        return tuple(i for i, axis in enumerate(axes) if axis in self.over(axes).letters)

    def apply(self, terms: NDArray[Any], axes: str, keepdims: bool = False) -> NDArray[Any]:
        """Reduces `terms` in NumPy, as the reference does."""
        numbers = self.axis_numbers(axes)
        with np.errstate(all="ignore"):
            return np.asarray(self.reducer.reference(terms, axis=numbers, keepdims=keepdims))
