"""NVIDIA GPUs: their configs, and what their PTX says."""

import logging
import re
from collections.abc import Sequence

from epigemm.compiler.backends import hopper
from epigemm.compiler.backends.base import (
    Backend,
    check_tile_and_fuse,
    filling_split,
    overridden,
    require,
    require_pipeline,
    tile_count,
    valid_ones,
)
from epigemm.runtime.artifact import Resources
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.errors import UsageError
from epigemm.spec.problem import Problem
from epigemm.spec.targets import NvidiaGpu

log = logging.getLogger("epigemm")


class Nvidia(Backend):
    listing_suffix = ".ptx"
    target: NvidiaGpu

    def candidates(self, problem: Problem, given: Config) -> list[Config]:
        offered = [*hopper.PIPELINES * self.target.has_wgmma, Pipeline.LINALG]
        require_pipeline(given, offered, self.target)
        if given.pipeline is Pipeline.LINALG or not self.target.has_wgmma:
            return self._linalg(problem, given)
        try:
            if reason := hopper.why_not(problem):
                raise UsageError(f"{reason}; use the linalg pipeline")
            return hopper.candidates(problem, self.target, given)
        except UsageError as refusal:
            if given.pipeline:
                raise
            log.info("%s falls back to linalg, since %s", problem, reason or refusal)
            return self._linalg(problem, given)

    def _linalg(self, problem: Problem, given: Config) -> list[Config]:
        dtype = self.target.linalg_operand_type(problem.product_type)
        shapes = [instruction.shape for instruction in self.target.instructions_for(dtype)]
        tiles = [(128, 128, 64), (64, 64, 64)] if shapes else [(64, 64, 16), (32, 32, 16)]
        if tile_count(problem, tiles[0]) < self.target.compute_units:
            tiles.reverse()

        def check(config: Config) -> None:
            check_tile_and_fuse(config, self.target, dtype.size, shapes)
            require(
                config.stages == 1, config, "IREE prefetches only on AMD, so linalg has 1 stage"
            )

        defaults = (
            Config(
                pipeline=Pipeline.LINALG,
                tile=tile,
                waves=waves,
                instruction=shapes[0] if shapes else None,
                stages=1,
                split_k=filling_split(problem, given.tile or tile, self.target.compute_units, 512),
            )
            for tile in tiles
            for waves in ((2, 2), (1, 1))
        )
        return valid_ones((overridden(default, given) for default in defaults), check)

    def resources(self, listings: Sequence[str]) -> Resources:
        """Registers and spills are for the driver's assembler to decide, so they are not known."""
        instruction = re.search(r"\b(?:wgmma\.mma_async|mma\.sync)[\w.]+", "\n".join(listings))
        return Resources(len(listings), instruction[0] if instruction else None)
