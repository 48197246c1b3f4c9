"""The `linalg` form on NVIDIA GPUs: `mma.sync` for 16-bit floats, plain FMAs for the rest."""

from contextlib import AbstractContextManager, nullcontext

from epigemm.mlir.dsl.control import when
from epigemm.mlir.dsl.values import Value
from epigemm.mlir.linalg import tiles, whole_problem
from epigemm.mlir.linalg.tile_and_fuse import TileAndFuse
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.module.plan import Dispatch, Plan
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.parts.split_k import with_split_k
from epigemm.spec.problem import Problem
from epigemm.spec.tiling.linalg import NvidiaLinalgTiling, needs_own_grid


def plan(tiling: NvidiaLinalgTiling) -> Plan:
    problem, config = tiling.problem, tiling.config
    lowering = _Lowering(config, tiling.target, tiling.operand_type, needs_own_grid(problem))
    if lowering.is_one_tile:
        return tiles.plan_masked(tiling, lowering, (config.tile[0], config.tile[1]))
    if tiling.is_split or not _has_strided_vector(problem):
        return whole_problem.plan(tiling, lowering)

    def product(frame: Frame) -> None:
        whole_problem.ProblemBuilder(frame, lowering, tiling, range(1)).partial()

    return with_split_k(Plan([Dispatch("gemm", product)]), tiling)


class _Lowering(TileAndFuse):
    def only_if(self, has_tile: Value) -> AbstractContextManager[None]:
        """The threads end here. Under a branch, IREE fails on a product with no epilogue."""
        with when(~has_tile):
            ptx.asm("exit;")
        return nullcontext()


def _has_strided_vector(problem: Problem) -> bool:
    """Whether a D or an output is one strided row or column, so the epilogue must be apart.

    IREE drops such an operand's unit dimension, and cannot lower the scatter that is left.
    """
    sides = (*problem.ds, *problem.outputs)
    return any(x.stride and (problem.n if x.layout == "R" else problem.m) == 1 for x in sides)
