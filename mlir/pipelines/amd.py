"""The AMD pipelines: the `linalg` form under a pinned lowering config."""

from epigemm.mlir.devices import describe
from epigemm.mlir.pipelines import linalg_form
from epigemm.mlir.pipelines.tile_and_fuse import TileAndFuse
from epigemm.mlir.plan import Plan
from epigemm.spec.amd_chips import AmdGpu
from epigemm.spec.config import Config
from epigemm.spec.problem import Problem
from epigemm.spec.workspace import Slices


@describe.register
def _(target: AmdGpu) -> str:
    instructions = ", ".join(f"<{instruction.name}>" for instruction in target.instructions)
    return f"""#hal.executable.target<"rocm", "rocm-hsaco-fb", {{abi = "hip", ukernels = "none",
        iree_codegen.target_info = #iree_gpu.target<arch = "{target.name}", features = "", wgp = <
            compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8,
            subgroup = shuffle|arithmetic, dot = dp4xi8toi32, mma = [{instructions}],
            subgroup_size_choices = [{target.wave_size}], max_workgroup_sizes = [1024, 1024, 1024],
            max_thread_count_per_workgroup = 1024,
            max_workgroup_memory_bytes = {target.shared_bytes},
            max_workgroup_counts = [2147483647, 2147483647, 2147483647],
            max_load_instruction_bits = 128, simds_per_wgp = 4>>}}>"""


class _AmdLowering(TileAndFuse):
    def __init__(self, problem: Problem, config: Config, target: AmdGpu) -> None:
        super().__init__(config, target, problem.product_type)
        self.stores_rows = problem.outputs[0].layout == "R" or config.split_k != 1

    def matrix_layout(self) -> str:
        # A lane holds consecutive rows of the result. Unless the instruction is transposed, each
        # access to a row-major D or E moves one element, and large tiles take scratch.
        assert self.instruction
        transposed = ", col_major = true" * self.stores_rows
        return f"#iree_gpu.mma_layout<{self.instruction.name}{transposed}>"


def plan(problem: Problem, config: Config, target: AmdGpu) -> Plan:
    assert config.tile and config.split_k
    slices = Slices.of(problem.k, config.split_k, config.tile[2], 16)
    return linalg_form.plan(problem, target, slices, _AmdLowering(problem, config, target))
