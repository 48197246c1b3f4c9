"""Pins IREE's lowering for an AMD tiling: the matrix instruction, and how A and B reach LDS."""

from functools import reduce
from typing import Any, NamedTuple

from iree.compiler import ir

from epigemm.mlir.amd.intrinsics import HardwareMath, with_descriptor
from epigemm.mlir.dsl.values import Index, maximum
from epigemm.mlir.linalg.tile_and_fuse import TileAndFuse
from epigemm.mlir.linalg.window import Window
from epigemm.spec.config import Pipeline
from epigemm.spec.signature import Matrix
from epigemm.spec.tiling.amd import LOAD_BYTES, AmdTiling


class Route(NamedTuple):
    """How a tile of A or B is copied to LDS and how it lies there, as MLIR attributes."""

    copy: str
    swizzle: str | None = None


class AmdLowering(TileAndFuse):
    math = HardwareMath

    def __init__(self, tiling: AmdTiling) -> None:
        self.tiling, self._dtype = tiling, tiling.problem.product_type
        super().__init__(tiling.config, tiling.target, self._dtype, tiling.has_own_grid)
        self._loads_directly = tiling.config.pipeline is Pipeline.COMPUTE_V4

    def prepare(self, buffer: Any, window: Window) -> Any:
        if not self.tiling.has_descriptor(self.tiling.operand(window.matrix.binding)):
            return buffer
        return with_descriptor(buffer, window.span - window.offset)

    def margin(self, window: Window, extents: dict[str, Index]) -> Index:
        """Starts the memref early, so that it ends with the matrix's last element.

        IREE's masked loads take care over the last dword before the memref's end, which it puts at
        the greatest extent times stride. After a gap they would miss the real one, and read zeros.
        """
        if not self.tiling.may_load_across_end(self.tiling.operand(window.matrix.binding)):
            return 0
        axes = [(extents[axis], step) for axis, step in window.strides.items()]
        end = reduce(maximum, (extent * step for extent, step in axes), 1)
        margin: Index = end - 1 - sum((extent - 1) * step for extent, step in axes)
        return margin

    def entries(self, loops: str) -> dict[str, Any]:
        # A transposition writes LDS itself. If IREE promoted its result, it would add a copy from
        # registers in a loop, and it does not prefetch in a main loop that has an inner one.
        routes = {
            number: self.route_to_lds(factor, rank=len(loops) - 1)
            for number, factor in enumerate(self.tiling.factors)
            if not self.tiling.is_transposed_in_lds(factor)
        }
        types = ", ".join(
            f"#iree_gpu.swizzle_operand<copy_config = {copy}, swizzle = {xor}>" if xor else copy
            for copy, xor in routes.values()
        )
        promotion = {"promote_operands": list(routes), "promotion_types": f"[{types}]"}
        return super().entries(loops) | promotion

    def matrix_layout(self) -> str:
        # A lane holds consecutive rows of the result. Unless the instruction is transposed, each
        # access to a row-major D or E moves one element, and large tiles take scratch.
        assert self.instruction
        transposed = ", col_major = true" * self.tiling.stores_rows
        return f"#iree_gpu.mma_layout<{self.instruction.name}{transposed}>"

    def options(self) -> dict[str, Any]:
        unpadded = "false" if self._pads_rows else "true"
        return super().options() | {"no_reduce_shared_memory_bank_conflicts": unpadded}

    def route_to_lds(self, factor: Matrix, rank: int) -> Route:
        tiling, depth = self.tiling, self.tiling.depth
        is_transposed = tiling.is_transposed_in_lds(factor)
        is_swizzled = self._can_swizzle(factor) and not self._pads_rows
        if self._loads_directly:
            copy = "#iree_gpu.use_global_load_dma"
        elif is_swizzled or is_transposed:
            # Each thread moves 16 bytes of a row, or in order to transpose, of several rows.
            load = self._dtype.count_in(LOAD_BYTES)
            block = [1, min(load, depth)]
            block = [load, self._rows_to_transpose(factor)] if is_transposed else block
            copy = f"#iree_gpu.lowering_config<{{thread = {[1] * (rank - 2) + block}}}>"
        else:
            copy = "#iree_gpu.derived_thread_config"
        if not is_swizzled:
            return Route(copy)

        # The lanes that read together take the same columns of consecutive rows. XOR with the
        # row's number moves each to banks of its own.
        line = max(depth, self._dtype.count_in(tiling.target.lds_line))
        return Route(copy, f"#iree_codegen.xor_shuffle<{line}, {tiling.read_width}>")

    def _rows_to_transpose(self, factor: Matrix) -> int:
        """The rows of K that one thread transposes.

        If every thread has a block, LLVM moves the transposition, and with it the wait for the
        loads, up among the matrix instructions. It cannot cross a branch, so of eight waves, only
        four are given blocks where they have the registers for it.
        """
        tiling = self.tiling
        has_room = tiling.accumulator_registers <= 64 and tiling.target.wave_size == 64
        halves = has_room and tiling.waves == 8 and self.config.stages == 2
        return tiling.read_width * (2 if halves and tiling.transposing_rounds(factor) == 1 else 1)

    def _can_swizzle(self, factor: Matrix) -> bool:
        tiling = self.tiling
        return tiling.is_transposed_in_lds(factor) or (
            tiling.may_swizzle
            and factor.is_k_major
            # IREE can crash on a prefetch in which only some threads load.
            and tiling.tile_bytes(factor) % (tiling.threads * LOAD_BYTES) == 0
            # A direct load moves 16 bytes, and IREE cannot swizzle a narrower read to match.
            and (not self._loads_directly or tiling.read_width == self._dtype.count_in(LOAD_BYTES))
        )

    @property
    def _pads_rows(self) -> bool:
        """Padding is the other cure for bank conflicts. IREE fails on a kernel that has both."""
        padded = self.tiling.lds_bytes + self.tiling.padding_bytes
        is_wanted = not (self._loads_directly or all(map(self._can_swizzle, self.tiling.factors)))
        return is_wanted and padded <= self.target.shared_bytes


class PingPongLowering(AmdLowering):
    """IREE's loop replaces the whole contraction, and does its own prefetching and swizzling."""

    def pin(self, loops: str) -> dict[str, Any]:
        element = self._dtype.mlir
        name = f"pingpong_large_{element}{'_expanded' * ('b' in loops)}"
        descriptor = f'#iree_codegen.ukernel_descriptor<"{name}", tensor>'
        return super().pin(loops) | {
            "iree_codegen.ukernel": ir.Attribute.parse(descriptor),
            "rocm.builtin_name": ir.StringAttr.get(f"iree_uk_amdgpu_matmul_{element}.mlir"),
        }

    def entries(self, loops: str) -> dict[str, Any]:
        return {"workgroup": [0] * len(loops)}

    def options(self) -> dict[str, Any]:
        return {"no_reduce_shared_memory_bank_conflicts": "true"}
