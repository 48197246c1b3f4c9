"""The configs of the Hopper pipelines: those worth trying, their limits, and what each one does."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from epigemm.compiler.search.base import require
from epigemm.compiler.search.cost_model import Schedule, tile_count
from epigemm.spec.config import Config, Pipeline, given_fields
from epigemm.spec.errors import UsageError
from epigemm.spec.problem import Problem
from epigemm.spec.targets.nvidia import NvidiaGpu
from epigemm.spec.tiling.hopper import (
    ATOM_BYTES,
    WGMMA_BYTES,
    WGMMA_ROWS,
    HopperTiling,
    is_transposed,
    operand_types,
)

PIPELINES = (Pipeline.WGMMA, Pipeline.WGMMA_PINGPONG)

_MOST_STAGES = 32  # one warp initialises their barriers
_MOST_ACCUMULATORS = 192
_TILES = {
    Pipeline.WGMMA: (
        (128, 256), (256, 128), (128, 192), (128, 128), (128, 96), (128, 64),
        (64, 128), (64, 96), (64, 64), (64, 32),
    ),
    Pipeline.WGMMA_PINGPONG: ((128, 192), (128, 160), (128, 128), (128, 64), (64, 128), (64, 64)),
}  # fmt: skip
_SMALL_ATOM_BYTES = 2**14  # a step of K this small is doubled, to halve the barriers
_LEAST_STEPS_PER_SLICE = 2

# Fitted on an H100.
_ISSUE_COLUMNS = 14.0  # each wgmma costs as much as this many more columns would
_LONE_GROUP_COLUMNS = 17.0  # and this many more, with no other warpgroup to fill its gaps
_PROMOTION_SPEED = 0.95
_LONE_PROMOTION_SPEED = 0.67
_WAITS_PER_CHUNK = 0.13
_WAITS_PER_REFILL = 0.47  # of the Ds' slots
_WAITS_WITHOUT_TMA = 0.15  # for each chunk of an operand that the warp moves itself


def schedules(problem: Problem, target: NvidiaGpu, given: Config) -> dict[Config, Schedule]:
    """The valid configs that have every given field. If there is none, the first refusal."""
    if not operand_types(problem):
        raise UsageError(f"wgmma has no exact {problem.product_type} product, and linalg has")
    found, refusals = {}, []
    for config in dict.fromkeys(_proposals(problem, target, given)):
        try:
            tiling = _checked(problem, config, target)
        except UsageError as refusal:
            refusals.append(refusal)
        else:
            found[replace(config, stages=tiling.stages)] = _schedule(tiling)
    if not found:
        raise refusals[0]
    return found


def _proposals(problem: Problem, target: NvidiaGpu, given: Config) -> Iterator[Config]:
    types = operand_types(problem)
    assert types
    size, fields = types[0].size, given_fields(given)
    m, n = max(problem.m_range[-1], 1), max(problem.n, 1)
    most_rows, most_columns = (n, m) if is_transposed(problem) else (m, n)
    for pipeline in [Pipeline(given.pipeline)] if given.pipeline else PIPELINES:
        for rows, columns in _TILES[pipeline]:
            is_wasteful = rows >= 2 * max(most_rows, WGMMA_ROWS) or columns >= 2 * max(
                most_columns, 64
            )
            if given.instruction:
                columns = given.instruction[1]
            elif is_wasteful and not given.waves:
                continue
            is_small = (min(rows, most_rows) + columns) * ATOM_BYTES <= _SMALL_ATOM_BYTES
            is_long = problem.k * size > 8 * ATOM_BYTES
            # The depth sets where K is split, so it must not follow M if a row's bits may not.
            atoms = 2 if is_small and is_long and not given.batch_invariant else 1
            tile = given.tile or (rows, columns, atoms * ATOM_BYTES // size)
            default: dict[str, Any] = {
                "pipeline": pipeline,
                "tile": tile,
                "waves": (8 if pipeline is Pipeline.WGMMA and tile[0] > WGMMA_ROWS else 4, 1),
                "instruction": (WGMMA_ROWS, tile[1], WGMMA_BYTES // size),
            }
            tiles = tile_count(problem, tile if most_rows == m else tile[1::-1])
            if pipeline is Pipeline.WGMMA_PINGPONG and tiles <= target.compute_units and not fields:
                continue  # with one tile for each block, there is nothing to take turns at
            for split_k in _splits(problem.k // tile[2], target.compute_units // tiles):
                default["split_k"] = split_k
                yield Config(**(default | fields))


def _splits(steps: int, filling: int) -> list[int]:
    most = min(filling, steps // _LEAST_STEPS_PER_SLICE)
    return [1, *(split for split in (most // 2, most) if split > 1)]


def _checked(problem: Problem, config: Config, target: NvidiaGpu) -> HopperTiling:
    assert config.tile and config.waves
    types = operand_types(problem)
    assert types
    (rows, columns, depth), atom = config.tile, ATOM_BYTES // types[0].size
    if config.pipeline is Pipeline.WGMMA_PINGPONG:
        require(config.waves == (4, 1), config, "its waves must be 4x1")
    require(config.waves in ((4, 1), (8, 1)), config, "its waves must be 4x1 or 8x1")
    least_rows = config.waves[0] // 4 * WGMMA_ROWS
    require(
        rows % least_rows == columns % 32 == depth % atom == 0 and max(rows, columns) <= 256,
        config,
        f"the tile must be a multiple of {least_rows}x32x{atom}, and at most 256x256",
    )
    step = WGMMA_BYTES // types[0].size
    is_own = config.instruction == (WGMMA_ROWS, columns, step)
    require(is_own, config, f"its instruction must be {WGMMA_ROWS}x{columns}x{step}")
    require(
        2 <= (config.stages or 2) <= _MOST_STAGES, config, f"it takes 2 to {_MOST_STAGES} stages"
    )
    tiling = HopperTiling(problem, config, target)
    require(
        tiling.accumulators <= _MOST_ACCUMULATORS,
        config,
        f"each thread needs {tiling.accumulators} accumulators; the limit is {_MOST_ACCUMULATORS}",
    )
    require(
        tiling.shared_bytes <= target.shared_bytes,
        config,
        f"it needs {tiling.shared_bytes} bytes of shared memory, of {target.shared_bytes}",
    )
    return tiling


def _schedule(tiling: HopperTiling) -> Schedule:
    problem, target, size = tiling.problem, tiling.target, tiling.feeds[0].dtype.size
    is_alone = tiling.groups_per_tile == 1
    overhead = _ISSUE_COLUMNS + _LONE_GROUP_COLUMNS * (is_alone and tiling.row_blocks == 1)
    speed = tiling.columns / (tiling.columns + overhead) * 2 / size
    if tiling.promotes:
        speed *= _LONE_PROMOTION_SPEED if is_alone else _PROMOTION_SPEED
    extents = (tiling.most_rows, tiling.most_columns)
    lines = [min(feed.lines, extent) for feed, extent in zip(tiling.feeds, extents, strict=True)]
    tile = (tiling.rows, tiling.columns)
    return Schedule(
        tile=tile[::-1] if tiling.is_transposed else tile,
        depth=tiling.slices.length,
        slices=tiling.slices.count,
        flops=target.matrix_flops / target.compute_units * speed,
        loaded=size * sum(lines),  # multicast saves power, but measurably no bandwidth
        in_flight=(tiling.stages - 1) * tiling.stage_bytes,
        overlaps=tiling.takes_turns,
        waits=_waits(tiling),
        repacked=sum(
            2 * min(extent, 2**16) * problem.k * size
            for feed, extent in zip(tiling.feeds, extents, strict=True)
            if feed.repacked
        ),
    )


def _waits(tiling: HopperTiling) -> float:
    refills = tiling.chunks // tiling.slots[0] - 1 if tiling.staged_ds else 0
    unmapped = 2 + len(tiling.staged_ds) + len(tiling.staged_outputs) - len(tiling.mapped)
    per_chunk = _WAITS_PER_CHUNK + unmapped * _WAITS_WITHOUT_TMA
    return tiling.chunks * per_chunk + refills * _WAITS_PER_REFILL
