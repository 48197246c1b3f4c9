"""What a target can change about the `linalg` form. By default IREE decides everything."""

from contextlib import AbstractContextManager
from typing import Any

from iree.compiler import ir

from epigemm.mlir.dsl.control import when
from epigemm.mlir.dsl.values import Index, Value
from epigemm.mlir.linalg.window import Window
from epigemm.mlir.numerics.elementary import Math
from epigemm.spec.dtypes import DType


class Lowering:
    math: type[Math] = Math  # for epilogues whose outputs are narrow
    # The type that A and B are converted to on their way into shared memory. With None they are
    # converted as they are multiplied.
    operand_type: DType | None = None

    def pin(self, loops: str) -> dict[str, Any]:
        """The attributes that fix how IREE tiles a contraction over `loops`."""
        return {}

    def with_columns(self, columns: int) -> "Lowering":
        """This lowering for a contraction that has only so many of its tile's columns."""
        return self

    def translation(self) -> str:
        """IREE's pipeline for a kernel that is one tile, as MLIR spells it."""
        raise NotImplementedError

    def only_if(self, has_tile: Value) -> AbstractContextManager[None]:
        """A `with` block for the rest of a kernel, which a spare workgroup skips."""
        return when(has_tile)

    def prepare(self, buffer: Any, window: Window) -> Any:
        """Turns a window's memref into the one that the kernel should access."""
        return buffer

    def margin(self, window: Window, extents: dict[str, Index]) -> Index:
        """How many elements before each row `prepare` is also given. It must reset the offset."""
        return 0


class OneCpuTile(Lowering):
    """Unpinned, IREE would share the tile out among workgroups that have tiles of their own."""

    def pin(self, loops: str) -> dict[str, Any]:
        attribute = """#iree_cpu.lowering_config<distribution = [0, 0, 0],
            vector_common_parallel = [4, 16, 0], vector_reduction = [0, 0, 1]>"""
        return {"lowering_config": ir.Attribute.parse(attribute)}

    def translation(self) -> str:
        return "#iree_codegen.translation_info<pipeline = #iree_cpu.pipeline<DoubleTilingExpert>>"
