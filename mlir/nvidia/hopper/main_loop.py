"""A consumer warpgroup's product: its rows of the tile, over the tile's slice of K."""

from collections.abc import Callable
from functools import partial

from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.values import Value, as_value, constant, where
from epigemm.mlir.nvidia import fragments, ptx
from epigemm.mlir.nvidia.hopper.block import ThreadBlock
from epigemm.mlir.nvidia.hopper.head_start import HeadStart
from epigemm.mlir.nvidia.hopper.ring import Cursor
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
        self.block, self.tiling, self.first_row, self.head = block, block.tiling, first_row, head
        self.own_row = first_row + block.warp % 4 * WARP_ROWS + fragments.first_row(block.lane)
        starts = block.memory + first_row * ATOM_BYTES, block.memory
        self._origins = [(x & 0x3FFFF) >> 4 for x in starts]  # of the rows and columns, in stage 0
        self.parts = self.tiling.atoms * WGMMAS_PER_ATOM
        a, b = (self.tiling.feeds_of(side)[0] for side in (0, 1))
        self.wgmma = ptx.Wgmma(self.tiling.columns, self.tiling.types, (a.k_major, b.k_major))

    def multiply(
        self, tile: Tile, each_step: Callable[[Value], None], all_issued: Callable[[], None]
    ) -> list[Value]:
        """Returns this thread's accumulators, for one block of 64 rows after another."""
        first, acc, ring = tile.first_step, self.zeros(), self.block.ring
        for blocks, k_steps in self.loops(tile):
            for k_step in loop(0, k_steps, carry=acc):
                self.read(first + k_step, at := ring.at(first + k_step))
                self.step(acc, blocks, at, partial(self._release_previous, first, k_step))
                each_step(k_step)
        all_issued()
        acc = ptx.await_wgmmas(0, acc)
        ring.release(ring.at(first + (tile.k_steps - 1)), self.block.lane)
        return acc

    def zeros(self) -> list[Value]:
        zero = constant(0, self.tiling.problem.accumulator_type.mlir)
        return ptx.settled([zero] * (self.tiling.row_blocks * self.tiling.columns // 2))

    def loops(self, tile: Tile) -> list[tuple[int, Value]]:
        """There is a loop for each number of blocks that may have rows, and only one has steps."""
        most, k_steps = self.tiling.row_blocks, as_value(tile.k_steps)
        if isinstance(live := tile.live_blocks(self.tiling, self.first_row, most), int):
            return [(live, k_steps)]
        return [(blocks, where(live == blocks, k_steps, 0)) for blocks in range(most + 1)]

    def read(self, step: Value, at: Cursor) -> None:
        """Waits until wgmma may read the step."""
        if self.head:
            self.head.wait(step)
        self.block.ring.read(at)
        if self.tiling.has_copies:
            ptx.publish_to_tma()  # wgmma reads shared memory as TMA does

    def step(
        self, acc: list[Value], blocks: int, at: Cursor, release_previous: Callable[[], None]
    ) -> None:
        ptx.begin_wgmmas()
        for part in range(self.parts):
            for block, own in self.blocks(blocks):
                acc[own] = self.wgmma(acc[own], self.rows(at, part, block), self.columns(at, part))
        ptx.commit_wgmmas()
        ptx.await_wgmmas(1)
        release_previous()

    def _release_previous(self, first: Value, k_step: Value) -> None:
        with when(k_step > 0):
            self.block.ring.release(self.block.ring.at(first + k_step - 1), self.block.lane)

    def blocks(self, blocks: int) -> list[tuple[int, slice]]:
        """Lists each block of rows with its part of the accumulators."""
        count = self.tiling.columns // 2
        return [(i, slice(i * count, (i + 1) * count)) for i in range(blocks)]

    def place_of(self, block: int) -> tuple[Feed, int]:
        """The feed that has a block of rows, and the block's first line after `first_row`."""
        half, number = divmod(block, self.tiling.output_blocks)
        return self.tiling.feeds_of(0)[half], number * WGMMA_ROWS

    def rows(self, at: Cursor, part: int, block: int) -> Value:
        feed, line = self.place_of(block)
        return self._descriptor(feed, at, part, line)

    def columns(self, at: Cursor, part: int) -> Value:
        return self._descriptor(self.tiling.feeds_of(1)[0], at, part, 0)

    def _descriptor(self, feed: Feed, at: Cursor, part: int, line: int) -> Value:
        """wgmma's descriptor of a factor has an address and two strides, in units of 16 bytes."""
        atom, within = divmod(part, WGMMAS_PER_ATOM)
        offset = feed.offset + atom * feed.pitch + line * ATOM_BYTES
        # K runs along a line, or else across the lines of a square of one atom by one atom.
        offset += within * (WGMMA_BYTES if feed.k_major else WGMMA_BYTES // 2 * ATOM_BYTES)
        next_square = 16 if feed.k_major else feed.depth * ATOM_BYTES
        low = self._origins[feed.side] + at.stage * (self.tiling.stage_bytes >> 4)
        low += (offset >> 4) | (next_square >> 4) << 16
        descriptor: Value = low.zero_extended("i64") | (ATOM_ALIGNMENT >> 4) << 32 | _SWIZZLE_128
        return descriptor
