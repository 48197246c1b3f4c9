"""The configs of the Hopper pipelines, and their limits."""

from collections.abc import Iterator
from dataclasses import replace

from epigemm.compiler.backends.base import overridden, require, tile_count, valid_ones
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.hopper_tiling import (
    ATOM_BYTES,
    WGMMA_BYTES,
    WGMMA_ROWS,
    HopperTiling,
    operand_types,
)
from epigemm.spec.problem import Problem
from epigemm.spec.targets import NvidiaGpu

PIPELINES = (Pipeline.WGMMA, Pipeline.WGMMA_PINGPONG)

_MOST_STAGES = 32  # a warp initialises their barriers
_MOST_ACCUMULATORS = 192
_TILES = {
    Pipeline.WGMMA: (
        (128, 256), (256, 128), (128, 192), (128, 128), (128, 64),
        (64, 256), (64, 128), (64, 64), (64, 32),
    ),
    Pipeline.WGMMA_PINGPONG: ((128, 192), (128, 128), (64, 256), (64, 128), (64, 64)),
}  # fmt: skip


def why_not(problem: Problem) -> str | None:
    """Why these pipelines cannot take the problem, if they cannot."""
    if operand_types(problem):
        return None
    return f"wgmma has no exact {problem.product_type} product"


def candidates(problem: Problem, target: NvidiaGpu, given: Config) -> list[Config]:
    return valid_ones(_proposals(problem, target, given), lambda x: check(problem, x, target))


def _proposals(problem: Problem, target: NvidiaGpu, given: Config) -> Iterator[Config]:
    types = operand_types(problem)
    assert types
    size = types[0].size
    for pipeline, tiles in _TILES.items():
        for rows, columns in tiles:
            tile = given.tile or (rows, columns, ATOM_BYTES // size)
            is_shared = (given.pipeline or pipeline) is Pipeline.WGMMA and tile[0] > WGMMA_ROWS
            for split_k in _splits(problem, tile, target):
                default = Config(
                    pipeline=pipeline,
                    tile=tile,
                    waves=(8 if is_shared else 4, 1),
                    instruction=(WGMMA_ROWS, tile[1], WGMMA_BYTES // size),
                    stages=2,
                    split_k=split_k,
                )
                config = overridden(default, given)
                yield config if given.stages else _with_stages(problem, config, target)


def _splits(problem: Problem, tile: tuple[int, ...], target: NvidiaGpu) -> list[int]:
    filling = min(target.compute_units // tile_count(problem, tile), problem.k // (4 * tile[2]))
    return [1, *(split for split in (filling // 2, filling) if split > 1)]


def _with_stages(problem: Problem, config: Config, target: NvidiaGpu) -> Config:
    """As many as fit."""
    try:
        check(problem, config, target)
    except ValueError:
        return config
    for stages in range(_MOST_STAGES, 2, -1):
        deeper = replace(config, stages=stages)
        if HopperTiling(problem, deeper, target).shared_bytes <= target.shared_bytes:
            return deeper
    return config


def check(problem: Problem, config: Config, target: NvidiaGpu) -> None:
    assert config.tile and config.waves and config.stages
    types = operand_types(problem)
    assert types
    (rows, columns, depth), atom = config.tile, ATOM_BYTES // types[0].size
    shapes = [(4, 1), (8, 1)][: 1 if config.pipeline is Pipeline.WGMMA_PINGPONG else 2]
    require(
        config.waves in shapes,
        config,
        f"its waves must be {' or '.join(f'{x}x1' for x, _ in shapes)}",
    )
    least_rows = config.waves[0] // 4 * WGMMA_ROWS
    require(
        rows % least_rows == 0
        and columns % 32 == 0
        and depth % atom == 0
        and max(rows, columns) <= 256,
        config,
        f"the tile must be a multiple of {least_rows}x32x{atom}, and at most 256x256",
    )
    instruction = (WGMMA_ROWS, columns, WGMMA_BYTES // types[0].size)
    require(
        config.instruction == instruction,
        config,
        f"its instruction is {'x'.join(map(str, instruction))}",
    )
    require(2 <= config.stages <= _MOST_STAGES, config, f"it must have 2 to {_MOST_STAGES} stages")
    tiling = HopperTiling(problem, config, target)
    require(
        tiling.accumulators <= _MOST_ACCUMULATORS,
        config,
        f"it needs {tiling.accumulators} accumulators a thread, and the limit is {_MOST_ACCUMULATORS}",
    )
    require(
        tiling.shared_bytes <= target.shared_bytes,
        config,
        f"it needs {tiling.shared_bytes} bytes of shared memory, and {target} has {target.shared_bytes}",
    )
