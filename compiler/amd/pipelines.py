"""AMD GPUs: which configs to try, best first."""

import math
from collections.abc import Iterator, Sequence
from itertools import product

from epigemm.compiler.amd import limits as amd_limits
from epigemm.compiler.amd import listing as amd_listing
from epigemm.compiler.amd import scratch as amd_scratch
from epigemm.compiler.search.base import Backend
from epigemm.compiler.search.cost_model import Schedule, predict, tile_count, typical_m
from epigemm.runtime.store.artifact import Resources
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.errors import UsageError
from epigemm.spec.limits import ceil_div, round_up
from epigemm.spec.problem import Problem
from epigemm.spec.targets.amd import AmdGpu
from epigemm.spec.tiling.amd import Tiling

# M and N in elements, and K in bytes.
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
# Transposing both A and B takes more registers. Neither is read along K, so a short step is free.
_SHALLOW_TILE = (256, 256, 64)
_FMA_TILES = ((64, 64, 64), (32, 32, 64))  # IREE unrolls a step, and a longer one spills
_MOST_SLICES = 64
_MOST_CANDIDATES = 32

# Guesses at how fast each loop multiplies, next to the best. They only rank configs.
_SPEED = {
    Pipeline.PINGPONG: 1.0,
    Pipeline.COMPUTE_V4: 1.0,
    Pipeline.COMPUTE_V3: 0.85,
    Pipeline.MEMORY: 0.8,
    Pipeline.LINALG: 0.5,
}
_LDS_BOUND_REUSE = 10  # at which a wave spends half its time on reading LDS
_RAGGED_EPILOGUE_SPEED = 0.3  # it moves one element at a time


class Amd(Backend):
    listing_suffix = ".rocmasm"
    target: AmdGpu

    def schedules(self, problem: Problem, given: Config) -> dict[Config, Schedule]:
        return {tiling.config: _schedule(tiling) for tiling in self._tilings(problem, given)}

    def candidates(self, problem: Problem, given: Config) -> list[Config]:
        def rank(tiling: Tiling) -> tuple[float, float]:
            prediction = predict(problem, _schedule(tiling), self.target.rates)
            return amd_scratch.risk(tiling), prediction.total

        # Each tile's best config comes before any second best, so that the tuner meets them all.
        ranked = [tiling.config for tiling in sorted(self._tilings(problem, given), key=rank)]
        best: dict[object, Config] = {}
        for config in ranked:
            best.setdefault((config.tile, config.waves, config.pipeline), config)
        return list(dict.fromkeys([*best.values(), *ranked]))[:_MOST_CANDIDATES]

    def fallbacks(self, problem: Problem, ranked: Sequence[Config]) -> list[Config]:
        """The best with ever fewer accumulators, then plain loops. All sum in the same order."""
        lighter = [Tiling(problem, ranked[0], self.target)]
        for tiling in (Tiling(problem, config, self.target) for config in ranked):
            if tiling.accumulator_registers < lighter[-1].accumulator_registers:
                lighter.append(tiling)
        dtype = problem.product_type
        depth = 128 // dtype.size if self.target.instructions_for(dtype) else 8
        return [
            *(tiling.config for tiling in lighter[1:4]),
            Config(tile=(32, 64, depth)),
            Config(pipeline=Pipeline.LINALG, tile=(64, 64, depth)),
            Config(pipeline=Pipeline.LINALG, tile=(16, 32, depth), waves=(1, 1), split_k=1),
        ]

    def fallback_reason(self, problem: Problem, given: Config) -> str | None:
        if given.pipeline or given.stages:
            return None
        if self.candidates(problem, given)[0].pipeline is not Pipeline.LINALG:
            return None
        if problem.a.dtype == problem.b.dtype:
            return "IREE prefetches a tile only if the threads share its loads evenly"
        return "IREE prefetches A and B of two types only in whole tiles"

    def _tilings(self, problem: Problem, given: Config) -> list[Tiling]:
        """The valid ones. The plain loop is among them only when it is asked for, or needed."""
        amd_limits.check_pipeline(given, self.target)
        valid: list[Tiling] = []
        refusals = []
        for pipeline in self._pipelines(given):
            if valid and pipeline is Pipeline.LINALG and problem.a.dtype == problem.b.dtype:
                break
            for config in self._proposals(problem, pipeline, given):
                try:
                    amd_limits.check(tiling := Tiling(problem, config, self.target))
                    valid.append(tiling)
                except UsageError as refusal:
                    refusals.append(refusal)
        if not valid:
            raise refusals[0]
        return valid

    def _proposals(self, problem: Problem, pipeline: Pipeline, given: Config) -> Iterator[Config]:
        dtype = problem.product_type
        tiles = _TILES[pipeline] if self.target.instructions_for(dtype) else _FMA_TILES
        if pipeline is Pipeline.COMPUTE_V3 and problem.layouts[:2] == "CR" and dtype.size == 2:
            tiles = (*tiles, _SHALLOW_TILE)
        # A tile that is half empty is worth trying only if there is no smaller one.
        most_m = max(2 * typical_m(problem) - 1, min(tile[0] for tile in tiles))
        most_n = max(2 * problem.n - 1, min(tile[1] for tile in tiles))
        usual = [(m, n, k // dtype.size) for m, n, k in tiles if m <= most_m and n <= most_n]
        for tile in [given.tile] if given.tile else usual:
            instruction = given.instruction or self._instruction(problem, pipeline, tile)
            grids = [given.waves] if given.waves else self._waves(problem, tile, instruction)
            splits = [given.split_k] if given.split_k else self._splits(problem, tile)
            for waves, split_k in product(grids, splits):
                yield Config(
                    pipeline=pipeline,
                    tile=tile,
                    waves=waves,
                    instruction=instruction,
                    stages=given.stages or amd_limits.STAGES[pipeline][0],
                    split_k=split_k,
                    batch_invariant=given.batch_invariant,
                )

    def _pipelines(self, given: Config) -> list[Pipeline]:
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
    ) -> list[tuple[int, ...]]:
        """Four, unless a lane then has too many accumulators; and eight, unless it has few."""
        step = instruction or (self.target.wave_size // 8, 8)

        def squarest(most: int) -> tuple[int, ...]:
            grids = [
                (rows, columns)
                for rows, columns in product(range(1, most + 1), repeat=2)
                if rows * columns <= most
                and tile[0] % (rows * step[0]) == tile[1] % (columns * step[1]) == 0
            ]
            return min(
                grids,
                key=lambda grid: (-math.prod(grid), tile[0] // grid[0] + tile[1] // grid[1]),
                default=(1, 1),
            )

        registers = tile[0] * tile[1] * problem.accumulator_type.size // 4
        per_lane, roomy = registers // (4 * self.target.wave_size), amd_scratch.ROOMY_ACCUMULATORS
        counts = [4] * (per_lane <= roomy) + [8] * (per_lane >= roomy // 2)
        return list(dict.fromkeys(map(squarest, counts)))

    def _splits(self, problem: Problem, tile: Sequence[int]) -> list[int]:
        """None, and the most that leave no CU two workgroups and each slice a few steps."""
        spare = self.target.compute_units // tile_count(problem, tile)
        most = max(min(spare, problem.k // (3 * tile[2]), _MOST_SLICES), 1)
        largest = 1 << most.bit_length() - 1
        return sorted({1, max(largest // 2, 1), largest})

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


def _schedule(tiling: Tiling) -> Schedule:
    problem, config, target = tiling.problem, tiling.config, tiling.target
    (m, n, k), slices = tiling.tile.values(), tiling.slices
    per_unit = ceil_div(tile_count(problem, (m, n)) * slices.count, target.compute_units)
    by_registers = 4 * (target.simd.registers // amd_scratch.loop_registers(tiling)) // tiling.waves
    resident = min(per_unit, target.shared_bytes // tiling.lds_bytes, max(by_registers, 1))

    busy_simds = min(tiling.waves * resident / 4, 1)
    assert config.waves
    reuse = 1 / (config.waves[0] / m + config.waves[1] / n)  # products for each element from LDS
    speed = (
        _SPEED[Pipeline(config.pipeline or "")] * busy_simds * reuse / (reuse + _LDS_BOUND_REUSE)
    )
    loaded = (m + n) * problem.product_type.size
    return Schedule(
        tile=(m, n),
        depth=round_up(slices.length, k),
        slices=slices.count,
        flops=target.peak_flops(problem.product_type) / target.compute_units * speed,
        loaded=loaded,
        in_flight=loaded * k * resident * (0.5 if config.stages == 1 else 1),
        overlaps=resident > 1,
        epilogue_share=busy_simds * (1 if tiling.has_whole_tiles else _RAGGED_EPILOGUE_SPEED),
    )
