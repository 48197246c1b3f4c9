"""Runs a few lines of assembly as a kernel."""

import numpy as np

from .chips import CHIPS
from .launch import launch
from .listing import Kernel, parse_instruction
from .program import Program

ADDRESS = 0x7000_0000_0000
BUFFER = "s_mov_b64 s[8:9], s[4:5]; s_mov_b32 s10, {records}; s_mov_b32 s11, 0x27000"


def launched(source, *, chip="gfx942", waves=1, groups=1, size=None, lds=0, scratch=0, order=list):
    """Runs `source` with the thread's number in v0, and the workgroup's in s2 (or ttmp9).

    s[4:5] is the address of some zeroed memory, and v9 the thread's offset into it, where its v1
    is stored in the end. Returns that memory's dwords, and the `Launch`.
    """
    threads = waves * CHIPS[chip].wave_size
    lines = [
        "s_load_dwordx2 s[4:5], s[0:1], 0x0",
        "v_lshlrev_b32 v9, 2, v0",
        "s_waitcnt lgkmcnt(0)",
        *(line.strip() for line in source.split(";")),
        "s_nop 15",
        "s_nop 3",
        "s_waitcnt vmcnt(0) lgkmcnt(0)",
        "global_store_dword v9, v1, s[4:5]",
        "s_endpgm",
    ]
    instructions, labels = [], {}
    for line in filter(None, lines):
        if line.endswith(":"):
            labels[line[:-1]] = len(instructions)
        else:
            instructions.append(parse_instruction(line))
    descriptor = {
        "group_segment_fixed_size": lds,
        "private_segment_fixed_size": scratch,
        "kernarg_size": 8,
        "user_sgpr_count": 2,
        **{f"system_sgpr_workgroup_id_{axis}": axis == "x" for axis in "xyz"},
    }
    pointer = {"offset": 0, "size": 8, "value_kind": "global_buffer"}
    program = Program(Kernel("snippet", instructions, labels, descriptor, [pointer]), CHIPS[chip])
    memory = np.zeros(size or 4 * threads, np.uint8)
    shape, arguments = ((groups, 1, 1), (threads, 1, 1)), [ADDRESS.to_bytes(8, "little")]
    record = launch(program, *shape, arguments, {ADDRESS: memory}, 2000, order)
    return memory.view(np.uint32), record


def run(source, **options):
    """What each thread left in v1."""
    return launched(source, **options)[0]
