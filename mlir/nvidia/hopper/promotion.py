"""The main loop for fp8, and for factors that are both quantised.

Each instruction's own sum covers at most one atom, since fp8's keeps only about 14 bits, and at
most one block of scales. It is then scaled and added in f32. A warpgroup issues no wgmma while it
adds, and the other's cover it only just, so it waits for nothing else between two of them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.values import Value, constant, fma
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.fragments import first_column
from epigemm.mlir.nvidia.hopper.main_loop import WGMMAS_PER_ATOM, MainLoop
from epigemm.mlir.nvidia.hopper.ring import Cursor
from epigemm.mlir.nvidia.hopper.scales import Entries
from epigemm.mlir.nvidia.hopper.scheduler import Tile
from epigemm.spec.tiling.hopper_feeds import WGMMA_BYTES, Feed

_REGISTERS_FOR_SUMS_AND_SCALES = 208


class _Run(NamedTuple):
    """The parts of a step that wgmma sums at once, for one block of rows."""

    parts: range
    block: int
    own: slice  # of the accumulators


class _Scale(NamedTuple):
    """Names an entry of a feed's table. Its line counts from the thread's own first."""

    feed: Feed
    line: int
    k: int


class PromotingLoop(MainLoop):
    def multiply(
        self, tile: Tile, each_step: Callable[[Value], None], all_issued: Callable[[], None]
    ) -> list[Value]:
        """The instructions' registers follow the accumulators. Carried, they stay in one place."""
        first, at = tile.first_step, self.block.ring.at(tile.first_step)
        zero = constant(0, "i32" if self.tiling.types[0].is_integer else "f32")
        state = [constant(0, "i1"), *at, *self.zeros(), *[zero] * self._count]
        for blocks, k_steps in self.loops(tile):
            for k_step in loop(0, k_steps, carry=state):
                is_full, at, acc = state[0], Cursor(*state[1 : 1 + len(at)]), state[1 + len(at) :]
                with when(~is_full):
                    self.read(first + k_step, at)
                is_full = self._step(acc, self._runs(blocks), at, partial(each_step, k_step))
                is_full &= first + k_step + 1 >= self.head.steps if self.head else True
                state[:] = is_full, *self.block.ring.after(at), *acc
        all_issued()
        return state[1 + len(at) : -self._count]

    @property
    def _count(self) -> int:
        """The registers of an instruction's sums."""
        return self.tiling.columns // 2

    def _step(
        self, acc: list[Value], runs: list[_Run], at: Cursor, meanwhile: Callable[[], None]
    ) -> Value:
        """Returns whether the next step is full. It asks before the last FMAs, which hide that."""
        ring, scale_of, reads_late = self.block.ring, self._reader(at), not self._holds_scales

        def release() -> Value:
            ring.release(at, self.block.lane)
            return ring.is_full(ring.after(at))

        is_full = None
        for run in runs:
            for name in () if reads_late else chain(*self._scales(run)):
                scale_of(name)
            sums = self._start(acc, run, at)
            if run is runs[0]:
                meanwhile()
            acc[-self._count :] = sums = ptx.await_wgmmas(0, sums)
            if run is runs[-1] and not reads_late:
                is_full = release()
            self._add(acc, run, [x.to("f32") for x in sums], scale_of)
        if not runs:
            meanwhile()
        return release() if is_full is None else is_full

    def _runs(self, blocks: int) -> list[_Run]:
        depths = (x.table.depth // WGMMA_BYTES for x in self.tiling.feeds if x.table)
        count = math.gcd(WGMMAS_PER_ATOM, *depths)
        starts = range(0, self.parts, count)
        return [_Run(range(x, x + count), *block) for x in starts for block in self.blocks(blocks)]

    def _start(self, acc: list[Value], run: _Run, at: Cursor) -> list[Value]:
        sums = acc[-self._count :]
        ptx.begin_wgmmas()
        for part in run.parts:
            factors = self.rows(at, part, run.block), self.columns(at, part)
            sums = self.wgmma(sums, *factors, adds=part > run.parts[0])
        ptx.commit_wgmmas()
        return sums

    def _add(
        self, acc: list[Value], run: _Run, terms: Sequence[Value],
        scale_of: Callable[[_Scale], Value],
    ) -> None:  # fmt: skip
        def added(total: Value, term: Value, names: list[_Scale]) -> Value:
            scales = [*map(scale_of, names)]
            return (
                fma(term, math.prod(scales[1:], start=scales[0]), total) if names else total + term
            )

        acc[run.own] = ptx.settled([*map(added, acc[run.own], terms, self._scales(run))])

    def _scales(self, run: _Run) -> Iterator[list[_Scale]]:
        """The scales of each of a block's registers: any of its row's and its column's."""
        (feed, line), k = self.place_of(run.block), run.parts[0] * WGMMA_BYTES
        for half in self.tiling.feeds_of(1):
            for register in range(self.tiling.width // 2):
                lines = line + register // 2 % 2 * 8, register // 4 * 8 + register % 2
                yield [
                    _Scale(x, *Entries.key(x.table, own, k))
                    for x, own in zip((feed, half), lines, strict=True)
                    if x.table
                ]

    @property
    def _holds_scales(self) -> bool:
        """Whether there are registers to read a run's scales before it starts."""
        count = len({*chain(*self._scales(self._runs(1)[0]))})
        return self.tiling.accumulators + 2 * count <= _REGISTERS_FOR_SUMS_AND_SCALES

    def _reader(self, at: Cursor) -> Callable[[_Scale], Value]:
        tables, own = self.block.ring.tables(at), (self.own_row, first_column(self.block.lane))
        entries = {x: Entries(x.table, tables, own[x.side]) for x in self.tiling.feeds if x.table}
        return lambda name: entries[name.feed].scale(name.line, name.k)
