"""Sums and maxima of the result, in a fixed order and without atomics.

The product's kernels leave a reduction's terms in the workspace. Those that we schedule first
reduce each block of them in registers. Then up to three small kernels fold what is left.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.memory import BoundMatrix
from epigemm.mlir.dsl.values import Index, Value, constant, lane_numbers, maximum, minimum, where
from epigemm.mlir.module.plan import Dispatch, Frame, Plan, StandIn
from epigemm.mlir.numerics.conversions import narrow
from epigemm.mlir.parts.elementwise import Run, over_matrix
from epigemm.spec.config import Config
from epigemm.spec.epilogue.reductions import IDENTITIES, Reduction
from epigemm.spec.limits import ceil_div
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Matrix, Role
from epigemm.spec.targets.hardware import Target
from epigemm.spec.workspace import Workspace

Combine = Callable[[Value, Value], Value]
COMBINE: dict[str, Combine] = {"sum": lambda x, y: x + y, "max": maximum}

_TERMS_PER_THREAD, _LOADS_IN_FLIGHT = 128, 16
_MOST_FOLDS = 3
_PLANNED_ROWS = 2**14  # for a run-time M. With more, the first fold's threads each take more.
_ALIGNMENT = 16


def folded(values: Sequence[Value], combine: Combine) -> Value:
    """As a balanced tree."""
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return combine(folded(values[:half], combine), folded(values[half:], combine))


def may_start_early(problem: Problem, config: Config) -> bool:
    """Whether a kernel may reduce its own tile. The order then follows the tile, and so M."""
    return not (config.batch_invariant or problem.groups)


def with_reductions(plan: Plan, problem: Problem, target: Target) -> Plan:
    if not problem.reductions:
        return plan
    used, terms, folds = plan.workspace.padded(_ALIGNMENT), {}, []
    for index, reduction in problem.reductions.items():
        lines = _Lines(problem, reduction, plan.reduced_blocks.get(index, (1, 1)))
        terms[index] = StandIn(lines.block, source := used)
        used += lines.terms_bytes.padded(_ALIGNMENT)
        before = None
        for width in lines.widths():
            destination = used if width > lines.kept else None
            fold = _Fold(lines, index, source, before, destination, width)
            folds.append(fold.dispatch(f"{reduction.op}{index}_to_{width}", target))
            if destination:
                source, before = destination, width
                used += lines.bytes_at(width).padded(_ALIGNMENT)
    products = [replace(dispatch, stand_ins=terms) for dispatch in plan.dispatches]
    return Plan([*products, *folds], used)


class _Lines:
    """A reduction's terms as lines, each of which is folded until `kept` numbers are left."""

    def __init__(self, problem: Problem, reduction: Reduction, block: tuple[int, int]) -> None:
        self.problem, self.reduction, self.block = problem, reduction, block
        self._members, _, self._columns = problem.terms(1, block).shape
        self.kept = 1 if "n" in reduction.letters else problem.n

    def count(self, m: Index) -> Index:
        letters = self.reduction.letters
        return 1 if "b" in letters else self._members * (1 if "m" in letters else m)

    def length(self, m: Index) -> Index:
        letters, (members, rows, columns) = (
            self.reduction.letters,
            self.problem.terms(m, self.block).shape,
        )
        length: Index = columns * (rows if "m" in letters else 1)
        return length * members if "b" in letters else length

    def widths(self) -> list[int]:
        """The length of a line after each fold. They all shorten it by the same factor."""
        rows = self.problem.m_range
        length = self.length(max(rows[0], min(rows[-1], _PLANNED_ROWS), 1))
        assert isinstance(length, int)
        terms = length // self.kept
        count = min(max(math.ceil(math.log(terms, _TERMS_PER_THREAD) - 1e-9), 1), _MOST_FOLDS)
        factor = math.ceil(terms ** (1 / count))
        return [self.kept * factor**left for left in reversed(range(count))]

    @property
    def terms_bytes(self) -> Workspace:
        row = self._members * self._columns * self.problem.real_type.size
        return Workspace(row, ceil_div(row, self.block[0]))

    def bytes_at(self, width: int) -> Workspace:
        none, one = (self.count(m) * width * self.problem.real_type.size for m in (0, 1))
        assert isinstance(none, int) and isinstance(one, int)
        return Workspace(none, one - none)


class _Fold:
    """Number q of a new line is the old one's numbers q, q + width, q + 2 width, ... combined.

    The source and the destination each follow so much of the workspace. Without a `length` the
    source is the terms, and without a destination it is the output itself.
    """

    def __init__(
        self, lines: _Lines, output: int, source: Workspace, length: int | None,
        destination: Workspace | None, width: int,
    ) -> None:  # fmt: skip
        self._lines, self._output, self._width = lines, output, width
        self._source, self._length, self._destination = source, length, destination

    def dispatch(self, name: str, target: Target) -> Dispatch:
        return over_matrix(
            name, target, lambda m: (1, self._lines.count(m), self._width), self._run
        )

    def _bound(self, frame: Frame, after: Workspace | None, length: Index) -> BoundMatrix:
        shape, strides = (1, self._lines.count(frame.m), length), (0, length, 1)
        matrix = Matrix(
            "lines", Role.OUTPUT, -1, "mn", frame.problem.real_type, "R", shape, strides
        )
        if after is None:
            matrix = matrix._replace(dtype=frame.matrices[self._output].dtype)
            return replace(frame.bind(matrix, frame.address(self._output)), alignment=1)
        return replace(
            frame.bind(matrix, frame.workspace() + after.bytes_for(frame.m)), alignment=1
        )

    def _run(self, frame: Frame, run: Run) -> None:
        op, length = self._lines.reduction.op, self._length or self._lines.length(frame.m)
        source, (_, line, first) = self._bound(frame, self._source, length), run.position
        total = [constant(IDENTITIES[op], source.base.type, run.lanes)]

        def term(at: Value) -> Value:
            is_there = (at + lane_numbers(run.lanes, "i64") if run.lanes else at) < length
            mask = is_there if run.lanes else None
            value = source.load(0, line, minimum(at, length - 1), lanes=run.lanes, mask=mask)
            return where(is_there, value, IDENTITIES[op])

        at_once = _LOADS_IN_FLIGHT
        if isinstance(length, int):
            at_once = min(at_once, ceil_div(length, self._width))
        for start in loop(first, length, at_once * self._width, carry=total):
            terms = [term(start + step * self._width) for step in range(at_once)]
            total[0] = COMBINE[op](total[0], folded(terms, COMBINE[op]))
        destination = self._bound(frame, self._destination, self._width)
        destination.store(narrow(total[0], destination.matrix.dtype), *run.position, mask=run.mask)
