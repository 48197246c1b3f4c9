"""The AMD pipelines: the `linalg` form under a pinned lowering config.

compute_v3   loads the next tile into registers while it multiplies this one
compute_v4   loads it straight into a second LDS buffer
memory       keeps the loads of the tile after next in flight across the loop's end
pingpong     IREE's hand-scheduled loop, in which two groups of waves take turns to multiply
linalg       the plain loop: load, wait, multiply
"""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import reduce
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith
from iree.compiler.dialects import math as math_dialect

from epigemm.mlir.amd.tiles import Route, TileKernel, leave_unless, with_descriptor, workgroup_count
from epigemm.mlir.dsl.values import Index, Value, maximum
from epigemm.mlir.linalg import form as linalg_form
from epigemm.mlir.linalg import tiles as linalg_groups
from epigemm.mlir.linalg.form import View
from epigemm.mlir.linalg.tile_and_fuse import TileAndFuse
from epigemm.mlir.module.plan import Dispatch, Plan
from epigemm.mlir.module.targets import describe
from epigemm.mlir.numerics.elementary import Math
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.problem import Problem
from epigemm.spec.targets.amd import AmdGpu
from epigemm.spec.tiling.amd import LOAD_BYTES, Tiling

_ROW_PADDING = 8  # the bytes that IREE adds to each row of an unswizzled tile in LDS


@describe.register
def _(target: AmdGpu) -> str:
    instructions = ", ".join(f"<{instruction.name}>" for instruction in target.instructions)
    direct_loads = ", dma_sizes = [32, 128]" * target.direct_loads
    return f"""#hal.executable.target<"rocm", "rocm-hsaco-fb", {{abi = "hip", ukernels = "none",
        iree_codegen.ukernel_provider = #rocm.tensor_ukernel_provider,
        iree_codegen.target_info = #iree_gpu.target<arch = "{target.name}", features = "", wgp = <
            compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8,
            subgroup = shuffle|arithmetic, dot = dp4xi8toi32, mma = [{instructions}],
            subgroup_size_choices = [{target.wave_size}], max_workgroup_sizes = [1024, 1024, 1024],
            max_thread_count_per_workgroup = 1024,
            max_workgroup_memory_bytes = {target.shared_bytes},
            max_workgroup_counts = [2147483647, 2147483647, 2147483647],
            max_load_instruction_bits = {8 * LOAD_BYTES}, simds_per_wgp = 4{direct_loads}>>}}>"""


def plan(problem: Problem, config: Config, target: AmdGpu) -> Plan:
    tiling = Tiling(problem, config, target)
    lowering = (_PingPong if config.pipeline is Pipeline.PINGPONG else _Lowering)(tiling)
    slices = tiling.slices
    if problem.groups and not tiling.has_whole_tiles:
        return linalg_groups.plan(problem, target, slices, lowering, lowering.tile)
    if not tiling.has_whole_tiles:
        return linalg_form.plan(problem, target, slices, lowering)

    def dispatch(name: str, numbers: range) -> Dispatch:
        return Dispatch(
            name,
            lambda frame: TileKernel(frame, lowering, tiling, numbers, lowering.turned).build(),
            lambda m: [workgroup_count(tiling, m, len(numbers))],
            attributes={"translation_info": lowering.translation()},
        )

    return linalg_form.sliced_plan(problem, target, slices, dispatch)


class _HardwareMath(Math):
    """v_exp_f32 and v_rcp_f32 are good to one unit in the last place, and replace a series."""

    def exp2(self, x: Value) -> Value:
        return Value(math_dialect.exp2(x.ir))

    def exp(self, x: Value) -> Value:
        return self.exp2(x * math.log2(math.e))

    def reciprocal(self, x: Value) -> Value:
        return Value(arith.divf(x.like(1).ir, x.ir, fastmath=arith.FastMathFlags.afn))


class _Lowering(TileAndFuse):
    math = _HardwareMath

    def __init__(self, tiling: Tiling) -> None:
        is_one_tile = tiling.has_whole_tiles or bool(tiling.problem.groups)
        super().__init__(tiling.config, tiling.target, tiling.problem.product_type, is_one_tile)
        self.scheme, self.size = tiling, tiling.problem.product_type.size
        self.is_direct = tiling.config.pipeline is Pipeline.COMPUTE_V4
        self.turned = {x: self._route_to_lds(x, rank=2) for x in (0, 1) if tiling.is_turned(x)}

    def only_if(self, has_tile: Value) -> AbstractContextManager[None]:
        leave_unless(has_tile)
        return nullcontext()

    def prepare(self, buffer: Any, view: View) -> Any:
        if not self.scheme.has_descriptor(self._operand(view)):
            return buffer
        return with_descriptor(buffer, view.span - view.offset)

    def margin(self, view: View, extents: dict[str, Index]) -> Index:
        """Starts the memref early, so that it ends with the matrix's last element.

        IREE's masked loads take care over the last dword before the memref's end, which it puts at
        the greatest extent times stride. After a gap they would miss the real one, and read zeros.
        """
        if not self.scheme.needs_care_at_end(self._operand(view)):
            return 0
        axes = [(extents[axis], step) for axis, step in view.strides.items()]
        end = reduce(maximum, (extent * step for extent, step in axes), 1)
        margin: Index = end - 1 - sum((extent - 1) * step for extent, step in axes)
        return margin

    def _operand(self, view: View) -> int:
        return min(view.binding, len(self.scheme.operands) - 1)  # the workspace comes last

    def tiling(self, loops: str) -> dict[str, Any]:
        # A transposition writes LDS itself. If IREE promoted its result, it would add a copy from
        # registers in a loop, and it does not prefetch in a main loop that has an inner one.
        promoted = [factor for factor in (0, 1) if factor not in self.turned]
        routes = (self._route_to_lds(factor, rank=len(loops) - 1) for factor in promoted)
        types = ", ".join(
            f"#iree_gpu.swizzle_operand<copy_config = {copy}, swizzle = {xor}>" if xor else copy
            for copy, xor in routes
        )
        entries = {"promote_operands": promoted, "promotion_types": f"[{types}]"}
        return super().tiling(loops) | entries

    def matrix_layout(self) -> str:
        # A lane holds consecutive rows of the result. Unless the instruction is transposed, each
        # access to a row-major D or E moves one element, and large tiles take scratch.
        assert self.instruction
        transposed = ", col_major = true" * self.scheme.stores_rows
        return f"#iree_gpu.mma_layout<{self.instruction.name}{transposed}>"

    def options(self) -> dict[str, Any]:
        unpadded = "false" if self._pads_rows else "true"
        return super().options() | {"no_reduce_shared_memory_bank_conflicts": unpadded}

    # How A (factor 0) and B (factor 1) reach LDS, and lie there.

    def _can_swizzle(self, factor: int) -> bool:
        if self.scheme.is_turned(factor):
            return True
        tile_bytes = self.tile[factor] * self.tile[2] * self.size
        return (
            self.scheme.may_swizzle
            and self.scheme.runs_along_k(factor)
            # IREE can crash on a prefetch in which only some threads load.
            and tile_bytes % (self.scheme.threads * LOAD_BYTES) == 0
            # A direct load moves 16 bytes, and IREE cannot swizzle a narrower read to match.
            and (not self.is_direct or self.scheme.read_width * self.size == LOAD_BYTES)
        )

    @property
    def _pads_rows(self) -> bool:
        """The other cure for bank conflicts. IREE fails to compile a kernel that has both."""
        m, n, k = self.tile
        padded = self.scheme.lds_bytes + _ROW_PADDING * (max(m, k) + max(n, k))
        is_wanted = not (self.is_direct or all(map(self._can_swizzle, (0, 1))))
        return is_wanted and padded <= self.target.shared_bytes

    def _rows_to_turn(self, factor: int) -> int:
        """The rows of K that one thread transposes.

        If every thread has a block, LLVM moves the transposition, and with it the wait for the
        loads, up among the matrix instructions. It cannot cross a branch, so of eight waves, only
        four are given blocks where they have the registers for it.
        """
        scheme = self.scheme
        has_room = scheme.accumulator_registers <= 64 and scheme.target.wave_size == 64
        halves = has_room and scheme.waves == 8 and self.config.stages == 2
        return scheme.read_width * (2 if halves and scheme.turning_rounds(factor) == 1 else 1)

    def _route_to_lds(self, factor: int, rank: int) -> Route:
        is_turned, depth = self.scheme.is_turned(factor), self.tile[2]
        is_swizzled = self._can_swizzle(factor) and not self._pads_rows
        if self.is_direct:
            copy = "#iree_gpu.use_global_load_dma"
        elif is_swizzled or is_turned:
            # What each thread moves: 16 bytes of a row, or to transpose, of each of several.
            load = LOAD_BYTES // self.size
            block = [load, self._rows_to_turn(factor)] if is_turned else [1, min(load, depth)]
            copy = f"#iree_gpu.lowering_config<{{thread = {[1] * (rank - 2) + block}}}>"
        else:
            copy = "#iree_gpu.derived_thread_config"
        if not is_swizzled:
            return Route(copy)

        # The lanes that read together take the same columns of consecutive rows. XOR with the
        # line's number moves each to banks of its own.
        line = max(depth, self.scheme.target.lds_line // self.size)
        return Route(copy, f"#iree_codegen.xor_shuffle<{line}, {self.scheme.read_width}>")


class _PingPong(_Lowering):
    """The loop replaces the whole contraction, and does its own prefetching and swizzling."""

    def pin(self, loops: str, extents: dict[str, Index]) -> dict[str, Any]:
        element = self.scheme.problem.product_type.mlir
        name = f"pingpong_large_{element}{'_expanded' * ('b' in loops)}"
        descriptor = f'#iree_codegen.ukernel_descriptor<"{name}", tensor>'
        return super().pin(loops, extents) | {
            "iree_codegen.ukernel": ir.Attribute.parse(descriptor),
            "rocm.builtin_name": ir.StringAttr.get(f"iree_uk_amdgpu_matmul_{element}.mlir"),
        }

    def tiling(self, loops: str) -> dict[str, Any]:
        return {"workgroup": [0] * len(loops)}

    def options(self) -> dict[str, Any]:
        return {"no_reduce_shared_memory_bank_conflicts": "true"}
