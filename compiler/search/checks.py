"""Checks that several pipelines share. Each raises a UsageError that names the limit."""

from collections.abc import Iterable, Sequence

from epigemm.spec.config import Config
from epigemm.spec.dtypes import DType
from epigemm.spec.errors import UsageError
from epigemm.spec.tiling.base import CompleteConfig, GpuConfig, GpuTiling
from epigemm.spec.tiling.linalg import TileAndFuseTiling

_MOST_THREADS = 1024


def require(condition: bool, config: Config | CompleteConfig, limit: str) -> None:
    if not condition:
        raise UsageError(f"the config {config} is impossible: {limit}")


def require_unset(config: Config, *names: str) -> None:
    for name in names:
        require(not getattr(config, name), config, f"that pipeline has no {name} to set")


def require_multiple(config: CompleteConfig, tile: Sequence[int], granules: Sequence[int]) -> None:
    is_multiple = all(x % granule == 0 for x, granule in zip(tile, granules, strict=True))
    waves = "with these waves " * isinstance(config, GpuConfig)
    require(is_multiple, config, f"{waves}the tile must be a multiple of {spelled(granules)}")


def require_instruction(tiling: GpuTiling, shapes: Sequence[Sequence[int]], dtype: DType) -> None:
    """`shapes` are those that multiply this type. If there is none, the config must name none."""
    config, offered = tiling.config, either(map(spelled, shapes)) or "none"
    is_offered = config.instruction in shapes if shapes else not config.instruction
    limit = f"for {dtype}, the matrix instruction of {tiling.target} is {offered}"
    require(is_offered, config, limit)


def require_stages(config: GpuConfig, least: int, most: int) -> None:
    require(least <= config.stages <= most, config, f"it takes {least} to {most} stages")


def require_accumulators(config: GpuConfig, needed: int, most: int) -> None:
    require(needed <= most, config, f"each thread needs {needed} accumulators; the limit is {most}")


def require_shared_memory(tiling: GpuTiling, needed: int) -> None:
    target, room = tiling.target, tiling.target.shared_bytes
    limit = f"it needs {needed} bytes of {target.shared_name}, and {target} has {room}"
    require(needed <= room, tiling.config, limit)


def check_tile_and_fuse(tiling: TileAndFuseTiling) -> None:
    """The shapes that IREE's TileAndFuse pipeline takes."""
    config, target, dtype = tiling.config, tiling.target, tiling.operand_type
    require_instruction(tiling, [x.shape for x in target.instructions_for(dtype)], dtype)
    limit = f"it has {tiling.threads} threads, and the limit is {_MOST_THREADS}"
    require(tiling.threads <= _MOST_THREADS, config, limit)
    (rows, columns, depth), (down, across) = config.instruction or target.fma_shape, config.waves
    require_multiple(config, config.tile, (rows * down, columns * across, depth))


def spelled(extents: Iterable[int]) -> str:
    return "x".join(map(str, extents))


def either(choices: Iterable[object]) -> str:
    return " or ".join(map(str, choices))
