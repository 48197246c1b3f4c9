"""AMD GPUs: their configs, and what their assembly says."""

import re
from collections.abc import Sequence

from epigemm.compiler.backends.base import (
    Backend,
    check_tile_and_fuse,
    filling_split,
    overridden,
    require_pipeline,
    typical_m,
    valid_ones,
)
from epigemm.runtime.artifact import Resources
from epigemm.spec.amd_chips import AmdGpu
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.problem import Problem


class Amd(Backend):
    listing_suffix = ".rocmasm"
    target: AmdGpu

    def candidates(self, problem: Problem, given: Config) -> list[Config]:
        require_pipeline(given, [Pipeline.COMPUTE_V3], self.target)
        dtype = problem.product_type
        shapes = [instruction.shape for instruction in self.target.instructions_for(dtype)]
        depth = 128 // dtype.size
        tiles = [(128, 128, depth), (64, 64, depth)][typical_m(problem) < 256 :]
        defaults = (
            Config(
                pipeline=Pipeline.COMPUTE_V3,
                tile=tile,
                waves=waves,
                instruction=shapes[0] if shapes else None,
                stages=2,
                split_k=filling_split(problem, tile, self.target.compute_units, 1024),
            )
            for tile in tiles
            for waves in ((2, 2), (1, 1))
        )
        return valid_ones(
            (overridden(default, given) for default in defaults),
            lambda config: check_tile_and_fuse(config, self.target, dtype.size, shapes),
        )

    def resources(self, listings: Sequence[str]) -> Resources:
        text = "\n".join(listings)

        def most(key: str) -> int:
            return max(map(int, re.findall(rf"\.{key}:\s+(\d+)", text)), default=0)

        instruction = re.search(r"v_(?:mfma|wmma)_\w+", text)
        return Resources(
            dispatches=len(listings),
            instruction=instruction[0] if instruction else None,
            registers=most("vgpr_count"),
            shared_bytes=most("group_segment_fixed_size"),
            scratch_bytes=most("private_segment_fixed_size"),
        )
