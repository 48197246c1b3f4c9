"""The producer's last three warps, which together add to each step what TMA cannot load.

That is the scales, gathered lines, and the step in which a group along K ends.
"""

from collections.abc import Callable, Iterator

from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.values import Value, as_value, minimum, where
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.hopper.block import ThreadBlock
from epigemm.mlir.nvidia.hopper.copies import copy_step, corner_of, rows_of
from epigemm.mlir.nvidia.hopper.scales import TableFill
from epigemm.mlir.nvidia.hopper.scheduler import Scheduler, Steps, Tile
from epigemm.spec.tiling.hopper import ASSISTING_THREADS
from epigemm.spec.tiling.hopper_feeds import Feed


class Assistant:
    def __init__(self, block: ThreadBlock) -> None:
        self._block, self._frame, self._tiling = block, block.frame, block.tiling
        self._thread = block.frame.thread() - 32
        self._gathered = next((x for x in block.tiling.feeds if x.is_gathered), None)

    def run(self, when_ring_is_full: Callable[[], None]) -> None:
        """It calls `when_ring_is_full` once, before its first wait, if the block has any tile."""
        frame, tiling = self._frame, self._tiling
        for tile in Scheduler(tiling, frame.extents).tiles(frame):
            last = where(tile.number == 0, minimum(tile.k_steps, tiling.config.stages) - 1, -1)
            for product, steps in enumerate(tile.products(tiling, frame.extents)):
                feeds = [x for x in tiling.feeds if x.product == product]
                for k_step in self._filled(tile, feeds, steps):
                    with when(k_step == last):
                        when_ring_is_full()

    def _filled(self, tile: Tile, feeds: list[Feed], steps: Steps) -> Iterator[Value]:
        """A loop in the kernel, which fills each step and then gives its number in the tile.

        The indices of lines serve the whole tile. Those along K are loaded a step ahead.
        """
        tiling, gathered = self._tiling, self._gathered
        first = steps.first_k
        if gathered and gathered.k_major:
            first = tile.first_line(gathered, tiling.problem)
        upcoming = self._indices(first)
        for k_step in loop(steps.start, steps.stop, carry=upcoming):
            step, k = tile.first_step + k_step, steps.first_k + k_step * tiling.depth
            indices = upcoming[:]
            if gathered and not gathered.k_major:
                upcoming[:] = self._indices(k + tiling.depth)
            if tiling.has_tables:
                with when((k_step - steps.start) % tiling.steps_per_fill == 0):
                    self._fill_tables(tile, feeds, step, k, steps.stop - k_step)
            stage, full = self._block.ring.fill(self._block.ring.at(step))
            if tiling.has_copies:
                self._copy(tile, stage, k, indices)
            if tiling.has_copies or tiling.copies_tables:
                full.arrive_after_copies()
            if tiling.has_tables and not tiling.copies_tables:
                ptx.sync_warp()
                with ptx.one_lane():
                    full.arrive()
            yield k_step

    def _fill_tables(
        self, tile: Tile, feeds: list[Feed], step: Value, k: Value, steps_left: Value
    ) -> None:
        for feed in (x for x in feeds if x.table):
            corner = tile.at.batch, tile.first_line(feed, self._tiling.problem), k
            fill = TableFill(self._block, feed, corner, step, steps_left)
            fill.copy() if self._tiling.copies_tables else fill.convert()

    def _copy(self, tile: Tile, stage: Value, k: Value, indices: list[Value]) -> None:
        tiling, end = self._tiling, tile.end_of_group
        for feed, source in zip(tiling.feeds, self._block.feed_maps, strict=True):
            if feed.is_gathered or tiling.problem.k_groups:
                corner = corner_of(feed, tile.at.batch, tile.first_line(feed, tiling.problem), k)
                rows = indices if feed.is_gathered else None
                with when(feed.is_gathered or k + tiling.depth > end):
                    copy_step(
                        feed, source, stage, corner, end, self._thread, ASSISTING_THREADS, rows
                    )

    def _indices(self, first: Value) -> list[Value]:
        """This thread's rows of the gathered factor's array, in the step that starts at `first`."""
        frame, feed = self._frame, self._gathered
        if not (feed and frame.matrices.indices):
            return []
        indices = frame.bind(frame.matrices.indices)
        last = as_value(self._block.matrices[feed.binding].shape[2 - feed.k_major]) - 1
        rows = rows_of(feed, self._thread, ASSISTING_THREADS)
        return [indices.load(0, minimum(first + row, last), 0) for row in rows]
