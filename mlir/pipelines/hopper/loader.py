"""The producer: one thread that keeps the ring full of A and B."""

from collections.abc import Sequence

from epigemm.mlir.control import loop, when
from epigemm.mlir.pipelines.hopper import ptx
from epigemm.mlir.pipelines.hopper.ring import Ring
from epigemm.mlir.pipelines.hopper.scheduler import Tile
from epigemm.mlir.pipelines.hopper.tensor_map import TensorMap
from epigemm.mlir.values import Value, as_value
from epigemm.spec.hopper_tiling import ATOM_BYTES, Feed, HopperTiling
from epigemm.spec.problem import Matrix

_WARM_BYTES = 3 * 2**14  # about what arrives while a tensor map is built


def operand_map(feed: Feed, matrix: Matrix, base: Value, address: Value) -> TensorMap:
    """A box is one atom wide. Blocks that share the operand each load a part of its lines."""
    atom = ATOM_BYTES // feed.dtype.size
    if feed.k_major:
        return TensorMap(
            matrix, base, (feed.lines // feed.shared_by, atom), address, feed.used_once
        )
    return TensorMap(
        matrix.transposed(), base, (atom // feed.shared_by, atom), address, feed.used_once
    )


class Loader:
    def __init__(
        self, tiling: HopperTiling, ring: Ring, maps: Sequence[TensorMap], rank: Value
    ) -> None:
        self.tiling, self.ring, self.maps, self._rank = tiling, ring, maps, rank

    def load(self, tile: Tile) -> None:
        tiling = self.tiling
        for k_step in loop(0, as_value(tiling.k_steps)):
            stage, full = self.ring.fill(tile.number * tiling.k_steps + k_step)
            for atom in range(tiling.atoms):
                k = tile.first_k + k_step * tiling.depth + atom * tiling.atom_depth
                for operand, line in enumerate((tile.top, tile.left)):
                    destination = stage + self.ring.offset(operand, atom)
                    self._load_atom(operand, destination, tile.batch, line, k, full)

    def _load_atom(
        self,
        operand: int,
        destination: Value,
        batch: Value,
        line: Value,
        k: Value,
        full: ptx.Barrier,
    ) -> None:
        feed, tensor_map = self.tiling.feeds[operand], self.maps[operand]
        own = self._rank % feed.shared_by * tensor_map.box[0]
        destination += own * ATOM_BYTES
        if feed.k_major:
            tensor_map.load(destination, (batch, line + own, k), full, feed.shared_by)
            return
        for offset in range(0, feed.lines, self.tiling.atom_depth):
            at = (batch, k + own, line + offset)
            tensor_map.load(destination + offset * ATOM_BYTES, at, full, feed.shared_by)

    def warm_l2(self, tile: Tile, thread: Value, threads: int) -> None:
        """Starts reading an operand that streams from memory, while the tensor maps are built."""
        tiling = self.tiling
        atoms = min(_WARM_BYTES // tiling.stage_bytes, tiling.k_steps) * tiling.atoms
        for feed, tensor_map, first in zip(
            tiling.feeds, self.maps, (tile.top, tile.left), strict=True
        ):
            if not (feed.used_once and feed.k_major and atoms):
                continue
            matrix = tensor_map.matrix
            for number in loop(thread, feed.lines * atoms, threads):
                line, k = first + number // atoms, tile.first_k + number % atoms * tiling.atom_depth
                places = zip((tile.batch, line, k), matrix.strides, strict=True)
                offset = sum(index.to("i64") * step for index, step in places)
                with when((line < matrix.shape[1]) & (k < matrix.shape[2])):
                    ptx.prefetch_to_l2(tensor_map.base + offset * feed.dtype.size)
