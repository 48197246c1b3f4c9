"""A complete config, and the tiling that holds it.

`eg.Config` is a request, in which any field may be missing, and it is also the form that is stored.
The search completes it. From there on the cost model, the generator and the check of the assembly
all read one `Tiling`, so they cannot disagree about what the config means.
"""

from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Self

from epigemm.spec.config import Config, Pipeline
from epigemm.spec.problem import Problem
from epigemm.spec.targets.hardware import Target
from epigemm.spec.tiling.slices import Slices


@dataclass(frozen=True, kw_only=True)
class CompleteConfig:
    """The fields that every pipeline has. Each family of pipelines adds its own."""

    pipeline: Pipeline
    split_k: int
    batch_invariant: bool

    @classmethod
    def of(cls, config: Config) -> Self:
        """Takes a `Config` that has every field which this family needs."""
        given = {x.name: getattr(config, x.name) for x in fields(cls)}
        return cls(**{name: value for name, value in given.items() if value is not None})

    @cached_property
    def stored(self) -> Config:
        """This config as users see it, and as artifacts and tunings store it."""
        return Config(**{name: value for name, value in asdict(self).items() if value != ()})

    def __str__(self) -> str:
        return str(self.stored)


@dataclass(frozen=True, kw_only=True)
class GpuConfig(CompleteConfig):
    tile: tuple[int, ...]  # M, N and K, in elements
    waves: tuple[int, ...]  # along M and N
    stages: int
    instruction: tuple[int, ...] = ()  # M, N and K; empty for a loop of plain FMAs


@dataclass(frozen=True)
class Tiling:
    """A problem under a complete config. As it stands, it serves the `unfused` pipeline."""

    problem: Problem
    config: CompleteConfig
    target: Target

    @cached_property
    def slices(self) -> Slices:
        """Where K is cut. This fixes the order of the sums, and so the bits of the result."""
        return Slices.of(self.problem.k, 1)

    @property
    def is_split(self) -> bool:
        return self.slices.count > 1

    @property
    def reduced_blocks(self) -> dict[int, tuple[int, int]]:
        """The reductions that the main kernel starts in registers, by their outputs' bindings.

        It reduces each block of this many rows and columns to one partial result.
        """
        return {}

    @property
    def may_reduce_early(self) -> bool:
        """The order of such a reduction follows the tile, and the tile may change with M."""
        return not (self.is_split or self.config.batch_invariant or self.problem.groups)
