"""A consumer warpgroup's product: its rows of the tile, over the tile's slice of K."""

from collections.abc import Callable

from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.values import Value, as_value, constant, where
from epigemm.mlir.nvidia import fragments, ptx
from epigemm.mlir.nvidia.hopper.block import ThreadBlock
from epigemm.mlir.nvidia.hopper.head_start import HeadStart
from epigemm.mlir.nvidia.hopper.scheduler import Tile
from epigemm.spec.tiling.hopper_feeds import (
    ATOM_ALIGNMENT,
    ATOM_BYTES,
    WGMMA_BYTES,
    WGMMA_ROWS,
    Feed,
)
from epigemm.spec.tiling.nvidia import WARP_ROWS

_SWIZZLE_128 = 1 << 62
WGMMAS_PER_ATOM = ATOM_BYTES // WGMMA_BYTES


class MainLoop:
    """wgmma reads both factors from shared memory, and keeps the sums.

    A *part* is the stretch of a step that one instruction multiplies.
    """

    def __init__(self, block: ThreadBlock, head: HeadStart | None, first_row: Value) -> None:
        self.block, self.tiling, self.first_row, self._head = block, block.tiling, first_row, head
        self.own_row = first_row + block.warp % 4 * WARP_ROWS + fragments.first_row(block.lane)
        self.parts = self.tiling.atoms * WGMMAS_PER_ATOM
        a, b = (self.tiling.feeds_of(side)[0] for side in (0, 1))
        self.wgmma = ptx.Wgmma(self.tiling.columns, self.tiling.types, (a.k_major, b.k_major))

    def multiply(
        self, tile: Tile, each_step: Callable[[Value], None], all_issued: Callable[[], None]
    ) -> list[Value]:
        """Returns this thread's accumulators, for one block of 64 rows after another."""
        first, acc = tile.first_step, self.zeros()
        for blocks, k_steps in self._loops(tile):
            for k_step in loop(0, k_steps, carry=acc):
                self.step(acc, blocks, self._read(first + k_step), first, k_step)
                each_step(k_step)
        all_issued()
        return self.finish(acc, first + (tile.k_steps - 1))

    def zeros(self) -> list[Value]:
        zero = constant(0, self.tiling.problem.accumulator_type.mlir)
        return ptx.settled([zero] * (self.tiling.row_blocks * self.tiling.columns // 2))

    def _loops(self, tile: Tile) -> list[tuple[int, Value]]:
        """There is a loop for each number of blocks that may have rows, and only one has steps."""
        most, k_steps = self.tiling.row_blocks, as_value(tile.k_steps)
        if isinstance(live := tile.live_blocks(self.tiling, self.first_row, most), int):
            return [(live, k_steps)]
        return [(blocks, where(live == blocks, k_steps, 0)) for blocks in range(most + 1)]

    def _read(self, step: Value) -> Value:
        if self._head:
            self._head.wait(step)
        stage = self.block.ring.read(step)
        if any(feed.is_copied for feed in self.tiling.feeds):
            ptx.publish_to_tma()  # wgmma reads shared memory as TMA does
        return stage

    def step(
        self, acc: list[Value], blocks: int, stage: Value, first: Value, k_step: Value
    ) -> None:
        """Multiplies the tile's step `k_step`. The tile's step 0 is the ring's `first`."""
        ptx.begin_wgmmas()
        for part in range(self.parts):
            for block, own in self.blocks(blocks):
                acc[own] = self.wgmma(
                    acc[own], self.rows(stage, part, block), self.columns(stage, part)
                )
        ptx.commit_wgmmas()
        ptx.await_wgmmas(1)
        self.release_previous(first, k_step)

    def release_previous(self, first: Value, k_step: Value) -> None:
        with when(k_step > 0):
            self.block.ring.release(first + k_step - 1, self.block.lane)

    def finish(self, acc: list[Value], last_step: Value) -> list[Value]:
        acc = ptx.await_wgmmas(0, acc)
        self.block.ring.release(last_step, self.block.lane)
        return acc

    def blocks(self, blocks: int) -> list[tuple[int, slice]]:
        """Lists each block of rows with its part of the accumulators."""
        count = self.tiling.columns // 2
        return [(i, slice(i * count, (i + 1) * count)) for i in range(blocks)]

    def place_of(self, block: int) -> tuple[Feed, int]:
        """The feed that has a block of rows, and the block's first line after `first_row`."""
        half, number = divmod(block, self.tiling.output_blocks)
        return self.tiling.feeds_of(0)[half], number * WGMMA_ROWS

    def rows(self, stage: Value, part: int, block: int) -> Value:
        feed, line = self.place_of(block)
        return _descriptor(feed, stage + self.first_row * ATOM_BYTES, part, line)

    def columns(self, stage: Value, part: int) -> Value:
        return _descriptor(self.tiling.feeds_of(1)[0], stage, part, 0)


def _descriptor(feed: Feed, start: Value, part: int, line: int) -> Value:
    """wgmma's descriptor of a factor has an address and two strides, all in units of 16 bytes."""
    atom, within = divmod(part, WGMMAS_PER_ATOM)
    offset = feed.offset + atom * feed.pitch + line * ATOM_BYTES
    # K runs along a line, or else across the lines of a square of one atom by one atom.
    offset += within * (WGMMA_BYTES if feed.k_major else WGMMA_BYTES // 2 * ATOM_BYTES)
    next_square = 16 if feed.k_major else feed.depth * ATOM_BYTES
    low = ((start & 0x3FFFF) >> 4) + ((offset >> 4) | (next_square >> 4) << 16)
    descriptor: Value = low.zero_extended("i64") | (ATOM_ALIGNMENT >> 4) << 32 | _SWIZZLE_128
    return descriptor
