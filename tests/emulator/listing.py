"""Reads the compiler's assembly listing into kernels, instructions and operands."""

import functools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

VCC, M0, NULL, EXEC, TTMP = 106, 124, 125, 126, 108  # places in the scalar register file
FIRST_AGPR = 256  # accumulation registers follow the vector ones

_NAMED_REGISTERS = {
    "vcc": (VCC, 2),
    "vcc_lo": (VCC, 1),
    "vcc_hi": (VCC + 1, 1),
    "exec": (EXEC, 2),
    "exec_lo": (EXEC, 1),
    "exec_hi": (EXEC + 1, 1),
    "m0": (M0, 1),
}
_REGISTER_FILES = {"v": ("v", 0), "a": ("v", FIRST_AGPR), "s": ("s", 0), "ttmp": ("s", TTMP)}

LOW, HIGH = (0, 16), (16, 16)  # a part of a register is its first bit and its width
_SDWA_PARTS = {"DWORD": None, "WORD_0": LOW, "WORD_1": HIGH} | {
    f"BYTE_{i}": (8 * i, 8) for i in range(4)
}

# RDNA renamed many operations. The tables know each by its CDNA name.
_RENAMED = [
    (r"(_e32|_e64)?(_sdwa|_dpp)?$", ""),
    (r"^v_dual_", "v_"),
    (r"^v_s_", "v_"),
    (r"_(nc|num)_", "_"),
    (r"_(and|or)_not1_", r"_\1n2_"),
    (r"_(and|or)_not0_", r"_\1n1_"),
    (r"^s_add_co_ci_", "s_addc_"),
    (r"^s_sub_co_ci_", "s_subb_"),
    (r"^(s_add|s_sub|s_addk|v_mad)_co_", r"\1_"),
    (r"^v_add_co_ci_", "v_addc_co_"),
    (r"^v_sub(rev)?_co_ci_", r"v_subb\1_co_"),
    (r"_clz_i32_u", "_ffbh_u"),
    (r"_ctz_i32_b", "_ffbl_b"),
    (r"^ds_load", "ds_read"),
    (r"^ds_store", "ds_write"),
    (r"_2addr_stride64", "2st64"),
    (r"_2addr", "2"),
]

# Their operands are written in small languages of their own, which only these patterns read.
# A jump beyond the reach of s_branch adds the label's distance to the program counter.
_LONG_BRANCH = re.compile(r"s_getpc_b64 [^(]*\((\.LBB\w+)-.*?s_setpc_b64 \S+", re.DOTALL)
_FREE_FORM = re.compile(r"s_(wait|delay_alu|sendmsg|clause|set_inst_prefetch|c?branch)")


class Operand(NamedTuple):
    file: str  # "v" or "s" for registers, "constant", or "off" for an absent one
    index: int = 0
    count: int = 1
    value: int | float = 0
    negate: bool = False
    absolute: bool = False
    sign_extend: bool = False
    part: tuple[int, int] | None = None

    def dword(self, i):
        """The `i`th register of a range."""
        return self._replace(index=self.index + i, count=1)


@dataclass(eq=False)
class Instruction:
    text: str
    opcode: str
    operands: list[Operand] = field(default_factory=list)
    modifiers: dict = field(default_factory=dict)
    partner: "Instruction | None" = None  # the second half of a dual-issue pair


@dataclass
class Kernel:
    name: str
    instructions: list[Instruction]
    labels: dict[str, int]
    descriptor: dict[str, int]  # the .amdhsa_ directives
    arguments: list[dict]  # each has an offset, a size and a value_kind


def kernel_names(listing):
    return re.findall(r"^\s*\.amdhsa_kernel (\S+)", listing, re.MULTILINE)


def parse_kernel(listing, name):
    """The kernel called `name`, from one listing or from several that were joined."""
    quoted = re.escape(name)
    body = re.search(rf"^{quoted}:.*?\n(.*?)^\.Lfunc_end", listing, re.MULTILINE | re.DOTALL)
    instructions, labels = [], {}
    for line in _LONG_BRANCH.sub(r"s_branch \1", body[1]).splitlines():
        line = line.partition(";")[0].strip()
        if line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        elif line and not line.startswith("."):
            instructions.append(parse_instruction(line))

    directives = re.search(rf"\.amdhsa_kernel {quoted}\n(.*?)\.end_amdhsa", listing, re.DOTALL)[1]
    descriptor = {key: int(n) for key, n in re.findall(r"\.amdhsa_(\w+) (\d+)\b", directives)}

    entries = re.split(r"^  - ", listing, flags=re.MULTILINE)[1:]
    metadata = next(e for e in entries if re.search(rf"\.symbol: +{quoted}\.kd", e))
    fields = re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)\s+\.value_kind: +(\w+)", metadata)
    arguments = [{"offset": int(o), "size": int(s), "value_kind": kind} for o, s, kind in fields]
    return Kernel(name, instructions, labels, descriptor, arguments)


@functools.lru_cache(maxsize=1 << 15)  # kernels have many lines in common
def parse_instruction(text):
    first, _, second = text.partition("::")
    mnemonic, _, rest = first.strip().partition(" ")
    instruction = Instruction(text, _canonical(mnemonic))
    if second:
        instruction.partner = parse_instruction(second.strip())
    if _FREE_FORM.match(mnemonic):
        return instruction

    for token in re.split(r",? +", rest.strip()) if rest else ():
        if (operand := _parse_operand(token)) is not None:
            instruction.operands.append(operand)
        else:
            key, _, value = token.partition(":")
            instruction.modifiers[key] = _parse_modifier(value)
    _fold_sdwa(instruction)
    return instruction


@functools.cache
def _canonical(mnemonic):
    for pattern, replacement in _RENAMED:
        mnemonic = re.sub(pattern, replacement, mnemonic)
    return mnemonic


@functools.cache
def _parse_operand(token):
    """The operand that `token` spells, or None if it is a modifier."""
    if token in ("off", "null"):
        return Operand("off")
    if token in _NAMED_REGISTERS:
        return Operand("s", *_NAMED_REGISTERS[token])
    if match := re.fullmatch(r"(v|a|s|ttmp)(?:(\d+)|\[(\d+):(\d+)\])(\.[lh])?", token):
        file, base = _REGISTER_FILES[match[1]]
        first, last = int(match[2] or match[3]), int(match[2] or match[4])
        part = {".l": LOW, ".h": HIGH}.get(match[5])
        return Operand(file, base + first, last - first + 1, part=part)
    if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", token):
        return Operand("constant", value=int(token, 0))
    if re.fullmatch(r"-?\d+\.\d+", token):
        return Operand("constant", value=float(token))
    for pattern, flag in (
        (r"-(.+)", "negate"),
        (r"neg\((.+)\)", "negate"),
        (r"\|(.+)\|", "absolute"),
        (r"sext\((.+)\)", "sign_extend"),
    ):
        if match := re.fullmatch(pattern, token):
            return _parse_operand(match[1])._replace(**{flag: True})
    return None


def _parse_modifier(value):
    if value.startswith("["):
        return [int(item) for item in value[1:-1].split(",")]
    if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", value):
        return int(value, 0)
    return value or True


def _fold_sdwa(instruction):
    """Moves sub-dword selections from the modifiers onto the operands that they apply to."""
    operands, modifiers = instruction.operands, instruction.modifiers
    first_source = 2 if "_co_" in instruction.opcode else 1
    for key, place in (("dst_sel", 0), ("src0_sel", first_source), ("src1_sel", first_source + 1)):
        if key in modifiers:
            operands[place] = operands[place]._replace(part=_SDWA_PARTS[modifiers.pop(key)])
    if modifiers.get("dst_unused") == "UNUSED_SEXT":
        operands[0] = operands[0]._replace(sign_extend=True)
