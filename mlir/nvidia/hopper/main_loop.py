"""A consumer warpgroup's product: its rows of the tile, over the tile's slice of K."""

from collections.abc import Callable

from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.values import Value, as_value, constant, where
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.hopper.head_start import HeadStart
from epigemm.mlir.nvidia.hopper.ring import Ring
from epigemm.mlir.nvidia.hopper.scheduler import Tile
from epigemm.spec.tiling.hopper import (
    ATOM_ALIGNMENT,
    ATOM_BYTES,
    WGMMA_BYTES,
    WGMMA_ROWS,
    HopperTiling,
)

_SWIZZLE_128 = 1 << 62
_WGMMAS_PER_ATOM = ATOM_BYTES // WGMMA_BYTES


class MainLoop:
    def __init__(
        self,
        tiling: HopperTiling,
        ring: Ring,
        head: HeadStart | None,
        first_row: Value,
        lane: Value,
    ) -> None:
        self.tiling, self.ring, self._first_row, self._lane = tiling, ring, first_row, lane
        self._head = head
        a, b = tiling.feeds[:2]
        self._wgmma = ptx.Wgmma(tiling.columns, (a.dtype, b.dtype), (a.k_major, b.k_major))

    def multiply(
        self, tile: Tile, each_step: Callable[[Value], None], all_issued: Callable[[], None]
    ) -> list[Value]:
        """Returns this thread's accumulators, for one block of 64 rows after another."""
        tiling, first = self.tiling, tile.first_step
        zero = constant(0, tiling.problem.accumulator_type.mlir)
        acc = ptx.settled([zero] * (tiling.row_blocks * tiling.columns // 2))
        for blocks, k_steps in self._loops(tile):
            for k_step in loop(0, k_steps, carry=acc):
                if self._head:
                    self._head.wait(first + k_step)
                stage = self.ring.read(first + k_step)
                if tiling.promotes:
                    self._step_with_promotion(acc, blocks, stage, first + k_step)
                else:
                    self._step(acc, blocks, stage)
                    ptx.await_wgmmas(1)  # the step before has now been read
                    with when(k_step > 0):
                        self.ring.release(first + k_step - 1, self._lane)
                each_step(k_step)
        all_issued()
        if not tiling.promotes:
            acc = ptx.await_wgmmas(0, acc)
            self.ring.release(first + (tile.k_steps - 1), self._lane)
        return acc

    def _loops(self, tile: Tile) -> list[tuple[int, Value]]:
        """There is a loop for each number of blocks that may have rows, and only one has steps."""
        most, k_steps = self.tiling.row_blocks, as_value(tile.k_steps)
        if isinstance(live := tile.live_blocks(self._first_row, most), int):
            return [(live, k_steps)]
        return [(blocks, where(live == blocks, k_steps, 0)) for blocks in range(most + 1)]

    def _step(self, acc: list[Value], blocks: int, stage: Value) -> None:
        ptx.begin_wgmmas()
        for atom in range(self.tiling.atoms):
            for part in range(_WGMMAS_PER_ATOM):
                for block, own in self._blocks(blocks):
                    acc[own] = self._wgmma(acc[own], *self._descriptors(stage, atom, part, block))
        ptx.commit_wgmmas()

    def _step_with_promotion(
        self, acc: list[Value], blocks: int, stage: Value, step: Value
    ) -> None:
        """fp8 instructions keep about 14 bits, so each sums only one atom; the rest is in f32."""
        work = [
            (atom, *block) for atom in range(self.tiling.atoms) for block in self._blocks(blocks)
        ]
        if not work:
            self.ring.release(step, self._lane)
        for atom, block, own in work:
            ptx.begin_wgmmas()
            partial = None
            for part in range(_WGMMAS_PER_ATOM):
                partial = self._wgmma(partial, *self._descriptors(stage, atom, part, block))
            assert partial
            ptx.commit_wgmmas()
            partial = ptx.await_wgmmas(0, partial)
            if (atom, block, own) == work[-1]:
                self.ring.release(step, self._lane)
            acc[own] = ptx.settled([x + y for x, y in zip(acc[own], partial, strict=True)])

    def _blocks(self, blocks: int) -> list[tuple[int, slice]]:
        """Lists each block of rows with its part of the accumulators."""
        count = self.tiling.columns // 2
        return [(i, slice(i * count, (i + 1) * count)) for i in range(blocks)]

    def _descriptors(self, stage: Value, atom: int, part: int, block: int) -> list[Value]:
        """wgmma's descriptors of A and B. Each has an address and two strides, all in 16 bytes."""
        descriptors = []
        for operand, feed in enumerate(self.tiling.feeds[:2]):
            start = stage + self._first_row * ATOM_BYTES if operand == 0 else stage
            offset = self.ring.offset(feed, atom) + (operand == 0) * block * WGMMA_ROWS * ATOM_BYTES
            # K runs along a line, or else across the lines of a square of one atom by one atom.
            offset += part * (WGMMA_BYTES if feed.k_major else WGMMA_BYTES // 2 * ATOM_BYTES)
            next_square = 16 if feed.k_major else self.tiling.atom_depth * ATOM_BYTES
            low = ((start & 0x3FFFF) >> 4) + ((offset >> 4) | (next_square >> 4) << 16)
            descriptors.append(
                low.zero_extended("i64") | (ATOM_ALIGNMENT >> 4) << 32 | _SWIZZLE_128
            )
        return descriptors
