"""The `linalg` form on the CPU, with the operands read where they lie."""

from typing import Any

from iree.compiler import ir

from epigemm.mlir.dsl.values import Index
from epigemm.mlir.linalg import form as linalg_form
from epigemm.mlir.linalg import tiles as linalg_groups
from epigemm.mlir.module.plan import Plan
from epigemm.spec.config import Config
from epigemm.spec.problem import Problem
from epigemm.spec.targets.cpu import Cpu
from epigemm.spec.tiling.slices import Slices

_GROUP_TILE, _REGISTER_TILE = (64, 64), (4, 16)


def plan(problem: Problem, config: Config, target: Cpu) -> Plan:
    assert config.split_k
    # IREE fails on a strided operand whose slices are one element long.
    slices = Slices.of(problem.k, min(config.split_k, max(problem.k // 2, 1)), 16)
    if problem.groups:
        return linalg_groups.plan(problem, target, slices, _OneTile(None), _GROUP_TILE)
    return linalg_form.plan(problem, target, slices, linalg_form.Lowering(None))


class _OneTile(linalg_form.Lowering):
    """Unpinned, IREE would share the tile out among workgroups that have tiles of their own."""

    def pin(self, loops: str, extents: dict[str, Index]) -> dict[str, Any]:
        attribute = f"""#iree_cpu.lowering_config<distribution = [0, 0, 0],
            vector_common_parallel = {[*_REGISTER_TILE, 0]}, vector_reduction = [0, 0, 1]>"""
        return {"lowering_config": ir.Attribute.parse(attribute)}

    def translation(self) -> str:
        return "#iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<DoubleTilingExpert>>"
