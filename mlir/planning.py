"""The main loops. Each pipeline is a function from a problem and a complete config to a `Plan`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from epigemm.mlir.amd import lowering as amd
from epigemm.mlir.cpu import data_tiled
from epigemm.mlir.cpu import linalg as linalg_cpu
from epigemm.mlir.module.bindings import Bindings
from epigemm.mlir.module.executables import module_of
from epigemm.mlir.module.plan import Plan
from epigemm.mlir.nvidia import hopper
from epigemm.mlir.nvidia import linalg as linalg_nvidia
from epigemm.mlir.parts import groups, unfused
from epigemm.mlir.parts import split_k as finish
from epigemm.mlir.parts.reduction import with_reductions
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.problem import Problem
from epigemm.spec.targets.hardware import Target
from epigemm.spec.workspace import Workspace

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


def build_module(problem: Problem, config: Config, target: Target) -> tuple[str, Workspace]:
    """The MLIR for a complete config, and the workspace that it needs."""
    plan = plan_for(problem, config, target)
    return module_of(plan, problem, target), Bindings(problem, target, plan.workspace).workspace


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
