"""The stages of shared memory that pass between the producer and the consumers.

Steps of K are numbered through all of a block's tiles, and step n uses stage n % stages.
"""

from typing import NamedTuple

from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.values import Index, Value, as_value, where
from epigemm.mlir.nvidia.ptx import Barrier
from epigemm.spec.tiling.hopper import ASSISTANTS, ASSISTING_THREADS, HopperTiling


class Cursor(NamedTuple):
    """Where a step lies in the ring."""

    stage: Value
    lap: Value
    tables: Value  # scales have a longer ring, since those of several steps come at once


class Ring:
    def __init__(self, tiling: HopperTiling, memory: Value, barriers: Barrier) -> None:
        self.tiling, self._memory, self._stages = tiling, memory, tiling.config.stages
        self._full, self._empty = barriers, barriers[tiling.config.stages]
        self.barrier_count = 2 * tiling.config.stages

    def initialise_full(self, skipped: Index) -> None:
        """TMA has no part in the first `skipped` steps, which are loaded elsewhere."""
        tiling, arrivals = self.tiling, 1
        arrivals += ASSISTING_THREADS * (tiling.has_copies or tiling.copies_tables)
        arrivals += ASSISTANTS * (tiling.has_tables and not tiling.copies_tables)
        for stage in range(self._stages):
            self._full[stage].initialise(arrivals)
        for step in loop(0, as_value(skipped)):
            self._full[step].arrive()

    def initialise_empty(self) -> None:
        for stage in range(self._stages):
            self._empty[stage].initialise(4 * self.tiling.warpgroups_per_tile)

    def at(self, step: Value) -> Cursor:
        return Cursor(step % self._stages, step // self._stages, step % self.tiling.table_sets)

    def after(self, at: Cursor) -> Cursor:
        """The next step's, without a division."""
        is_last, tables = at.stage == self._stages - 1, at.tables + 1
        return Cursor(
            where(is_last, 0, at.stage + 1),
            at.lap + is_last.to("i32"),
            where(tables == self.tiling.table_sets, 0, tables),
        )

    def stage(self, at: Cursor) -> Value:
        return self._memory + at.stage * self.tiling.stage_bytes

    def tables(self, at: Cursor) -> Value:
        return self._memory + self.tiling.tables_offset + at.tables * self.tiling.table_bytes

    def fill(self, at: Cursor) -> tuple[Value, Barrier]:
        """Waits until the step's stage is free. Returns it, and the barrier for its loads."""
        self._empty[at.stage].wait(at.lap - 1)
        return self.stage(at), self._full[at.stage]

    def read(self, at: Cursor) -> None:
        """Waits until the step's stage is full."""
        self._full[at.stage].wait(at.lap)

    def is_full(self, at: Cursor) -> Value:
        return self._full[at.stage].is_past(at.lap)

    def release(self, at: Cursor, lane: Value) -> None:
        """Each warp that read the step's stage calls this."""
        with when(lane == 0):
            self._empty[at.stage].arrive()
