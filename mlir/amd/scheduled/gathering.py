"""Loaders for a factor whose lines in memory are picked by indices, as an expert's tokens are.

Such an array may have any number of lines, so a descriptor cannot end where it does. Each load that
would pass an edge is sent nowhere instead. The lines are multiples of 16 bytes, so none is cut.
"""

from epigemm.mlir.amd.scheduled.buffer import Buffer, only_if
from epigemm.mlir.amd.scheduled.loader import Loader, Part
from epigemm.mlir.dsl.memory import Pointer
from epigemm.mlir.dsl.values import Index, Value, where
from epigemm.spec.limits import MAX_GATHERED_BYTES
from epigemm.spec.tiling.amd import DWORD


class _Gathering(Loader):
    def _indices(self, first: Value, count: Index, places: list[Value]) -> list[Value]:
        """Starts the loads of some of `count` indices from `first` on. Any past those are 0."""
        frame = self._tile.frame
        assert frame.matrices.indices
        buffer = Buffer(frame.bind(frame.matrices.indices).pointer(0, first, 0), count * DWORD)
        return [buffer.load(place * DWORD, DWORD) for place in places]

    def _inside(self, offsets: list[Value], part: Part) -> list[Value]:
        if not part.may_be_short:
            return offsets
        return [only_if(k < part.length, x) for x, k in zip(offsets, self._ks, strict=True)]

    def _from(self, start: Pointer, part: Part) -> Buffer:
        return Buffer(start, where(part.length > 0, MAX_GATHERED_BYTES, 0))


class RowGatherer(_Gathering):
    """For a row-major A. A thread reads its rows' indices once, so the main loop is as usual."""

    def _prepare(self, lines: list[Value]) -> None:
        tile = self._tile
        self._start = self._matrix.pointer(0, 0, tile.first_k)
        rows = self._indices(tile.corner[self.layout.axis], self._lines, lines)
        self._offsets = [
            only_if(line < self._lines, self._bytes_to(row, k))
            for line, row, k in zip(lines, rows, self._ks, strict=True)
        ]

    def _access(self, part: Part) -> tuple[Buffer, list[Value]]:
        return self._from(self._start + part.first, part), self._inside(self._offsets, part)


class KGatherer(_Gathering):
    """For a factor with a line in memory for each element of K. Its indices come a step ahead."""

    def _prepare(self, lines: list[Value]) -> None:
        self._start = self._matrix.pointer(0, self._tile.corner[self.layout.axis], 0)
        size = self._factor.element_bytes
        self._offsets = [only_if(line < self._lines, line * size) for line in lines]
        self._look_ahead(0)

    def _access(self, part: Part) -> tuple[Buffer, list[Value]]:
        pitch = self._k_step * self._factor.element_bytes
        offsets = [x + row * pitch for x, row in zip(self._offsets, self.ahead, strict=True)]
        self._look_ahead(part.step + 1)
        return self._from(self._start, part), self._inside(offsets, part)

    def _look_ahead(self, step: Index) -> None:
        part = self._part(step)
        count = where(part.length > 0, part.length, 0)
        self.ahead = self._indices(self._tile.first_k + part.first, count, self._ks)
