"""The scalar ALU and control flow. Operands reach the tables as Python integers."""

import operator

from .chips import Fault
from .opcodes import executes, one_of, prepares

BARRIER, END = "barrier", "end"  # besides a label, what a step may return to the scheduler


def signed(value, bits):
    value &= (1 << bits) - 1
    return value - (value >> bits - 1 << bits)


def _field(value, spec, bits):
    return value >> (spec & bits - 1) & (1 << (spec >> 16 & 0x7F)) - 1


def _signed_field(value, spec, bits):
    return signed(_field(value, spec, bits), spec >> 16 & 0x7F or 1)


_LOGIC = {
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "andn1": lambda a, b: ~a & b,
    "andn2": lambda a, b: a & ~b,
    "orn1": lambda a, b: ~a | b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}

# These leave SCC alone.
_PLAIN = {
    "mov_b32": lambda a: a,
    "mov_b64": lambda a: a,
    "movk_i32": lambda a: signed(a, 16),
    "sext_i32_i8": lambda a: signed(a, 8),
    "sext_i32_i16": lambda a: signed(a, 16),
    "brev_b32": lambda a: int(f"{a:032b}"[::-1], 2),
    "ffbh_u32": lambda a: 32 - a.bit_length() if a else -1,
    "flbit_i32_b32": lambda a: 32 - a.bit_length() if a else -1,
    "ffbl_b32": lambda a: (a & -a).bit_length() - 1,
    "ff1_i32_b32": lambda a: (a & -a).bit_length() - 1,
    "bfm_b32": lambda a, b: (1 << (a & 31)) - 1 << (b & 31),
    "mul_i32": operator.mul,
    "mul_u64": operator.mul,
    "mul_hi_u32": lambda a, b: a * b >> 32,
    "mul_hi_i32": lambda a, b: signed(a, 32) * signed(b, 32) >> 32,
    "add_u64": operator.add,
    "sub_u64": operator.sub,
    "pack_ll_b32_b16": lambda a, b: a & 0xFFFF | b << 16,
    "pack_lh_b32_b16": lambda a, b: a & 0xFFFF | b >> 16 << 16,
    "pack_hl_b32_b16": lambda a, b: a >> 16 | b << 16,
    "pack_hh_b32_b16": lambda a, b: a >> 16 | b >> 16 << 16,
}

# These set SCC when the result is not zero.
_TESTED = {
    **{f"{name}_b{bits}": function for name, function in _LOGIC.items() for bits in (32, 64)},
    "not_b32": operator.invert,
    "not_b64": operator.invert,
    "abs_i32": lambda a: abs(signed(a, 32)),
    "bcnt1_i32_b32": int.bit_count,
    "bcnt1_i32_b64": int.bit_count,
    "lshl_b32": lambda a, b: a << (b & 31),
    "lshl_b64": lambda a, b: a << (b & 63),
    "lshr_b32": lambda a, b: a >> (b & 31),
    "lshr_b64": lambda a, b: a >> (b & 63),
    "ashr_i32": lambda a, b: signed(a, 32) >> (b & 31),
    "ashr_i64": lambda a, b: signed(a, 64) >> (b & 63),
    "bfe_u32": lambda a, b: _field(a, b, 32),
    "bfe_u64": lambda a, b: _field(a, b, 64),
    "bfe_i32": lambda a, b: _signed_field(signed(a, 32), b, 32),
    "bfe_i64": lambda a, b: _signed_field(signed(a, 64), b, 64),
}

# These take SCC too, and set it when the exact result does not fit their type.
_OVERFLOWING = {
    "add_u32": lambda a, b, scc: a + b,
    "sub_u32": lambda a, b, scc: a - b,
    "addc_u32": lambda a, b, scc: a + b + scc,
    "subb_u32": lambda a, b, scc: a - b - scc,
    "add_i32": lambda a, b, scc: signed(a, 32) + signed(b, 32),
    "sub_i32": lambda a, b, scc: signed(a, 32) - signed(b, 32),
    **{f"lshl{n}_add_u32": lambda a, b, scc, n=n: (a << n) + b for n in (1, 2, 3, 4)},
}

_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")}
_COMPARISONS["lg"] = operator.ne

_BRANCHES = {
    "branch": lambda wave: True,
    "cbranch_scc0": lambda wave: not wave.scc,
    "cbranch_scc1": lambda wave: wave.scc,
    "cbranch_vccz": lambda wave: not wave.scalar(wave.vcc),
    "cbranch_vccnz": lambda wave: wave.scalar(wave.vcc),
    "cbranch_execz": lambda wave: not wave.scalar(wave.exec),
    "cbranch_execnz": lambda wave: wave.scalar(wave.exec),
}


def _sources(wave, instruction):
    bits = 64 if instruction.opcode.endswith("64") else 32
    return [wave.scalar(operand, bits) for operand in instruction.operands[1:]]


@executes(f"s_{one_of(_PLAIN)}")
def plain(wave, instruction, name):
    wave.set_scalar(instruction.operands[0], _PLAIN[name](*_sources(wave, instruction)))


@executes(f"s_{one_of(_TESTED)}")
def tested(wave, instruction, name):
    target = instruction.operands[0]
    result = _TESTED[name](*_sources(wave, instruction)) % (1 << 32 * target.count)
    wave.set_scalar(target, result)
    wave.scc = result != 0


@executes(f"s_{one_of(_OVERFLOWING)}")
def overflowing(wave, instruction, name):
    result = _OVERFLOWING[name](*_sources(wave, instruction), wave.scc)
    wave.set_scalar(instruction.operands[0], result)
    wave.scc = result != (signed(result, 32) if name.endswith("i32") else result % 2**32)


@executes("s_(add|mul)k_i32")
def with_immediate(wave, instruction, name):
    target, immediate = instruction.operands
    result = getattr(operator, name)(signed(wave.scalar(target), 32), signed(immediate.value, 16))
    wave.set_scalar(target, result)
    if name == "add":
        wave.scc = result != signed(result, 32)


@executes("s_(min|max)_([iu])32")
def extreme(wave, instruction, name, kind):
    a, b = (signed(x, 32) if kind == "i" else x for x in _sources(wave, instruction))
    wave.scc = a < b if name == "min" else a > b
    wave.set_scalar(instruction.operands[0], a if wave.scc else b)


@executes("s_cselect_b(?:32|64)")
def select(wave, instruction):
    a, b = _sources(wave, instruction)
    wave.set_scalar(instruction.operands[0], a if wave.scc else b)


@executes("s_bitset([01])_b32")
def set_bit(wave, instruction, value):
    target, place = instruction.operands[0], wave.scalar(instruction.operands[1]) & 31
    wave.set_scalar(target, wave.scalar(target) & ~(1 << place) | int(value) << place)


@executes("s_bitcmp([01])_b(32|64)")
def test_bit(wave, instruction, value, bits):
    word, place = (wave.scalar(operand, int(bits)) for operand in instruction.operands)
    wave.scc = word >> place % int(bits) & 1 == int(value)


@executes(f"s_cmp(k?)_{one_of(_COMPARISONS)}_([iu])(32|64)")
def compare(wave, instruction, short, condition, kind, bits):
    a, b = (wave.scalar(operand, int(bits)) for operand in instruction.operands)
    if kind == "i":
        a, b = signed(a, int(bits)), signed(b, 16 if short else int(bits))
    wave.scc = _COMPARISONS[condition](a, b)


@executes(f"s_{one_of(_LOGIC)}_saveexec_b(?:32|64)")
def save_exec(wave, instruction, name):
    (source,), before = _sources(wave, instruction), wave.scalar(wave.exec)
    wave.set_scalar(instruction.operands[0], before)
    wave.set_scalar(wave.exec, _LOGIC[name](source, before))
    wave.scc = wave.scalar(wave.exec) != 0


@executes("s_andn2_wrexec_b(?:32|64)")
def write_exec(wave, instruction):
    """Unlike saveexec, it leaves the new mask in its destination."""
    save_exec(wave, instruction, "andn2")
    wave.set_scalar(instruction.operands[0], wave.scalar(wave.exec))


@prepares(f"s_{one_of(_BRANCHES)}")
def branch(chip, instruction, name):
    label, is_taken = instruction.text.split()[1], _BRANCHES[name]
    return lambda wave: label if is_taken(wave) else None


@executes("s_barrier")
def barrier(wave, instruction):
    return BARRIER


@executes("s_barrier_signal")
def signal_barrier(wave, instruction):
    """The waves meet here, so a wave may not use LDS until it has also waited."""
    wave.signalled = True
    return BARRIER


@executes("s_barrier_wait")
def wait_at_barrier(wave, instruction):
    if not wave.signalled:
        raise Fault("the wave would wait forever at a barrier that it has not signalled")
    wave.signalled = False


@executes("s_endpgm")
def end(wave, instruction):
    if wave.landing:
        raise Fault(f"the wave ends before `{wave.landing[0][0].text}` has landed in LDS")
    return END


@prepares(r"s_(?:nop|setprio|sleep|clause|delay_alu|sendmsg|set_inst_prefetch_distance)")
@prepares(r"s_wait_alu|s_waitcnt_depctr|v_nop")
def timing(chip, instruction):
    """These have no effect where all is done at once."""
