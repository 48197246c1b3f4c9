"""The kernels that finish a reduction, in a fixed order and without atomics.

The product's kernel writes the values to be reduced to the workspace. The pipelines that we
schedule first reduce each block of them in registers. Then up to three small kernels, the *folds*,
reduce what is left.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.memory import BoundMatrix
from epigemm.mlir.dsl.values import Value, lane_numbers, minimum
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.module.plan import Plan
from epigemm.mlir.numerics.conversions import narrow
from epigemm.mlir.parts.elementwise import Run, over_matrix
from epigemm.mlir.parts.reduction_state import Reducing
from epigemm.spec.epilogue.reductions import State
from epigemm.spec.limits import ceil_div
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Extents, Matrix, Parameter
from epigemm.spec.sizes import nearest
from epigemm.spec.targets.hardware import Target
from epigemm.spec.tiling.intermediates import terms
from epigemm.spec.workspace import Region

_TERMS_PER_THREAD, _LOADS_IN_FLIGHT = 128, 16
_MOST_FOLDS = 3
_PLANNED_SIZE = 2**14  # for an open M or N. With more, the first fold's threads each take more.
_ALIGNMENT = 16


def with_reductions(plan: Plan, problem: Problem, target: Target) -> Plan:
    dispatches, regions = list(plan.dispatches), list(plan.regions)
    for output in problem.signature.outputs:
        if not output.reduction:
            continue
        lines = _Lines(problem, output, plan.reduced_blocks.get(output.binding))
        regions.append(lines.region(None))
        before = None
        for spread in lines.spreads():
            name = f"{output.reduction.op}{output.binding}_to_{spread}"
            fold = _Fold(lines, before, before := spread)
            dispatches.append(over_matrix(name, target, fold.shape, fold.run))
            regions += [lines.region(spread)] * (spread > 1)
    return replace(plan, dispatches=dispatches, regions=regions)


class _Lines:
    """A reduction's terms seen as lines, each of which is folded until the results are left.

    A reduction over N has a line for each row, with one result. One over M has a line for each
    batch index, with N results. A line's *spread* is how many states it still has for each result.
    """

    def __init__(self, problem: Problem, output: Parameter, block: tuple[int, int] | None) -> None:
        self.problem, self.output, self.block = problem, output, block
        self.reducing = Reducing(problem, self._terms(problem.largest))

    def _terms(self, extents: Extents) -> Matrix:
        return terms(self.problem, self.output, extents, self.block)

    def count(self, extents: Extents) -> Any:
        letters = self.reducing.letters
        return 1 if "b" in letters else extents.batch * (1 if "m" in letters else extents.m)

    def length(self, extents: Extents, spread: int | None) -> Any:
        """The length of a line at this spread, or with None of the terms themselves."""
        letters, (_, rows, columns) = self.reducing.letters, self._terms(extents).shape
        if spread:
            return spread * (1 if "n" in letters else extents.n)
        length = columns * (rows if "m" in letters else 1)
        return length * extents.batch if "b" in letters else length

    def spreads(self) -> list[int]:
        """The spread after each fold. They all shorten a line by the same factor."""
        ranges = self.problem.ranges
        planned = self.problem.typical.with_values(
            {name: max(nearest(ranges[name], _PLANNED_SIZE), 1) for name in "mn"}
        )
        count = max(self.length(planned, None) // self.length(planned, 1), 1)
        folds = min(max(math.ceil(math.log(count, _TERMS_PER_THREAD) - 1e-9), 1), _MOST_FOLDS)
        factor = math.ceil(count ** (1 / folds))
        return [factor**left for left in reversed(range(folds))]

    def region(self, spread: int | None) -> Region:
        """Holds the lines at this spread."""

        def size(extents: Extents) -> Any:
            lines = self._matrix(extents, spread)
            return lines.dtype.bytes_for(math.prod(lines.shape))

        return Region(str(self._matrix(self.problem.largest, spread).region), size, _ALIGNMENT)

    def bind(self, frame: Frame, spread: int | None) -> BoundMatrix:
        return replace(frame.bind(self._matrix(frame.extents, spread)), alignment=1)

    def _matrix(self, extents: Extents, spread: int | None) -> Matrix:
        """At a spread of 1 the lines are the output itself."""
        matrix, values = self._terms(extents), self.reducing.width
        if spread is None:
            values = values if self.block else 1
        elif spread == 1:
            matrix, values = matrix._replace(dtype=self.output.dtype, region=None), 1
        else:
            matrix = matrix._replace(region=f"{self.output.name}_folded_to_{spread}")
        count, length = self.count(extents), self.length(extents, spread)
        strides = (count * length if values > 1 else 0, length, 1)
        return matrix._replace(shape=(values, count, length), strides=strides)


@dataclass(frozen=True)
class _Fold:
    """Element q of a new line combines the old one's elements q, q + width, q + 2 width, ..."""

    lines: _Lines
    before: int | None  # the spread of the old lines, unless they are the terms themselves
    after: int

    def shape(self, extents: Extents) -> tuple[Any, Any, Any]:
        return 1, self.lines.count(extents), self.lines.length(extents, self.after)

    def run(self, frame: Frame, run: Run) -> None:
        reducing, source = self.lines.reducing, self.lines.bind(frame, self.before)
        length, width = source.matrix.shape[2], self.lines.length(frame.extents, self.after)
        _, line, first = run.position
        holds_states = bool(self.before or self.lines.block)
        total = list(reducing.identity(run.lanes))

        def state(at: Value) -> State:
            is_there = (at + lane_numbers(run.lanes, "i64") if run.lanes else at) < length
            place, mask = (0, line, minimum(at, length - 1)), is_there if run.lanes else None
            if holds_states:
                found = reducing.load(source, place, lanes=run.lanes, mask=mask)
            else:
                found = reducing.start(source.load(*place, lanes=run.lanes, mask=mask))
            return reducing.masked(found, is_there)

        at_once = _LOADS_IN_FLIGHT
        if isinstance(length, int) and isinstance(width, int):
            at_once = min(at_once, ceil_div(length, width))
        for start in loop(first, length, at_once * width, carry=total):
            states = [state(start + step * width) for step in range(at_once)]
            total[:] = reducing.combine(tuple(total), reducing.tree(states))
        destination = self.lines.bind(frame, self.after)
        if self.after > 1:
            reducing.store(destination, run.position, tuple(total), run.mask)
        else:
            result = narrow(reducing.finish(tuple(total)), destination.matrix.dtype)
            destination.store(result, *run.position, mask=run.mask)
