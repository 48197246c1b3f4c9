"""Buffer descriptors. Past a descriptor's end a load gives zeros, and a store is dropped."""

from functools import cached_property

from iree.compiler import ir
from iree.compiler.dialects import rocdl

from epigemm.mlir.amd.intrinsics import in_a_scalar_register
from epigemm.mlir.dsl.memory import Pointer
from epigemm.mlir.dsl.values import Index, Value, as_value, constant, pack, shaped_type, where
from epigemm.spec.tiling.amd import DWORD, LOAD_BYTES

_NOWHERE = 1 << 31  # an offset past every descriptor's end
_RAW_DWORDS = 0x27000  # a descriptor's last word: no stride, no swizzle and no conversion
_NON_TEMPORAL = 2


def only_if(condition: Value | bool, offset: Value) -> Value:
    """An offset that touches no memory unless `condition` holds. Masking data would await it."""
    return offset if condition is True else where(condition, offset, _NOWHERE)  # type: ignore[arg-type]


class Buffer:
    """`size` bytes from `start` on, both uniform. Offsets are in bytes, and need no alignment."""

    def __init__(self, start: Pointer, size: Index, is_read_once: bool = False) -> None:
        self._element_bytes = start.element_bytes
        self._size = in_a_scalar_register(size) if isinstance(size, Value) else as_value(size)
        fields = start.ir, constant(0, "i16").ir, self._size.to("i64").ir, constant(_RAW_DWORDS).ir
        self._descriptor = rocdl.make_buffer_rsrc(ir.Type.parse("!llvm.ptr<8>"), *fields)
        hint = ir.IntegerAttr.get(shaped_type("i32", None), _NON_TEMPORAL)
        self._policy = hint if is_read_once else None

    def load(self, offset: Value, size: int = LOAD_BYTES) -> Value:
        """Loads an integer of up to 4 bytes, or a vector of dwords."""
        bits = shaped_type("i32", size // DWORD) if size > DWORD else shaped_type(f"i{8 * size}", 0)
        operands = self._descriptor, offset.ir, constant(0).ir
        return Value(rocdl.raw_ptr_buffer_load(bits, *operands, aux=self._policy))

    def store(self, offset: Value, value: Value) -> None:
        bits = value.bitcast(f"i{min(value.bits * (value.lanes or 1), 32)}")
        rocdl.raw_ptr_buffer_store(bits.ir, self._descriptor, offset.ir, constant(0).ir)

    def load_to_lds(self, offset: Value, place: Pointer) -> None:
        """The lanes' 16 bytes land side by side from `place` on, at some time before their wait.

        With the form of this load that is not `async`, each barrier would wait for all of them.
        """
        size, zero = constant(LOAD_BYTES).ir, constant(0).ir
        rocdl.raw_ptr_buffer_load_async_lds(self._descriptor, place.ir, size, offset.ir, zero, zero)

    def mended(self, offset: Value, dwords: Value) -> Value:
        """The hardware drops a whole dword that crosses the end. This puts its elements back."""
        mended = dwords.elements()
        for kept, ending in self.endings.items():
            mended = [
                where(offset == self._size - (kept + DWORD * i), ending, dword)
                for i, dword in enumerate(mended)
            ]
        return pack(mended) if dwords.lanes else mended[0]

    @cached_property
    def endings(self) -> dict[int, Value]:
        """The last bytes as a dword, for each number of them that a crossing dword may hold."""
        size, ending, endings = self._element_bytes, constant(0), {}
        for kept in range(size, DWORD, size):
            element = self.load(only_if(self._size >= kept, self._size - kept), size)
            endings[kept] = ending = ending << 8 * size | element.zero_extended("i32")
        return endings
