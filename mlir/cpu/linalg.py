"""The `linalg` form on the CPU, with the operands read where they lie."""

from epigemm.mlir.linalg import tiles, whole_problem
from epigemm.mlir.linalg.lowering import Lowering, OneCpuTile
from epigemm.mlir.module.plan import Plan
from epigemm.spec.tiling.linalg import CpuLinalgTiling, needs_own_grid

_TILE = 64, 64


def plan(tiling: CpuLinalgTiling) -> Plan:
    if needs_own_grid(tiling.problem):
        return tiles.plan_masked(tiling, OneCpuTile(), _TILE)
    return whole_problem.plan(tiling, Lowering())
