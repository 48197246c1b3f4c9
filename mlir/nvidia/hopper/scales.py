"""The tables of scales in a stage. An assistant fills them, and the consumers read them."""

from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.memory import SHARED, Pointer, Position
from epigemm.mlir.dsl.values import Index, Value, as_value, minimum, where
from epigemm.mlir.nvidia.codes import as_pair
from epigemm.mlir.parts.quantization import Decoder
from epigemm.spec.dtypes import F32, DType
from epigemm.spec.limits import round_up
from epigemm.spec.tiling.hopper_feeds import Table

_Entry = tuple[Value, Value, Value | None]  # its place in the table, its scale and its zero point


class TableFill:
    """One warp's filling of a step's table, with `in_flight` loads in each lane at a time.

    The first loads start when this is made, which may be before the stage is free.
    """

    def __init__(
        self, table: Table, decoder: Decoder, corner: Position, lane: Value, in_flight: int
    ) -> None:
        self._table, self._decoder, self._corner, self._lane = table, decoder, corner, lane
        self._count = table.shape[0] * table.shape[1]
        self._batch = min(32 * (in_flight // (1 + table.has_zeros)), round_up(self._count, 32))
        self._tensor_scale = decoder.tensor_scale(corner[0]) if table.dtype is F32 else None
        self._first = self._load(0)

    def store(self, stage: Value, zero_type: DType) -> None:
        entries = Pointer.at(stage + self._table.offset, "i32", SHARED)
        self._store(entries, self._first, zero_type)
        for first in (
            loop(self._batch, self._count, self._batch) if self._batch < self._count else ()
        ):
            self._store(entries, self._load(first), zero_type)

    def _load(self, first: Index) -> list[_Entry]:
        table, decoder, (batch, line, k) = self._table, self._decoder, self._corner
        found = []
        for offset in range(0, self._batch, 32):
            number = minimum(self._lane + (first + offset), self._count - 1)
            row, column = number // table.shape[1], number % table.shape[1]
            at = batch, line + row * table.lines, k + column * table.depth
            # Past K the sums are zeros, which an infinite scale would turn into NaN.
            scale = where(at[2] < as_value(decoder.matrix.shape[2]), decoder.scale_at(*at), 0)
            found.append((row * table.pitch + column, scale, decoder.zero_at(*at)))
        return found

    def _store(self, entries: Pointer, loaded: list[_Entry], zero_type: DType) -> None:
        for place, scale, zero in loaded:
            scale = scale if self._tensor_scale is None else scale * self._tensor_scale
            dtype = self._table.dtype
            (entries + place).store(scale.bitcast("i32") if dtype is F32 else as_pair(scale, dtype))
            if zero is not None:
                (entries + (place + self._table.plane_bytes // 4)).store(as_pair(-zero, zero_type))


class Entries:
    """Reads a stage's table. Each entry is loaded only once.

    A line and a k are each given as a number, to which this thread's own `line` and `k` are added.
    """

    def __init__(self, table: Table, stage: Value, line: Value, k: Index = 0) -> None:
        self._table, self._line, self.has_zeros = table, line, table.has_zeros
        self._start = stage + table.offset + (4 * k if table.depth == 1 else 0)
        self._loaded: dict[tuple[int, int, int], Value] = {}

    def scale(self, line: int, k: int) -> Value:
        entry = self._entry(line, k, 0)
        return entry.bitcast("f32") if self._table.dtype is F32 else entry

    def minus_zero(self, line: int, k: int) -> Value:
        return self._entry(line, k, self._table.plane_bytes)

    def _entry(self, line: int, k: int, plane: int) -> Value:
        table = self._table
        line = line if table.lines == 1 else line - line % 8
        line = 0 if table.shape[0] == 1 else line
        if (key := (line, k // table.depth, plane)) not in self._loaded:
            whole, rest = divmod(line, table.lines)  # the first stays a constant offset
            row = (self._line + rest) // table.lines if table.shape[0] > 1 else 0
            offset = 4 * (whole * table.pitch + key[1]) + plane
            address = self._start + row * (4 * table.pitch) + offset
            self._loaded[key] = Pointer.at(address, "i32", SHARED).load()
        return self._loaded[key]
