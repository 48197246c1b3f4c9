"""Reductions of an epilogue's value: one row for each, and the axes that they may run over."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epigemm.spec.dtypes import F32, F64, I32, DType
from epigemm.spec.errors import UsageError, UsageTypeError, brief

State = tuple[Any, ...]


@dataclass(frozen=True)
class Reducer:
    """A row of `REDUCERS`: a reduction that lanes, tiles and kernels can each do a part of.

    A partial result is a state, which is a tuple of numbers. `start` makes one from a term and its
    index, `combine` merges two, and `finish` gives the result. As in the op table, each formula
    takes `m`, which has the kernel's mathematical functions.
    """

    identity: State  # the state of no terms; an int in it stands for an i32
    combine: Callable[[Any, State, State], State]
    reference: Callable[..., Any]  # takes an array, `axis` and `keepdims`
    roundings: int = 0  # how many units in the last place it may cost each term
    roundings_of_one: int = 0  # and how many of 1.0, however small the term is
    selects_a_term: bool = False  # its result is one of its terms, so errors do not add up
    direction: int = 0  # 1 if it gives the index of the greatest term, and -1 of the least
    start: Callable[[Any, Any], State] = lambda term, index: (term,)
    finish: Callable[[Any, State], Any] = lambda m, state: state[0]
    # The state of several terms, if that is cheaper than combining theirs. A term that equals
    # `identity[0]` must add nothing to it.
    gather: Callable[[Any, Sequence[Any]], State] | None = None
    # The state of so many zeros, given that of the first.
    of_zeros: Callable[[State, Any], State] = lambda first, count: first

    @property
    def gives_index(self) -> bool:
        return bool(self.direction)

    @property
    def is_exact(self) -> bool:
        """Whether every order of combining gives the same result."""
        return self.selects_a_term or self.gives_index


def as_tree(combine: Callable[[Any, Any], Any], items: Sequence[Any]) -> Any:
    """Combines the items as a balanced tree, which keeps rounding errors small."""
    if len(items) == 1:
        return items[0]
    half = len(items) // 2
    return combine(as_tree(combine, items[:half]), as_tree(combine, items[half:]))


def _extreme(name: str, of_none: float) -> Reducer:
    return Reducer(
        (of_none,),
        lambda m, x, y: (getattr(m, name)(x[0], y[0]),),
        partial(getattr(np, name).reduce, initial=of_none),
        roundings=1,
        selects_a_term=True,
    )


def _index_of_extreme(direction: int) -> Reducer:
    """A state is a term and its index. As in NumPy, NaN wins, and then the first of equals."""
    beats, pick = (operator.gt, np.argmax) if direction > 0 else (operator.lt, np.argmin)

    def combine(m: Any, first: State, second: State) -> State:
        (x, i), (y, j) = first, second
        is_earlier = i < j
        wins = beats(x, y) | ((x == y) & is_earlier) | ((x != x) & ((y == y) | is_earlier))
        return m.where(wins, x, y), m.where(wins, i, j)

    def reference(x: NDArray[Any], axis: Any = None, keepdims: bool = False) -> Any:
        """Several axes count as one, in row-major order."""
        axes = np.arange(x.ndim) if axis is None else np.atleast_1d(axis).astype(int)
        last = np.moveaxis(x, axes, range(-len(axes), 0))
        kept = last.shape[: x.ndim - len(axes)]
        found = pick(last.reshape(*kept, math.prod(last.shape[len(kept) :])), -1)
        return np.expand_dims(found, tuple(axes)) if keepdims else found

    return Reducer(
        (-direction * math.inf, int(I32.info.max)),
        combine,
        reference,
        direction=direction,
        start=lambda term, index: (term, index),
        finish=lambda m, state: state[1],
    )


# A state of logsumexp is the greatest term, and the sum of `exp(term - greatest)`.


def _combine_exponentials(m: Any, first: State, second: State) -> State:
    (x, x_sum), (y, y_sum) = first, second
    scale = m.exp(m.where(x == y, 0.0, -abs(x - y)))  # equal infinities would give NaN
    return m.maximum(x, y), m.where(x > y, x_sum, y_sum) + m.where(x > y, y_sum, x_sum) * scale


def _gather_exponentials(m: Any, terms: Sequence[Any]) -> State:
    greatest = as_tree(m.maximum, terms)
    shift = m.where(abs(greatest) < math.inf, greatest, 0.0)
    return greatest, as_tree(operator.add, [m.exp(term - shift) for term in terms])


def _logsumexp(x: NDArray[Any], axis: Any = None, keepdims: bool = False) -> Any:
    greatest = np.max(x, axis, keepdims=True, initial=-math.inf)
    shift = np.where(np.isfinite(greatest), greatest, 0)
    with np.errstate(all="ignore"):
        result = shift + np.log(np.sum(np.exp(x - shift), axis, keepdims=True))
    return result if keepdims else np.squeeze(result, axis)[()]


REDUCERS = {
    # The kernels add in short chains, so a term passes through few roundings.
    "sum": Reducer((0.0,), lambda m, x, y: (x[0] + y[0],), np.sum, roundings=128),
    "max": _extreme("maximum", -math.inf),
    "min": _extreme("minimum", math.inf),
    "argmax": _index_of_extreme(1),
    "argmin": _index_of_extreme(-1),
    "logsumexp": Reducer(
        (-math.inf, 0.0),
        _combine_exponentials,
        _logsumexp,
        roundings=2,
        roundings_of_one=640,  # a CPU tile adds up to 1024 rows one after another
        start=lambda term, index: (term, 1.0),
        finish=lambda m, state: state[0] + m.log(state[1]),
        gather=_gather_exponentials,
        of_zeros=lambda first, count: (first[0], count),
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
        count = len(axes if self.axis is None else self.axis)
        if self.reducer.gives_index and not isinstance(self.axis, str) and count != 1:
            raise UsageError(
                f"{self.spelled('x')} runs over {count} axes, but an index is along one; give "
                "axis=-1 for each row's, or axis=-2 for each column's"
            )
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
    def output_types(self) -> tuple[DType, ...]:
        """The types that its output may have. The first is the default."""
        return (I32,) if self.reducer.gives_index else (F32, F64)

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
