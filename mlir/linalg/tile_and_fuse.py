"""Pins a contraction to IREE's TileAndFuse pipeline, with the tiling of a config."""

from collections.abc import Sequence
from copy import copy
from typing import Any

from iree.compiler import ir

from epigemm.mlir.linalg.lowering import Lowering
from epigemm.spec.dtypes import DType
from epigemm.spec.targets.hardware import Gpu
from epigemm.spec.tiling.base import GpuConfig


class TileAndFuse(Lowering):
    """With `config.instruction` the product runs on that matrix instruction, else on plain FMAs.

    IREE deals the tiles to the workgroups, unless the contraction `is_one_tile` already.
    """

    def __init__(
        self, config: GpuConfig, target: Gpu, operand_type: DType, is_one_tile: bool
    ) -> None:
        self.operand_type, self.is_one_tile = operand_type, is_one_tile
        self.config, self.target, self.tile, self.waves = config, target, config.tile, config.waves
        offered = target.instructions_for(operand_type)
        self.instruction = next((x for x in offered if x.shape == config.instruction), None)

    def pin(self, loops: str) -> dict[str, Any]:
        if self.is_one_tile:
            return {"lowering_config": ir.Attribute.parse(self.lowering_config(loops))}
        attribute = f"""#iree_codegen.compilation_info<
            lowering_config = {self.lowering_config(loops)},
            translation_info = {self.translation()}>"""
        return {"compilation_info": ir.Attribute.parse(attribute)}

    def with_columns(self, columns: int) -> "TileAndFuse":
        narrower = copy(self)
        narrower.tile = self.tile[0], columns, self.tile[2]
        return narrower

    def lowering_config(self, loops: str) -> str:
        return f"#iree_gpu.lowering_config<{{{_listed(self.entries(loops))}}}>"

    def translation(self) -> str:
        threads = self.waves[0] * self.waves[1] * self.target.wave_size
        return f"""#iree_codegen.translation_info<pipeline = #iree_gpu.pipeline<TileAndFuse>
            workgroup_size = [{threads}, 1, 1] subgroup_size = {self.target.wave_size},
            {{gpu_pipeline_options = #iree_gpu.pipeline_options<{_listed(self.options())}>}}>"""

    def entries(self, loops: str) -> dict[str, Any]:
        """The fields of the lowering config, most of which have a number for each loop."""

        def per_loop(outer: int, mnk: Sequence[int]) -> list[int]:
            return [dict(zip("mnk", mnk, strict=True)).get(loop, outer) for loop in loops]

        m, n, k = self.tile
        entries: dict[str, Any] = {
            "workgroup": [0] * len(loops) if self.is_one_tile else per_loop(1, (m, n, 0)),
            "padding": per_loop(1, self.tile),  # without it, ragged shapes fail to bufferize
            "promote_operands": [0, 1],
        }
        if self.instruction:
            # These two count instructions, not elements.
            (waves_m, waves_n), (step_m, step_n, step_k) = self.waves, self.instruction.shape
            return entries | {
                "mma_kind": self.matrix_layout(),
                "subgroup": per_loop(1, (m // waves_m // step_m, n // waves_n // step_n, 0)),
                "reduction": per_loop(0, (0, 0, k // step_k)),
            }
        lanes_m, lanes_n, _ = self.target.fma_shape
        per_thread = (m // self.waves[0] // lanes_m, n // self.waves[1] // lanes_n, 0)
        return entries | {"thread": per_loop(1, per_thread), "reduction": per_loop(0, (0, 0, k))}

    def matrix_layout(self) -> str:
        assert self.instruction
        return f"#iree_gpu.mma_layout<{self.instruction.name}>"

    def options(self) -> dict[str, Any]:
        return {"prefetch_num_stages": self.config.stages}


def _listed(entries: dict[str, Any]) -> str:
    return ", ".join(f"{name} = {value}" for name, value in entries.items())
