"""The main loop for narrow weights beside 16-bit activations.

The weights are wgmma's rows, which it can take from registers. Each thread reads the codes of its
own fragment from the stage, two adjacent ones at a time, and makes them a pair of 16-bit floats.
The codes keep their natural order, so one copy of the weights serves every kernel and device.
"""

from collections.abc import Callable
from functools import partial

from epigemm.mlir.dsl.memory import SHARED, Pointer
from epigemm.mlir.dsl.values import Value, pack
from epigemm.mlir.nvidia import codes, ptx
from epigemm.mlir.nvidia.fragments import PAIR_OFFSETS, first_column
from epigemm.mlir.nvidia.hopper.main_loop import MainLoop
from epigemm.mlir.nvidia.hopper.ring import Cursor
from epigemm.mlir.nvidia.hopper.scales import Entries
from epigemm.mlir.nvidia.hopper.scheduler import Tile
from epigemm.mlir.nvidia.hopper.tensor_map import swizzled
from epigemm.mlir.parts.quantization import Decoder
from epigemm.spec.dtypes import F32
from epigemm.spec.tiling.hopper import HopperTiling
from epigemm.spec.tiling.hopper_feeds import Feed

_PART_DEPTH = 16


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
        self, acc: list[Value], blocks: int, at: Cursor, release_previous: Callable[[], None]
    ) -> None:
        """While wgmma multiplies a few parts, the next are widened and the ones after are read."""
        lane, tiling, row = self.block.lane, self.tiling, self.own_row
        stage, tables = self.block.ring.stage(at), self.block.ring.tables(at)
        weights = {x: _Weights(x, tiling, stage, tables, row, lane) for x in tiling.feeds_of(0)}
        count = min(self.parts // 2, 4 // tiling.row_blocks or 1)

        def loaded(start: int) -> list[tuple[int, slice, Callable[[], list[Value]]]]:
            return [
                (part, own, weights[feed].fragment(line, part * _PART_DEPTH))
                for part in range(start, min(start + count, self.parts))
                for block, own in self.blocks(blocks)
                for feed, line in [self.place_of(block)]
            ]

        upcoming = loaded(0)
        for start in range(0, self.parts, count):
            work = [(part, own, widened()) for part, own, widened in upcoming]
            upcoming = loaded(start + count)
            ptx.begin_wgmmas()
            for part, own, fragment in work:
                acc[own] = self.wgmma(acc[own], fragment, self.columns(at, part))
            ptx.commit_wgmmas()
            ptx.await_wgmmas(1)
            if start == 0:
                release_previous()


class _Weights:
    """A thread's view of a feed's stage. Lines and k count from its own first ones."""

    def __init__(
        self, feed: Feed, tiling: HopperTiling, stage: Value, tables: Value, row: Value, lane: Value
    ) -> None:
        self._feed, self._tiling, self._start = feed, tiling, stage + feed.offset
        self._row, self._k = row, first_column(lane)
        self._table = feed.table and Entries(feed.table, tables, row, self._k)

    def fragment(self, line: int, k: int) -> Callable[[], list[Value]]:
        """Starts to read a fragment's codes, and returns what widens them."""
        pairs = [self._pair(line + down, k + along) for down, along in PAIR_OFFSETS]
        return lambda: ptx.settled([widened() for widened in pairs])

    def _pair(self, line: int, k: int) -> Callable[[], Value]:
        """The weights at k and k + 1, whose scales differ if the blocks are one deep."""
        table, scale, minus_zero = self._table, None, None
        if table:
            low, high = table.scale(line, k), table.scale(line, k + 1)
            scale = pack([low, high]) if low.is_real else codes.joined(low, high)
        if table and table.has_zeros:
            minus_zero = codes.joined(table.minus_zero(line, k), table.minus_zero(line, k + 1))
        stored, tiling = self._codes(line, k), self._tiling
        return partial(
            codes.weights,
            stored,
            self._feed.dtype,
            scale,
            minus_zero,
            tiling.types[0],
            tiling.target,
        )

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
        both: Value = low | high << bits
        return both

    def _load(self, offset: Value, bits: int) -> Value:
        return Pointer.at(self._start + offset, f"i{bits}", SHARED).load().zero_extended("i32")
