"""Widens narrow weights to the 16-bit type of the activations, in registers.

Each weight is exact in f32 until it is scaled, and is then rounded once. The codes keep their
natural order, so one copy of the weights serves every kernel and device.
"""

from collections.abc import Sequence

import numpy as np

from epigemm.mlir.amd.intrinsics import from_fp4, from_fp8, permuted_bytes
from epigemm.mlir.amd.scheduled.scales import Entry, ScaledLoader, TableLoader
from epigemm.mlir.dsl.values import Index, Value, constant, fma, pack, shuffle, where
from epigemm.mlir.parts.quantization import code_value, times
from epigemm.spec.dtypes import BF16, E2M1, E8M0, F32, I4, U4, DType
from epigemm.spec.signature import Matrix
from epigemm.spec.targets.amd import AmdGpu
from epigemm.spec.tiling.amd_scheduled import ScheduledTiling

_CHUNK = 8  # the weights that make 16 bytes
_EACH_BYTE = 0x01010101
_IN_ORDER, _EVENS_FIRST = tuple(range(_CHUNK)), (0, 4, 1, 5, 2, 6, 3, 7)  # where each weight lies
_E2M1_MAGNITUDES = 0, 0.5, 1, 1.5, 2, 3, 4, 6


class WideningLoader(ScaledLoader):
    """Widens on the way into LDS, so each weight is widened once, and any layout will do."""

    def _prepare(self, lines: list[Value]) -> None:
        super()._prepare(lines)
        if self.source.parts:
            self._fetch_scales_at(list(zip(lines, self._ks, strict=True)))

    def _chunks(
        self, step: Index, loaded: Sequence[Value], extras: Sequence[Value]
    ) -> Sequence[Value]:
        entries = self._entries(step, extras) if self._scales else [Entry()] * len(loaded)
        pairs = zip(loaded, entries, strict=True)
        return [_widened(x, entry, self._factor.matrix, self._tiling) for x, entry in pairs]


class CodeLoader(TableLoader):
    """Widens on the way out of LDS, for `decode`, so that a step takes whole cache lines of codes.

    A lane's 16 bytes of codes are then two or four chunks. A has as many planes in LDS, and plane p
    holds the p'th of each such run of chunks.
    """

    def read(self, step: Index, fragment: int, half: int) -> list[Value]:
        layout, table = self.layout, self._factor.table
        [dwords], line = super().read(step, fragment, half), layout.line(fragment)
        first, chunks = layout.chunk(half) * layout.chunk_elements, []
        each = self._factor.held.bytes_for(_CHUNK) // 4
        for number in range(4 // each):
            own = dwords.elements()[number * each : (number + 1) * each]
            ahead = number * _CHUNK // table.granule * table.granule if table else 0
            codes, entry = pack(own) if own[1:] else own[0], self.entry(line, first + ahead)
            if entry.scale is not None and not self._tiling.has_whole_steps:  # a block may be short
                entry = entry._replace(scale=where(first < self._count(step), entry.scale, 0))
            chunks.append(_widened(codes, entry, self._factor.matrix, self._tiling))
        return chunks


def _widened(codes: Value, entry: Entry, matrix: Matrix, tiling: ScheduledTiling) -> Value:
    """Eight codes, which are one dword or two, as four dwords of 16-bit floats."""
    dtype, target, parts = tiling.operand_type, tiling.target, matrix.scaling
    is_power_of_two = bool(parts and parts.scales.dtype is E8M0 and not parts.tensor_scale)
    if matrix.dtype is E2M1 and target.microscaling and is_power_of_two:
        assert entry.scale is not None
        return pack([from_fp4(codes, x, entry.scale, dtype).bitcast("i32") for x in range(4)])
    values, places = _exact(codes, matrix.dtype, entry.zero, target)
    values = times(values, entry.scale)
    if dtype is not BF16 or target.converts_to_bf16:
        return shuffle(values, values, places).to(dtype.mlir).bitcast("i32")
    # Adding half a last place rounds to nearest in one instruction. Ties go away from zero.
    bits = values.bitcast("i32") + (0x8000 if parts and not is_power_of_two else 0)
    pairs = zip(places[::2], places[1::2], strict=True)
    return pack([permuted_bytes(bits[high], bits[low], 0x07060302) for low, high in pairs])


def _exact(
    codes: Value, dtype: DType, zero: Value | None, target: AmdGpu
) -> tuple[Value, Sequence[int]]:
    """Each code less the zero point, in f32, and where in that vector each of them lies."""
    if dtype in target.fp8:
        return _joined([from_fp8(x, dtype) for x in codes.elements()]), _IN_ORDER
    if dtype is E2M1 and target.microscaling:
        pairs = [from_fp4(codes, byte, constant(1, "f32"), F32) for byte in range(4)]
        return _joined(pairs), _IN_ORDER
    if dtype is E2M1 and target.fp8:
        halves = (_e2m1_as_fp8(x, target.fp8[0]) for x in (codes, codes >> 4))
        return _joined([from_fp8(x, target.fp8[0]) for x in halves]), _EVENS_FIRST
    if dtype in (I4, U4) and target.fp8:
        # The first 16 codes of E4M3 are evenly spaced, and one instruction converts two.
        e4m3, bias = target.fp8[0], 8 * (dtype is I4)
        unsigned = codes ^ bias * 0x11111111
        steps = _joined([from_fp8(x & 15 * _EACH_BYTE, e4m3) for x in (unsigned, unsigned >> 4)])
        least = -bias if zero is None else -bias - zero
        return fma(steps, 1 / float(e4m3.info.smallest_subnormal), least), _EVENS_FIRST
    stored = codes.bitcast("i8") if dtype.bits == 8 else pack([codes >> 4 * x for x in _IN_ORDER])
    values = code_value(stored, dtype)
    return values if zero is None else values - zero, _IN_ORDER


def _e2m1_as_fp8(codes: Value, fp8: DType) -> Value:
    """Looks up the low nibble of each byte. Each sign has its table, since FNUZ's -0 is NaN."""
    magnitudes, looked_up = codes & 7 * _EACH_BYTE, []
    for sign in (-1, 1):
        low, high = (sign * np.array(_E2M1_MAGNITUDES)).astype(fp8.numpy).view("<u4").tolist()
        looked_up.append(permuted_bytes(constant(high), constant(low), magnitudes))
    negative, positive = looked_up
    return permuted_bytes(negative, positive, codes >> 1 & 4 * _EACH_BYTE | 0x03020100)


def _joined(vectors: Sequence[Value]) -> Value:
    return pack([x for vector in vectors for x in vector.elements()])
