"""The producer's last three warps, which add to each step what TMA cannot load.

That is the scales, gathered lines, and lines that must stop at the end of a group along K. Each
warp takes every third step, so it has three steps' time to wait for memory.
"""

from collections.abc import Callable

from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.values import Value, as_value, minimum
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.hopper.block import ThreadBlock
from epigemm.mlir.nvidia.hopper.copies import copy_step, corner_of
from epigemm.mlir.nvidia.hopper.scales import TableFill
from epigemm.mlir.nvidia.hopper.scheduler import Scheduler, Tile
from epigemm.mlir.parts.quantization import Decoder
from epigemm.spec.tiling.hopper import ASSISTANTS
from epigemm.spec.tiling.hopper_feeds import Feed


class Assistant:
    def __init__(self, block: ThreadBlock) -> None:
        self._block, self._frame, self._tiling = block, block.frame, block.tiling

    def run(self) -> None:
        frame, tiling, turn = self._frame, self._tiling, self._block.warp - 1
        for tile in Scheduler(tiling, frame.extents).tiles(frame):
            for product, (start, stop, first_k) in enumerate(tile.products(tiling, frame.extents)):
                start += (turn + ASSISTANTS - (tile.first_step + start) % ASSISTANTS) % ASSISTANTS
                for k_step in loop(start, stop, ASSISTANTS):
                    k = first_k + k_step * tiling.depth
                    self._fill(tile, product, tile.first_step + k_step, k)

    def _fill(self, tile: Tile, product: int, step: Value, k: Value) -> None:
        block, problem, lane = self._block, self._tiling.problem, self._block.lane
        feeds = zip(self._tiling.feeds, block.feed_maps, strict=True)
        own = [(x, y, tile.first_line(x, problem)) for x, y in feeds if x.product == product]
        indices = [self._indices(feed, line if feed.k_major else k) for feed, _, line in own]
        scaled = [(x.table, block.matrices[x.binding], line) for x, _, line in own if x.table]
        in_flight = min(block.producer_registers // 4, 16) // problem.accumulators
        tables = [
            TableFill(
                table, Decoder(self._frame, matrix), (tile.at.batch, line, k), lane, in_flight
            )
            for table, matrix, line in scaled
        ]
        stage, full = block.ring.fill(step)
        for (feed, source, line), gathered in zip(own, indices, strict=True):
            if feed.is_copied:
                end = tile.at.first_k + tile.at.depth if tile.group_end is None else tile.group_end
                corner = corner_of(feed, tile.at.batch, line, k)
                copy_step(feed, source, stage, corner, end, lane, 32, gathered)
        if any(feed.is_copied for feed, _, _ in own):
            full.also_await_copies()
        for table in tables:
            table.store(stage, self._tiling.types[0])
        ptx.sync_warp()
        with ptx.one_lane():
            full.arrive()

    def _indices(self, feed: Feed, first: Value) -> Callable[[int, Value], Value] | None:
        """If the feed is gathered, this loads its step's indices, which the lanes share out."""
        frame, matrix = self._frame, self._block.matrices[feed.binding]
        if matrix.name != frame.problem.gathered:
            return None
        assert frame.matrices.indices
        indices, last = (
            frame.bind(frame.matrices.indices),
            as_value(matrix.shape[2 - feed.k_major]) - 1,
        )
        count = feed.lines if feed.k_major else self._tiling.depth
        places = (minimum(first + self._block.lane + x, last) for x in range(0, count, 32))
        held = [indices.load(0, place, 0) for place in places]
        return lambda row, own: ptx.from_lane(held[row // 32], own + row % 32)
