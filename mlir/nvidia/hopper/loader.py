"""The producer: one thread that keeps the ring full of A and B."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.values import Index, Value, as_value, minimum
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


class Loader:
    def __init__(
        self, tiling: HopperTiling, ring: Ring, maps: Sequence[TensorMap], rank: Value, k: Index
    ) -> None:
        self.tiling, self.ring, self.maps, self._rank = tiling, ring, maps, rank
        self._k = k

    def load(self, tile: Tile) -> None:
        """Loads each step of a tile. It skips the blocks of A's rows past the group's end."""
        tiling, lines = self.tiling, self.tiling.feeds[0].lines
        a_map, b_map = (
            replace(x, used_once=y) for x, y in zip(self.maps, tile.uses_once, strict=True)
        )
        blocks = ceil_div(lines, WGMMA_ROWS)
        left_out = (blocks - tile.live_blocks(0, blocks)) * min(lines, WGMMA_ROWS)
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

    def warm_l2(self, tile: Tile, thread: Value, threads: int) -> None:
        """Starts reading an operand that streams from memory, while the tensor maps are built."""
        tiling, at = self.tiling, tile.at
        atoms = _WARM_BYTES // tiling.stage_bytes * tiling.atoms
        end = minimum(at.first_k + tile.k_steps * tiling.depth, self._k)
        for feed, tensor_map, first, is_streamed in zip(
            tiling.feeds, self.maps, (at.top, at.left), tile.uses_once, strict=True
        ):
            if is_streamed is False or not (feed.k_major and atoms):
                continue
            matrix = tensor_map.matrix
            for number in loop(thread, feed.lines * atoms, threads):
                line, k = first + number // atoms, at.first_k + number % atoms * tiling.atom_depth
                places = zip((at.batch, line, k), matrix.strides, strict=True)
                offset = sum(index.to("i64") * step for index, step in places)
                with when((line < matrix.shape[1]) & (k < end) & is_streamed):
                    ptx.prefetch_to_l2(tensor_map.base + feed.dtype.bytes_for(offset))
