"""Loads and stores: buffer, global, scratch, LDS and scalar."""

import re

import numpy as np

from .chips import Fault
from .listing import HIGH, LOW, M0
from .opcodes import executes, one_of
from .wave import MASK32, TYPES

# An opcode's suffix gives the bytes that each lane moves.
_SIZES = {
    name: size
    for size, names in {
        1: "byte ubyte sbyte b8 u8 i8",
        2: "short ushort sshort b16 u16 i16",
        4: "dword b32",
        8: "dwordx2 b64",
        12: "dwordx3 b96",
        16: "dwordx4 b128",
        32: "dwordx8 b256",
        64: "dwordx16 b512",
    }.items()
    for name in names.split()
}
_SIGNED = {"sbyte", "sshort", "i8", "i16"}

# d16 moves half a register and keeps the other half. RDNA spells it before the size.
_D16 = "(?:_d16(?:_hi)?)?"
_WIDTH = f"{_D16}_{one_of(_SIZES)}{_D16}"
_CACHE_HINTS = "glc slc dlc sc0 sc1 nt th scope"

PRIVATE_SEGMENT = 1 << 63  # the swizzle bit of a buffer descriptor, which gfx90a's scratch has

U32, U64 = TYPES["u32"], TYPES["u64"]


def _spread(starts, size):
    return starts[:, None] + np.arange(size)


def _half(instruction, operand):
    if "_d16" not in instruction.opcode:
        return operand.part
    return HIGH if "_d16_hi" in instruction.opcode else LOW


def _deliver(wave, instruction, target, width, data):
    """Puts the bytes that the active lanes loaded into their registers."""
    rows = np.zeros((len(wave.lanes), _SIZES[width]), np.uint8)
    rows[wave.active] = data
    if _SIZES[width] >= 4:
        wave.write_bytes(target, rows)
        return
    value = rows.view(f"{'i' if width in _SIGNED else 'u'}{_SIZES[width]}")[:, 0]
    wave.write(target._replace(part=_half(instruction, target)), value.astype(np.int32))


def _collect(wave, instruction, source, width):
    """The bytes that the active lanes store."""
    first = 2 if _half(instruction, source) == HIGH else 0
    return wave.read_bytes(source)[wave.active, first : first + _SIZES[width]]


def _offsets(wave, instruction, register):
    """A 32-bit address register, if there is one, plus the immediate, for the active lanes."""
    start = wave.read(register, U32)[wave.active].astype(np.int64)
    return start + instruction.modifiers.get("offset", 0) & MASK32


# ---- Global memory ---------------------------------------------------------------------------


def _buffer_access(wave, instruction, size):
    """Byte addresses, and which are in range. The others load as zero and are not stored."""
    *_, register, resource, scalar_offset = instruction.operands
    descriptor = wave.scalar(resource)
    if descriptor >> 48 & 0xFFFF:
        raise Fault("a buffer descriptor with a stride is not emulated")
    base, records = descriptor & (1 << 48) - 1, descriptor >> 64 & MASK32
    offsets = _spread(_offsets(wave, instruction, register), size)
    unit = min(size, 4)  # each dword is checked alone, and must fit whole
    ends = offsets[:, :1] + (np.arange(size) // unit + 1) * unit
    # Not every chip counts the scalar offset in the check, so a kernel may not rely on that.
    return base + wave.scalar(scalar_offset) + offsets, ends <= records


@executes(f"buffer_(load|store){_WIDTH}", f"offen offset lds {_CACHE_HINTS}")
def buffer(wave, instruction, direction, width):
    data, *_, resource, scalar_offset = instruction.operands
    if wave.scalar(resource) & PRIVATE_SEGMENT:
        start = _offsets(wave, instruction, instruction.operands[1])
        start += wave.scalar(scalar_offset) // len(wave.lanes)
        _scratch_access(wave, instruction, direction, width, data, start)
        return

    addresses, in_range = _buffer_access(wave, instruction, _SIZES[width])
    if direction == "store":
        wave.memory.write(addresses[in_range], _collect(wave, instruction, data, width)[in_range])
        wave.in_flight.append(None)
        return
    loaded = np.zeros(addresses.shape, np.uint8)
    loaded[in_range] = wave.memory.read(addresses[in_range])
    if "lds" in instruction.modifiers:
        _send_to_lds(wave, instruction, loaded)
    else:
        _deliver(wave, instruction, data, width, loaded)
        wave.in_flight.append(None)


def _global_addresses(wave, instruction, register, base, width):
    if base.file == "off":
        start = wave.read(register, U64).astype(np.int64)
    else:
        start = wave.read(register, U32).astype(np.int64) + wave.scalar(base)
    return _spread(start[wave.active] + instruction.modifiers.get("offset", 0), _SIZES[width])


@executes(f"global_load{_WIDTH}", f"offset {_CACHE_HINTS}")
def global_load(wave, instruction, width):
    target, register, base = instruction.operands
    addresses = _global_addresses(wave, instruction, register, base, width)
    _deliver(wave, instruction, target, width, wave.memory.read(addresses))
    wave.in_flight.append(None)


@executes(f"global_store{_WIDTH}", f"offset {_CACHE_HINTS}")
def global_store(wave, instruction, width):
    register, source, base = instruction.operands
    addresses = _global_addresses(wave, instruction, register, base, width)
    wave.memory.write(addresses, _collect(wave, instruction, source, width))
    wave.in_flight.append(None)


@executes("global_load_lds_(dword|dwordx4)", f"offset {_CACHE_HINTS}")
def global_load_to_lds(wave, instruction, width):
    addresses = _global_addresses(wave, instruction, *instruction.operands, width)
    _send_to_lds(wave, instruction, wave.memory.read(addresses))


def _send_to_lds(wave, instruction, data):
    """Lanes land side by side from M0 on, but only a later s_waitcnt says that they have."""
    size = data.shape[1]
    if size not in (4, 16):
        raise Fault(f"a direct-to-LDS load of {size} bytes is not emulated")
    start = wave.sgprs[M0] + instruction.modifiers.get("offset", 0) + size * wave.lanes[wave.active]
    wave.in_flight.append(wave.lds.write_later(wave, _spread(start, size), data))


@executes("s_waitcnt")
def wait(wave, instruction):
    if match := re.search(r"vmcnt\((\d+)\)", instruction.text):
        while len(wave.in_flight) > int(match[1]):
            if land := wave.in_flight.popleft():
                land()


@executes(f"s_load_{one_of(_SIZES)}", "offset")
def scalar_load(wave, instruction, width):
    target, base, offset = instruction.operands
    start = wave.scalar(base) + instruction.modifiers.get("offset", 0)
    start += offset.value if offset.file == "constant" else wave.scalar(offset)
    size = _SIZES[width]
    # LLVM loads three aligned dwords as four, which cannot cross a page. The fourth is poison.
    unused = 4 * (size == 16 and start % 16 == 0 and not wave.memory.holds(start + 12))
    data = np.append(
        wave.memory.read(start + np.arange(size - unused)), np.full(unused, 0xFF, "u1")
    )
    wave.set_scalar(target, int.from_bytes(data.tobytes(), "little", signed=width in _SIGNED))


# ---- Scratch ---------------------------------------------------------------------------------


@executes(f"scratch_(load|store){_WIDTH}", f"offset {_CACHE_HINTS}")
def scratch(wave, instruction, direction, width):
    data, register, base = instruction.operands
    if direction == "store":
        data, register = register, data
    start = _offsets(wave, instruction, register) + wave.scalar(base) & MASK32
    _scratch_access(wave, instruction, direction, width, data, start)


def _scratch_access(wave, instruction, direction, width, data, start):
    place = wave.lanes[wave.active], _spread(start, _SIZES[width])
    if direction == "load":
        _deliver(wave, instruction, data, width, wave.scratch.read(*place))
    else:
        wave.scratch.write(*place, _collect(wave, instruction, data, width))
    wave.in_flight.append(None)


# ---- LDS -------------------------------------------------------------------------------------


@executes(f"ds_read{_WIDTH}", "offset")
def lds_read(wave, instruction, width):
    target, register = instruction.operands
    addresses = _spread(_offsets(wave, instruction, register), _SIZES[width])
    _deliver(wave, instruction, target, width, wave.lds.read(wave, addresses))


@executes(f"ds_write{_WIDTH}", "offset")
def lds_write(wave, instruction, width):
    register, source = instruction.operands
    addresses = _spread(_offsets(wave, instruction, register), _SIZES[width])
    wave.lds.write(wave, addresses, _collect(wave, instruction, source, width))


def _pair_addresses(wave, instruction, register, strided, width):
    """The two places of a read2 or write2, whose offsets count elements, or 64 of them."""
    size = _SIZES[width]
    start = _offsets(wave, instruction, register)
    step = size * (64 if strided else 1)
    offsets = [instruction.modifiers.get(key, 0) for key in ("offset0", "offset1")]
    return np.hstack([_spread(start + step * offset & MASK32, size) for offset in offsets])


@executes("ds_read2(st64)?_(b32|b64)", "offset0 offset1")
def lds_read_pair(wave, instruction, strided, width):
    target, register = instruction.operands
    data = wave.lds.read(wave, _pair_addresses(wave, instruction, register, strided, width))
    _deliver(wave, instruction, target, f"b{16 * _SIZES[width]}", data)


@executes("ds_write2(st64)?_(b32|b64)", "offset0 offset1")
def lds_write_pair(wave, instruction, strided, width):
    register, *sources = instruction.operands
    data = np.hstack([_collect(wave, instruction, source, width) for source in sources])
    wave.lds.write(wave, _pair_addresses(wave, instruction, register, strided, width), data)


@executes("ds_read_b64_tr_(b8|b16)", "offset")
def lds_read_transposed(wave, instruction, element):
    """Each 16 lanes read a matrix of 16 columns row by row, and receive a column each."""
    if not wave.active.all():
        raise Fault("a transposing load needs every lane")
    target, register = instruction.operands
    data = wave.lds.read(wave, _spread(_offsets(wave, instruction, register), 8))
    matrices = data.view(TYPES[element]).reshape(4, -1, 16)
    wave.write_bytes(target, matrices.transpose(0, 2, 1).reshape(64, -1))
