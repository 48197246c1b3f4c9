"""The main loop for narrow weights beside 16-bit activations.

The weights are wgmma's rows, which it can take from registers. Each thread reads the codes of its
own fragment from the stage, two adjacent ones at a time, and makes them a pair of 16-bit floats.
The codes keep their natural order, so one copy of the weights serves every kernel and device.
"""

from collections.abc import Callable

from epigemm.mlir.dsl.memory import Pointer
from epigemm.mlir.dsl.values import Value, pack
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.fragments import PAIR_OFFSETS, first_column
from epigemm.mlir.nvidia.hopper.main_loop import MainLoop
from epigemm.mlir.nvidia.hopper.scales import Entries
from epigemm.mlir.nvidia.hopper.scheduler import Tile
from epigemm.mlir.nvidia.hopper.tensor_map import swizzled
from epigemm.mlir.parts.quantization import Decoder
from epigemm.spec.dtypes import BF16, E2M1, F16, F32, I4, I8, DType
from epigemm.spec.tiling.hopper_feeds import Feed

_SHARED = 3  # LLVM's address space
_PART_DEPTH = 16
_BOTH = 0x10001  # it copies 16 bits into both halves of a word
_SPREAD = 0x1001  # a byte times this has its low nibble at bit 0, and its high one at bit 16
# An integer that is ORed into the low bits of this number is added to it: 1024 and 128.
_CARRIERS = {F16: 0x6400, BF16: 0x4300}


class WideningLoop(MainLoop):
    def multiply(
        self, tile: Tile, each_step: Callable[[Value], None], all_issued: Callable[[], None]
    ) -> list[Value]:
        row = tile.at.top + self.own_row
        scales = [
            self._scale_of_sums(tile, *self.place_of(x), row) for x in range(self.tiling.row_blocks)
        ]
        acc = super().multiply(tile, each_step, all_issued)
        for (_, own), rows in zip(self.blocks(len(scales)), scales, strict=True):
            if rows:
                acc[own] = [x * rows[number // 2 % 2] for number, x in enumerate(acc[own])]
        return acc

    def _scale_of_sums(self, tile: Tile, feed: Feed, line: int, row: Value) -> list[Value]:
        """What is left of the scales for a thread's two rows of a block, if anything is.

        Scales that do not vary along K have no table, and a 16-bit table lacks the tensor's scale.
        """
        matrix = self.block.matrices[feed.binding]
        if not matrix.scaling or (feed.table and feed.table.dtype is F32):
            return []
        decoder = Decoder(self.block.frame, matrix)
        whole = decoder.tensor_scale(tile.at.batch)
        if feed.table:
            return [] if whole is None else [whole, whole]
        scales = [decoder.scale_at(tile.at.batch, row + (line + x), 0) for x in (0, 8)]
        return scales if whole is None else [x * whole for x in scales]

    def step(
        self, acc: list[Value], blocks: int, stage: Value, first: Value, k_step: Value
    ) -> None:
        """While wgmma multiplies a few parts, the next few are widened."""
        lane, tiling, row = self.block.lane, self.tiling, self.own_row
        weights = {x: _Weights(x, tiling.types[0], stage, row, lane) for x in tiling.feeds_of(0)}
        count = min(self.parts // 2, 4 // tiling.row_blocks or 1)
        for start in range(0, self.parts, count):
            work = [
                (part, own, weights[feed].fragment(line, part * _PART_DEPTH))
                for part in range(start, start + count)
                for block, own in self.blocks(blocks)
                for feed, line in [self.place_of(block)]
            ]
            ptx.begin_wgmmas()
            for part, own, fragment in work:
                acc[own] = self.wgmma(acc[own], fragment, self.columns(stage, part))
            ptx.commit_wgmmas()
            ptx.await_wgmmas(1)
            if start == 0:
                self.release_previous(first, k_step)


class _Weights:
    """A thread's view of a feed's stage. Lines and k count from its own first ones."""

    def __init__(self, feed: Feed, dtype: DType, stage: Value, row: Value, lane: Value) -> None:
        self._feed, self._dtype, self._start = feed, dtype, stage + feed.offset
        self._row, self._k = row, first_column(lane)
        self._table = feed.table and Entries(feed.table, stage, row, self._k)

    def fragment(self, line: int, k: int) -> list[Value]:
        return ptx.settled([self._pair(line + down, k + along) for down, along in PAIR_OFFSETS])

    def _pair(self, line: int, k: int) -> Value:
        """The weights at k and k + 1. Each is exact until it is scaled, and is rounded once."""
        feed, dtype, table = self._feed, self._dtype, self._table
        held = F16 if feed.dtype.is_fp8 else dtype
        pair = _exact_pair(self._codes(line, k), feed.dtype, held)
        if table and feed.table and feed.table.has_zeros:
            pair = ptx.on_pairs("sub", held, pair, self._two(table.zero, line, k))
        in_f32 = feed.table and feed.table.dtype is F32
        if in_f32 or held is not dtype:
            wide = pair.bitcast(held.mlir).to("f32")
            if table and in_f32:
                wide *= pack([table.scale(line, k), table.scale(line, k + 1)])
            pair = ptx.round_pairs(wide, dtype).bitcast("i32")
        if table and not in_f32:
            pair = ptx.on_pairs("mul", dtype, pair, self._two(table.scale, line, k))
        return pair

    @staticmethod
    def _two(entry: Callable[[int, int], Value], line: int, k: int) -> Value:
        low, high = entry(line, k), entry(line, k + 1)
        return low if low is high else ptx.bytes_of(low, high, 0x7610)

    def _codes(self, line: int, k: int) -> Value:
        """The codes at k and k + 1, in the low bits of a word whose others are zero."""
        bits, width = self._feed.dtype.bits, self._feed.box[1]
        if self._feed.k_major:
            unit, within = divmod(k * bits // 8, 16)
            own = swizzled(self._row * width, width) + self._k * bits // 8
            return self._load((own ^ unit * 16) + (line * width + within), 2 * bits)
        # Each row of the box has one k, and the swizzle repeats every eight rows.
        column = (self._row + line) * bits // 8
        places = (swizzled((self._k + x) * width + column, width) + k * width for x in (0, 1))
        low, high = (self._load(place, 8) for place in places)
        if bits == 4:
            low, high = (x >> (self._row & 1) * 4 & 15 for x in (low, high))
        codes: Value = low | high << bits
        return codes

    def _load(self, offset: Value, bits: int) -> Value:
        return Pointer.at(self._start + offset, f"i{bits}", _SHARED).load().zero_extended("i32")


def _exact_pair(codes: Value, code_type: DType, dtype: DType) -> Value:
    """Two adjacent codes as two floats of 16 bits, mostly by moving their bits into place."""
    if code_type.is_fp8:
        return ptx.to_f16_pairs(codes, code_type)[0]
    carrier = _CARRIERS[dtype] * _BOTH
    if code_type is I8:
        spread, sign = ptx.bytes_of(codes, 0, 0x4140), 0x80 * _BOTH
        if dtype is F16:
            return ptx.on_pairs("sub", dtype, spread ^ (carrier | sign), carrier | sign)
        # bf16 has room for only seven bits, so the sign bit goes into what is subtracted.
        low, high = (ptx.masked_xor(spread, mask, carrier) for mask in (0x7F * _BOTH, sign))
        return ptx.on_pairs("sub", dtype, low, high)
    if code_type is E2M1:
        # The exponent and the mantissa go where the float has its own, so 0.5 becomes subnormal.
        shift, exponent_bits = dtype.info.nmant - 1, 15 - dtype.info.nmant
        magnitude = codes * (_SPREAD << shift) & (7 * _BOTH << shift)
        tiny = magnitude | codes * (_SPREAD << 12) & 0x8000 * _BOTH
        greatest_power = (2**exponent_bits - 3) << dtype.info.nmant
        return ptx.on_pairs("mul", dtype, tiny, greatest_power * _BOTH)
    carrier |= 8 * _BOTH if code_type is I4 else 0  # flipping the sign bit adds 8
    return ptx.on_pairs("sub", dtype, ptx.masked_xor(codes * _SPREAD, 15 * _BOTH, carrier), carrier)
