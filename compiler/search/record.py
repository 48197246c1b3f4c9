"""What the compiler knows about each pipeline, and about each family of targets."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from epigemm.compiler.search.cost_model import Prediction, Schedule, predict
from epigemm.compiler.search.features import USUAL_FEATURES, features_of
from epigemm.runtime.store.artifact import Launch, Resources
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Extents
from epigemm.spec.tiling.base import Tiling


class PipelineRecord(ABC):
    """One pipeline on one family of targets. Its `target` and `tiling` are that family's own."""

    pipeline: Pipeline
    features = USUAL_FEATURES
    splits_tail = False  # whether it takes `Config.tail_split`

    def exists_on(self, target: Any) -> bool:
        return True

    def is_default_on(self, target: Any) -> bool:
        """Whether the search considers it when the caller names no pipeline."""
        return True

    def is_last_resort(self, problem: Problem, given: Config) -> bool:
        """Whether the search passes over it once an earlier pipeline has a valid config."""
        return False

    def refusal(self, problem: Problem, target: Any) -> str | None:
        """Why no config of this pipeline can solve the problem, if that is so."""
        lacking = sorted(features_of(problem) - self.features)
        return f"{self.pipeline} does not take {' or '.join(lacking)}" if lacking else None

    @abstractmethod
    def proposals(self, problem: Problem, target: Any, given: Config) -> Iterable[Config]:
        """The configs worth checking. The search then overwrites each field that was given."""

    @abstractmethod
    def checked(self, problem: Problem, config: Config, target: Any) -> Tiling:
        """The tiling of a proposal. Raises UsageError, naming the limit, if it cannot run."""

    @abstractmethod
    def schedule(self, tiling: Any, call: Extents) -> Schedule:
        """What one workgroup does in this call, for the cost model."""

    def prediction(self, tiling: Tiling, call: Extents) -> Prediction:
        return predict(tiling.problem, self.schedule(tiling, call), tiling.target.rates, call)

    def splits(self, tiling: Any, call: Extents) -> Iterable[int]:
        """The values of `split` worth trying in this call, for a tiling that leaves it open."""
        most = min(tiling.choices["split"], max(call.k // (2 * tiling.slice_granule), 1))
        return [1 << power for power in range(most.bit_length())]

    def flags(self, tiling: Any) -> list[str]:
        """What iree-compile needs for this pipeline, beyond its family's flags."""
        return []

    def discrepancy(self, tiling: Any, listings: Sequence[str]) -> str | None:
        """How the assembly differs from the config. IREE drops what it cannot do, silently."""
        return None


class Family(ABC):
    """The targets of one driver."""

    records: ClassVar[Sequence[PipelineRecord]]  # in the order in which they are searched
    listing_suffix: ClassVar[str]  # of the assembly that iree-compile dumps
    class_edges: ClassVar[Sequence[int]] = ()  # a size class may end at each of these sizes
    reads_launches = False  # whether `launches` needs the lowered module

    def defaults(self, target: Any, given: Config) -> list[PipelineRecord]:
        """The pipelines to search when the caller names none."""
        return [x for x in self.records if x.exists_on(target) and x.is_default_on(target)]

    def ranked(self, seconds: dict[Any, float]) -> list[Tiling]:
        """Orders tilings, best first, given their predicted times."""
        return sorted(seconds, key=seconds.__getitem__)

    def fallbacks(self, ranked: Sequence[Any]) -> list[Config]:
        """What to try if the best tiling fails or takes scratch. These configs may be partial."""
        runners_up = [tiling.config.stored for tiling in ranked[1:3]]
        if ranked[0].config.batch_invariant:
            return runners_up  # linalg sums in another order, and other values of M may not fail
        plain = Config(pipeline=Pipeline.LINALG)
        return [*runners_up, plain, replace(plain, split_k=1)]

    @abstractmethod
    def size_class(self, call: Problem, target: Any, given: Config) -> Problem:
        """The open problem whose kernels serve this call, which has fixed sizes.

        It must cover the call, and a few classes must take in all calls. See `compiler.menu`.
        """

    def probes(self, dimension: str) -> Sequence[int]:
        """Values of M, N or K. Every size class has a call that is made of them."""
        return [1, *(edge + past for edge in self.class_edges for past in (0, 1)), 4095, 4096]

    @abstractmethod
    def stock(self, size_class: Problem, target: Any, given: Config) -> Iterable[Config]:
        """The configs that a size class has kernels of. They may be partial, or be refused.

        A `split_k` or `tail_split` above 1 is only a bound, under which each call chooses its own.
        """

    def flags(self, target: Any) -> list[str]:
        """What iree-compile needs for this target."""
        return []

    @abstractmethod
    def resources(self, listings: Sequence[str], target: Any) -> Resources:
        """What the assembly of a module's kernels uses."""

    def instruction_mix(self, assembly: str) -> dict[str, int]:
        """The main loop's instructions by their kinds, if the family can read them."""
        return {}

    def launches(self, listings: Sequence[str], lowered: str) -> tuple[Launch, ...]:
        """What a runtime needs to launch the kernels itself, and cannot read in the assembly."""
        return ()
