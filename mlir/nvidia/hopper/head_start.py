"""The consumers load a block's first steps of K themselves, while the tensor maps are built.

Building a descriptor and then fetching it takes longer than a load from memory does, and a small
call is over in a few such times. `cp.async` needs no descriptor, so it can start at once.
"""

from collections.abc import Callable

from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.values import Value, as_value, constant, maximum, minimum
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.hopper.block import ThreadBlock
from epigemm.mlir.nvidia.hopper.scheduler import Place, Scheduler, Tile
from epigemm.mlir.nvidia.hopper.tensor_map import TensorMap
from epigemm.spec.tiling.hopper import ATOM_BYTES, Feed

_COPY_BYTES = 16
_COPIES_PER_LINE = ATOM_BYTES // _COPY_BYTES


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
        """Lays a feed's step out as TMA would. Lines outside the matrix keep what they hold."""
        tiling, at, dtype, side = self._tiling, self._tile.at, feed.dtype, self._tiling.atom_depth
        own_line, unit = thread // _COPIES_PER_LINE, thread % _COPIES_PER_LINE
        swizzled = own_line * ATOM_BYTES + (unit ^ own_line % 8) * _COPY_BYTES
        first, k = self._tile.first_line(feed, tiling.problem), at.first_k + step * tiling.depth
        row, column = (first, k) if feed.k_major else (k, first)
        row, column = row + own_line, column + unit * dtype.count_in(_COPY_BYTES)
        (_, height, width), strides = source.matrix.shape, source.matrix.strides
        places = zip((at.batch, row, column), strides, strict=True)
        own = source.base + dtype.bytes_for(sum(x.to("i64") * stride for x, stride in places))
        lines_left = as_value(height) - row if feed.k_major else as_value(width) - column
        if feed.k_major:
            lines_left = minimum(lines_left, feed.lines - own_line)
        for line in range(0, feed.lines, self._threads // _COPIES_PER_LINE):
            for atom in range(tiling.atoms):
                # An operand that is not K-major lies in squares. Each line of one has a single k.
                down, across, skipped = line, atom * side, line
                if not feed.k_major:
                    down, across = atom * side + line % side, (skipped := line - line % side)
                place = self._ring.offset(feed, atom) + line * ATOM_BYTES
                address = own + dtype.bytes_for(down * strides[1] + across)
                destination = self._ring.stage(step) + swizzled + place
                ptx.copy_async_if(lines_left > skipped, destination, address)
