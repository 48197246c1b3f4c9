"""The `unfused` pipeline, which every target has. It runs only when it is asked for by name."""

from collections.abc import Iterable
from typing import Any

from epigemm.compiler.search.checks import require, require_unset
from epigemm.compiler.search.cost_model import Schedule
from epigemm.compiler.search.features import ALL_FEATURES
from epigemm.compiler.search.record import PipelineRecord
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.errors import UsageError
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Extents
from epigemm.spec.tiling.base import CompleteConfig, Tiling


class _Unfused(PipelineRecord):
    pipeline, features = Pipeline.UNFUSED, ALL_FEATURES

    def proposals(self, problem: Problem, target: Any, given: Config) -> Iterable[Config]:
        require_unset(given, "tile", "waves", "instruction", "stages")
        require(given.split_k in (None, 1), given, "that pipeline does not split K")
        return [Config(split_k=1)]

    def checked(self, problem: Problem, config: Config, target: Any) -> Tiling:
        return Tiling(problem, CompleteConfig.of(config), target)

    def schedule(self, tiling: Tiling, call: Extents) -> Schedule:
        raise UsageError("the cost model does not cover the unfused pipeline")


UNFUSED = _Unfused()
