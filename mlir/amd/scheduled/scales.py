"""The scales and zero points of a quantised factor, on their way to the lanes that apply them.

Their strides have no bound, so plain global loads read them, at positions that are held inside the
matrix. They travel with their step's codes, as raw bits, and are decoded only when those arrive.
"""

from collections.abc import Sequence
from typing import NamedTuple

from epigemm.mlir.amd.scheduled.loader import Loader, Part
from epigemm.mlir.amd.scheduled.tile import Tile
from epigemm.mlir.dsl.memory import BoundMatrix, Pointer
from epigemm.mlir.dsl.values import Index, Value, where
from epigemm.mlir.parts.quantization import Decoder, code_value, scale_value, times
from epigemm.spec.tiling.amd import DWORD
from epigemm.spec.tiling.amd_formats import Form

_QUIET_NAN = 0x7FC00000


class Entry(NamedTuple):
    """A block's scale, times the tensor's, and its zero point. Both are f32."""

    scale: Value | None = None
    zero: Value | None = None


class Scales:
    """Those that a thread needs. A position is a line of the tile, and a K within the step."""

    def __init__(
        self, tile: Tile, axis: int, source: Decoder, positions: Sequence[tuple[Value, Index]]
    ) -> None:
        assert source.parts
        self._tile, self._axis, self._source, self._positions = tile, axis, source, positions
        self._arrays = [x for x in (source.parts.scales, source.parts.zeros) if x]
        self._whole = source.tensor_scale(tile.batch)
        self.loads = len(positions) * len(self._arrays)

    def fetch(self, first: Index) -> list[Value]:
        """Starts the loads for the step that begins at `first` in the slice."""
        tile, corner = self._tile, self._tile.corner[self._axis]
        blocks = [
            self._source.block_of(tile.batch, corner + line, tile.first_k + first + k)
            for line, k in self._positions
        ]
        return [_bits_at(array, block) for block in blocks for array in self._arrays]

    def decoded(self, loaded: Sequence[Value], count: Value | None) -> list[Entry]:
        """Past `count` elements of K the scales are 0, since an infinite one would make a NaN."""
        rest, entries = iter(loaded), []
        for _, k in self._positions:
            stored = [_as_stored(next(rest), x) for x in self._arrays]
            scale, zero = self._scale(stored[0]), None
            if stored[1:]:
                zero = code_value(stored[1], self._arrays[1].matrix.dtype)
            entries.append(Entry(scale if count is None else where(count > k, scale, 0), zero))
        return entries

    def _scale(self, stored: Value) -> Value:
        dtype, tiling = self._arrays[0].matrix.dtype, self._tile.tiling
        if tiling.form is Form.MICROSCALED:  # the instruction takes the exponent
            return stored.zero_extended("i32")
        scale = times(scale_value(stored, dtype), self._whole)
        if tiling.rounds_by_adding and (dtype.bits > 8 or self._whole is not None):
            # The addition would carry out of a NaN whose payload is all ones.
            return where(scale != scale, _QUIET_NAN, scale.bitcast("i32")).bitcast("f32")
        return scale


class ScaledLoader(Loader):
    """The base of the loaders whose factor may have scales."""

    _scales: Scales | None = None

    def _fetch_scales_at(self, positions: Sequence[tuple[Value, Index]]) -> None:
        self._scales = Scales(self._tile, self.layout.axis, self.source, positions)
        self.loads += self._scales.loads

    def _extras(self, part: Part) -> list[Value]:
        return self._scales.fetch(part.first) if self._scales else []

    def _entries(self, step: Index, extras: Sequence[Value]) -> list[Entry]:
        assert self._scales
        is_full = self._tiling.has_whole_steps and not self._tiling.is_decode
        return self._scales.decoded(extras, None if is_full else self._count(step))


class TableLoader(ScaledLoader):
    """Puts codes in LDS as they are, with a table of the step's scales after them.

    Each scale is loaded and decoded by one thread. The table has a row for each `granule` of K, in
    which the lines lie side by side, and the zero points have as many rows again.
    """

    def _prepare(self, lines: list[Value]) -> None:
        super()._prepare(lines)
        if not (table := self._factor.table):
            return
        tile, self._table = self._tile, table
        line, k = tile.thread // table.rows, tile.thread % table.rows * table.granule
        starts = range(0, table.lines, self._factor.threads // table.rows)
        self._filled = [(line + start, k) for start in starts]
        self._fetch_scales_at(self._filled)

    def _chunks(
        self, step: Index, loaded: Sequence[Value], extras: Sequence[Value]
    ) -> Sequence[Value]:
        if self._scales:
            for position, entry in zip(self._filled, self._entries(step, extras), strict=True):
                for place, value in zip(self._places(*position), entry, strict=False):
                    assert value is not None
                    place.store(value)
        return loaded

    def entry(self, line: Value, k: Index, lines: int | None = None) -> Entry:
        """Reads the table at one line, or at several from a multiple of their number."""
        if not self._scales:
            return Entry()
        return Entry(*(x.load(lines, align=DWORD * (lines or 1)) for x in self._places(line, k)))

    def _places(self, line: Value, k: Index) -> list[Pointer]:
        table, element = self._table, "i32" if self._tiling.form is Form.MICROSCALED else "f32"
        start = (self._lds + self._factor.plane_bytes).cast(element)
        scale = start + (k // table.granule * table.pitch + line)
        return [scale, scale + table.rows * table.pitch] if table.has_zeros else [scale]


def _bits_at(array: BoundMatrix, position: Sequence[Index]) -> Value:
    bits = array.pointer(*position).cast(f"i{array.matrix.dtype.bits}").load()
    return bits.zero_extended("i32") if bits.bits < 32 else bits


def _as_stored(bits: Value, array: BoundMatrix) -> Value:
    return bits.to(f"i{array.matrix.dtype.bits}").bitcast(array.base.type)
