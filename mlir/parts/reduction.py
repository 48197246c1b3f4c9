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
from epigemm.mlir.dsl.values import Index, Value, ceil_div, lane_numbers, minimum
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.module.plan import Plan
from epigemm.mlir.numerics.conversions import narrow
from epigemm.mlir.parts.elementwise import Run, over_matrix
from epigemm.mlir.parts.reduction_state import Reducing
from epigemm.spec.epilogue.reductions import State
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Extents, Matrix, Parameter
from epigemm.spec.targets.hardware import Target
from epigemm.spec.tiling.intermediates import terms
from epigemm.spec.workspace import Region

_TERMS_PER_THREAD, _LOADS_IN_FLIGHT = 128, 16
_MOST_FOLDS = 3
_PLANNED_ROWS = 2**14  # for a run-time M. With more, the first fold's threads each take more.
_ALIGNMENT = 16


def with_reductions(plan: Plan, problem: Problem, target: Target) -> Plan:
    dispatches, regions = list(plan.dispatches), list(plan.regions)
    for output in problem.signature.outputs:
        if not output.reduction:
            continue
        lines = _Lines(problem, output, plan.reduced_blocks.get(output.binding))
        regions.append(lines.terms_region())
        length = None
        for width in lines.widths():
            name = f"{output.reduction.op}{output.binding}_to_{width}"
            fold = _Fold(lines, length, width)
            dispatches.append(over_matrix(name, target, 1, lines.count, width, fold.run))
            if width > lines.kept:
                regions.append(lines.region(length := width))
    return replace(plan, dispatches=dispatches, regions=regions)


class _Lines:
    """A reduction's terms seen as lines, each of which is folded until `kept` numbers are left.

    A reduction over N has a line for each row. One over M has a line for each batch index, which
    keeps N numbers.
    """

    def __init__(self, problem: Problem, output: Parameter, block: tuple[int, int] | None) -> None:
        self.problem, self.output, self.block = problem, output, block
        self.reducing = Reducing(problem, self._terms(problem.largest))
        self.kept = 1 if "n" in self.reducing.letters else problem.n

    def _terms(self, extents: Extents) -> Matrix:
        return terms(self.problem, self.output, extents, self.block)

    def count(self, extents: Extents) -> Any:
        letters = self.reducing.letters
        return 1 if "b" in letters else self.output.batch * (1 if "m" in letters else extents.m)

    def length(self, extents: Extents) -> Any:
        letters, (_, rows, columns) = self.reducing.letters, self._terms(extents).shape
        length = columns * (rows if "m" in letters else 1)
        return length * self.output.batch if "b" in letters else length

    def widths(self) -> list[int]:
        """The length of a line after each fold. They all shorten it by the same factor."""
        rows = self.problem.m_range
        count = self.length(Extents(max(rows[0], min(rows[-1], _PLANNED_ROWS), 1))) // self.kept
        folds = min(max(math.ceil(math.log(count, _TERMS_PER_THREAD) - 1e-9), 1), _MOST_FOLDS)
        factor = math.ceil(count ** (1 / folds))
        return [self.kept * factor**left for left in reversed(range(folds))]

    def terms_region(self) -> Region:
        largest, height = self._terms(self.problem.largest), self.block[0] if self.block else 1
        row_bytes = largest.dtype.bytes_for(largest.shape[0] * largest.shape[2])
        return Region(str(largest.region), lambda x: (x.m // height + 1) * row_bytes, _ALIGNMENT)

    def region(self, length: int) -> Region:
        """Holds the lines after the fold that leaves them this long."""
        line_bytes = self.problem.real_type.bytes_for(self.reducing.width * length)
        name = f"{self.output.name}_folded_to_{length}"
        return Region(name, lambda extents: self.count(extents) * line_bytes, _ALIGNMENT)

    def bind(self, frame: Frame, length: int | None) -> BoundMatrix:
        """The lines at this length: the terms if it is None, and the output if it is `kept`."""
        matrix, values = self._terms(frame.extents), self.reducing.width
        if length is None:
            values = values if self.block else 1
        elif length == self.kept:
            matrix, values = matrix._replace(dtype=self.output.dtype, region=None), 1
        else:
            matrix = matrix._replace(region=self.region(length).name)
        count, size = self.count(frame.extents), length or self.length(frame.extents)
        strides = (count * size if values > 1 else 0, size, 1)
        lines = matrix._replace(shape=(values, count, size), strides=strides)
        return replace(frame.bind(lines), alignment=1)


@dataclass(frozen=True)
class _Fold:
    """Element q of a new line combines the old one's elements q, q + width, q + 2 width, ..."""

    lines: _Lines
    length: int | None  # of the old lines, unless they are the terms themselves
    width: int

    def run(self, frame: Frame, run: Run) -> None:
        reducing, source = self.lines.reducing, self.lines.bind(frame, self.length)
        length: Index = source.matrix.shape[2]
        _, line, first = run.position
        holds_states = bool(self.length or self.lines.block)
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
        if isinstance(length, int):
            at_once = min(at_once, ceil_div(length, self.width))
        for start in loop(first, length, at_once * self.width, carry=total):
            states = [state(start + step * self.width) for step in range(at_once)]
            total[:] = reducing.combine(tuple(total), reducing.tree(states))
        destination = self.lines.bind(frame, self.width)
        if self.width > self.lines.kept:
            reducing.store(destination, run.position, tuple(total), run.mask)
        else:
            result = narrow(reducing.finish(tuple(total)), destination.matrix.dtype)
            destination.store(result, *run.position, mask=run.mask)
