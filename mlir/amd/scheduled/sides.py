"""The epilogue's accesses to a D or an output. A lane takes a run of columns in one row."""

from collections.abc import Callable

from iree.compiler.dialects import llvm

from epigemm.mlir.amd.scheduled.buffer import Buffer, only_if
from epigemm.mlir.amd.scheduled.tile import Tile
from epigemm.mlir.dsl.control import when
from epigemm.mlir.dsl.memory import BoundMatrix, bytes_of, is_known
from epigemm.mlir.dsl.values import Value, as_value, pack, shaped_type, shuffle
from epigemm.spec.signature import Role
from epigemm.spec.tiling.amd import DWORD, LOAD_BYTES

Request = Callable[[], Value]  # a load that is in flight; calling it gives its elements


class Side:
    """The tile's part of a matrix, behind a descriptor. Rows and columns count from its corner.

    A load need not stop at the matrix's edge, since nothing that it reads there is stored.
    """

    def __init__(self, tile: Tile, bound: BoundMatrix, run: int) -> None:
        self._tile, self._run, self._type = tile, run, bound.base.type
        self._size, (_, *steps) = bound.base.element_bytes, bound.matrix.strides
        self._steps = [as_value(step) * self._size for step in steps]
        self.varies = [not is_known(step, 0) for step in steps]  # down the rows, and across
        self._is_wide = is_known(steps[1], 1)
        size = self._offset(*(extent - 1 for extent in tile.existing)) + self._size
        self._buffer = Buffer(bound.pointer(tile.output_batch, *tile.corner), size)
        ends_within_a_dword = not tile.is_multiple(1, max(DWORD // self._size, 1))
        self._mends = self._is_wide and ends_within_a_dword and bound.matrix.role is Role.D
        if self._mends:
            _ = self._buffer.endings  # so that they are loaded first

    @property
    def registers(self) -> int:
        """Those that one request takes."""
        if self._is_wide:
            return max(self._run * self._size // DWORD, 1)
        return max(self._size // DWORD, 1) * (self._run if self.varies[1] else 1)

    def request(self, row: Value, column: Value) -> Request:
        start, buffer = self._offset(row, column), self._buffer
        if not self._is_wide:
            count = self._run if self.varies[1] else 1
            elements = [buffer.load(start + i * self._steps[1], self._size) for i in range(count)]
            return lambda: pack([x.bitcast(self._type) for x in elements] * (self._run // count))
        size = min(self._run * self._size, LOAD_BYTES)
        offsets = [start + x for x in range(0, self._run * self._size, size)]
        loaded = [buffer.load(offset, size) for offset in offsets]

        def elements_of() -> Value:
            parts = map(buffer.mended, offsets, loaded) if self._mends else loaded
            return _as_elements(pack([x for part in parts for x in part.elements()]), self._type)

        return elements_of

    def store(self, row: Value, column: Value, value: Value) -> None:
        tile, run = self._tile, self._run
        start, (rows, columns) = self._offset(row, column), tile.existing
        if not self._is_wide:
            count = run if isinstance(columns, int) else columns - column
            self._store_elements(only_if(isinstance(rows, int) or row < rows, start), value, count)
            return
        # The descriptor ends with the last row.
        is_whole = isinstance(columns, int) or column + run <= columns
        at_once = min(LOAD_BYTES // self._size, run)
        for first in range(0, run, at_once):
            part = shuffle(value, value, range(first, first + at_once))
            self._buffer.store(only_if(is_whole, start) + first * self._size, part)
        if not tile.is_multiple(1, run):
            with when((column < columns) & (column + run > columns)):
                self._store_elements(start, value, columns - column)

    def _store_elements(self, start: Value, value: Value, count: Value | int) -> None:
        for i, element in enumerate(value.elements()):
            self._buffer.store(only_if(count > i, start + i * self._steps[1]), element)

    def _offset(self, row: Value | int, column: Value | int) -> Value:
        return row * self._steps[0] + column * self._steps[1]


def _as_elements(dwords: Value, element: str) -> Value:
    """IREE turns a `vector.bitcast` that is then sign-extended into shifts that lose the sign."""
    lanes = (dwords.lanes or 1) * DWORD // bytes_of(element)
    return Value(llvm.bitcast(shaped_type(element, lanes), dwords.ir))
