"""Refuses a config that an AMD GPU cannot run, or that IREE would not build as it stands."""

from collections.abc import Iterable

from epigemm.compiler.search.base import require
from epigemm.spec.config import Config, Pipeline, given_fields
from epigemm.spec.dtypes import DType
from epigemm.spec.errors import UsageError
from epigemm.spec.targets.amd import AmdGpu
from epigemm.spec.tiling.amd import LOAD_BYTES, Tiling

# The tiles of K that are on their way or in use at once. The first is the default.
STAGES = {
    Pipeline.LINALG: (1,),
    Pipeline.COMPUTE_V3: (2,),
    Pipeline.COMPUTE_V4: (2, 3),
    Pipeline.MEMORY: (3,),
    Pipeline.PINGPONG: (2,),
}
LEAST_PIPELINED_STEPS = 3  # IREE leaves a shorter loop as it is

_MOST_THREADS = 1024
_REGISTERS_BESIDE_ACCUMULATORS = 32  # addresses, and one instruction's A and B


def pingpong_config(dtype: DType) -> Config:
    """What IREE's hand-scheduled loops are written for."""
    depth = 128 // dtype.size
    return Config(tile=(256, 256, depth), waves=(2, 4), instruction=(16, 16, depth // 4))


def check_pipeline(given: Config, target: AmdGpu) -> None:
    if given.pipeline not in (None, *target.pipelines):
        raise UsageError(
            f"{target} has no pipeline {given.pipeline}; the nearest is {Pipeline.COMPUTE_V3} "
            f"(it has {', '.join(target.pipelines)})"
        )


def check(tiling: Tiling) -> None:
    config = tiling.config
    pipeline = Pipeline(config.pipeline or "")
    if config.stages not in STAGES[pipeline]:
        counts = (f"{x} has {_either(STAGES[x])}" for x in tiling.target.pipelines)
        require(False, config, f"stages follow from the pipeline: {', '.join(counts)}")
    if pipeline is Pipeline.PINGPONG:
        _check_pingpong(tiling)
    _check_shape(tiling)
    _check_capacity(tiling)
    if pipeline is Pipeline.COMPUTE_V4:
        _check_direct_loads(tiling)
    if pipeline in (Pipeline.COMPUTE_V3, Pipeline.MEMORY):
        _check_prefetch(tiling)


def _check_shape(tiling: Tiling) -> None:
    config, target, dtype = tiling.config, tiling.target, tiling.problem.product_type
    assert config.tile and config.waves
    shapes = [instruction.shape for instruction in target.instructions_for(dtype)]
    offered = _either(map(_spelled, shapes)) or "none"
    require(
        config.instruction in shapes or not (shapes or config.instruction),
        config,
        f"for {dtype}, the matrix instruction of {target} is {offered}",
    )
    rows, columns, depth = config.instruction or (target.wave_size // 8, 8, 4)
    granules = (rows * config.waves[0], columns * config.waves[1], depth)
    require(
        all(x % granule == 0 for x, granule in zip(config.tile, granules, strict=True)),
        config,
        f"with these waves the tile must be a multiple of {_spelled(granules)}",
    )


def _check_capacity(tiling: Tiling) -> None:
    config, target = tiling.config, tiling.target
    require(
        tiling.threads <= _MOST_THREADS,
        config,
        f"it has {tiling.threads} threads, and the limit is {_MOST_THREADS}",
    )
    require(
        tiling.lds_bytes <= target.shared_bytes,
        config,
        f"it needs {tiling.lds_bytes} bytes of LDS, and {target} has {target.shared_bytes}",
    )
    registers = target.registers_for(tiling.waves)
    require(
        tiling.accumulator_registers + _REGISTERS_BESIDE_ACCUMULATORS <= registers,
        config,
        f"its accumulators take {tiling.accumulator_registers} registers a lane, and with "
        f"{tiling.waves} waves {target} has {registers} for everything",
    )


def _check_prefetch(tiling: Tiling) -> None:
    """IREE does not prefetch a masked load that is then converted."""
    problem = tiling.problem
    is_masked = any(map(tiling.masks, (0, 1)))
    require(
        problem.a.dtype == problem.b.dtype or not is_masked,
        tiling.config,
        f"with A and B of two types, {tiling.config.pipeline} needs whole tiles; "
        f"the nearest is {Pipeline.LINALG}",
    )
    if tiling.config.instruction and tiling.steps >= LEAST_PIPELINED_STEPS:
        _check_even_loads(tiling)


def _check_even_loads(tiling: Tiling) -> None:
    """If some threads load more often than others, IREE keeps a loop and does not prefetch it."""
    at_once = tiling.threads * LOAD_BYTES
    for factor, name in enumerate("AB"):
        size = tiling.tile["mn"[factor]] * tiling.tile["k"] * tiling.problem.product_type.size
        require(
            size <= at_once or size % at_once == 0 or tiling.is_turned(factor),
            tiling.config,
            f"a tile of {name} has {size} bytes, and for {tiling.threads} threads to prefetch it, "
            f"that must be a multiple of {at_once}, or less; the nearest is {Pipeline.LINALG}",
        )


def _check_whole_tiles(tiling: Tiling) -> None:
    """What the two pipelines that cannot mask a load have in common."""
    problem, config, tile = tiling.problem, tiling.config, tiling.tile
    _need(tiling, problem.a.dtype == problem.b.dtype, "A and B of one type")
    _need(tiling, tiling.has_whole_steps, f"K, and each slice of it, a multiple of {tile['k']}")
    _need(
        tiling,
        tiling.has_whole_tiles,
        f"whole tiles: N a multiple of {tile['n']}, or M of {tile['m']} if E is column-major",
    )
    _need(tiling, all(map(tiling.has_descriptor, (0, 1))), "tiles of A and B that span under 2 GiB")
    least = (LEAST_PIPELINED_STEPS if config.pipeline is Pipeline.COMPUTE_V4 else 2) * tile["k"]
    _need(tiling, tiling.slices.length >= least, f"K, or a slice of it, of at least {least}")


def _check_pingpong(tiling: Tiling) -> None:
    problem, types = tiling.problem, tiling.target.pingpong_types
    _need(tiling, problem.product_type in types, f"A and B of type {_either(types)}")
    for name, value in given_fields(pingpong_config(problem.product_type)).items():
        _need(tiling, getattr(tiling.config, name) == value, f"{name}={_spelled(value)}")
    _need(tiling, problem.layouts[:2] == "RC", "A row-major and B column-major")
    _check_whole_tiles(tiling)


def _check_direct_loads(tiling: Tiling) -> None:
    _check_whole_tiles(tiling)
    size = tiling.problem.product_type.size
    _need(tiling, tiling.config.instruction is not None, "a matrix instruction")
    granule = tiling.threads * LOAD_BYTES
    for (axes, matrix), name in zip(tiling.operands, "AB", strict=False):
        rows, columns = (tiling.tile[axis] for axis in axes)
        is_even = rows * columns * size % granule == 0 and not (rows * columns & rows * columns - 1)
        _need(tiling, is_even, f"the tile of {name} to be a power of two, from {granule} bytes up")
        is_aligned = all(step == 1 or step * size % 4 == 0 for step in matrix.strides)
        is_aligned = is_aligned and not tiling.masks_edge("AB".index(name))
        _need(tiling, is_aligned, f"each line of {name} to start and end on a dword")


def _need(tiling: Tiling, condition: bool, what: str) -> None:
    advice = f"{tiling.config.pipeline} needs {what}; the nearest is {Pipeline.COMPUTE_V3}"
    require(condition, tiling.config, advice)


def _spelled(extents: tuple[int, ...]) -> str:
    return "x".join(map(str, extents))


def _either(choices: Iterable[object]) -> str:
    return " or ".join(map(str, choices))
