"""Runs a kernel: sets up each wave as the hardware would, and takes turns between barriers.

Workgroups run one after another, in a shuffled order, and each to its end.
"""

import itertools
import math

import numpy as np

from .chips import Fault
from .coherence import Coherence
from .lds import Lds
from .listing import TTMP, Operand
from .memory import GlobalMemory, Scratch
from .scalar import BARRIER, END
from .trace import Launch, Trace
from .transfers import PRIVATE_SEGMENT
from .wave import Wave

STEP_LIMIT = 1_000_000  # for one wave

_KERNARG_ADDRESS = 0x1000  # below anything that the host allocates


def launch(program, grid, block, values, allocations, step_limit=STEP_LIMIT, shuffle=list.reverse):
    """`values` are the arguments' bytes; `allocations` maps a start address to its bytes."""
    if math.prod(block) > 1024:
        raise Fault(f"a workgroup of {math.prod(block)} threads is over the limit of 1024")
    kernel, chip = program.kernel, program.chip
    allocations = allocations | {_KERNARG_ADDRESS: _kernarg(kernel, grid, block, values)}
    pointers = [
        int.from_bytes(value, "little")
        for argument, value in zip(program.arguments, values, strict=True)
        if argument["value_kind"] == "global_buffer"
    ]
    groups = list(itertools.product(*map(range, grid)))
    shuffle(groups)
    numbers = range(math.ceil(math.prod(block) / chip.wave_size))
    lds, traces = Lds(kernel.descriptor["group_segment_fixed_size"]), []
    coherence = Coherence(chip, program.has_atomics)
    with np.errstate(all="ignore"), GlobalMemory(allocations, coherence) as memory:
        for group in groups:
            memory.next_workgroup()
            lds.reset()
            waves = [_start(program, n, group, block, memory, lds) for n in numbers]
            running = {wave: _execute(program, wave, step_limit) for wave in waves}
            while running := {wave: x for wave, x in running.items() if next(x) == BARRIER}:
                lds.barrier(running)
                coherence.barrier(waves)
            traces += [
                Trace(program, pointers, *x.name, x.path, x.moved, x.conflicts) for x in waves
            ]
    return Launch(kernel.name, grid, block, traces)


def _kernarg(kernel, grid, block, values):
    hidden = {"hidden_grid_dims": 3}
    for axis, groups, threads in zip("xyz", grid, block, strict=True):
        hidden |= {f"hidden_block_count_{axis}": groups, f"hidden_group_size_{axis}": threads}
    explicit = iter(values)
    # Scalar loads come in powers of two, and LLVM counts on the segment's padding.
    segment = bytearray(kernel.descriptor["kernarg_size"] + 63 & ~63)
    for argument in kernel.arguments:
        offset, size, kind = argument["offset"], argument["size"], argument["value_kind"]
        if kind.startswith("hidden"):
            segment[offset : offset + size] = hidden.get(kind, 0).to_bytes(size, "little")
        else:
            segment[offset : offset + size] = next(explicit)
    return np.frombuffer(segment, np.uint8)


def _start(program, number, group, block, memory, lds):
    descriptor, chip = program.kernel.descriptor, program.chip
    scratch = Scratch(chip.wave_size, descriptor["private_segment_fixed_size"])
    wave = Wave(chip, group, number, memory, lds, scratch)

    thread = number * chip.wave_size + wave.lanes
    x, y, z = thread % block[0], thread // block[0] % block[1], thread // (block[0] * block[1])
    wave.vgprs[0] = x | y << 10 | z << 20
    wave.set_scalar(wave.exec, (1 << int((z < block[2]).sum())) - 1)

    # Arguments are not preloaded: the kernel starts with the loads that old firmware needs.
    first = 0
    if descriptor.get("user_sgpr_private_segment_buffer"):
        wave.set_scalar(Operand("s", 0, 4), PRIVATE_SEGMENT)
        first = 4
    wave.set_scalar(Operand("s", first, 2), _KERNARG_ADDRESS)

    if chip.generation == 12:
        wave.sgprs[TTMP + 7 : TTMP + 10] = group[1] | group[2] << 16, number << 25, group[0]
        return wave
    system = [
        index
        for axis, index in zip("xyz", group, strict=True)
        if descriptor[f"system_sgpr_workgroup_id_{axis}"]
    ]
    if descriptor.get("system_sgpr_private_segment_wavefront_offset"):
        system.append(0)
    first = descriptor["user_sgpr_count"]
    wave.sgprs[first : first + len(system)] = system
    return wave


def _execute(program, wave, step_limit):
    """A generator that runs a wave, and stops at each barrier and at the end."""
    blocks, labels, position, remaining = program.blocks, program.kernel.labels, 0, step_limit
    where = "\n  in {}, workgroup {}, wave {}".format(program.kernel.name, *wave.name)
    while remaining > 0:
        block, outcome = blocks[position], None
        wave.path.append(position)
        try:
            for step in block.steps:
                outcome = step(wave)
        except Fault as fault:
            raise Fault(f"{fault}\n  at `{program.text_of(block, step)}`{where}") from None
        if outcome == END:
            try:
                program.check(wave.path)
            except Fault as fault:
                raise Fault(f"{fault}{where}") from None
        if outcome in (BARRIER, END):
            yield outcome
        position, remaining = labels.get(outcome, block.end), remaining - len(block.roles)
    text = blocks[position].roles[0].instruction.text
    raise Fault(f"runaway loop: no end after {step_limit} instructions\n  at `{text}`{where}")
