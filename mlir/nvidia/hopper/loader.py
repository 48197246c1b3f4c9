"""The producer: one thread that keeps the ring full of A and B."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.values import Index, Value, as_value, constant, minimum, where
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.hopper.ring import Ring
from epigemm.mlir.nvidia.hopper.scheduler import Tile
from epigemm.mlir.nvidia.hopper.tensor_map import TensorMap
from epigemm.spec.limits import ceil_div
from epigemm.spec.signature import Matrix
from epigemm.spec.tiling.hopper import ATOM_BYTES, WGMMA_ROWS, Feed, HopperTiling

_WARM_BYTES = 3 * 2**14  # about what arrives while a tensor map is built

_Box = tuple[Value, Value, tuple[Value, Value]]  # first line, offset in the stage, TMA's position


def operand_map(feed: Feed, matrix: Matrix, base: Value, address: Value) -> TensorMap:
    matrix = matrix if feed.k_major else matrix.transposed()
    return TensorMap(matrix, base, feed.box, address)


def _lines_of(k_major: TensorMap) -> Any:
    lines = k_major.matrix.shape[1]
    return lines.to("i32") if isinstance(lines, Value) else lines


class Loader:
    """`maps` load whole boxes of A and B. `spare` gives addresses for the maps of their edges."""

    def __init__(
        self, tiling: HopperTiling, ring: Ring, maps: Sequence[TensorMap], spare: Iterator[Value],
        rank: Value,
    ) -> None:  # fmt: skip
        self.tiling, self.ring, self.maps, self._rank = tiling, ring, maps, rank
        self._edges = [
            replace(x, box=(_lines_of(x) % feed.lines, feed.box[1]), address=next(spare))
            if feed.has_edge
            else None
            for feed, x in zip(tiling.feeds, maps, strict=True)
        ]

    def whole_maps(self) -> Iterator[tuple[TensorMap, bool | Value]]:
        """Lists each with whether this call needs it. A cluster may have a tile past the edge."""
        for feed, whole in zip(self.tiling.feeds, self.maps, strict=True):
            may_go_unused = feed.has_edge and self.tiling.cluster_size == 1
            yield whole, _lines_of(whole) >= feed.lines if may_go_unused else True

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
                is_edge = (real_lines > 0) & (real_lines < feed.lines)
                address = where(is_edge, edge.address, address)
                left_out = where(is_edge, feed.lines - real_lines, 0)
            yield replace(whole, address=address, used_once=used_once), left_out

    def load(self, tile: Tile) -> None:
        """Loads each step of a tile. It skips the blocks of A's rows past the group's end."""
        tiling, lines = self.tiling, self.tiling.feeds[0].lines
        (a_map, a_left_out), (b_map, b_left_out) = self._maps_for(tile)
        blocks = ceil_div(lines, WGMMA_ROWS)
        left_out = (blocks - tile.live_blocks(0, blocks)) * min(lines, WGMMA_ROWS)
        left_out += a_left_out + b_left_out
        byte_count = tiling.stage_bytes - left_out * (tiling.atoms * ATOM_BYTES)
        for k_step in loop(0, as_value(tile.k_steps)):
            stage, full = self.ring.fill(tile.first_step + k_step, byte_count)
            for atom in range(tiling.atoms):
                k = tile.at.first_k + k_step * tiling.depth + atom * tiling.atom_depth
                a, b = (stage + self.ring.offset(operand, atom) for operand in (0, 1))
                for line, offset, at in self._boxes(tiling.feeds[0], tile.at.top, k):
                    with when(True if tile.group_end is None else line < tile.group_end):
                        a_map.load(
                            a + offset, (tile.at.batch, *at), full, tiling.feeds[0].shared_by
                        )
                for _, offset, at in self._boxes(tiling.feeds[1], tile.at.left, k):
                    b_map.load(b + offset, (tile.at.batch, *at), full, tiling.feeds[1].shared_by)

    def _boxes(self, feed: Feed, first: Value, k: Value) -> Iterator[_Box]:
        """Lists the boxes that make up this thread block's part of one atom of K."""
        (height, width), own = feed.box, self._rank % feed.shared_by * feed.box[0]
        lines, step = (
            (feed.lines // feed.shared_by, height) if feed.k_major else (feed.lines, width)
        )
        for skipped in range(0, lines, step):
            line = first + skipped
            at = (line + own, k) if feed.k_major else (k + own, line)
            yield line, (own + skipped) * ATOM_BYTES, at

    def warm_l2(self, tile: Tile, depth: Index, thread: Value, threads: int) -> None:
        """Starts reading A and B from memory, while the tensor maps are built.

        The blocks that share an operand's lines each take another stretch of K.
        """
        tiling, at, atom = self.tiling, tile.at, self.tiling.atom_depth
        atoms = max(_WARM_BYTES * tiling.atoms // tiling.stage_bytes, 1)
        end = minimum(at.first_k + tile.k_steps * tiling.depth, as_value(depth).to("i32"))
        turns = at.left // tiling.columns, at.top // tiling.rows
        for feed, tensor_map, first, turn in zip(
            tiling.feeds, self.maps, (at.top, at.left), turns, strict=True
        ):
            matrix, start = tensor_map.matrix, at.first_k + minimum(turn, 2**10) * (atoms * atom)
            with when(start < end):
                pieces = atoms if feed.k_major else feed.lines // atom  # of 128 bytes, in a row
                for number in loop(thread, feed.lines * atoms, threads):
                    row, column = number // pieces, number % pieces * atom
                    line, k = (row, column) if feed.k_major else (column, row)
                    line, k = first + line, start + k
                    position = (line, k) if feed.k_major else (k, line)
                    places = zip((at.batch, *position), matrix.strides, strict=True)
                    offset = sum(index.to("i64") * step for index, step in places)
                    with when((line < matrix.shape[2 - feed.k_major]) & (k < end)):
                        ptx.prefetch_to_l2(tensor_map.base + feed.dtype.bytes_for(offset))
