"""Completes a Config. This needs neither a device nor IREE's compiler."""

import logging
import math
from collections.abc import Iterator

from epigemm.compiler.families import family_of
from epigemm.compiler.search.cost_model import Prediction
from epigemm.compiler.search.loop import Found, overridden, record_of, search
from epigemm.compiler.search.record import PipelineRecord
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.errors import UsageError
from epigemm.spec.problem import Problem
from epigemm.spec.routines import RoutineProblem
from epigemm.spec.signature import Extents
from epigemm.spec.targets.hardware import Target
from epigemm.spec.tiling.base import CompleteConfig, Tiling

log = logging.getLogger("epigemm")

UNSPLIT = Config(split_k=1, tail_split=1)


def pipelines_of(target: Target) -> list[Pipeline]:
    """The pipelines that a target has, beside `unfused`."""
    return [record.pipeline for record in family_of(target).records if record.exists_on(target)]


def candidates(problem: Problem, target: Target, given: Config) -> list[Config]:
    """The complete configs that have every given field, best first. There is at least one."""
    return [tiling.config.stored for tiling in _search(problem, target, given).ranked]


def best_tiling(problem: Problem, target: Target, given: Config) -> Tiling:
    return _search(problem, target, given).ranked[0]


def attempts(
    problem: Problem, target: Target, given: Config, binding: Config | None = None
) -> Iterator[Tiling]:
    """What to compile in turn: the best candidate, then ever plainer ones.

    All honour `given`. With `binding`, only the first does, and the others honour that.
    """
    ranked = _search(problem, target, given).ranked
    yield ranked[0]
    if binding is not None:
        yield from (x for x in attempts(problem, target, binding) if x != ranked[0])
        return
    if ranked[0].config.pipeline is Pipeline.UNFUSED:
        return
    tried, fallbacks = {ranked[0]}, family_of(target).fallbacks(ranked)
    if not given.batch_invariant:  # the unfused kernel sums in an order of its own
        fallbacks.append(Config(pipeline=Pipeline.UNFUSED))
    for fallback in fallbacks:
        try:
            tiling = best_tiling(problem, target, overridden(fallback, given))
        except UsageError:
            continue
        if tiling not in tried:
            tried.add(tiling)
            yield tiling


def prediction(problem: Problem, target: Target, config: Config) -> Prediction:
    """What the cost model expects of a complete config."""
    tiling = best_tiling(problem, target, config)
    return record_for(tiling).prediction(tiling, tiling.typical)


def predicted_seconds(tiling: Tiling, call: Extents, split: int | None = None) -> float:
    """The time of a call that is launched with this `split`, or else with the config's own."""
    call = call._replace(split=split or tiling.typical.split)
    return record_for(tiling).prediction(tiling, call).total


def fastest_split(tiling: Tiling, call: Extents) -> tuple[float, int]:
    """The least time over the splits that a launch may choose, and the split that gives it.

    The time is infinite if the kernel is only for splitting, and this call would not gain from it.
    """
    splits = record_for(tiling).splits(tiling, call)
    return min(((predicted_seconds(tiling, call, x), x) for x in splits), default=(math.inf, 1))


def record_for(tiling: Tiling) -> PipelineRecord:
    return record_of(family_of(tiling.target), tiling.config.pipeline, tiling.target)


def may_choose_split(problem: Problem, given: Config) -> bool:
    """A split that was chosen would depend on M, or on sizes that differ within the launch."""
    return not (given.batch_invariant or problem.groups or problem.k_groups or problem.listed)


def fallback_reason(problem: Problem, target: Target, given: Config) -> str | None:
    """Why the problem gets the `linalg` pipeline though the target has better ones, if it does."""
    ranked, refusals = _search(problem, target, given)
    return refusals[0] if refusals and _has_fallen_back(ranked[0], given) else None


def _has_fallen_back(best: Tiling, given: Config) -> bool:
    has_others = len(pipelines_of(best.target)) > 1
    return best.config.pipeline is Pipeline.LINALG and has_others and not given.pipeline


def _search(problem: Problem, target: Target, given: Config) -> Found:
    if isinstance(problem, RoutineProblem):  # it has one kernel, and no main loop to configure
        plain = CompleteConfig(pipeline=Pipeline.UNFUSED, split_k=1, batch_invariant=False)
        return Found([Tiling(problem, plain, target)], [])
    if problem.k_groups and (given.split_k or 1) > 1:
        raise UsageError(f"split_k is {given.split_k}, but groups along K cut K themselves; give 1")
    if not may_choose_split(problem, given):
        given = overridden(UNSPLIT, given)
    found = search(family_of(target), problem, target, given)
    if found.refusals and _has_fallen_back(found.ranked[0], given):
        log.info("%s falls back to linalg, since %s", problem, found.refusals[0])
    return found
