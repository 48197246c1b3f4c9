"""The epilogue driver. Every pipeline hands it pieces of the accumulator.

For each piece it reads the Ds and evaluates the epilogue. Then it stores each result, or adds it to
a reduction. Under split-K it writes the partial sums instead. How a piece's elements are loaded and
stored is up to the pipeline.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from epigemm.mlir.dsl.memory import BoundMatrix, Position
from epigemm.mlir.dsl.values import Value, where
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.numerics.conversions import narrow
from epigemm.mlir.numerics.elementary import Math
from epigemm.mlir.numerics.emitter import EpilogueEmitter
from epigemm.spec.dtypes import DType
from epigemm.spec.signature import Matrix
from epigemm.spec.tiling.base import Tiling
from epigemm.spec.tiling.intermediates import all_partial_sums
from epigemm.spec.tiling.orientation import Orientation


class Piece(ABC):
    """The elements of the product that one thread works on at once, as a scalar or a vector."""

    @abstractmethod
    def accumulator(self) -> Value: ...

    def second_accumulator(self) -> Value:
        """The product with a pair's second B, or with the odd columns of an interleaved pair."""
        raise NotImplementedError

    @abstractmethod
    def load(self, d: Matrix) -> Value:
        """Reads the elements of a D that lie at this piece's coordinates."""

    @abstractmethod
    def store(self, output: Matrix, value: Value) -> None: ...

    def reduce(self, terms: Matrix, value: Value) -> None:
        """Only a pipeline whose tiling has `reduced_blocks` needs this."""
        raise NotImplementedError


class EpilogueDriver:
    """`ds` and `outputs` are what the kernel's pieces must be able to load and store."""

    def __init__(
        self,
        frame: Frame,
        tiling: Tiling | None = None,  # if it is split, the kernel writes partial sums
        orientation: Orientation = Orientation(),  # noqa: B008 (it is frozen)
        math: type[Math] = Math,
        rounding: Callable[[Value, DType], Value] = narrow,
    ) -> None:
        ds, outputs = frame.matrices.ds, frame.matrices.outputs
        self._emit: EpilogueEmitter | None = EpilogueEmitter(frame.problem, math)
        if tiling and tiling.is_split:
            count = tiling.slices_in(frame.extents).number
            sums = all_partial_sums(frame.problem, frame.extents, count)
            ds, outputs, self._emit = (), tuple(sums), None
        self.ds, self.outputs = ([*map(orientation.side, x)] for x in (ds, outputs))
        self._rounding, self._reduced, self._frame = rounding, frame.reduced_blocks, frame

    def bind(self) -> dict[int, BoundMatrix]:
        """The Ds and the outputs with pointers to them, by their bindings."""
        return {x.binding: self._frame.bind(x) for x in (*self.ds, *self.outputs)}

    def run(self, pieces: Sequence[Piece]) -> None:
        """All the loads come before any store, since a compiler moves no load above a store."""
        sides = [[piece.load(d) for d in self.ds] for piece in pieces]
        results = [self._results(x, ds) for x, ds in zip(pieces, sides, strict=True)]
        for piece, values in zip(pieces, results, strict=True):
            for output, value in zip(self.outputs, values, strict=True):
                (piece.reduce if output.binding in self._reduced else piece.store)(output, value)

    def evaluate(self, piece: Piece) -> dict[int, Value]:
        """The piece's results by their outputs' bindings. It stores nothing."""
        results = self._results(piece, [piece.load(d) for d in self.ds])
        return {x.binding: value for x, value in zip(self.outputs, results, strict=True)}

    def _results(self, piece: Piece, ds: Sequence[Value]) -> list[Value]:
        problem, sums = self._frame.problem, [piece.accumulator()]
        if problem.accumulators > 1:
            sums.append(piece.second_accumulator())
        if not self._emit:
            return sums
        if problem.is_interleaved and isinstance(swapped := self._frame.extents.swapped, Value):
            sums = [where(swapped != 0, y, x) for x, y in zip(sums, sums[::-1], strict=True)]
        return list(map(self._rounding, self._emit(sums, ds), (x.dtype for x in self.outputs)))


@dataclass
class RowPiece(Piece):
    """Consecutive elements of a row, accessed in place. `mask` leaves out any past its end."""

    operands: Mapping[int, BoundMatrix]
    position: Position
    lanes: int | None
    mask: Value | None

    def load(self, d: Matrix) -> Value:
        return self.operands[d.binding].load(*self.position, lanes=self.lanes, mask=self.mask)

    def store(self, output: Matrix, value: Value) -> None:
        self.operands[output.binding].store(value, *self.position, mask=self.mask)
