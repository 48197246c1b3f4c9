"""Completes a Config. This needs neither a device nor the compiler."""

from dataclasses import replace

from epigemm.compiler.backends import backend_for
from epigemm.compiler.backends.base import require, require_unset
from epigemm.compiler.cost_model import Prediction, predict
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.hardware import Target
from epigemm.spec.problem import Problem


def candidates(problem: Problem, target: Target, given: Config) -> list[Config]:
    """Complete configs that have every given field, best first. There is at least one."""
    if given.pipeline is Pipeline.UNFUSED:
        require_unset(given, "tile", "waves", "instruction", "stages")
        require(given.split_k in (None, 1), given, "that pipeline does not split K")
        return [replace(given, split_k=1)]
    if (given.batch_invariant or problem.groups) and not given.split_k:
        given = replace(given, split_k=1)  # a chosen split would depend on M, or the groups' sizes
    return backend_for(target).candidates(problem, given)


def prediction(problem: Problem, target: Target, config: Config) -> Prediction:
    """For a complete config."""
    [schedule, *_] = backend_for(target).schedules(problem, config).values()
    return predict(problem, schedule, target.rates)
