"""Completes a Config. This needs neither a device nor the compiler."""

from collections.abc import Iterator
from dataclasses import replace

from epigemm.compiler.backends import backend_for
from epigemm.compiler.search.base import overridden, require, require_unset
from epigemm.compiler.search.cost_model import Prediction, predict
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.errors import UsageError
from epigemm.spec.problem import Problem
from epigemm.spec.targets.hardware import Target


def candidates(problem: Problem, target: Target, given: Config) -> list[Config]:
    """Complete configs that have every given field, best first. There is at least one."""
    if given.pipeline is Pipeline.UNFUSED:
        require_unset(given, "tile", "waves", "instruction", "stages")
        require(given.split_k in (None, 1), given, "that pipeline does not split K")
        return [replace(given, split_k=1)]
    if (given.batch_invariant or problem.groups) and not given.split_k:
        given = replace(given, split_k=1)  # a chosen split would depend on M, or the groups' sizes
    return backend_for(target).candidates(problem, given)


def attempts(problem: Problem, target: Target, given: Config) -> Iterator[Config]:
    """What to compile in turn: the best candidate, then ever plainer ones. All honour `given`."""
    ranked = candidates(problem, target, given)
    yield ranked[0]
    tried, fallbacks = {ranked[0]}, backend_for(target).fallbacks(problem, ranked)
    if not given.batch_invariant:  # the unfused kernel sums in an order of its own
        fallbacks.append(Config(pipeline=Pipeline.UNFUSED))
    for fallback in fallbacks:
        try:
            config = candidates(problem, target, overridden(fallback, given))[0]
        except UsageError:
            continue
        if config not in tried:
            tried.add(config)
            yield config


def prediction(problem: Problem, target: Target, config: Config) -> Prediction:
    """For a complete config."""
    [schedule, *_] = backend_for(target).schedules(problem, config).values()
    return predict(problem, schedule, target.rates)
