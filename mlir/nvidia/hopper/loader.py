"""The one thread that keeps the ring full of A and B."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.values import Index, Value, as_value, constant, maximum, minimum, where
from epigemm.mlir.nvidia.hopper.block import ThreadBlock
from epigemm.mlir.nvidia.hopper.scheduler import Tile
from epigemm.mlir.nvidia.hopper.tensor_map import TensorMap
from epigemm.spec.limits import ceil_div
from epigemm.spec.tiling.hopper import ATOM_BYTES, WGMMA_ROWS, Feed

_Box = tuple[Value, int, tuple[Value, Value]]  # first line, offset in the stage, TMA's position


def _lines_of(k_major: TensorMap) -> Any:
    lines = k_major.matrix.shape[1]
    return lines.to("i32") if isinstance(lines, Value) else lines


class Loader:
    """Each feed has a map for whole boxes, and may have another for the matrix's edge."""

    def __init__(self, block: ThreadBlock) -> None:
        tiling, maps = block.tiling, block.feed_maps
        self.tiling, self.ring, self.maps = tiling, block.ring, maps
        self._product_steps = as_value(tiling.product_steps(block.frame.extents))
        spare = map(block.map_address, itertools.count(len(block.side_maps) + len(maps)))
        self._edges = [
            replace(x, box=(_lines_of(x) % feed.lines, feed.box[1]), address=next(spare))
            if feed.has_edge
            else None
            for feed, x in zip(tiling.feeds, maps, strict=True)
        ]

    def whole_maps(self) -> Iterator[tuple[TensorMap, bool | Value]]:
        """Lists each with whether this call needs it."""
        for feed, whole in zip(self.tiling.feeds, self.maps, strict=True):
            yield whole, _lines_of(whole) >= feed.lines if feed.has_edge else True

    def edge_maps(self) -> Iterator[tuple[TensorMap, bool | Value]]:
        return ((edge, edge.box[0] > 0) for edge in self._edges if edge)

    def load(self, tile: Tile, first_k_step: Index = 0) -> None:
        """Loads the steps of a tile. In the summed form, one product's follow the other's."""
        start, stop = as_value(first_k_step), as_value(tile.k_steps)
        if self.tiling.products == 1:
            self._load_steps(tile, 0, start, stop)
            return
        middle = minimum(maximum(self._product_steps - tile.skipped, 0), stop)
        self._load_steps(tile, 0, start, middle)
        self._load_steps(tile, 1, middle, stop)

    def _load_steps(self, tile: Tile, product: int, start: Value, stop: Value) -> None:
        """It skips the blocks of A's rows past the group's end."""
        tiling, lines = self.tiling, self.tiling.feeds[0].lines
        numbers = [i for i, feed in enumerate(tiling.feeds) if feed.product == product]
        maps, left_out = zip(*(self._map_for(tile, number) for number in numbers), strict=True)
        blocks = ceil_div(lines, WGMMA_ROWS)
        skipped = (blocks - tile.live_blocks(0, blocks)) * min(lines, WGMMA_ROWS)
        byte_count = tiling.stage_bytes - sum(left_out, skipped) * (tiling.atoms * ATOM_BYTES)
        first_k = tile.at.first_k - self._product_steps * (product * tiling.depth)
        for k_step in loop(start, stop):
            stage, full = self.ring.fill(tile.first_step + k_step, byte_count)
            for atom in range(tiling.atoms):
                k = first_k + k_step * tiling.depth + atom * tiling.atom_depth
                for feed, source in zip((tiling.feeds[i] for i in numbers), maps, strict=True):
                    place = stage + self.ring.offset(feed, atom)
                    for line, offset, at in _boxes(feed, tile.first_line(feed, tiling.problem), k):
                        with when(feed.side > 0 or tile.group_end is None or line < tile.group_end):
                            source.load(place + offset, (tile.at.batch, *at), full)

    def _map_for(self, tile: Tile, number: int) -> tuple[TensorMap, Index]:
        """A feed's map for this tile, and how many of the feed's lines it leaves out."""
        feed, whole = self.tiling.feeds[number], self.maps[number]
        address, left_out = whole.address, constant(0)
        if edge := self._edges[number]:
            real_lines = _lines_of(whole) - tile.first_line(feed, self.tiling.problem)
            is_edge = real_lines < feed.lines
            address = where(is_edge, edge.address, address)
            left_out = where(is_edge, feed.lines - real_lines, 0)
        return replace(whole, address=address, used_once=tile.uses_once[feed.side]), left_out


def _boxes(feed: Feed, first: Value, k: Value) -> Iterator[_Box]:
    """Lists the boxes that make up one atom of K."""
    for skipped in range(0, feed.lines, feed.box[not feed.k_major]):
        line = first + skipped
        yield line, skipped * ATOM_BYTES, (line, k) if feed.k_major else (k, line)
