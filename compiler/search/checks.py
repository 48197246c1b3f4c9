"""Checks that several pipelines share. Each raises a UsageError that names the limit."""

from collections.abc import Iterable, Sequence

from epigemm.spec.config import Config
from epigemm.spec.dtypes import DType
from epigemm.spec.errors import UsageError
from epigemm.spec.targets.hardware import Gpu
from epigemm.spec.tiling.base import CompleteConfig, GpuConfig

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


def check_tile_and_fuse(config: GpuConfig, target: Gpu, dtype: DType) -> None:
    """The shapes that IREE's TileAndFuse pipeline takes, for A and B of this type."""
    shapes = [instruction.shape for instruction in target.instructions_for(dtype)]
    require(
        config.instruction in shapes or not (shapes or config.instruction),
        config,
        f"for {dtype}, the matrix instruction of {target} is "
        f"{either(map(spelled, shapes)) or 'none'}",
    )
    threads = config.waves[0] * config.waves[1] * target.wave_size
    require(
        threads <= _MOST_THREADS,
        config,
        f"it has {threads} threads, and the limit is {_MOST_THREADS}",
    )
    rows, columns, depth = config.instruction or target.fma_shape
    require_multiple(
        config, config.tile, (rows * config.waves[0], columns * config.waves[1], depth)
    )


def spelled(extents: Iterable[int]) -> str:
    return "x".join(map(str, extents))


def either(choices: Iterable[object]) -> str:
    return " or ".join(map(str, choices))
