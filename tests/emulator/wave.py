"""One wave's registers, and typed access to them."""

import collections
import functools

import ml_dtypes
import numpy as np

from .listing import EXEC, LOW, VCC, Operand

# The types that opcodes are suffixed with. Plain bits are unsigned integers.
TYPES = {
    name: np.dtype(dtype)
    for name, dtype in {
        "f16": np.float16,
        "bf16": ml_dtypes.bfloat16,
        "f32": np.float32,
        "f64": np.float64,
        **{f"i{8 * size}": f"i{size}" for size in (1, 2, 4, 8)},
        **{f"{kind}{8 * size}": f"u{size}" for kind in "ub" for size in (1, 2, 4, 8)},
    }.items()
}
_BITS = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}

POISON = 0x7FF8_7FC0  # what a register holds until it is written: a NaN in 16, 32 and 64 bits
MASK32 = 0xFFFF_FFFF


class Wave:
    def __init__(self, chip, number, memory, lds, scratch):
        self.chip = chip
        self.number = number  # within its workgroup
        self.memory, self.lds, self.scratch = memory, lds, scratch
        self.lanes = np.arange(chip.wave_size)
        self.vgprs = np.full((512, chip.wave_size), POISON, np.uint32)
        self.sgprs = [POISON] * 128
        self.scc = False
        self.exec = Operand("s", EXEC, chip.wave_size // 32)
        self.vcc = Operand("s", VCC, chip.wave_size // 32)
        self.active = np.zeros(chip.wave_size, bool)  # exec, lane by lane
        self.in_flight = collections.deque()  # vector memory operations, oldest first
        self.indexing = (0, 0)  # added to a move's target and source registers
        self.signalled = False  # RDNA 4 splits a barrier into a signal and a wait

    # Scalars are Python integers, unsigned and as wide as their operand.

    def scalar(self, operand, bits=32):
        if operand.file == "s":
            words = self.sgprs[operand.index : operand.index + operand.count]
            return sum(word << 32 * i for i, word in enumerate(words))
        return _constant_bits(operand.value, TYPES[f"u{bits}"])

    def set_scalar(self, operand, value):
        if operand.file == "off":
            return
        for i in range(operand.count):
            self.sgprs[operand.index + i] = value >> 32 * i & MASK32
        if operand.index >= EXEC:
            self.active = self.mask(self.exec)

    def mask(self, operand):
        """A scalar operand, as one bool for each lane."""
        bits = np.uint64(self.scalar(operand, 64))
        return (bits >> self.lanes.astype(np.uint64) & np.uint64(1)).astype(bool)

    def set_mask(self, operand, lanes):
        """Inactive lanes get a zero."""
        packed = np.packbits(lanes & self.active, bitorder="little")
        self.set_scalar(operand, int.from_bytes(packed.tobytes(), "little"))

    # Vectors are NumPy arrays with one element for each lane.

    def read(self, operand, dtype):
        unsigned = _BITS[dtype.itemsize]
        if operand.file == "v":
            bits = self.vgprs[operand.index]
            if dtype.itemsize == 8:
                bits = self.vgprs[operand.index + 1].astype(np.uint64) << np.uint64(32) | bits
        elif operand.file == "s":
            bits = np.full(len(self.lanes), self.scalar(operand), _BITS[4 * operand.count])
        else:
            bits = np.full(len(self.lanes), _constant_bits(operand.value, dtype), np.uint64)

        if operand.part:
            shift, width = operand.part
            narrow = TYPES[f"{'i' if operand.sign_extend else 'u'}{width}"]
            bits = (bits >> shift).astype(narrow)
        bits = bits.astype(unsigned)
        sign = 1 << 8 * dtype.itemsize - 1
        if operand.absolute:
            bits &= sign - 1
        if operand.negate:
            bits ^= sign
        return bits.view(dtype)

    def write(self, operand, value, *, pad=False, lanes=None):
        """Writes the active lanes. Of a register written in part, the rest is kept unless `pad`."""
        bits = value.view(_BITS[value.itemsize])
        if operand.file == "s":
            self.set_scalar(operand, int(bits[0]))
            return
        lanes = self.active if lanes is None else self.active & lanes
        register = self.vgprs[operand.index]
        if value.itemsize == 8:
            high = (bits >> np.uint64(32)).astype(np.uint32)
            np.copyto(self.vgprs[operand.index + 1], high, where=lanes)
        bits = bits.astype(np.uint32)

        part = operand.part
        if part is None and value.itemsize == 2 and self.chip.generation > 9:
            part = LOW  # CDNA clears the upper half
        if part:
            shift, width = part
            field = (1 << width) - 1 << shift
            bits = bits << shift & field
            if not pad:
                bits |= register & (MASK32 ^ field)
        np.copyto(register, bits, where=lanes)

    # A range of registers is a row of bytes for each lane.

    def read_bytes(self, operand):
        return self.vgprs[operand.index : operand.index + operand.count].T.copy().view(np.uint8)

    def write_bytes(self, operand, rows, lanes=None):
        words = np.ascontiguousarray(rows).view(np.uint32).T
        registers = self.vgprs[operand.index : operand.index + len(words)]
        np.copyto(registers, words, where=self.active if lanes is None else lanes)


@functools.lru_cache(maxsize=None, typed=True)
def _constant_bits(value, dtype):
    """An inline float has the operand's width. A literal for an f64 is its upper half."""
    if isinstance(value, float):
        as_float = dtype if dtype == TYPES["bf16"] else TYPES[f"f{8 * dtype.itemsize}"]
        return int(np.array(value, as_float).view(_BITS[dtype.itemsize]))
    if dtype == np.float64 and 64 < value <= MASK32:
        return value << 32
    return value % (1 << max(32, 8 * dtype.itemsize))
