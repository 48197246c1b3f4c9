"""The main loops. Each pipeline is a function from a problem and a complete config to a `Plan`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from epigemm.mlir import groups
from epigemm.mlir.pipelines import (
    amd,
    data_tiled,
    finish,
    hopper,
    linalg_cpu,
    linalg_nvidia,
    unfused,
)
from epigemm.mlir.pipelines.reduction import with_reductions
from epigemm.mlir.plan import Plan
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.hardware import Target
from epigemm.spec.problem import Problem

_PLANNERS: dict[tuple[str, Any], Callable[[Problem, Config, Any], Plan]] = {
    ("hip", Pipeline.COMPUTE_V3): amd.plan,
    ("hip", Pipeline.COMPUTE_V4): amd.plan,
    ("hip", Pipeline.MEMORY): amd.plan,
    ("hip", Pipeline.PINGPONG): amd.plan,
    ("hip", Pipeline.LINALG): amd.plan,
    ("cuda", Pipeline.WGMMA): hopper.plan,
    ("cuda", Pipeline.WGMMA_PINGPONG): hopper.plan,
    ("cuda", Pipeline.LINALG): linalg_nvidia.plan,
    ("cpu", Pipeline.LINALG): linalg_cpu.plan,
    ("cpu", Pipeline.DATA_TILED): data_tiled.plan,
}


def plan_for(problem: Problem, config: Config, target: Target) -> Plan:
    if 0 in (problem.m, problem.n, problem.batch):
        return Plan([])
    plan = _product(problem, config, target)
    if problem.groups and not plan.clears_tail:
        plan = replace(plan, dispatches=[*plan.dispatches, groups.clear_tail_dispatch(target)])
    return with_reductions(plan, problem, target)


def _product(problem: Problem, config: Config, target: Target) -> Plan:
    if problem.k == 0 or not problem.epilogue.uses("acc"):
        return Plan([finish.dispatch(problem, target, slice_count=0)])
    if config.pipeline is Pipeline.UNFUSED:
        return unfused.plan(problem, config, target)
    return _PLANNERS[target.driver, config.pipeline](problem, config, target)
