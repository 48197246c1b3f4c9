"""Instructions that move data between the lanes of a wave, or between indexed registers."""

import numpy as np

from .listing import M0
from .opcodes import executes
from .wave import TYPES

U32 = TYPES["u32"]


def _in_row(lane, position):
    """The lane at `position` in `lane`'s row of 16, or -1 if that is outside the row."""
    return np.where((position >= 0) & (position < 16), lane & ~15 | position, -1)


# For each DPP control: the lane that a lane reads, or -1.
_DPP_SOURCES = {
    "quad_perm": lambda lane, order: lane & ~3 | np.array(order)[lane & 3],
    "row_shl": lambda lane, n: _in_row(lane, lane % 16 + n),
    "row_shr": lambda lane, n: _in_row(lane, lane % 16 - n),
    "row_ror": lambda lane, n: lane & ~15 | lane - n & 15,
    "row_mirror": lambda lane, _: lane ^ 15,
    "row_half_mirror": lambda lane, _: lane ^ 7,
    "row_xmask": lambda lane, n: lane ^ n,
    "row_share": lambda lane, n: lane & ~15 | n,
    "row_newbcast": lambda lane, n: lane & ~15 | n,
    "row_bcast": lambda lane, n: (lane & ~n) - 1,
    "wave_shl": lambda lane, _: np.where(lane < 63, lane + 1, -1),
    "wave_shr": lambda lane, _: lane - 1,
    "wave_rol": lambda lane, _: lane + 1 & 63,
    "wave_ror": lambda lane, _: lane - 1 & 63,
    "dpp8": lambda lane, order: lane & ~7 | np.array(order)[lane & 7],
}
DPP_MODIFIERS = " ".join([*_DPP_SOURCES, "row_mask", "bank_mask", "bound_ctrl"])


def move_across_lanes(wave, value, modifiers):
    """A DPP instruction's first source, and the lanes that it writes."""
    (control,) = modifiers.keys() & _DPP_SOURCES.keys()
    source = _DPP_SOURCES[control](wave.lanes, modifiers[control])
    valid = (source >= 0) & wave.active[source]
    rows = modifiers.get("row_mask", 15) >> wave.lanes // 16
    banks = modifiers.get("bank_mask", 15) >> wave.lanes // 4 % 4
    written = (rows & banks & 1).astype(bool) & (
        valid | ("bound_ctrl" in modifiers or control == "dpp8")
    )
    return np.where(valid, value[source], np.zeros_like(value)), written


@executes("v_readfirstlane_b32")
def read_first_lane(wave, instruction):
    target, source = instruction.operands
    wave.set_scalar(target, int(wave.read(source, U32)[wave.active.argmax()]))


@executes("v_readlane_b32")
def read_lane(wave, instruction):
    target, source, lane = instruction.operands
    wave.set_scalar(target, int(wave.read(source, U32)[wave.scalar(lane) % len(wave.lanes)]))


@executes("v_writelane_b32")
def write_lane(wave, instruction):
    target, source, lane = instruction.operands
    wave.vgprs[target.index, wave.scalar(lane) % len(wave.lanes)] = wave.scalar(source)


@executes("v_movrel([sd])_b32")
def move_indexed(wave, instruction, indexed):
    target, source = instruction.operands
    index = wave.sgprs[M0]
    value = wave.read(source.dword(index) if indexed == "s" else source, U32)
    wave.write(target.dword(index) if indexed == "d" else target, value)


@executes("s_set_gpr_idx_(on|off)", "gpr_idx(SRC0) gpr_idx(DST)")
def set_indexing(wave, instruction, state):
    """CDNA's way to do the same: while it is on, it shifts one operand of a plain move."""
    index = wave.scalar(instruction.operands[0]) & 0xFF if state == "on" else 0
    wave.indexing = (index, 0) if "gpr_idx(DST)" in instruction.modifiers else (0, index)


@executes("v_mbcnt_(lo|hi)_u32_b32")
def count_lanes_below(wave, instruction, half):
    target, mask, addend = instruction.operands
    lanes_below = np.clip(wave.lanes - (32 if half == "hi" else 0), 0, 32)
    counts = [int(bits).bit_count() for bits in wave.read(mask, U32) & (1 << lanes_below) - 1]
    wave.write(target, wave.read(addend, U32) + np.array(counts, U32))


@executes("v_permlane(x?)16_b32", "op_sel")
def permute_row(wave, instruction, crosses):
    """Each lane picks one of its own row of 16, or with `x` one of the other row."""
    target, source, low, high = instruction.operands
    selectors = wave.scalar(high) << 32 | wave.scalar(low)
    positions = np.array([selectors >> 4 * (lane % 16) & 15 for lane in range(len(wave.lanes))])
    wave.write(target, wave.read(source, U32)[(wave.lanes ^ 16 * bool(crosses)) & ~15 | positions])


@executes("v_permlane(16|32)_swap_b32")
def swap_rows(wave, instruction, width):
    """The first register's odd groups of lanes trade places with the second's even groups."""
    first, second = instruction.operands
    a, b = wave.read(first, U32), wave.read(second, U32)
    odd, opposite = wave.lanes & int(width) != 0, wave.lanes ^ int(width)
    wave.write(first, np.where(odd, b[opposite], a))
    wave.write(second, np.where(odd, b, a[opposite]))


def _shuffle(wave, target, source, lanes):
    """An inactive lane gives zero. The result comes back through LDS's queue."""
    wave.write(target, np.where(wave.active, wave.read(source, U32), np.uint32(0))[lanes])
    wave.counters["lds"].append(None)


@executes("ds_(b?)permute_b32", "offset")
def permute(wave, instruction, backward):
    """An address names the lane to read with `b`, and otherwise the lane to write."""
    target, address, source = instruction.operands
    lane = (wave.read(address, U32) + instruction.modifiers.get("offset", 0)) // 4 % len(wave.lanes)
    if backward:
        _shuffle(wave, target, source, lane)
        return
    result = np.zeros(len(wave.lanes), U32)
    result[lane[wave.active]] = wave.read(source, U32)[wave.active]
    wave.write(target, result)
    wave.counters["lds"].append(None)


def _by_bits(lane, pattern):
    """Each of a lane's five bits, the highest first, is cleared, set, preserved or inverted."""
    kept, flipped = (int("".join(str(int(x in y)) for x in pattern), 2) for y in ("pi", "1i"))
    return lane & (32 | kept) ^ flipped


_SWIZZLES = {
    "QUAD_PERM": lambda lane, *order: lane & ~3 | np.array(order, int)[lane & 3],
    "BITMASK_PERM": lambda lane, pattern: _by_bits(lane, pattern.strip('"')),
    "SWAP": lambda lane, size: lane ^ int(size),
    "REVERSE": lambda lane, size: lane ^ int(size) - 1,
    "BROADCAST": lambda lane, size, source: lane & -int(size) | int(source),
}


@executes("ds_swizzle_b32", "offset")
def swizzle(wave, instruction):
    mode, *arguments = instruction.modifiers["offset"].removeprefix("swizzle(")[:-1].split(",")
    _shuffle(wave, *instruction.operands, _SWIZZLES[mode](wave.lanes, *arguments))
