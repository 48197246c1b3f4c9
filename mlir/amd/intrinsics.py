"""The AMD instructions that the `linalg` form needs and IREE does not emit by itself."""

from typing import Any

from iree.compiler.dialects import amdgpu, llvm, rocdl

from epigemm.mlir.dsl.control import when
from epigemm.mlir.dsl.memory import bytes_of
from epigemm.mlir.dsl.values import Index, Value, as_value, minimum
from epigemm.spec.tiling.amd import DESCRIPTOR_BYTES


def in_a_scalar_register(value: Value) -> Value:
    """LLVM divides in vector registers. A descriptor left there puts each access in a loop."""
    return Value(rocdl.readfirstlane(value.ir.type, value.ir))


def with_descriptor(buffer: Any, elements: Index) -> Any:
    """`buffer`, reached by buffer instructions that drop whatever lies past `elements`."""
    size = bytes_of(str(buffer.type.element_type))
    records = minimum(as_value(elements, "i64") * size, DESCRIPTOR_BYTES)
    return amdgpu.fat_raw_buffer_cast(
        buffer, valid_bytes=in_a_scalar_register(records).ir, reset_offset=True
    )


def leave_unless(has_tile: Value) -> None:
    """Ends the wave. IREE would not prefetch in a loop that is under a branch."""
    with when(~has_tile):
        llvm.call_intrinsic(None, "llvm.amdgcn.endpgm", [], [], [])
