"""The `linalg` form on the CPU, with the operands read where they lie."""

from typing import Any

from iree.compiler import ir

from epigemm.mlir.linalg import tiles, whole_problem
from epigemm.mlir.linalg.lowering import Lowering
from epigemm.mlir.module.plan import Plan
from epigemm.spec.tiling.linalg import CpuLinalgTiling, needs_own_grid

_TILE, _REGISTER_TILE = (64, 64), (4, 16)


def plan(tiling: CpuLinalgTiling) -> Plan:
    if needs_own_grid(tiling.problem):
        return tiles.plan_masked(tiling, _OneTile(), _TILE)
    return whole_problem.plan(tiling, Lowering())


class _OneTile(Lowering):
    """Unpinned, IREE would share the tile out among workgroups that have tiles of their own."""

    def pin(self, loops: str) -> dict[str, Any]:
        attribute = f"""#iree_cpu.lowering_config<distribution = [0, 0, 0],
            vector_common_parallel = {[*_REGISTER_TILE, 0]}, vector_reduction = [0, 0, 1]>"""
        return {"lowering_config": ir.Attribute.parse(attribute)}

    def translation(self) -> str:
        return "#iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<DoubleTilingExpert>>"
