"""The CPU pipeline's epilogue: from one row of a tile's sums, still in L1, to the outputs."""

from epigemm.mlir.cpu.data_tiled.packing import full_or_masked
from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.memory import Pointer
from epigemm.mlir.dsl.values import Value, constant, where
from epigemm.mlir.module.plan import Frame
from epigemm.mlir.numerics.emitter import EpilogueEmitter
from epigemm.mlir.parts import split_k as finish
from epigemm.mlir.parts.reduction import COMBINE, folded, may_start_early
from epigemm.spec.config import Config
from epigemm.spec.epilogue.reductions import IDENTITIES
from epigemm.spec.problem import Problem
from epigemm.spec.tiling.cpu import is_transposed

Position = tuple[Value, Value, Value]  # batch, row, column


def reduced_blocks(problem: Problem, config: Config) -> dict[int, tuple[int, int]]:
    """A reduction has one term for each row of a tile, or if it keeps the columns, for each."""
    assert config.tile
    rows, columns, _ = config.tile
    step = -1 if is_transposed(problem) else 1
    return {
        index: ((1, columns) if "mn"[::step][1] in reduction.letters else (rows, 1))[::step]  # type: ignore[misc]
        for index, reduction in problem.reductions.items()
        if may_start_early(problem, config)
    }


class PanelEpilogue:
    """With split-K it only stores the partial sums."""

    def __init__(self, frame: Frame, config: Config, slice_count: int, lanes: int) -> None:
        assert config.tile
        problem, self._lanes, self._tile = frame.problem, lanes, config.tile
        _, _, self._ds, outputs = frame.operands()
        self._emit = EpilogueEmitter(problem) if slice_count == 1 else None
        blocks = reduced_blocks(problem, config) if self._emit else {}
        if not self._emit:
            self._ds, outputs = [], [finish.bound_partials(frame, slice_count)]
        self._width, along_rows = problem.n, "n"
        if is_transposed(problem):
            self._ds, outputs = ([x.transposed() for x in side] for side in (self._ds, outputs))
            self._width, along_rows = frame.m, "m"  # type: ignore[assignment]
        self._outputs = dict(enumerate(outputs, problem.input_count))
        self._ops = {index: problem.reductions[index].op for index in blocks}
        self._across = [i for i in blocks if along_rows in problem.reductions[i].letters]
        self.whole_operands = [*self._ds, *(x for i, x in self._outputs.items() if i not in blocks)]

    def store_row(self, sums: Pointer, start: Position, width: Value) -> None:
        (member, row, left), lanes = start, self._lanes
        totals = [
            constant(IDENTITIES[self._ops[i]], self._outputs[i].base.type, lanes)
            for i in self._across
        ]
        for column in loop(0, width, lanes, carry=totals):
            acc, at = (sums + column).load(lanes), (member, row, left + column)
            for mask in full_or_masked(width - column, lanes, self._width, carry=totals):
                sides = [d.load(*at, lanes=lanes, mask=mask) for d in self._ds]
                results = self._emit(acc, sides) if self._emit else [acc]
                for (index, output), result in zip(self._outputs.items(), results, strict=True):
                    if index in self._across:
                        op, number = self._ops[index], self._across.index(index)
                        terms = result if mask is None else where(mask, result, IDENTITIES[op])
                        totals[number] = COMBINE[op](totals[number], terms)
                    elif index in self._ops:
                        self._reduce_down(index, result, at, mask)
                    else:
                        output.store(result, *at, mask=mask)
        for index, total in zip(self._across, totals, strict=True):
            term = folded(total.elements(), COMBINE[self._ops[index]])
            self._outputs[index].store(term, member, row, left // self._tile[1])

    def _reduce_down(self, index: int, result: Value, at: Position, mask: Value | None) -> None:
        """The tile's running totals are the terms themselves."""
        (member, row, column), terms, total = at, self._outputs[index], [result]
        place = (member, row // self._tile[0], column)
        with when(row % self._tile[0] != 0, carry=total):
            above = terms.load(*place, lanes=self._lanes, mask=mask)
            total[0] = COMBINE[self._ops[index]](above, result)
        terms.store(total[0], *place, mask=mask)
