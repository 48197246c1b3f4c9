"""NVIDIA GPUs: their configs, and what their PTX says."""

import logging
import re
from collections.abc import Sequence

from epigemm.compiler.nvidia import hopper
from epigemm.compiler.search.base import (
    Backend,
    check_tile_and_fuse,
    filling_split,
    overridden,
    require,
    require_pipeline,
    valid_ones,
)
from epigemm.compiler.search.cost_model import Schedule
from epigemm.runtime.store.artifact import Resources
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.errors import UsageError
from epigemm.spec.limits import round_up
from epigemm.spec.problem import Problem
from epigemm.spec.targets.nvidia import NvidiaGpu
from epigemm.spec.tiling.slices import Slices

log = logging.getLogger("epigemm")

# The share of the peak matrix rate that the linalg pipeline reaches.
_MMA_SYNC_SPEED, _FMA_SPEED = 0.3, 0.03


class Nvidia(Backend):
    listing_suffix = ".ptx"
    target: NvidiaGpu

    def schedules(self, problem: Problem, given: Config) -> dict[Config, Schedule]:
        offered = [*hopper.PIPELINES * self.target.has_wgmma, Pipeline.LINALG]
        require_pipeline(given, offered, self.target)
        if given.pipeline is Pipeline.LINALG or not self.target.has_wgmma:
            return self._linalg(problem, given)
        try:
            return hopper.schedules(problem, self.target, given)
        except UsageError as refusal:
            if given.pipeline:
                raise
            log.info("%s falls back to linalg, since %s", problem, refusal)
            return self._linalg(problem, given)

    def fallback_reason(self, problem: Problem, given: Config) -> str | None:
        if given.pipeline or not self.target.has_wgmma:
            return None
        try:
            hopper.schedules(problem, self.target, given)
        except UsageError as refusal:
            return str(refusal)
        return None

    def _linalg(self, problem: Problem, given: Config) -> dict[Config, Schedule]:
        dtype = self.target.linalg_operand_type(problem.product_type)
        units = self.target.compute_units
        shapes = [instruction.shape for instruction in self.target.instructions_for(dtype)]
        tiles = [(128, 128, 64), (64, 64, 64)] if shapes else [(64, 64, 16), (32, 32, 16)]
        step = shapes[0] if shapes else (4, 8)

        def check(config: Config) -> None:
            check_tile_and_fuse(config, self.target, dtype.size, shapes)
            require(
                config.stages == 1, config, "IREE prefetches only on AMD, so linalg has 1 stage"
            )

        def schedule(config: Config) -> Schedule:
            assert config.tile and config.split_k
            rows, columns, depth = config.tile
            slices = Slices.of(max(problem.k, 1), config.split_k, depth, 16)
            speed = _MMA_SYNC_SPEED if shapes else _FMA_SPEED * 4 / max(dtype.size, 4)
            loaded = (rows + columns) * dtype.size
            flops = self.target.matrix_flops / units * speed
            padded = round_up(slices.length, depth)
            return Schedule((rows, columns), padded, slices.count, flops, loaded, loaded * depth)

        defaults = (
            Config(
                pipeline=Pipeline.LINALG,
                tile=tile,
                waves=(2 - tile[0] // step[0] % 2, 2 - tile[1] // step[1] % 2),
                instruction=shapes[0] if shapes else None,
                stages=1,
                split_k=split_k,
            )
            for tile in ([given.tile] if given.tile else tiles)
            for split_k in (1, filling_split(problem, tile, units, 512))
        )
        configs = valid_ones((overridden(default, given) for default in defaults), check)
        return {config: schedule(config) for config in configs}

    def resources(self, listings: Sequence[str]) -> Resources:
        """Registers and spills are for the driver's assembler to decide, so they are not known."""
        instruction = re.search(r"\b(?:wgmma\.mma_async|mma\.sync)[\w.]+", "\n".join(listings))
        return Resources(len(listings), instruction[0] if instruction else None)
