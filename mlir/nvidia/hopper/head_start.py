"""The consumers load a block's first steps of K themselves, while the tensor maps are built.

Building a descriptor and then fetching it takes longer than a load from memory does, and a small
call is over in a few such times. `cp.async` needs no descriptor, so it can start at once.
"""

from collections.abc import Callable

from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.values import Value, as_value, constant, maximum, minimum
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.hopper.block import ThreadBlock
from epigemm.mlir.nvidia.hopper.copies import copy_step, corner_of
from epigemm.mlir.nvidia.hopper.scheduler import Place, Scheduler, Tile
from epigemm.mlir.nvidia.hopper.tensor_map import TensorMap
from epigemm.spec.tiling.hopper_feeds import Feed


class HeadStart:
    """It loads `steps` steps of the block's first tile."""

    @classmethod
    def of(cls, block: ThreadBlock, scheduler: Scheduler, first: Place) -> "HeadStart | None":
        return cls(block, scheduler.tile(first, constant(0))) if block.tiling.head_steps else None

    def __init__(self, block: ThreadBlock, tile: Tile) -> None:
        tiling, k = block.tiling, block.frame.extents.k
        self._tiling, self._ring, self._maps, self._tile = tiling, block.ring, block.feed_maps, tile
        self._landed, self._threads = block.head_barriers, 32 * tiling.consumer_warps
        # TMA takes over before a step that K cuts short, since it pads with zeros for free.
        whole_steps = maximum(as_value(k) - tile.at.first_k, 0) // tiling.depth
        self.steps = minimum(minimum(tile.k_steps, whole_steps), tiling.head_steps)
        if tiling.is_split:  # a slice of the summed form goes on to other factors
            self.steps = minimum(self.steps, as_value(tiling.product_steps(block.frame.extents)))

    def initialise(self) -> None:
        for step in range(self._tiling.head_steps):
            self._landed[step].initialise(self._threads)

    def load(self, thread: Value, initialise_barriers: Callable[[], None]) -> None:
        """Every consumer thread calls this. The first step's copies need not wait for barriers."""
        for step in loop(0, maximum(self.steps, 1)):
            with when(step < self.steps):
                for feed, source in zip(self._tiling.feeds, self._maps, strict=True):
                    if not feed.product:
                        self._copy(feed, source, step, thread)
            with when(step == 0):
                initialise_barriers()
            self._landed[step].arrive_after_copies()

    def wait(self, step: Value) -> None:
        """Waits for a step's copies, if it is one of the first."""
        with when(step < self.steps):
            self._landed[step].wait(0)
            ptx.publish_to_tma()  # wgmma reads shared memory as TMA does

    def _copy(self, feed: Feed, source: TensorMap, step: Value, thread: Value) -> None:
        at, line = self._tile.at, self._tile.first_line(feed, self._tiling.problem)
        corner = corner_of(feed, at.batch, line, at.first_k + step * self._tiling.depth)
        end = as_value(source.matrix.shape[1])
        copy_step(
            feed, source, self._ring.stage(self._ring.at(step)), corner, end, thread, self._threads
        )
