"""Runs a kernel: sets up each wave as the hardware would, and takes turns between barriers."""

import collections
import itertools
import math
from dataclasses import dataclass

import numpy as np

from . import lanes, matrix, transfers, vector  # noqa: F401  (they register their opcodes)
from .chips import Fault
from .listing import TTMP, Operand
from .memory import GlobalMemory, Lds, Scratch
from .opcodes import decode
from .scalar import BARRIER, END
from .wave import Wave

STEP_LIMIT = 1_000_000  # for one wave

_KERNARG_ADDRESS = 0x1000  # below anything that the host allocates


@dataclass
class Launch:
    """What a launch did."""

    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    executed: collections.Counter  # how often each line of the listing ran, over all waves
    bytes_stored: int  # to global memory


class Program:
    """A kernel, decoded for a chip."""

    def __init__(self, kernel, chip):
        self.kernel, self.chip = kernel, chip
        self.steps = [decode(instruction) for instruction in kernel.instructions]
        self.arguments = [a for a in kernel.arguments if not a["value_kind"].startswith("hidden")]
        self._check_descriptor()

    def _check_descriptor(self):
        descriptor, chip = self.kernel.descriptor, self.chip
        if (lds := descriptor["group_segment_fixed_size"]) > chip.lds_bytes:
            raise Fault(f"the kernel takes {lds} bytes of LDS; {chip.name} has {chip.lds_bytes}")
        emulated = {
            "wavefront_size32": int(chip.wave_size == 32),
            "float_round_mode_32": 0,
            "float_round_mode_16_64": 0,
            "float_denorm_mode_32": 3,
            "float_denorm_mode_16_64": 3,
            "fp16_overflow": 0,
            "user_sgpr_dispatch_ptr": 0,
            "user_sgpr_queue_ptr": 0,
            "uses_dynamic_stack": 0,
        }
        for key, value in emulated.items():
            if descriptor.get(key, value) != value:
                raise Fault(f".amdhsa_{key} {descriptor[key]} is not emulated")

    def run(self, grid, block, values, allocations, step_limit=STEP_LIMIT):
        """`values` are the arguments' bytes; `allocations` maps a start address to its bytes."""
        if math.prod(block) > 1024:
            raise Fault(f"a workgroup of {math.prod(block)} threads is over the limit of 1024")
        memory = GlobalMemory(allocations | {_KERNARG_ADDRESS: self._kernarg(grid, block, values)})
        counts = [0] * len(self.steps)
        with np.errstate(all="ignore"):
            for group in itertools.product(*map(range, grid)):
                lds = Lds(self.kernel.descriptor["group_segment_fixed_size"])
                numbers = range(math.ceil(math.prod(block) / self.chip.wave_size))
                waves = [self._start(n, group, block, memory, lds) for n in numbers]
                running = [self._execute(wave, group, counts, step_limit) for wave in waves]
                while running := [wave for wave in running if next(wave) == BARRIER]:
                    lds.barrier()

        executed = collections.Counter()
        for instruction, count in zip(self.kernel.instructions, counts, strict=True):
            executed[instruction.text] += count
        return Launch(self.kernel.name, grid, block, +executed, memory.bytes_stored)

    def _kernarg(self, grid, block, values):
        hidden = {"hidden_grid_dims": 3}
        for axis, groups, threads in zip("xyz", grid, block, strict=True):
            hidden |= {f"hidden_block_count_{axis}": groups, f"hidden_group_size_{axis}": threads}
        explicit = iter(values)
        # Scalar loads come in powers of two, and LLVM counts on the segment's padding.
        segment = bytearray(self.kernel.descriptor["kernarg_size"] + 63 & ~63)
        for argument in self.kernel.arguments:
            offset, size, kind = argument["offset"], argument["size"], argument["value_kind"]
            if kind.startswith("hidden"):
                segment[offset : offset + size] = hidden.get(kind, 0).to_bytes(size, "little")
            else:
                segment[offset : offset + size] = next(explicit)
        return np.frombuffer(segment, np.uint8)

    def _start(self, number, group, block, memory, lds):
        descriptor, chip = self.kernel.descriptor, self.chip
        scratch = Scratch(chip.wave_size, descriptor["private_segment_fixed_size"])
        wave = Wave(chip, number, memory, lds, scratch)

        thread = number * chip.wave_size + wave.lanes
        x, y, z = thread % block[0], thread // block[0] % block[1], thread // (block[0] * block[1])
        wave.vgprs[0] = x | y << 10 | z << 20
        wave.set_scalar(wave.exec, (1 << int((z < block[2]).sum())) - 1)

        # Arguments are not preloaded: the kernel starts with the loads that old firmware needs.
        first = 0
        if descriptor.get("user_sgpr_private_segment_buffer"):
            wave.set_scalar(Operand("s", 0, 4), transfers.PRIVATE_SEGMENT)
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

    def _execute(self, wave, group, counts, step_limit):
        """A generator that runs a wave, and stops at each barrier and at the end."""
        position = 0
        try:
            for _ in range(step_limit):
                counts[position] += 1
                outcome = self.steps[position](wave)
                if outcome in (BARRIER, END):
                    yield outcome
                position = self.kernel.labels.get(outcome, position + 1)
            raise Fault(f"runaway loop: no end after {step_limit} instructions")
        except Fault as fault:
            text = self.kernel.instructions[position].text
            where = f"{self.kernel.name}, workgroup {group}, wave {wave.number}"
            raise Fault(f"{fault}\n  at `{text}`\n  in {where}") from None
