"""The main loop for fp8, and for factors that are both quantised.

Each instruction's own sum covers at most one atom, since fp8's keeps only about 14 bits, and at
most one block of scales. It is then scaled and added in f32.
"""

import math
from collections.abc import Iterator

from epigemm.mlir.dsl.values import Value, constant, fma
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.fragments import first_column
from epigemm.mlir.nvidia.hopper.main_loop import WGMMAS_PER_ATOM, MainLoop
from epigemm.mlir.nvidia.hopper.scales import Entries
from epigemm.spec.tiling.hopper_feeds import WGMMA_BYTES


class PromotingLoop(MainLoop):
    """The instructions' registers follow the accumulators. Carried, they stay in one place."""

    def zeros(self) -> list[Value]:
        zero = constant(0, "i32" if self.tiling.types[0].is_integer else "f32")
        return super().zeros() + [zero] * (self.tiling.columns // 2)

    def step(
        self, acc: list[Value], blocks: int, stage: Value, first: Value, k_step: Value
    ) -> None:
        depths = (x.table.depth // WGMMA_BYTES for x in self.tiling.feeds if x.table)
        count = math.gcd(WGMMAS_PER_ATOM, *depths)
        work = [(x, *block) for x in range(0, self.parts, count) for block in self.blocks(blocks)]
        if not work:
            self.block.ring.release(first + k_step, self.block.lane)
        for start, block, own in work:
            ptx.begin_wgmmas()
            partial = acc[last := slice(-self.tiling.columns // 2, None)]
            for part in range(start, start + count):
                partial = self.wgmma(
                    partial, self.rows(stage, part, block), self.columns(stage, part), part > start
                )
            ptx.commit_wgmmas()
            scales = self._scales(stage, block, start * WGMMA_BYTES)
            # A few scales are read while wgmma runs. One for each column would not fit beside it.
            is_few = all(x.table.lines > 1 for x in self.tiling.feeds_of(1) if x.table)
            ready = list(scales) if is_few else scales
            acc[last] = ptx.await_wgmmas(0, partial)
            terms = [x.to("f32") for x in acc[last]]
            is_last = (start, block, own) == work[-1]
            if is_last and is_few:
                self.block.ring.release(first + k_step, self.block.lane)
            sums = zip(acc[own], terms, ready, strict=True)
            acc[own] = ptx.settled([x + y if z is None else fma(y, z, x) for x, y, z in sums])
            if is_last and not is_few:
                self.block.ring.release(first + k_step, self.block.lane)

    def finish(self, acc: list[Value], last_step: Value) -> list[Value]:
        return acc[: -self.tiling.columns // 2]

    def _scales(self, stage: Value, block: int, k: int) -> Iterator[Value | None]:
        """The scale of each of a block's registers, which is its row's times its column's."""
        (feed, line), lane = self.place_of(block), self.block.lane
        rows = feed.table and Entries(feed.table, stage, self.own_row)
        for half in self.tiling.feeds_of(1):
            columns = half.table and Entries(half.table, stage, first_column(lane))
            shared = half.table.lines if half.table else 1
            for register in range(self.tiling.width // 2):
                column = register // 4 * 8 + register % 2
                down = rows.scale(line + register // 2 % 2 * 8, k) if rows else None
                across = columns.scale(column - column % shared, k) if columns else None
                yield across if down is None else down if across is None else down * across
