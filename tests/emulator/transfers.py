"""Loads, stores and atomics: buffer, global, scratch, LDS and scalar."""

import ctypes
import operator

import numpy as np

from . import native
from .banks import banking
from .chips import Fault
from .coherence import is_coherent
from .listing import HIGH, M0, Operand
from .opcodes import one_of, prepares
from .roles import data_of, is_direct, returns, role_of
from .wave import MASK32, SPARE, TYPES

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

_SPARE, _NONE = Operand("v", SPARE), Operand("off")


class Transfer:
    """What an instruction moves between memory and each lane's registers."""

    def __init__(self, chip, instruction, width, address, data, is_store, offsets=None):
        _, self.kind, _, writes, self.counter = role_of(instruction, chip)
        self.text, self.is_store, self.size = instruction.text, is_store, _SIZES[width]
        self.is_coherent = is_coherent(chip, instruction)
        self.gives_a_value = bool(writes) or self.kind == "load"
        self.address = address.index
        offsets = offsets or [instruction.modifiers.get("offset", 0)]
        self.native = native.Access(
            lanes=chip.wave_size, is_store=is_store, is_direct=is_direct(instruction),
            address=address.index, address_bytes=4 * address.count * (address.file == "v"),
            size=self.size, parts=len(offsets), offsets=tuple(offsets),
            data=tuple(x.index for x in data), first=2 * (data[0].part == HIGH),
            filled=2 if data[0].part else 4, is_signed=width in _SIGNED,
        )  # fmt: skip
        self.at = ctypes.addressof(self.native)
        if self.counter == "lds":
            lanes = banking(chip, self.size, not is_store and len(offsets) == 1)
            self.native.banks, self.native.group_size, self.native.lane_order = lanes
            self.cycles = lanes.cycles * len(offsets)


def _carrying(transfer, step):
    """A trace reads an instruction's width and cycles from its step."""
    step.transfer = transfer
    return step


# ---- Global memory ---------------------------------------------------------------------------


def _buffer(resource, scalar_offset):
    """A function that gives a wave's base and size. Past that, loads give 0 and stores drop."""

    def locate(wave):
        low, high, records = wave.sgprs[resource.index : resource.index + 3]
        if high >> 16:
            raise Fault("a buffer descriptor with a stride is not emulated")
        # Not every chip counts the scalar offset in the check, so a kernel may not rely on that.
        return (high << 32 | low) + wave.scalar(scalar_offset), records

    return locate


def _flat(base):
    return lambda wave: (wave.scalar(base), -1)


def _global_step(chip, instruction, width, address, locate):
    is_store, is_to_lds = "_store" in instruction.opcode, is_direct(instruction)
    data = _SPARE if is_to_lds else data_of(instruction)
    transfer = Transfer(chip, instruction, width, address, [data], is_store)

    def step(wave):
        memory = wave.memory
        wave.counters[transfer.counter].append(memory.access(wave, transfer, *locate(wave)))
        wave.moved.append((memory.last.low, memory.last.bytes))

    if not is_to_lds:
        return _carrying(transfer, step)
    if transfer.size not in ((4, 16) if chip.cdna == 4 else (4,)):
        raise Fault(f"{chip.name} has no direct load of {transfer.size} bytes: {instruction.text}")
    write = Transfer(chip, instruction, width, _NONE, [_SPARE], is_store=True)

    def step_to_lds(wave):
        """Lanes land side by side from M0 on, but only a later wait says that they have."""
        step(wave)
        land, finish = wave.lds.send(wave, write, wave.sgprs[M0]), wave.counters["load"].pop()
        wave.counters["load"].append(land if finish is None else lambda: (land(), finish()))

    return _carrying(transfer, step_to_lds)


@prepares(f"buffer_(?:load|store){_WIDTH}", f"offen offset lds {_CACHE_HINTS}")
def buffer(chip, instruction, width):
    *_, address, resource, scalar_offset = instruction.operands
    in_memory = _global_step(chip, instruction, width, address, _buffer(resource, scalar_offset))
    if chip.cdna != 2:
        return in_memory

    def step(wave):
        if not wave.sgprs[resource.index + 1] << 32 & PRIVATE_SEGMENT:
            return in_memory(wave)
        wave.moved.append((None, 0))
        base = wave.scalar(scalar_offset) // chip.wave_size
        return wave.scratch.access(wave, in_memory.transfer, base)

    return _carrying(in_memory.transfer, step)


@prepares(f"global_(load|store|load_lds){_WIDTH}", f"offset {_CACHE_HINTS}")
def global_transfer(chip, instruction, direction, width):
    address, base = instruction.operands[int(direction == "load")], instruction.operands[-1]
    return _global_step(chip, instruction, width, address, _flat(base))


@prepares(f"s_load_{one_of(_SIZES)}", "offset")
def scalar_load(chip, instruction, width):
    target, base, offset = instruction.operands
    whole = Transfer(chip, instruction, width, _NONE, [_SPARE], is_store=False)
    # LLVM loads three aligned dwords as four, which cannot cross a page. The fourth is poison.
    three = whole.size == 16 and Transfer(chip, instruction, "b96", _NONE, [_SPARE], False)

    def step(wave):
        start = wave.scalar(base)
        start += offset.value if offset.file == "constant" else wave.scalar(offset)
        end = start + instruction.modifiers.get("offset", 0) + 16
        transfer = three if three and end % 16 == 0 and not wave.memory.holds(end - 4) else whole
        wave.vgprs[SPARE + 3, 0] = MASK32
        wave.counters["scalar"].append(wave.memory.access(wave, transfer, start))
        words = wave.vgprs[SPARE : SPARE + target.count, 0].tobytes()
        wave.set_scalar(target, int.from_bytes(words, "little"))

    return step


# ---- Atomics ---------------------------------------------------------------------------------

_UPDATES = {
    "add": operator.add,
    "pk_add": operator.add,
    "sub": operator.sub,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    **dict.fromkeys(["min", "smin", "umin"], np.fmin),
    **dict.fromkeys(["max", "smax", "umax"], np.fmax),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "swap": lambda old, new: new,
    "cmpswap": lambda old, pair: np.where(old == pair[1], pair[0], old),
}


@prepares(
    rf"(buffer|global)_atomic_{one_of(_UPDATES)}(?:_(x2|[a-z]+\d\d))?",
    f"offen offset {_CACHE_HINTS}",
)
def atomic(chip, instruction, space, name, suffix):
    """The active lanes take turns, in order."""
    if suffix in (None, "x2"):
        suffix = ("i" if name in ("smin", "smax") else "u") + ("64" if suffix else "32")
    dtype, update = TYPES[suffix], _UPDATES[name]
    dwords = 2 if dtype.itemsize == 8 else 1
    if space == "buffer":
        data, address, resource, scalar_offset = instruction.operands
        locate = _buffer(resource, scalar_offset)
    else:
        *_, address, data, base = instruction.operands
        locate = _flat(base)
    read, write = (
        Transfer(chip, instruction, f"b{32 * dwords}", address, [_SPARE], is_store)
        for is_store in (False, True)
    )

    def step(wave):
        memory, place, operands = wave.memory, locate(wave), wave.read_bytes(data).view(dtype)
        number, touched = memory.coherence.record(wave, read), []
        olds = np.zeros((chip.wave_size, dwords), np.uint32)
        for lane in np.flatnonzero(wave.active).tolist():
            spare = wave.vgprs[SPARE : SPARE + dwords, lane]
            memory.move(wave, read, *place, 1 << lane, number)
            olds[lane] = spare
            spare[:] = update(olds[lane].view(dtype), operands[lane]).astype(dtype).view(np.uint32)
            memory.move(wave, write, *place, 1 << lane, number)
            touched += [memory.last.low] * bool(memory.last.bytes)
        for at in set(touched) if read.is_coherent else ():
            memory.coherence.release(wave, number, at)
        finish = memory.coherence.finishing(wave, read, number, *set(touched))
        wave.counters[read.counter].append(finish)
        wave.moved.append((min(touched, default=place[0]), len(touched) * read.size))
        if returns(instruction):
            wave.write_bytes(instruction.operands[0], olds)

    return _carrying(read, step)


# ---- Scratch ---------------------------------------------------------------------------------


@prepares(f"scratch_(load|store){_WIDTH}", f"offset {_CACHE_HINTS}")
def scratch(chip, instruction, direction, width):
    is_store, base = direction == "store", instruction.operands[2]
    address = instruction.operands[0 if is_store else 1]
    transfer = Transfer(chip, instruction, width, address, [data_of(instruction)], is_store)
    return _carrying(transfer, lambda wave: wave.scratch.access(wave, transfer, wave.scalar(base)))


# ---- LDS -------------------------------------------------------------------------------------


@prepares(f"ds_(read|write){_WIDTH}", "offset")
def lds(chip, instruction, direction, width):
    is_store = direction == "write"
    address = instruction.operands[0 if is_store else 1]
    transfer = Transfer(chip, instruction, width, address, [data_of(instruction)], is_store)
    return _carrying(transfer, lambda wave: wave.lds.access(wave, transfer))


@prepares("ds_(read|write)2(st64)?_(b32|b64)", "offset0 offset1")
def lds_pair(chip, instruction, direction, strided, width):
    """The offsets count elements, or 64 of them."""
    size, is_store = _SIZES[width], direction == "write"
    if is_store:
        address, *data = instruction.operands
    else:
        target, address = instruction.operands
        data = [target, target.dword(size // 4)]
    unit = size * (64 if strided else 1)
    offsets = [unit * instruction.modifiers.get(key, 0) for key in ("offset0", "offset1")]
    transfer = Transfer(chip, instruction, width, address, data, is_store, offsets)
    return _carrying(transfer, lambda wave: wave.lds.access(wave, transfer))


@prepares("ds_read_b64_tr_(b4|b8|b16)", "offset")
def lds_read_transposed(chip, instruction, element):
    """Each 16 lanes read a matrix of 16 columns row by row, and receive a column each."""
    target, address = instruction.operands
    transfer = Transfer(chip, instruction, "b64", address, [target], is_store=False)

    def step(wave):
        if not wave.is_full:
            raise Fault("a transposing load needs every lane")
        wave.lds.access(wave, transfer)
        data = wave.read_bytes(target)
        if element == "b4":
            data = np.stack([data & 15, data >> 4], axis=-1)
        matrices = data.view(np.uint16 if element == "b16" else np.uint8).reshape(4, -1, 16)
        columns = matrices.transpose(0, 2, 1).reshape(64, -1)
        wave.write_bytes(
            target, columns[:, ::2] | columns[:, 1::2] << 4 if element == "b4" else columns
        )

    return _carrying(transfer, step)
