"""A complete config, and the tiling that holds it.

`eg.Config` is a request, in which any field may be missing, and it is also the form that is stored.
The search completes it. From there on the cost model, the generator and the check of the assembly
all read one `Tiling`, so they cannot disagree about what the config means.
"""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

from epigemm.spec.config import Config, Pipeline
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Extents
from epigemm.spec.targets.hardware import Target
from epigemm.spec.tiling.slices import Slices


@dataclass(frozen=True, kw_only=True)
class CompleteConfig:
    """The fields that every pipeline has. Each family of pipelines adds its own."""

    pipeline: Pipeline
    split_k: int
    batch_invariant: bool
    tail_split: int = 1

    @classmethod
    def of(cls, config: Config) -> Self:
        """Takes a `Config` that has every field which this family needs."""
        given = {x.name: getattr(config, x.name) for x in fields(cls)}
        return cls(**{name: value for name, value in given.items() if value is not None})

    @cached_property
    def stored(self) -> Config:
        """This config as users see it, and as artifacts and tunings store it."""
        given = {
            x.name: value for x in fields(self) if (value := getattr(self, x.name)) != x.default
        }
        return Config(**given)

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

    @property
    def choices(self) -> dict[str, int]:
        """The fields of `Extents` that a launch may choose, with the values they usually have."""
        return {"split": self.config.split_k} if self.has_open_k and self.is_split else {}

    @cached_property
    def typical(self) -> Extents:
        """The call that the config was chosen for."""
        usual = {"split": self.config.split_k, "units": self.target.rates.units} | self.choices
        return self.problem.typical.with_values(usual)

    # Where K is cut fixes the order of the sums, and so the bits of the result.

    @property
    def has_open_k(self) -> bool:
        return not isinstance(self.problem.k, int)

    @property
    def slice_granule(self) -> int:
        """The slices of an open K are multiples of this."""
        return 16

    def cut(self, k: int) -> Slices:
        """The slices of a K that is compiled in."""
        return Slices.of(k, 1)

    def slices_in(self, extents: Extents) -> Slices:
        if not self.has_open_k:
            return self.slices
        if not self.is_split:
            return Slices(extents.k, extents.k, 1)
        return Slices.in_multiples(extents.k, extents.split, self.slice_granule)

    @cached_property
    def slices(self) -> Slices:
        """The slices of the typical call, which unless K is open are those of every call."""
        return self.slices_in(self.typical) if self.has_open_k else self.cut(self.problem.largest.k)

    @cached_property
    def is_split(self) -> bool:
        """Whether the main kernel writes partial sums."""
        return self.config.split_k > 1 if self.has_open_k else bool(self.slices.number > 1)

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
