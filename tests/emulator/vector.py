"""The vector ALU: how operands and modifiers reach the table in `arithmetic`, and what is left."""

import functools

import numpy as np

from .arithmetic import COMPARISONS, OPERATIONS, fields, float_class, fma, pack
from .lanes import DPP_MODIFIERS, move_across_lanes
from .listing import HIGH, LOW
from .opcodes import executes, one_of, prepares
from .wave import TYPES, reader, writer

U32, U64, F16, F32 = (TYPES[name] for name in ("u32", "u64", "f16", "f32"))


def selected(instruction):
    """The operands, with the upper halves that op_sel picks: one flag a source, then the result."""
    target, *sources = instruction.operands
    *source_flags, target_flag = instruction.modifiers.get("op_sel", [0])
    for i, flag in enumerate(source_flags[: len(sources)]):
        if flag:
            sources[i] = sources[i]._replace(part=HIGH)
    return target._replace(part=HIGH) if target_flag else target, sources


def _clamped(operation, *values):
    """Floats clamp to [0, 1], and integers saturate."""
    if operation.result.kind == "f":
        return np.fmin(np.fmax(operation.function(*values).astype(operation.result), 0), 1)
    limits = np.iinfo(operation.result)
    exact = operation.function(*(value.astype(np.int64) for value in values))
    return np.clip(exact, limits.min, limits.max)


def _function(operation, instruction):
    is_clamped = "clamp" in instruction.modifiers
    return functools.partial(_clamped, operation) if is_clamped else operation.function


def _applied(function, readers):
    """`function` of what `readers` give, as a function of the wave."""
    match readers:
        case [a]:
            return lambda wave: function(a(wave))
        case [a, b]:
            return lambda wave: function(a(wave), b(wave))
        case [a, b, c]:
            return lambda wave: function(a(wave), b(wave), c(wave))


def _step(chip, instruction, target, dtype, function, readers):
    """Writes `function` of the sources. With DPP, the first of them comes from other lanes."""
    modifiers = instruction.modifiers
    pad = modifiers.get("dst_unused") == "UNUSED_PAD"

    def across_lanes(wave):
        first, *others = (read(wave) for read in readers)
        first, lanes = move_across_lanes(wave, first, modifiers)
        wave.write(target, function(first, *others).astype(dtype), lanes=lanes)

    if "row_mask" in modifiers or "dpp8" in modifiers:
        return across_lanes
    result, write = _applied(function, readers), writer(chip, target, dtype, pad)
    return lambda wave: write(wave, result(wave))


@prepares(f"v_{one_of(OPERATIONS)}", f"op_sel clamp dst_unused {DPP_MODIFIERS}")
@prepares(f"s_{one_of(name for name in OPERATIONS if 'f16' in name or 'f32' in name)}")
def compute(chip, instruction, name):
    operation = OPERATIONS[name]
    target, sources = selected(instruction)
    if len(sources) < len(operation.sources):  # it accumulates, as fmac does
        sources.append(target)
    readers = [reader(chip, *pair) for pair in zip(sources, operation.sources, strict=True)]
    function = _function(operation, instruction)
    step = _step(chip, instruction, target, operation.result, function, readers)

    def move(wave):
        to, source = wave.indexing
        if to or source:
            return wave.write(target.dword(to), wave.read(sources[0].dword(source), U32))
        return step(wave)

    return move if name == "mov_b32" else step


@executes("v_dot([48])_i32_iu[84]", "neg_lo")
def mixed_dot(wave, instruction, count):
    """RDNA's dot product of bytes or nibbles. Here neg_lo marks the sources that are signed."""
    target, *factors, addend = instruction.operands
    signs = instruction.modifiers.get("neg_lo", [0, 0])
    a, b = (fields(wave.read(factors[i], U32), int(count), signs[i]) for i in (0, 1))
    wave.write(target, ((a * b).sum(axis=1) + wave.read(addend, U32)).astype(U32))


@prepares("v_cndmask_(b16|b32)", f"op_sel dst_unused {DPP_MODIFIERS}")
def select(chip, instruction, suffix):
    target, (*choices, condition) = selected(instruction)
    if len(choices) == 1:  # half of a dual-issue pair, whose condition is not spelled
        choices, condition = [*choices, condition], None
    readers = [reader(chip, choice, TYPES[suffix]) for choice in choices]
    readers.append(lambda wave: wave.mask(condition or wave.vcc))
    return _step(chip, instruction, target, TYPES[suffix], _chosen, readers)


def _chosen(if_clear, if_set, mask):
    return np.where(mask, if_set, if_clear)


@executes("v_bitop3_(b16|b32)", "bitop3 op_sel")
def truth_table(wave, instruction, suffix):
    target, sources = selected(instruction)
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


def _in_class(x, classes):
    return (classes >> float_class(x) & 1).astype(bool)


@prepares(rf"v_cmp(x?)_{one_of([*COMPARISONS, 'class'])}_([fiu]\d\d)", "op_sel")
def compare(chip, instruction, to_exec, condition, suffix):
    *targets, first, second = instruction.operands
    dtype, is_class = TYPES[suffix], condition == "class"
    readers = [reader(chip, first, dtype), reader(chip, second, U32 if is_class else dtype)]
    holds = _applied(_in_class if is_class else COMPARISONS[condition], readers)

    def step(wave):
        result = holds(wave)
        for target in targets + [wave.exec] * bool(to_exec):
            wave.set_mask(target, result)

    return step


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


def _element(chip, operand, dtype, upper):
    """The reader of one element of a packed operand. A constant fills only the lower."""
    if dtype.itemsize == 2:
        return reader(chip, operand._replace(part=HIGH if upper else LOW), dtype)
    if operand.file == "constant":
        return reader(chip, operand._replace(value=0) if upper else operand, dtype)
    return reader(chip, operand.dword(upper), dtype)


@prepares("v_pk_mov_b32", "op_sel op_sel_hi")
def packed_move(chip, instruction):
    target, *sources = instruction.operands
    uppers = _flags(instruction, "op_sel", 0)
    pair = _applied(pack, [_element(chip, sources[i], U32, uppers[i]) for i in (0, 1)])
    return lambda wave: wave.write(target, pair(wave))


@prepares(f"v_pk_{one_of(OPERATIONS)}", "op_sel op_sel_hi neg_lo neg_hi clamp")
def packed(chip, instruction, name):
    operation = OPERATIONS[name]
    target, *sources = instruction.operands
    if len(sources) < len(operation.sources):
        sources.append(target)

    def half(uppers, negated):
        readers = [
            _element(chip, source._replace(negate=negated[i]), operation.sources[i], uppers[i])
            for i, source in enumerate(sources)
        ]
        return _applied(_function(operation, instruction), readers)

    low = half(_flags(instruction, "op_sel", 0), _flags(instruction, "neg_lo", 0))
    high = half(_flags(instruction, "op_sel_hi", 1), _flags(instruction, "neg_hi", 0))
    is_narrow = operation.result.itemsize == 2
    places = (
        [target._replace(part=x) for x in (LOW, HIGH)] if is_narrow else map(target.dword, (0, 1))
    )
    write_low, write_high = (writer(chip, place, operation.result) for place in places)

    def step(wave):
        first, second = low(wave), high(wave)
        write_low(wave, first)
        write_high(wave, second)

    return step


@prepares("v_fma_mix(_f32|lo_f16|hi_f16)", "op_sel op_sel_hi")
def mixed_fma(chip, instruction, result):
    """op_sel_hi marks the sources that are f16, and op_sel says which half."""
    target, *sources = instruction.operands
    uppers, narrow = _flags(instruction, "op_sel", 0), _flags(instruction, "op_sel_hi", 0)
    readers = [
        _element(chip, source, F16, uppers[i]) if narrow[i] else reader(chip, source, F32)
        for i, source in enumerate(sources)
    ]
    if result == "_f32":
        return _step(chip, instruction, target, F32, fma, readers)
    target = target._replace(part=HIGH if result == "hi_f16" else LOW)
    return _step(chip, instruction, target, F16, lambda *x: fma(*x).astype(F32), readers)
