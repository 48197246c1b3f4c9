"""The AMD pipelines that IREE schedules: the `linalg` form under a pinned lowering config.

compute_v3   loads the next tile into registers while it multiplies this one
compute_v4   loads it straight into a second LDS buffer
memory       keeps the loads of the tile after next in flight across the loop's end
pingpong     IREE's hand-scheduled loop, in which two sets of waves take turns to multiply
linalg       the plain loop: load, wait, multiply
"""

from functools import partial

from epigemm.mlir.amd import pairs
from epigemm.mlir.amd.lowering import AmdLowering, PingPongLowering
from epigemm.mlir.amd.tiles import multiply_tile
from epigemm.mlir.linalg import tiles, whole_problem
from epigemm.mlir.module.plan import Plan
from epigemm.spec.config import Pipeline
from epigemm.spec.tiling.amd import AmdTiling


def plan(tiling: AmdTiling) -> Plan:
    if len(tiling.problem.signature.products) > 1:
        return pairs.plan(tiling)
    is_pingpong = tiling.config.pipeline is Pipeline.PINGPONG
    lowering = (PingPongLowering if is_pingpong else AmdLowering)(tiling)
    tile = tiling.tile["m"], tiling.tile["n"]
    if tiling.has_own_grid:
        return tiles.plan(tiling, lowering, tile, partial(multiply_tile, lowering))
    return whole_problem.plan(tiling, lowering)
