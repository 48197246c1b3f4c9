"""Turns each row that has an open size into a sweep: one fixed case for each value of that size."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from epigemm._cases import Case
from epigemm.spec.errors import UsageError
from epigemm.spec.problem import Problem
from epigemm.spec.sizes import nearest, spelled

# M is a server's batch of tokens. K is a weight gradient's, so most of its values are ragged.
USUAL_VALUES = {
    "m": (1, 3, 5, 8, 24, 64, 100, 160, 256, 384, 640, 1000, 1536, 2500, 8192),
    "n": (768, 1000, 4096, 14336),
    "k": (777, 1500, 2900, 3000, 4096, 8192),
}


@dataclass(frozen=True)
class Point(Case):
    """A case with fixed sizes. One that is part of a sweep also knows its place in it."""

    sweep: str = ""  # the name of its row
    line: str = ""  # the row's sizes, as *x4096x1024
    value: str = ""  # what the open sizes are in this case


def with_widths(rows: Sequence[Case], widths: Sequence[Sequence[int]]) -> list[Case]:
    """Repeats each kind of row for each width. A width replaces the row's two fixed sizes."""
    changed = []
    for row in rows:
        fixed = [axis for axis in "mnk" if axis not in row.problem.open_ranges]
        if len(fixed) != 2:
            raise UsageError(f"-widths needs rows with one of M, N and K open, not {row.problem}")
        for width in widths:
            sizes = dict(zip(fixed, width, strict=True))
            changed.append(replace(row, problem=replace(row.problem, **sizes)))  # type: ignore[arg-type]
    return list(dict.fromkeys(changed))


def points(rows: Sequence[Case], values: Mapping[str, Sequence[int]]) -> list[Point]:
    """The cases to time. `values` has those that were asked for, for any of M, N and K."""
    for axis, given in values.items():
        ranges = [x.problem.open_ranges[axis] for x in rows if axis in x.problem.open_ranges]
        if not ranges:
            raise UsageError(f"-{axis} lists values for an open {axis.upper()}, but no row has one")
        for value in given:
            if not any(value in allowed for allowed in ranges):
                raise UsageError(f"-{axis} has {value}, which is outside {spelled(ranges[0])}")
    return [point for row in rows for point in _points(row, values)]


def _points(row: Case, values: Mapping[str, Sequence[int]]) -> Iterator[Point]:
    problem = row.problem
    swept = [axis for axis in "mnk" if axis in problem.open_ranges]
    if not swept:
        yield Point(problem.fixed(problem.typical), row.config, row.name or _shape(problem))
        return

    def values_for(axis: str) -> Sequence[int]:
        allowed = problem.ranges[axis]
        if axis in values:
            return [value for value in values[axis] if value in allowed]
        return [nearest(allowed, value) for value in USUAL_VALUES[axis]]

    for sizes in dict.fromkeys(itertools.product(*map(values_for, swept))):
        call = problem.packed(batch=problem.typical.batch, **dict(zip(swept, sizes, strict=True)))
        fixed, value = problem.fixed(call), "x".join(map(str, sizes))
        name = f"{row.name} {_shape(fixed)}".strip()
        yield Point(fixed, row.config, name, row.name or "sweep", _shape(problem), value)


def _shape(problem: Problem) -> str:
    return str(problem).split()[1]
