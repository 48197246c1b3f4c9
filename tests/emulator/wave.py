"""One wave's registers, and typed access to them."""

import collections
import functools

import ml_dtypes
import numpy as np

from .coherence import Knowledge
from .listing import EXEC, HIGH, LOW, VCC, Operand
from .waits import Counters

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
SPARE = 512  # 16 registers from here on hold data on its way to somewhere else


class _Views(dict):
    """A type, and a place in a dword -> that element of every register and lane."""

    def __init__(self, vgprs):
        self.vgprs = vgprs

    def __missing__(self, key):
        dtype, place = key
        self[key] = self.vgprs.view(dtype)[:, place :: 4 // dtype.itemsize]
        return self[key]


class Wave:
    def __init__(self, chip, group, number, memory, lds, scratch):
        self.chip = chip
        self.number, self.name = number, (group, number)
        self.memory, self.lds, self.scratch = memory, lds, scratch
        self.lanes = np.arange(chip.wave_size)
        self.vgprs = np.full((SPARE + 16, chip.wave_size), POISON, np.uint32)
        self.registers_at, self.views = self.vgprs.ctypes.data, _Views(self.vgprs)
        self.sgprs = [POISON] * 128
        self.scc = False
        self.exec = Operand("s", EXEC, chip.wave_size // 32)
        self.vcc = Operand("s", VCC, chip.wave_size // 32)
        self.set_scalar(self.exec, 0)
        self.indexing = (0, 0)  # added to a move's target and source registers
        self.signalled = False  # RDNA 4 splits a barrier into a signal and a wait

        self.counters = Counters()
        self.landing = collections.deque()  # its direct loads' accesses to LDS, oldest first
        self.knows = Knowledge()
        self.path, self.moved, self.conflicts = [], [], []  # see `Trace`

    # Scalars are Python integers, unsigned and as wide as their operand.

    def scalar(self, operand, bits=32):
        if operand.file != "s":
            return _constant_bits(operand.value, _BITS[bits // 8])
        value = self.sgprs[operand.index]
        for i in range(1, operand.count):
            value |= self.sgprs[operand.index + i] << 32 * i
        return value

    def set_scalar(self, operand, value):
        if operand.file == "off":
            return
        for i in range(operand.count):
            self.sgprs[operand.index + i] = value >> 32 * i & MASK32
        if operand.index >= EXEC:
            self.exec_bits = self.scalar(self.exec)
            self.active = _lane_mask(self.exec_bits, self.chip.wave_size)
            self.is_full = self.exec_bits.bit_count() == self.chip.wave_size

    def mask(self, operand):
        """A scalar operand, as one bool for each lane."""
        return _lane_mask(self.scalar(operand, 64), self.chip.wave_size)

    def set_mask(self, operand, lanes):
        """Inactive lanes get a zero."""
        packed = np.packbits(lanes, bitorder="little")
        self.set_scalar(operand, int.from_bytes(packed.tobytes(), "little") & self.exec_bits)

    # Vectors are NumPy arrays with one element for each lane.

    def read(self, operand, dtype):
        if operand.file != "v":
            is_register = operand.file == "s"
            bits = self.scalar(operand) if is_register else _constant_bits(operand.value, dtype)
            return _broadcast(bits, operand, dtype, self.chip.wave_size)
        if dtype.itemsize < 8:
            return _modified(self.vgprs[operand.index], operand, dtype)
        pairs = self.vgprs[operand.index : operand.index + 2].T.copy()
        return _modified(pairs.view(np.uint64)[:, 0], operand, dtype)

    def write(self, operand, value, *, pad=False, lanes=None):
        """Writes the active lanes. Of a register written in part, the rest is kept unless `pad`."""
        bits = value.view(_BITS[value.itemsize])
        if operand.file == "s":
            self.set_scalar(operand, int(bits[0]))
            return
        lanes = self.active if lanes is None else self.active & lanes
        if value.itemsize == 8:
            self.write_bytes(operand, bits[:, None], lanes)
            return
        register, part = self.vgprs[operand.index], operand.part
        if part is None and value.itemsize == 2 and not self.chip.cdna:
            part = LOW  # CDNA clears the upper half
        if part:
            shift, width = part
            field = (1 << width) - 1 << shift
            if operand.sign_extend:
                bits, field = bits.astype(f"i{width // 8}"), MASK32
            bits = bits.astype(np.uint32) << shift & field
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


def _view_of(operand, dtype):
    """The key of the view in which an operand is a plain row, if there is one."""
    if operand.file != "v" or operand.negate or operand.absolute or operand.sign_extend:
        return None
    if dtype.itemsize == 2 and operand.part in (None, LOW, HIGH):
        return dtype, int(operand.part == HIGH)
    return (dtype, 0) if dtype.itemsize == 4 and not operand.part else None


def reader(chip, operand, dtype):
    """`Wave.read` as a function of the wave. What it gives may be the register itself."""
    if operand.file in ("constant", "off"):
        value = _broadcast(_constant_bits(operand.value, dtype), operand, dtype, chip.wave_size)
        return lambda wave: value
    if key := _view_of(operand, dtype):
        index = operand.index
        return lambda wave: wave.views[key][index]
    return lambda wave: wave.read(operand, dtype)


def writer(chip, operand, dtype, pad=False):
    """`Wave.write` as a function of the wave and of a value, which it converts to `dtype`."""
    key, index = _view_of(operand, dtype), operand.index
    clears_the_rest = dtype.itemsize == 2 and (pad or (chip.cdna and not operand.part))
    if not key or clears_the_rest:
        return lambda wave, value: wave.write(operand, value.astype(dtype), pad=pad)

    def write(wave, value):
        if wave.is_full:
            wave.views[key][index] = value
        else:
            np.copyto(wave.views[key][index], value, "unsafe", wave.active)

    return write


def _modified(bits, operand, dtype):
    """A new array of the part of `bits` that an operand selects, with its sign changed."""
    if operand.part:
        shift, width = operand.part
        bits = (bits >> shift).astype(f"{'i' if operand.sign_extend else 'u'}{width // 8}")
    bits = bits.astype(_BITS[dtype.itemsize])
    sign = 1 << 8 * dtype.itemsize - 1
    if operand.absolute:
        bits &= sign - 1
    if operand.negate:
        bits ^= sign
    return bits.view(dtype)


@functools.lru_cache(maxsize=4096)
def _broadcast(bits, operand, dtype, lanes):
    value = _modified(np.full(lanes, bits, np.uint64), operand, dtype)
    value.flags.writeable = False
    return value


@functools.lru_cache(maxsize=4096)
def _lane_mask(bits, lanes):
    packed = np.frombuffer(bits.to_bytes(8, "little"), np.uint8)
    mask = np.unpackbits(packed, count=lanes, bitorder="little").view(bool)
    mask.flags.writeable = False
    return mask


@functools.lru_cache(maxsize=None, typed=True)
def _constant_bits(value, dtype):
    """An inline float has the operand's width. A literal for an f64 is its upper half."""
    if isinstance(value, float):
        as_float = dtype if dtype == TYPES["bf16"] else TYPES[f"f{8 * dtype.itemsize}"]
        return int(np.array(value, as_float).view(_BITS[dtype.itemsize]))
    if dtype == np.float64 and 64 < value <= MASK32:
        return value << 32
    return value % (1 << max(32, 8 * dtype.itemsize))
