"""The `linalg` form on NVIDIA GPUs: `mma.sync` for 16-bit floats, plain FMAs for the rest."""

from epigemm.mlir.pipelines import linalg_form
from epigemm.mlir.pipelines.tile_and_fuse import TileAndFuse
from epigemm.mlir.plan import Plan
from epigemm.spec.config import Config
from epigemm.spec.problem import Problem
from epigemm.spec.targets import NvidiaGpu
from epigemm.spec.workspace import Slices


def plan(problem: Problem, config: Config, target: NvidiaGpu) -> Plan:
    assert config.tile and config.split_k
    slices = Slices.of(problem.k, config.split_k, config.tile[2], 16)
    lowering = TileAndFuse(config, target, target.linalg_operand_type(problem.product_type))
    return linalg_form.plan(problem, target, slices, lowering)
