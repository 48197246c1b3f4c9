"""The CPU: register tiles and cache blocks."""

import re
from collections.abc import Sequence

from epigemm.compiler.backends.base import (
    Backend,
    overridden,
    require,
    require_pipeline,
    require_unset,
    typical_m,
    valid_ones,
)
from epigemm.runtime.artifact import Resources
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.cpu_tiling import MAX_LOCAL_BYTES, LocalMemory, Multiplier
from epigemm.spec.cpus import Cpu
from epigemm.spec.limits import ceil_div, round_up
from epigemm.spec.problem import Problem


class Host(Backend):
    listing_suffix = ".s"
    target: Cpu

    def candidates(self, problem: Problem, given: Config) -> list[Config]:
        require_pipeline(given, [Pipeline.DATA_TILED, Pipeline.LINALG], self.target)
        require_unset(given, "waves", "stages")
        if given.pipeline is Pipeline.LINALG:
            require_unset(given, "tile", "instruction")
            return [overridden(Config(split_k=1), given)]
        multiplier = Multiplier.of(problem, self.target)
        m, n = typical_m(problem), max(problem.n, 1)
        if problem.outputs[0].layout == "C":
            m, n = n, m
        most_rows = (self.target.level.vector_registers - 4) // 2 // 3 * 3
        rows = _even_part(m, most_rows, 1)
        if given.tile:
            rows = max(x for x in range(1, most_rows + 1) if given.tile[0] % x == 0)
        instruction = given.instruction or (rows, 2 * multiplier.lanes, multiplier.depth)
        words = _even_part(
            max(problem.k, 1), 256 * multiplier.depth, multiplier.lanes * multiplier.depth
        )
        tile = (_even_part(m, 384, instruction[0]), _even_part(n, 256, instruction[1]), words)
        default = Config(
            pipeline=Pipeline.DATA_TILED, tile=tile, instruction=instruction, split_k=1
        )
        return valid_ones([overridden(default, given)], lambda x: self._check(x, multiplier))

    def _check(self, config: Config, multiplier: Multiplier) -> None:
        assert config.tile and config.instruction
        rows, columns, depth = config.instruction
        lanes, registers = multiplier.lanes, self.target.level.vector_registers
        require(
            columns % lanes == 0 and depth == multiplier.depth,
            config,
            f"the instruction must be M x a multiple of {lanes} x {multiplier.depth}",
        )
        needed = (rows + 1) * columns // lanes + 1
        require(needed <= registers, config, f"it needs {needed} of {registers} vector registers")
        granules = (rows, columns, lanes * depth)
        require(
            all(x % granule == 0 for x, granule in zip(config.tile, granules, strict=True)),
            config,
            f"the tile must be a multiple of {'x'.join(map(str, granules))}",
        )
        local = LocalMemory.of(config, multiplier).words * multiplier.word_bytes
        require(local <= MAX_LOCAL_BYTES, config, f"it needs {local} of {MAX_LOCAL_BYTES} bytes")

    def resources(self, listings: Sequence[str]) -> Resources:
        pattern = r"\b(vdpbf16ps|vpdpwssd|vfmadd\d+p[sd]|fmla|v?pmulld|v?mulp[sd])\b"
        found = re.findall(pattern, "\n".join(listings))
        return Resources(len(listings), max(found, key=found.count, default=None))


def _even_part(extent: int, most: int, granule: int) -> int:
    """The size that cuts `extent` into the fewest equal parts of about `most` at the most."""
    return round_up(ceil_div(extent, ceil_div(extent, most)), granule)
