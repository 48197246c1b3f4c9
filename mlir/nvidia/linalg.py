"""The `linalg` form on NVIDIA GPUs: `mma.sync` for 16-bit floats, plain FMAs for the rest."""

from contextlib import AbstractContextManager, nullcontext

from epigemm.mlir.dsl.control import when
from epigemm.mlir.dsl.values import Value
from epigemm.mlir.linalg import form as linalg_form
from epigemm.mlir.linalg import tiles as linalg_groups
from epigemm.mlir.linalg.tile_and_fuse import TileAndFuse
from epigemm.mlir.module.plan import Dispatch, Frame, Plan
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.parts import split_k as finish
from epigemm.spec.config import Config
from epigemm.spec.problem import Problem
from epigemm.spec.targets.nvidia import NvidiaGpu
from epigemm.spec.tiling.slices import Slices


def plan(problem: Problem, config: Config, target: NvidiaGpu) -> Plan:
    assert config.tile and config.split_k
    slices = Slices.of(problem.k, config.split_k, config.tile[2], 16)
    operand_type = target.linalg_operand_type(problem.product_type)
    lowering = _Lowering(config, target, operand_type, is_one_tile=bool(problem.groups))
    if problem.groups:
        return linalg_groups.plan(problem, target, slices, lowering, config.tile)
    if slices.count > 1 or not _has_strided_vector(problem):
        return linalg_form.plan(problem, target, slices, lowering)

    def product(frame: Frame) -> None:
        linalg_form.Kernel(frame, lowering).partial(slices, range(1))

    dispatches = [Dispatch("gemm", product), finish.dispatch(problem, target, 1)]
    return Plan(dispatches, finish.workspace(problem, 1))


class _Lowering(TileAndFuse):
    def only_if(self, has_tile: Value) -> AbstractContextManager[None]:
        """The threads end here. Under a branch, IREE fails on a product with no epilogue."""
        with when(~has_tile):
            ptx.asm("exit;")
        return nullcontext()


def _has_strided_vector(problem: Problem) -> bool:
    """IREE drops such an operand's unit dimension, and cannot lower the scatter that is left."""
    sides = (*problem.ds, *problem.outputs)
    return any(x.stride and (problem.n if x.layout == "R" else problem.m) == 1 for x in sides)
