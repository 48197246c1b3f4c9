"""Describes a target to IREE. The MLIR names its own target, so compiling needs no target flags."""

from functools import singledispatch
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import util

from epigemm.spec.targets.amd import AmdGpu
from epigemm.spec.targets.cpu import Cpu
from epigemm.spec.targets.hardware import Target
from epigemm.spec.targets.nvidia import NvidiaGpu
from epigemm.spec.tiling.amd import LOAD_BYTES

DEVICE = "device"  # the name of the global that holds the device


def declare_device(module: Any, target: Target) -> None:
    driver = "local" if target.driver == "cpu" else target.driver
    device = ir.Attribute.parse(
        f'#hal.device.target<"{driver}", [{describe(target)}]> : !hal.device'
    )
    util.GlobalOp(
        DEVICE, ir.TypeAttr.get(device.type), initial_value=device, sym_visibility="private"
    )
    affinity = ir.Attribute.parse(f"#hal.device.affinity<@{DEVICE}>")
    module.operation.attributes["stream.affinity.default"] = affinity


def executable_target(target: Target) -> Any:
    return ir.Attribute.parse(describe(target))


@singledispatch
def describe(target: Target) -> str:
    """The `#hal.executable.target` attribute, which has no builder in the bindings."""
    raise NotImplementedError(target)


@describe.register
def _(target: Cpu) -> str:
    level = target.level
    # Without this hint, LLVM splits half of the vpdpwssd into a multiply and an add.
    hints = ["fast-dpwssd"] * ("avx512vnni" in target.features)
    features = ",".join(f"+{feature}" for feature in (*target.features, *hints))
    return f"""#hal.executable.target<"llvm-cpu", "embedded-elf-{level.elf_name}", {{
        cpu = "{level.llvm_cpu}", cpu_features = "{features}",
        target_triple = "{level.architecture}-unknown-unknown-eabi-elf",
        native_vector_size = {level.vector_bytes} : i64, ukernels = "none",
        max_stack_allocation_size = 65536 : i64}}>"""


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


@describe.register
def _(target: NvidiaGpu) -> str:
    instructions = ", ".join(f"<{instruction.name}>" for instruction in target.instructions)
    return f"""#hal.executable.target<"cuda", "cuda-nvptx-fb", {{
        iree_codegen.target_info = #iree_gpu.target<
            arch = "{target.architecture}", features = "+ptx{target.ptx}", wgp = <
            compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8,
            subgroup = shuffle|arithmetic, dot = dp4xi8toi32, mma = [{instructions}],
            subgroup_size_choices = [32], max_workgroup_sizes = [1024, 1024, 64],
            max_thread_count_per_workgroup = 1024,
            max_workgroup_memory_bytes = {target.shared_bytes},
            max_workgroup_counts = [2147483647, 65535, 65535]>>}}>"""
