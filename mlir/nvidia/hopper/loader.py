"""The one thread that keeps the ring full of A and B, with TMA."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.values import Index, Value, constant, maximum, where
from epigemm.mlir.nvidia.hopper.block import ThreadBlock
from epigemm.mlir.nvidia.hopper.copies import corner_of
from epigemm.mlir.nvidia.hopper.scheduler import Steps, Tile
from epigemm.mlir.nvidia.hopper.tensor_map import TensorMap
from epigemm.spec.tiling.hopper_feeds import WGMMA_ROWS


def _lines_of(k_major: TensorMap) -> Any:
    lines = k_major.matrix.shape[1]
    return lines.to("i32") if isinstance(lines, Value) else lines


class Loader:
    """Each feed has a map for whole boxes, and may have another for the matrix's edge."""

    def __init__(self, block: ThreadBlock) -> None:
        tiling, maps = block.tiling, block.feed_maps
        self.tiling, self.ring, self.maps = tiling, block.ring, maps
        self._extents = block.frame.extents
        spare = map(block.map_address, itertools.count(len(block.side_maps) + len(maps)))
        self._edges = [
            replace(x, box=(_lines_of(x) % feed.lines, x.box[1]), address=next(spare))
            if feed.has_edge
            else None
            for feed, x in zip(tiling.feeds, maps, strict=True)
        ]

    def whole_maps(self) -> Iterator[tuple[TensorMap, bool | Value]]:
        """Lists each with whether this call needs it."""
        for feed, whole in zip(self.tiling.feeds, self.maps, strict=True):
            yield whole, _lines_of(whole) >= feed.lines if feed.has_edge else not feed.is_gathered

    def edge_maps(self) -> Iterator[tuple[TensorMap, bool | Value]]:
        return ((edge, edge.box[0] > 0) for edge in self._edges if edge)

    def load(self, tile: Tile, first_k_step: Index = 0) -> None:
        for product, steps in enumerate(tile.products(self.tiling, self._extents)):
            self._load_steps(
                tile, product, steps._replace(start=maximum(steps.start, first_k_step))
            )

    def _load_steps(self, tile: Tile, product: int, steps: Steps) -> None:
        """It skips the blocks of A's rows past the group's end, and a step that the end cuts."""
        tiling, feeds = self.tiling, self.tiling.feeds
        numbers = [i for i, x in enumerate(feeds) if x.product == product and not x.is_gathered]
        maps, sizes = zip(*(self._map_for(tile, number) for number in numbers), strict=True)
        is_cut = tile.group_end is not None and not tiling.orientation.is_transposed
        for k_step in loop(steps.start, steps.stop):
            stage, full = self.ring.fill(self.ring.at(tile.first_step + k_step))
            k = steps.first_k + k_step * tiling.depth
            is_whole: Value | bool = True
            if tiling.problem.k_groups:
                is_whole = k + tiling.depth <= tile.end_of_group
            full.expect(
                where(is_whole, sum(sizes), 0) if isinstance(is_whole, Value) else sum(sizes)
            )
            for feed, source in zip((feeds[number] for number in numbers), maps, strict=True):
                line = tile.first_line(feed, tiling.problem)
                batch, row, column = corner_of(feed, tile.at.batch, line, k)
                for offset, down, across in feed.boxes:
                    is_needed = (
                        row + down < tile.group_end if is_cut and not feed.side else is_whole
                    )
                    with when(is_needed):
                        source.load(stage + offset, (batch, row + down, column + across), full)

    def _map_for(self, tile: Tile, number: int) -> tuple[TensorMap, Index]:
        """A feed's map for this tile, and the bytes that it loads in each step."""
        tiling, feed, whole = self.tiling, self.tiling.feeds[number], self.maps[number]
        address, lines = whole.address, constant(feed.lines)
        if edge := self._edges[number]:
            real_lines = _lines_of(whole) - tile.first_line(feed, tiling.problem)
            is_edge = real_lines < feed.lines
            address, lines = (
                where(is_edge, edge.address, address),
                where(is_edge, real_lines, lines),
            )
        elif feed.side == 0 and feed.k_major and feed.box[0] < feed.lines:
            lines = tile.live_blocks(tiling, 0, feed.lines // WGMMA_ROWS) * constant(WGMMA_ROWS)
        source = replace(whole, address=address, used_once=tile.uses_once[feed.side])
        return source, lines * feed.dtype.bytes_for(tiling.depth)
