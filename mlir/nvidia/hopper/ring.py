"""The stages of shared memory that pass between the producer and the consumers.

Steps of K are numbered through all of a block's tiles, and step n uses stage n % stages.
"""

from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.values import Index, Value, as_value
from epigemm.mlir.nvidia.ptx import Barrier
from epigemm.spec.tiling.hopper import HopperTiling


class Ring:
    def __init__(self, tiling: HopperTiling, memory: Value, barriers: Barrier) -> None:
        self.tiling, self._memory, self._stages = tiling, memory, tiling.config.stages
        self._full, self._empty = barriers, barriers[tiling.config.stages]
        self.barrier_count = 2 * tiling.config.stages

    def initialise_full(self, skipped: Index) -> None:
        """TMA has no part in the first `skipped` steps, which are loaded elsewhere."""
        for stage in range(self._stages):
            self._full[stage].initialise(self.tiling.uses_tma + self.tiling.has_assistants)
        for step in loop(0, as_value(skipped)):
            self._full[step].arrive()

    def initialise_empty(self) -> None:
        for stage in range(self._stages):
            self._empty[stage].initialise(4 * self.tiling.warpgroups_per_tile)

    def stage(self, number: Value) -> Value:
        return self._memory + number * self.tiling.stage_bytes

    def fill(self, step: Value) -> tuple[Value, Barrier]:
        """Waits until the step's stage is free. Returns it, and the barrier for its loads."""
        stage = step % self._stages
        self._empty[stage].wait(step // self._stages - 1)
        return self.stage(stage), self._full[stage]

    def read(self, step: Value) -> Value:
        """Waits until the step's stage is full, and returns it."""
        stage = step % self._stages
        self._full[stage].wait(step // self._stages)
        return self.stage(stage)

    def release(self, step: Value, lane: Value) -> None:
        """Each warp that read the step's stage calls this."""
        with when(lane == 0):
            self._empty[step % self._stages].arrive()
