"""The rules of thumb that the records of all AMD pipelines share."""

from collections.abc import Sequence

from epigemm.compiler.search.cost_model import filling_split
from epigemm.spec.problem import Problem
from epigemm.spec.targets.amd import AmdGpu
from epigemm.spec.tiling.base import GpuConfig

_MOST_SLICES, _LEAST_STEPS_PER_SLICE = 64, 3
_LDS_BOUND_REUSE = 10  # with this many products for each element, reading LDS takes half the time


def without_half_empty(tiles: Sequence[tuple[int, ...]], m: int, n: int) -> list[tuple[int, ...]]:
    """A tile that is half empty along an axis is worth trying only if none is shorter."""
    least_m, least_n = (min(tile[axis] for tile in tiles) for axis in (0, 1))
    return [x for x in tiles if x[0] <= max(2 * m - 1, least_m) and x[1] <= max(2 * n - 1, least_n)]


def splits_to_try(problem: Problem, target: AmdGpu, tile: Sequence[int]) -> list[int]:
    """Each slice keeps a few steps, and no CU gets two workgroups."""
    filling = filling_split(problem, tile, target.compute_units, _LEAST_STEPS_PER_SLICE * tile[2])
    most = min(filling, _MOST_SLICES)
    return sorted({1, max(most // 2, 1), most})


def multiplying_share(config: GpuConfig) -> float:
    """The share of a wave's main loop that does not go to reading LDS."""
    reuse = 1 / (config.waves[0] / config.tile[0] + config.waves[1] / config.tile[1])
    return reuse / (reuse + _LDS_BOUND_REUSE)
