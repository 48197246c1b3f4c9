"""The `linalg` form on the CPU, with the operands read where they lie."""

from epigemm.mlir.pipelines import linalg_form
from epigemm.mlir.plan import Plan
from epigemm.spec.config import Config
from epigemm.spec.cpus import Cpu
from epigemm.spec.problem import Problem
from epigemm.spec.workspace import Slices


def plan(problem: Problem, config: Config, target: Cpu) -> Plan:
    assert config.split_k
    slices = Slices.of(problem.k, config.split_k, 16)
    return linalg_form.plan(problem, target, slices, linalg_form.Lowering(None))
