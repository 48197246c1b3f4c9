"""The tables of scales in a stage. An assistant fills them, and the consumers read them."""

from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.memory import Pointer, Position
from epigemm.mlir.dsl.values import Index, Value, minimum, pack
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.parts.quantization import Decoder
from epigemm.spec.dtypes import F32, DType
from epigemm.spec.tiling.hopper import HopperTiling
from epigemm.spec.tiling.hopper_feeds import Table

_SHARED = 3  # LLVM's address space


def fill_table(
    tiling: HopperTiling, table: Table, decoder: Decoder, stage: Value, corner: Position,
    lane: Value, in_flight: int,
) -> None:  # fmt: skip
    """One warp converts the scales of a step, with this many loads in flight in each lane."""
    (batch, line, k), (down, along) = corner, table.shape
    count = down * along
    in_flight = min(in_flight // (1 + table.has_zeros), -(-count // 32))
    tensor_scale = decoder.tensor_scale(batch) if table.dtype is F32 else None
    entries = Pointer.at(stage + table.offset, "i32", _SHARED)
    for first in loop(0, count, 32 * in_flight):
        found = []
        for offset in range(0, 32 * in_flight, 32):
            number = minimum(first + offset + lane, count - 1)
            row, column = number // along, number % along
            at = batch, line + row * table.lines, k + column * table.depth
            found.append((row * table.pitch + column, decoder.scale_at(*at), decoder.zero_at(*at)))
        for place, scale, zero in found:
            scale = scale if tensor_scale is None else scale * tensor_scale
            (entries + place).store(_as_entry(scale, table.dtype))
            if zero is not None:
                (entries + (place + table.plane_bytes // 4)).store(_as_entry(zero, tiling.types[0]))


def _as_entry(value: Value, dtype: DType) -> Value:
    return (value if dtype is F32 else ptx.round_pairs(pack([value, value]), dtype)).bitcast("i32")


class Entries:
    """Reads a stage's table. Each entry is loaded only once.

    A line and a k are each given as a number, to which this thread's own `line` and `k` are added.
    """

    def __init__(self, table: Table, stage: Value, line: Value, k: Index = 0) -> None:
        self._table, self._line = table, line
        self._start = stage + table.offset + (4 * k if table.depth == 1 else 0)
        self._loaded: dict[tuple[int, int, int], Value] = {}

    def scale(self, line: int, k: int) -> Value:
        entry = self._entry(line, k, 0)
        return entry.bitcast("f32") if self._table.dtype is F32 else entry

    def zero(self, line: int, k: int) -> Value:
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
            self._loaded[key] = Pointer.at(address, "i32", _SHARED).load()
        return self._loaded[key]
