"""The vector ALU: how operands and modifiers reach the table in `arithmetic`, and what is left."""

import numpy as np

from .arithmetic import COMPARISONS, OPERATIONS, float_class, fma, pack
from .lanes import DPP_MODIFIERS, move_across_lanes
from .listing import HIGH, LOW
from .opcodes import executes, one_of
from .wave import TYPES

U16, U32, U64, F16, F32 = (TYPES[name] for name in ("u16", "u32", "u64", "f16", "f32"))


def _selected(instruction):
    """The operands, with the upper halves that op_sel picks: one flag a source, then the result."""
    target, *sources = instruction.operands
    *source_flags, target_flag = instruction.modifiers.get("op_sel", [0])
    for i, flag in enumerate(source_flags[: len(sources)]):
        if flag:
            sources[i] = sources[i]._replace(part=HIGH)
    return target._replace(part=HIGH) if target_flag else target, sources


def _clamped(operation, values):
    """Floats clamp to [0, 1], and integers saturate."""
    if operation.result.kind == "f":
        return np.fmin(np.fmax(operation.function(*values).astype(operation.result), 0), 1)
    limits = np.iinfo(operation.result)
    exact = operation.function(*(value.astype(np.int64) for value in values))
    return np.clip(exact, limits.min, limits.max)


@executes(f"v_{one_of(OPERATIONS)}", f"op_sel clamp dst_unused {DPP_MODIFIERS}")
@executes(f"s_{one_of(name for name in OPERATIONS if 'f16' in name or 'f32' in name)}")
def compute(wave, instruction, name):
    operation, modifiers = OPERATIONS[name], instruction.modifiers
    target, sources = _selected(instruction)
    if name.startswith(("fmac", "mac", "dot4c")):
        sources.append(target)
    if any(wave.indexing):
        target, sources[0] = target.dword(wave.indexing[0]), sources[0].dword(wave.indexing[1])
    values = [wave.read(*pair) for pair in zip(sources, operation.sources, strict=True)]
    lanes = None
    if "row_mask" in modifiers:
        values[0], lanes = move_across_lanes(wave, values[0], modifiers)
    result = _clamped(operation, values) if "clamp" in modifiers else operation.function(*values)
    pad = modifiers.get("dst_unused") == "UNUSED_PAD"
    wave.write(target, result.astype(operation.result), pad=pad, lanes=lanes)


@executes("v_dot4_i32_iu8", "neg_lo")
def mixed_dot(wave, instruction):
    """RDNA's dot product of bytes. Here neg_lo marks the sources that are signed."""
    target, *factors, addend = instruction.operands
    a, b = (
        wave.read(factor, U32)[:, None].view("i1" if is_signed else "u1").astype(np.int64)
        for factor, is_signed in zip(
            factors, instruction.modifiers.get("neg_lo", [0, 0]), strict=False
        )
    )
    wave.write(target, ((a * b).sum(axis=1) + wave.read(addend, U32)).astype(U32))


@executes("v_cndmask_(b16|b32)", "op_sel dst_unused")
def select(wave, instruction, suffix):
    target, (if_clear, if_set, *condition) = _selected(instruction)
    mask = wave.mask(condition[0] if condition else wave.vcc)
    result = np.where(mask, wave.read(if_set, TYPES[suffix]), wave.read(if_clear, TYPES[suffix]))
    wave.write(target, result, pad=instruction.modifiers.get("dst_unused") == "UNUSED_PAD")


@executes("v_bitop3_(b16|b32)", "bitop3 op_sel")
def truth_table(wave, instruction, suffix):
    target, sources = _selected(instruction)
    a, b, c = (wave.read(source, TYPES[suffix]) for source in sources)
    result = np.zeros_like(a)
    for row in range(8):
        if instruction.modifiers.get("bitop3", 0) >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    wave.write(target, result)


@executes("v_swap_(b16|b32)")
def swap(wave, instruction, suffix):
    values = [wave.read(operand, TYPES[suffix]) for operand in instruction.operands]
    for operand, value in zip(instruction.operands, reversed(values), strict=True):
        wave.write(operand, value)


# ---- Results in a lane mask ------------------------------------------------------------------


@executes(rf"v_cmp(x?)_{one_of([*COMPARISONS, 'class'])}_([fiu]\d\d)", "op_sel")
def compare(wave, instruction, to_exec, condition, suffix):
    *targets, first, second = instruction.operands
    a = wave.read(first, TYPES[suffix])
    if condition == "class":
        result = (wave.read(second, U32) >> float_class(a) & 1).astype(bool)
    else:
        result = COMPARISONS[condition](a, wave.read(second, TYPES[suffix]))
    for target in targets + [wave.exec] * bool(to_exec):
        wave.set_mask(target, result)


@executes(f"s_cmp_{one_of(COMPARISONS)}_(f16|f32)")
def compare_scalars(wave, instruction, condition, suffix):
    a, b = (wave.read(operand, TYPES[suffix]) for operand in instruction.operands)
    wave.scc = bool(COMPARISONS[condition](a, b)[0])


@executes("v_(add|sub)[cb]?(rev)?_co_u32", "dst_unused")
def with_carry(wave, instruction, name, reverse):
    target, carry_out, first, second, *carry_in = instruction.operands
    a, b = (wave.read(operand, U32).astype(np.int64) for operand in (first, second))
    if reverse:
        a, b = b, a
    if carry_in:
        b = b + wave.mask(carry_in[0])
    exact = a + b if name == "add" else a - b
    wave.write(target, exact.astype(U32), pad=True)
    wave.set_mask(carry_out, exact >> 32 != 0)


@executes("v_mad_([iu])64_[iu]32")
def multiply_add_wide(wave, instruction, kind):
    target, carry_out, first, second, third = instruction.operands
    a, b = (wave.read(operand, TYPES[f"{kind}32"]).astype(U64) for operand in (first, second))
    c = wave.read(third, U64)
    result = a * b + c
    wave.write(target, result)
    wave.set_mask(carry_out, result < c)


@executes("v_div_scale_(f32|f64)")
def scale_for_division(wave, instruction, suffix):
    """See div_fixup in the table."""
    target, scaled, value, *_ = instruction.operands
    wave.write(target, wave.read(value, TYPES[suffix]))
    wave.set_scalar(scaled, 0)


# ---- Two values to an operand ----------------------------------------------------------------


def _flags(instruction, key, default):
    return instruction.modifiers.get(key, [default] * 3)


def _element(wave, operand, dtype, upper):
    """One element of a packed operand. A constant fills only the lower."""
    if dtype.itemsize == 2:
        return wave.read(operand._replace(part=HIGH if upper else LOW), dtype)
    if operand.file == "constant":
        return wave.read(operand._replace(value=0) if upper else operand, dtype)
    return wave.read(operand.dword(upper), dtype)


@executes("v_pk_mov_b32", "op_sel op_sel_hi")
def packed_move(wave, instruction):
    target, *sources = instruction.operands
    uppers = _flags(instruction, "op_sel", 0)
    wave.write(target, pack(*(_element(wave, sources[i], U32, uppers[i]) for i in (0, 1))))


@executes(f"v_pk_{one_of(OPERATIONS)}", "op_sel op_sel_hi neg_lo neg_hi")
def packed(wave, instruction, name):
    operation = OPERATIONS[name]
    target, *sources = instruction.operands
    halves = []
    for uppers, negated in (
        (_flags(instruction, "op_sel", 0), _flags(instruction, "neg_lo", 0)),
        (_flags(instruction, "op_sel_hi", 1), _flags(instruction, "neg_hi", 0)),
    ):
        values = [
            _element(wave, source._replace(negate=negated[i]), operation.sources[i], uppers[i])
            for i, source in enumerate(sources)
        ]
        halves.append(operation.function(*values).astype(operation.result))
    wave.write(target, pack(*halves))


@executes("v_fma_mix(_f32|lo_f16|hi_f16)", "op_sel op_sel_hi")
def mixed_fma(wave, instruction, result):
    """op_sel_hi marks the sources that are f16, and op_sel says which half."""
    target, *sources = instruction.operands
    uppers, narrow = _flags(instruction, "op_sel", 0), _flags(instruction, "op_sel_hi", 0)
    values = [
        _element(wave, source, F16, uppers[i]).astype(F32) if narrow[i] else wave.read(source, F32)
        for i, source in enumerate(sources)
    ]
    value = fma(*values).astype(F32)
    if result == "_f32":
        wave.write(target, value)
    else:
        wave.write(target._replace(part=HIGH if result == "hi_f16" else LOW), value.astype(F16))


# ---- 8-bit floats, whose format is the chip's own --------------------------------------------


def _widen(wave, bits, flavour):
    return bits.astype(np.uint8).view(getattr(wave.chip, flavour)).astype(F32)


@executes("v_cvt_f32_(fp8|bf8)", "byte_sel")
def from_fp8(wave, instruction, flavour):
    target, source = instruction.operands
    bits = wave.read(source, U32) >> 8 * instruction.modifiers.get("byte_sel", 0)
    wave.write(target, _widen(wave, bits, flavour))


@executes("v_cvt_pk_f32_(fp8|bf8)", "op_sel")
def from_fp8_pair(wave, instruction, flavour):
    target, (source,) = _selected(instruction)
    bits = wave.read(source, U16)
    wave.write(target, pack(_widen(wave, bits, flavour), _widen(wave, bits >> 8, flavour)))


@executes("v_cvt_pk_(fp8|bf8)_f32", "op_sel")
def to_fp8_pair(wave, instruction, flavour):
    """Overflow gives NaN or infinity: these kernels leave the mode that saturates off."""
    target, sources = _selected(instruction)
    pair = pack(*(wave.read(source, F32).astype(getattr(wave.chip, flavour)) for source in sources))
    wave.write(target._replace(part=target.part or LOW), pair)
