"""Two products in the `linalg` form on AMD GPUs.

A buffer descriptor belongs to one matrix, and here one contraction serves both products in turn.
So the loads are global ones, and masked at the edges.
"""

from contextlib import AbstractContextManager, nullcontext

from epigemm.mlir.amd.intrinsics import leave_unless
from epigemm.mlir.amd.lowering import AmdLowering
from epigemm.mlir.dsl.values import Value
from epigemm.mlir.linalg import tiles
from epigemm.mlir.linalg.tile_and_fuse import TileAndFuse
from epigemm.mlir.module.plan import Plan
from epigemm.spec.tiling.amd import AmdTiling


def plan(tiling: AmdTiling) -> Plan:
    lowering = _Lowering(tiling.config, tiling.target, tiling.operand_type, is_one_tile=True)
    return tiles.plan_masked(tiling, lowering, (tiling.tile["m"], tiling.tile["n"]))


class _Lowering(TileAndFuse):
    math = AmdLowering.math

    def only_if(self, has_tile: Value) -> AbstractContextManager[None]:
        leave_unless(has_tile)
        return nullcontext()

    def options(self) -> dict[str, str | int]:
        """IREE would pad the rows in LDS, whether or not there is room for that."""
        return super().options() | {"no_reduce_shared_memory_bank_conflicts": "true"}
