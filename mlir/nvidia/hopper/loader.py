"""The one thread that keeps the ring full of A and B."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.values import Index, Value, as_value, constant, where
from epigemm.mlir.nvidia.hopper.ring import Ring
from epigemm.mlir.nvidia.hopper.scheduler import Tile
from epigemm.mlir.nvidia.hopper.tensor_map import TensorMap
from epigemm.spec.limits import ceil_div
from epigemm.spec.tiling.hopper import ATOM_BYTES, WGMMA_ROWS, Feed, HopperTiling

_Box = tuple[Value, int, tuple[Value, Value]]  # first line, offset in the stage, TMA's position


def _lines_of(k_major: TensorMap) -> Any:
    lines = k_major.matrix.shape[1]
    return lines.to("i32") if isinstance(lines, Value) else lines


class Loader:
    """`maps` load whole boxes of A and B. `spare` gives addresses for the maps of their edges."""

    def __init__(
        self, tiling: HopperTiling, ring: Ring, maps: Sequence[TensorMap], spare: Iterator[Value]
    ) -> None:
        self.tiling, self.ring, self.maps = tiling, ring, maps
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

    def _maps_for(self, tile: Tile) -> Iterator[tuple[TensorMap, Index]]:
        """Each feed's map for this tile, and how many of the feed's lines it leaves out."""
        firsts = tile.at.top, tile.at.left
        for feed, whole, edge, first, used_once in zip(
            self.tiling.feeds, self.maps, self._edges, firsts, tile.uses_once, strict=True
        ):
            address, left_out = whole.address, constant(0)
            if edge:
                real_lines = _lines_of(whole) - first
                is_edge = real_lines < feed.lines
                address = where(is_edge, edge.address, address)
                left_out = where(is_edge, feed.lines - real_lines, 0)
            yield replace(whole, address=address, used_once=used_once), left_out

    def load(self, tile: Tile, first_k_step: Index = 0) -> None:
        """Loads the steps of a tile. It skips the blocks of A's rows past the group's end."""
        tiling, lines = self.tiling, self.tiling.feeds[0].lines
        (a_map, a_left_out), (b_map, b_left_out) = self._maps_for(tile)
        blocks = ceil_div(lines, WGMMA_ROWS)
        left_out = (blocks - tile.live_blocks(0, blocks)) * min(lines, WGMMA_ROWS)
        left_out += a_left_out + b_left_out
        byte_count = tiling.stage_bytes - left_out * (tiling.atoms * ATOM_BYTES)
        for k_step in loop(first_k_step, as_value(tile.k_steps)):
            stage, full = self.ring.fill(tile.first_step + k_step, byte_count)
            for atom in range(tiling.atoms):
                k = tile.at.first_k + k_step * tiling.depth + atom * tiling.atom_depth
                a, b = (stage + self.ring.offset(operand, atom) for operand in (0, 1))
                for line, offset, at in _boxes(tiling.feeds[0], tile.at.top, k):
                    with when(True if tile.group_end is None else line < tile.group_end):
                        a_map.load(a + offset, (tile.at.batch, *at), full)
                for _, offset, at in _boxes(tiling.feeds[1], tile.at.left, k):
                    b_map.load(b + offset, (tile.at.batch, *at), full)


def _boxes(feed: Feed, first: Value, k: Value) -> Iterator[_Box]:
    """Lists the boxes that make up one atom of K."""
    for skipped in range(0, feed.lines, feed.box[not feed.k_major]):
        line = first + skipped
        yield line, skipped * ATOM_BYTES, (line, k) if feed.k_major else (k, line)
