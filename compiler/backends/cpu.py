"""The CPU: register tiles and cache blocks."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from epigemm.compiler.backends.base import (
    Backend,
    overridden,
    require,
    require_pipeline,
    require_unset,
    valid_ones,
)
from epigemm.compiler.cost_model import Schedule, typical_m
from epigemm.runtime.artifact import Resources
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.cpu_tiling import MAX_LOCAL_BYTES, LocalMemory, Multiplier, is_transposed
from epigemm.spec.cpus import Cpu
from epigemm.spec.limits import ceil_div, round_up
from epigemm.spec.problem import Problem
from epigemm.spec.workspace import Slices

_TILES = (
    (1024, 336), (1024, 192), (768, 384), (512, 512), (512, 384), (512, 256), (384, 192),
    (192, 256), (192, 128), (96, 128), (48, 64),
)  # fmt: skip
_B_SHARE_OF_L2 = 9 / 16  # the rest is for A and the sums to pass through
_MOST_PANEL_ROWS, _STREAMED_ROWS = 12, 8
_MOST_WORDS = 512  # of K in a block, so that a panel of A stays in L1

# Against a multiply-add: loading a word from L1, a vector from L2, and a vector of sums both ways.
_WORD_COST, _VECTOR_COST, _SUMS_COST = 0.6, 1.9, 14.0


class CpuBackend(Backend):
    listing_suffix = ".s"
    target: Cpu

    @property
    def _is_x86(self) -> bool:
        return self.target.level.architecture == "x86_64"

    def schedules(self, problem: Problem, given: Config) -> dict[Config, Schedule]:
        require_pipeline(given, [Pipeline.DATA_TILED, Pipeline.LINALG], self.target)
        require_unset(given, "waves", "stages")
        multiplier = Multiplier.of(problem, self.target)
        if given.pipeline is Pipeline.LINALG:
            require_unset(given, "tile", "instruction")
            config = overridden(Config(split_k=1), given)
            like = replace(config, tile=(64, 64, 64), instruction=(1, multiplier.lanes, 1))
            return {config: self._schedule(problem, like, multiplier)}
        proposals = (overridden(x, given) for x in self._proposals(problem, given, multiplier))
        configs = valid_ones(proposals, lambda config: self._check(config, multiplier))
        return {config: self._schedule(problem, config, multiplier) for config in configs}

    def _proposals(
        self, problem: Problem, given: Config, multiplier: Multiplier
    ) -> Iterator[Config]:
        m, n, k = typical_m(problem), max(problem.n, 1), max(problem.k, 1)
        if is_transposed(problem):
            m, n = n, m
        lanes, registers = multiplier.lanes, self.target.level.vector_registers
        spare = 1 if self._is_x86 else 4  # for A's words; on AArch64, LLVM loads several at once
        widths = [4, 3, 2] if registers > 16 and n > 2 * lanes else [2] if n > lanes else [1]
        if given.tile:  # if not even one vector divides it, the check says so
            widths = [x for x in widths if given.tile[1] % (x * lanes) == 0] or [1]
        for vectors in widths:
            # One panel wide, the other operand may be read in place: few lines, and long ones.
            streams = n <= vectors * lanes and problem.product_type.mlir == multiplier.element
            fitting = (registers - spare) // vectors - 1  # beside a row of B
            most_rows = min(fitting, _STREAMED_ROWS if streams else _MOST_PANEL_ROWS)
            rows = _even_part(m, most_rows, 1)
            if given.tile:
                rows = max(x for x in range(1, most_rows + 1) if given.tile[0] % x == 0)
            panel = given.instruction or (rows, vectors * lanes, multiplier.depth)
            for most_down, most_across in _TILES:
                height = _even_part(m, most_down, panel[0])
                width = _even_part(n, most_across, panel[1])
                depth = self._block_depth(k, width, multiplier, streams)
                tiles = ceil_div(m, height) * ceil_div(n, width) * max(problem.batch_count, 1)
                filling = min(self.target.rates.units // tiles, k // depth)
                for split_k in {1, max(filling, 1)}:
                    yield Config(
                        pipeline=Pipeline.DATA_TILED, tile=(height, width, depth),
                        instruction=panel, split_k=split_k,
                    )  # fmt: skip

    def _block_depth(self, k: int, columns: int, multiplier: Multiplier, streams: bool) -> int:
        """As deep as the caches allow, since each block reloads the tile's sums."""
        room = int(_B_SHARE_OF_L2 * self.target.level.l2_bytes)
        words = max(room // multiplier.word_bytes // columns, 1)
        words = words if streams else min(words, _MOST_WORDS)
        return _even_part(k, words * multiplier.depth, multiplier.lanes * multiplier.depth)

    def _schedule(self, problem: Problem, config: Config, multiplier: Multiplier) -> Schedule:
        assert config.tile and config.instruction and config.split_k
        (rows, columns, depth), (panel_rows, panel_columns, _) = config.tile, config.instruction
        vectors, words = panel_columns // multiplier.lanes, ceil_div(depth, multiplier.depth)
        # Each step loads a word of each row and a vector for each column of the register tile.
        speed = 1 / (1 + _WORD_COST / vectors + _VECTOR_COST / panel_rows + _SUMS_COST / words)
        # The last tile across stops at its last panel, where the model expects padding.
        width = max(typical_m(problem) if is_transposed(problem) else problem.n, 1)
        speed *= round_up(width, columns) / round_up(width, panel_columns)
        slices = Slices.of(max(problem.k, 1), config.split_k, 64, 2)
        packed = (rows + columns) * multiplier.word_bytes / multiplier.depth
        return Schedule(
            tile=(columns, rows) if is_transposed(problem) else (rows, columns),
            depth=slices.length,
            slices=slices.count,
            flops=self.target.vector_rate * 2 * multiplier.lanes * multiplier.depth * speed,
            loaded=packed,
            in_flight=math.inf,
            packs=True,
        )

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

    def flags(self, problem: Problem, config: Config) -> list[str]:
        """Skylake decodes a loop anew at each pass if its branch touches a 32-byte boundary."""
        if not self._is_x86:
            return []
        # Each kernel's thread would read LLVM's flags again, in a race that crashes the compiler.
        return ["--x86-branches-within-32B-boundaries", "--mlir-disable-threading"]

    def resources(self, listings: Sequence[str]) -> Resources:
        pattern = r"\b(vdpbf16ps|vpdpwssd|vfmadd\d+p[sd]|fmla|v?pmulld|v?mulp[sd])\b"
        found = re.findall(pattern, "\n".join(listings))
        return Resources(len(listings), max(found, key=found.count, default=None))


def _even_part(extent: int, most: int, granule: int) -> int:
    """The size that cuts `extent` into the fewest equal parts of about `most` at the most."""
    return round_up(ceil_div(extent, ceil_div(extent, most)), granule)
