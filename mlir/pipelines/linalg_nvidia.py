"""The `linalg` form on NVIDIA GPUs: `mma.sync` for 16-bit floats, plain FMAs for the rest."""

from epigemm.mlir.pipelines import finish, linalg_form
from epigemm.mlir.pipelines.tile_and_fuse import TileAndFuse
from epigemm.mlir.plan import Dispatch, Frame, Plan
from epigemm.spec.config import Config
from epigemm.spec.problem import Problem
from epigemm.spec.targets import NvidiaGpu
from epigemm.spec.workspace import Slices


def plan(problem: Problem, config: Config, target: NvidiaGpu) -> Plan:
    assert config.tile and config.split_k
    slices = Slices.of(problem.k, config.split_k, config.tile[2], 16)
    lowering = TileAndFuse(config, target, target.linalg_operand_type(problem.product_type))
    if slices.count > 1 or not _has_strided_vector(problem):
        return linalg_form.plan(problem, target, slices, lowering)

    def product(frame: Frame) -> None:
        linalg_form.Kernel(frame, lowering).partial(slices, 0, 1, problem.k)

    dispatches = [Dispatch("gemm", product), finish.dispatch(problem, target, 1)]
    return Plan(dispatches, finish.workspace(problem, 1))


def _has_strided_vector(problem: Problem) -> bool:
    """IREE drops such an operand's unit dimension, and cannot lower the scatter that is left."""
    sides = (*problem.ds, *problem.outputs)
    return any(x.stride and (problem.n if x.layout == "R" else problem.m) == 1 for x in sides)
