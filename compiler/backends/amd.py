"""AMD GPUs: which configs to try, best first."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

from epigemm.compiler.backends import amd_limits, amd_listing
from epigemm.compiler.backends.base import Backend, overridden, tile_count, valid_ones
from epigemm.runtime.artifact import Resources
from epigemm.spec.amd_chips import AmdGpu
from epigemm.spec.amd_tiling import Tiling
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.limits import ceil_div
from epigemm.spec.op_table import OPS
from epigemm.spec.problem import Problem

# M and N in elements, and K in bytes. Where two tie, the earlier wins.
_LARGE_TILES = ((256, 256, 128), (256, 128, 128), (128, 256, 128), (128, 128, 128), (64, 64, 128))
_SMALL_TILES = ((128, 32, 128), (32, 128, 128), (64, 64, 256), (32, 32, 256), (16, 64, 256),
                (64, 16, 256), (16, 16, 256))  # fmt: skip
_TILES = {
    Pipeline.PINGPONG: _LARGE_TILES[:1],
    Pipeline.COMPUTE_V4: _LARGE_TILES,
    Pipeline.COMPUTE_V3: _LARGE_TILES,
    Pipeline.MEMORY: _SMALL_TILES,
    Pipeline.LINALG: (*_LARGE_TILES, *_SMALL_TILES),
}
_FMA_TILES = ((64, 64, 64), (32, 32, 64))  # IREE unrolls a step, and a longer one spills
_SPLITS = (1, 2, 4, 8, 16, 32, 64)
_MOST_CANDIDATES = 32

# IREE turns an epilogue over more accumulators than this into a loop over an array. Unless the
# body is short enough for LLVM to unroll that loop, the array is scratch.
_ROOMY_ACCUMULATORS = 64
_SHORT_EPILOGUE_NODES = 10

# Round guesses. They only rank configs, and no AMD GPU has checked them.
_CU_BYTES_PER_SECOND = 60e9
_LOAD_SECONDS = 0.4e-6
_DISPATCH_SECONDS = 4e-6
_RAGGED_TILE_COST = 1.15


class Amd(Backend):
    listing_suffix = ".rocmasm"
    target: AmdGpu

    def candidates(self, problem: Problem, given: Config) -> list[Config]:
        amd_limits.check_pipeline(given, self.target)
        configs = valid_ones(
            self._proposals(problem, given),
            lambda config: amd_limits.check(Tiling(problem, config, self.target)),
        )
        tilings = sorted((Tiling(problem, config, self.target) for config in configs), key=_rank)
        # Each tiling's best split comes before any second best, since if one takes scratch
        # another split of it would too.
        ranked, best = [tiling.config for tiling in tilings], dict[Config, Config]()
        for config in ranked:
            best.setdefault(replace(config, split_k=None), config)
        return list(dict.fromkeys([*best.values(), *ranked]))[:_MOST_CANDIDATES]

    def _proposals(self, problem: Problem, given: Config) -> Iterator[Config]:
        """The first is the one whose refusal explains best why there is no valid one."""
        size = problem.product_type.size
        for pipeline in self._pipelines(problem, given):
            has_instruction = self.target.instructions_for(problem.product_type)
            tiles = _TILES[pipeline] if has_instruction else _FMA_TILES
            usual = [(m, n, depth // size) for m, n, depth in tiles]
            for tile in [given.tile] if given.tile else usual:
                instruction = given.instruction or self._instruction(problem, pipeline, tile)
                waves = given.waves or self._waves(problem, tile, instruction)
                stages = amd_limits.STAGES[pipeline][0]
                default = Config(
                    pipeline=pipeline, tile=tile, waves=waves, instruction=instruction,
                    stages=stages,
                )  # fmt: skip
                for split_k in [given.split_k] if given.split_k else self._splits(problem, tile):
                    yield overridden(replace(default, split_k=split_k), given)

    def _pipelines(self, problem: Problem, given: Config) -> list[Pipeline]:
        if given.pipeline:
            return [Pipeline(given.pipeline)]
        offered = [Pipeline.COMPUTE_V3, Pipeline.MEMORY]
        if self.target.direct_loads:
            offered.append(Pipeline.COMPUTE_V4)  # pingpong's instruction runs at half rate there
        elif self.target.pingpong_types:
            offered.append(Pipeline.PINGPONG)
        offered.append(Pipeline.LINALG)
        return [x for x in offered if given.stages in amd_limits.STAGES[x]] or offered

    def _instruction(
        self, problem: Problem, pipeline: Pipeline, tile: Sequence[int]
    ) -> tuple[int, ...] | None:
        """The best whose K divides the tile's."""
        if pipeline is Pipeline.PINGPONG:
            return amd_limits.pingpong_config(problem.product_type).instruction
        shapes = [x.shape for x in self.target.instructions_for(problem.product_type)]
        fitting = [shape for shape in shapes if tile[2] % shape[2] == 0 and shape[0] == 16]
        return next(iter(fitting or shapes), None)

    def _waves(
        self, problem: Problem, tile: Sequence[int], instruction: Sequence[int] | None
    ) -> tuple[int, int]:
        """Four, or eight if that leaves each lane too many accumulators; in the squarest grid."""
        step = instruction or (self.target.wave_size // 8, 8)
        registers = tile[0] * tile[1] * problem.accumulator_type.size // 4
        wanted = 8 if registers > 4 * self.target.wave_size * _ROOMY_ACCUMULATORS else 4
        grids = [
            (rows, columns)
            for rows, columns in product(range(1, wanted + 1), repeat=2)
            if rows * columns <= wanted
            and tile[0] % (rows * step[0]) == tile[1] % (columns * step[1]) == 0
        ]
        return min(
            grids,
            key=lambda grid: (-math.prod(grid), tile[0] // grid[0] + tile[1] // grid[1]),
            default=(1, 1),
        )

    def _splits(self, problem: Problem, tile: Sequence[int]) -> list[int]:
        """Those that leave no CU with two workgroups, and each slice a few steps."""
        spare = self.target.compute_units // tile_count(problem, tile)
        return [x for x in _SPLITS if x == 1 or x <= min(spare, problem.k // (3 * tile[2]))]

    def flags(self, problem: Problem, config: Config) -> list[str]:
        if config.pipeline is not Pipeline.PINGPONG:
            return []
        # Without linking, the loop's source stays in the module and cannot be translated.
        return ["--iree-rocm-enable-tensor-ukernels", "--iree-hal-link-executables=true"]

    def resources(self, listings: Sequence[str]) -> Resources:
        return amd_listing.resources(amd_listing.kernels_in("\n".join(listings)), self.target)

    def discrepancy(self, problem: Problem, config: Config, listings: Sequence[str]) -> str | None:
        if config.pipeline is Pipeline.UNFUSED:
            return None
        kernels = amd_listing.kernels_in("\n".join(listings))
        return amd_listing.discrepancy(Tiling(problem, config, self.target), kernels)


def _rank(tiling: Tiling) -> tuple[bool, float, int]:
    preference = list(_TILES).index(Pipeline(tiling.config.pipeline or ""))
    return _may_take_scratch(tiling), _seconds(tiling), preference


def _may_take_scratch(tiling: Tiling) -> bool:
    instruction = tiling.config.instruction
    per_wave = tiling.tile["m"] * tiling.tile["n"] // tiling.waves
    if instruction and per_wave == math.prod(instruction[:2]) and not tiling.has_whole_tiles:
        return True  # IREE stores the ragged edge of a lone instruction's result from an array
    if tiling.accumulator_registers <= _ROOMY_ACCUMULATORS:
        return False
    nodes = tiling.problem.epilogue.nodes
    is_short = (
        len(nodes) <= _SHORT_EPILOGUE_NODES
        and not any(node.op in OPS and OPS[node.op].approximate for node in nodes)
        and all(output.dtype.size > 1 for output in tiling.outputs)
    )
    return not (
        (is_short or tiling.slices.count > 1)
        and not any(map(tiling.masks, (0, 1)))
        and tiling.target.wave_size == 64  # RDNA's lanes also hold more of A and B
        and 2 * tiling.accumulator_registers <= tiling.target.registers_for(tiling.waves)
    )


def _seconds(tiling: Tiling) -> float:
    """A rough model: each CU loads and multiplies its share of the tiles, or waits for memory."""
    problem, target, slices = tiling.problem, tiling.target, tiling.slices
    m, n, k = tiling.tile.values()
    size, steps = problem.product_type.size, ceil_div(slices.length, k)
    workgroups = tile_count(problem, (m, n)) * slices.count
    per_cu = ceil_div(workgroups, target.compute_units)

    simds_in_use = min(tiling.waves * per_cu / 4, 1)
    flops = target.peak_flops(problem.product_type) / target.compute_units * simds_in_use
    side_bytes = m * n * sum(matrix.dtype.size for _, matrix in tiling.operands[2:])
    moved = steps * (m + n) * k * size + side_bytes
    busy = per_cu * (steps * 2 * m * n * k / flops + moved / _CU_BYTES_PER_SECOND + _LOAD_SECONDS)
    waiting = steps * _LOAD_SECONDS
    seconds = busy + waiting if tiling.config.stages == 1 else max(busy, waiting)
    if not tiling.has_whole_tiles:
        seconds *= _RAGGED_TILE_COST
    if slices.count > 1:
        seconds += _DISPATCH_SECONDS + workgroups * side_bytes / target.bandwidth
    return seconds
