"""The interface of a back end, and the checks that they share."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from epigemm.compiler.search.cost_model import Schedule, predict, tile_count
from epigemm.runtime.store.artifact import Resources
from epigemm.spec.config import Config, Pipeline, given_fields
from epigemm.spec.errors import UsageError
from epigemm.spec.problem import Problem
from epigemm.spec.targets.hardware import Gpu, Target


class Backend(ABC):
    listing_suffix: ClassVar[str]  # of the assembly that iree-compile dumps

    def __init__(self, target: Any) -> None:
        self.target = target

    @abstractmethod
    def schedules(self, problem: Problem, given: Config) -> dict[Config, Schedule]:
        """Complete, valid configs that have every given field, and what each makes a workgroup do.

        Raises UsageError, naming the limit, if there is none.
        """

    def candidates(self, problem: Problem, given: Config) -> list[Config]:
        """Those configs, best first."""
        schedules, rates = self.schedules(problem, given), self.target.rates
        return sorted(schedules, key=lambda x: predict(problem, schedules[x], rates).total)

    def fallbacks(self, problem: Problem, ranked: Sequence[Config]) -> list[Config]:
        """What to try if the first candidate fails or takes scratch. These may be partial."""
        runners_up = list(ranked[1:3])
        if ranked[0].batch_invariant:
            return runners_up  # linalg sums in another order, and other values of M may not fail
        plain = Config(pipeline=Pipeline.LINALG)
        return [*runners_up, plain, replace(plain, split_k=1)]

    def fallback_reason(self, problem: Problem, given: Config) -> str | None:
        """Why the problem gets the linalg pipeline though none was asked for."""
        return None

    def flags(self, problem: Problem, config: Config) -> list[str]:
        """For iree-compile."""
        return []

    @abstractmethod
    def resources(self, listings: Sequence[str]) -> Resources:
        """What the assembly of a module's kernels uses."""

    def discrepancy(self, problem: Problem, config: Config, listings: Sequence[str]) -> str | None:
        """How the assembly differs from the config. IREE drops what it cannot do, silently."""
        return None


def overridden(default: Config, given: Config) -> Config:
    return replace(default, **given_fields(given))


def require(condition: bool, config: Config, limit: str) -> None:
    if not condition:
        raise UsageError(f"the config {config} is impossible: {limit}")


def require_pipeline(given: Config, offered: Sequence[Pipeline], target: Target) -> None:
    if given.pipeline not in (None, *offered):
        raise UsageError(f"{target} has no pipeline {given.pipeline}; use {' or '.join(offered)}")


def require_unset(config: Config, *names: str) -> None:
    for name in names:
        require(not getattr(config, name), config, f"that pipeline has no {name} to set")


def valid_ones(configs: Iterable[Config], check: Any) -> list[Config]:
    """The distinct configs that `check` passes. If it passes none, its first refusal is raised."""
    passed, refusals = [], []
    for config in dict.fromkeys(configs):
        try:
            check(config)
            passed.append(config)
        except UsageError as refusal:
            refusals.append(refusal)
    if not passed:
        raise refusals[0]
    return passed


def filling_split(problem: Problem, tile: Sequence[int], workers: int, least_k: int) -> int:
    """The largest power of two that neither oversubscribes the workers nor cuts K too fine."""
    most = min(workers // tile_count(problem, tile), problem.k // least_k)
    return 1 << max(most, 1).bit_length() - 1


def check_tile_and_fuse(config: Config, target: Gpu, operand_size: int, shapes: Any) -> None:
    """The limits of IREE's TileAndFuse pipeline, given the matrix instructions' `shapes`."""
    assert config.tile and config.waves
    offered = " or ".join("x".join(map(str, shape)) for shape in shapes) or "none for this type"
    known = config.instruction in shapes or not (shapes or config.instruction)
    require(known, config, f"the matrix instruction of {target} is {offered}")
    threads = config.waves[0] * config.waves[1] * target.wave_size
    require(threads <= 1024, config, f"it has {threads} threads, and the limit is 1024")
    step = config.instruction or (target.wave_size // 8, 8, 4)
    granules = (step[0] * config.waves[0], step[1] * config.waves[1], step[2])
    require(
        all(x % granule == 0 for x, granule in zip(config.tile, granules, strict=True)),
        config,
        f"with these waves the tile must be a multiple of {'x'.join(map(str, granules))}",
    )
    m, n, k = config.tile
    # IREE pads each row of a tile by 8 bytes against bank conflicts, whichever way it lies.
    shared = (m + n) * k * operand_size + 8 * (max(m, k) + max(n, k))
    require(
        shared <= target.shared_bytes,
        config,
        f"it needs {shared} bytes of shared memory, and {target} has {target.shared_bytes}",
    )
