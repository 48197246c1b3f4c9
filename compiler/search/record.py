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
from epigemm.spec.tiling.base import Tiling


class PipelineRecord(ABC):
    """One pipeline on one family of targets. Its `target` and `tiling` are that family's own."""

    pipeline: Pipeline
    features = USUAL_FEATURES

    def exists_on(self, target: Any) -> bool:
        return True

    def is_default_on(self, target: Any) -> bool:
        """Whether the search considers it when the caller names no pipeline."""
        return True

    def is_last_resort(self, problem: Problem) -> bool:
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
    def schedule(self, tiling: Any) -> Schedule:
        """What one workgroup does, for the cost model."""

    def prediction(self, tiling: Tiling) -> Prediction:
        return predict(tiling.problem, self.schedule(tiling), tiling.target.rates)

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

    def flags(self, target: Any) -> list[str]:
        """What iree-compile needs for this target."""
        return []

    @abstractmethod
    def resources(self, listings: Sequence[str], target: Any) -> Resources:
        """What the assembly of a module's kernels uses."""

    def launches(self, listings: Sequence[str], lowered: str) -> tuple[Launch, ...]:
        """What a runtime needs to launch the kernels itself, and cannot read in the assembly."""
        return ()
