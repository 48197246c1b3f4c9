"""Refuses a config that an AMD GPU cannot run, or that IREE would not build as it stands."""

from epigemm.compiler.search.checks import (
    check_tile_and_fuse,
    require,
    require_shared_memory,
    spelled,
)
from epigemm.spec.config import Pipeline
from epigemm.spec.dtypes import DType
from epigemm.spec.tiling.amd import LOAD_BYTES, AmdTiling, has_lines_on_dwords
from epigemm.spec.tiling.base import GpuTiling

LEAST_PIPELINED_STEPS = 3  # IREE leaves a shorter loop as it is

_REGISTERS_BESIDE_ACCUMULATORS = 32  # for addresses, and one instruction's A and B


def check_resources(tiling: AmdTiling) -> None:
    """The limits that hold for every pipeline."""
    config, target = tiling.config, tiling.target
    check_tile_and_fuse(tiling)
    require_shared_memory(tiling, tiling.lds_bytes)
    registers = target.registers_for(tiling.waves)
    require(
        tiling.accumulator_registers + _REGISTERS_BESIDE_ACCUMULATORS <= registers,
        config,
        f"its accumulators take {tiling.accumulator_registers} registers a lane, and with "
        f"{tiling.waves} waves {target} has {registers} for everything",
    )


def check_prefetch(tiling: AmdTiling) -> None:
    """The loops in which IREE prefetches through registers."""
    problem, config = tiling.problem, tiling.config
    # IREE does not prefetch a masked load that is then converted.
    require(
        problem.a.dtype == problem.b.dtype or not any(map(tiling.masks, tiling.factors)),
        config,
        f"with A and B of two types, {config.pipeline} needs whole tiles; "
        f"the nearest is {Pipeline.LINALG}",
    )
    if not config.instruction or tiling.steps < LEAST_PIPELINED_STEPS:
        return
    # If some threads load more often than others, IREE keeps a loop and does not prefetch it.
    at_once = tiling.threads * LOAD_BYTES
    for factor in tiling.factors:
        size = tiling.tile_bytes(factor)
        require(
            size <= at_once or size % at_once == 0 or tiling.is_transposed_in_lds(factor),
            config,
            f"a tile of {factor.role.name} has {size} bytes, and for {tiling.threads} threads to "
            f"prefetch it, that must be a multiple of {at_once}, or less; the nearest is "
            f"{Pipeline.LINALG}",
        )


def pingpong_shape(dtype: DType) -> dict[str, tuple[int, ...]]:
    """The fields of the one config that IREE's hand-scheduled loop is written for."""
    depth = dtype.count_in(128)
    return {"tile": (256, 256, depth), "waves": (2, 4), "instruction": (16, 16, depth // 4)}


def check_pingpong(tiling: AmdTiling) -> None:
    for name, value in pingpong_shape(tiling.problem.product_type).items():
        need(tiling, getattr(tiling.config, name) == value, f"{name}={spelled(value)}")
    need(tiling, all(x.is_k_major for x in tiling.factors), "A row-major and B column-major")
    _check_unmasked(tiling, least_steps=2)


def check_direct_loads(tiling: AmdTiling) -> None:
    _check_unmasked(tiling, LEAST_PIPELINED_STEPS)
    need(tiling, bool(tiling.config.instruction), "a matrix instruction")
    granule = tiling.threads * LOAD_BYTES
    granules = tiling.problem.matrices(tiling.problem.granules)
    for factor, promised in zip(tiling.factors, (granules.a, granules.b), strict=True):
        name, size = factor.role.name, tiling.tile_bytes(factor)
        is_even = size % granule == 0 and size.bit_count() == 1
        need(tiling, is_even, f"the tile of {name} to be a power of two, from {granule} bytes up")
        is_aligned = has_lines_on_dwords(promised) and not tiling.masks_edge(factor)
        need(tiling, is_aligned, f"each row or column of {name} to start and end on a dword")


def _check_unmasked(tiling: AmdTiling, least_steps: int) -> None:
    """What the two pipelines that cannot mask a load have in common."""
    tile = tiling.tile
    granule = tiling.loop_granule
    need(tiling, tiling.has_whole_steps, f"K, and each slice of it, a multiple of {granule}")
    need(
        tiling,
        tiling.has_whole_tiles,
        f"whole tiles: N of at least {tile['n']}, or M of {tile['m']} if E is column-major",
    )
    are_in_reach = all(map(tiling.has_descriptor, tiling.factors))
    need(tiling, are_in_reach, "tiles of A and B that span under 2 GiB")
    least = least_steps * tile["k"]
    need(tiling, tiling.longest_slice >= least, f"K, or a slice of it, of at least {least}")


def need(tiling: GpuTiling, condition: bool, what: str) -> None:
    """Refuses the config, and names the pipeline that asks for less."""
    advice = f"{tiling.config.pipeline} needs {what}; the nearest is {Pipeline.COMPUTE_V3}"
    require(condition, tiling.config, advice)
