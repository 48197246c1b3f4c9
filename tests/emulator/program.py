"""A kernel, decoded for a chip and cut into blocks that run straight through."""

import functools
import itertools
from typing import NamedTuple

from . import lanes, matrix, scalar, transfers, vector  # noqa: F401  (they register their opcodes)
from .chips import Fault
from .coherence import check_polling
from .hazards import REACH, check_hazards, wait_states
from .opcodes import decode
from .roles import Role, role_of
from .waits import check_registers


class Block(NamedTuple):
    roles: list[Role]
    steps: list  # of the instructions that have any effect; only the last returns anything
    end: int  # the place of the instruction that follows it


@functools.lru_cache(maxsize=1 << 15)  # kernels have many lines in common
def _decoded(instruction, chip):
    return decode(instruction, chip), role_of(instruction, chip)


class Program:
    def __init__(self, kernel, chip):
        self.kernel, self.chip = kernel, chip
        self.arguments = [a for a in kernel.arguments if not a["value_kind"].startswith("hidden")]
        self._check_descriptor()
        steps, self.roles = zip(*(_decoded(x, chip) for x in kernel.instructions), strict=True)
        self.steps = dict(zip(kernel.instructions, steps, strict=True))
        self.has_atomics = any(role.kind == "atomic" for role in self.roles)
        check_polling(chip, self.roles, self._successors)

        kinds = ("branch", "barrier", "end")
        ends = [i + 1 for i, role in enumerate(self.roles) if role.kind in kinds]
        cuts = sorted({0, *ends, *kernel.labels.values(), len(steps)})
        self.blocks = {
            start: Block(self.roles[start:end], [*filter(None, steps[start:end])], end)
            for start, end in itertools.pairwise(cuts)
        }
        self._sound_paths, self._sound_approaches = set(), set()

    def check(self, path):
        """Refuses a wave's path, the start of each block, if it lacks a wait or a wait state."""
        if (path := tuple(path)) in self._sound_paths:
            return
        check_registers(self.chip, self.roles_along(path))
        for i, start in enumerate(path):
            first, states = i, 0
            while first and states < REACH:
                first -= 1
                states += sum(map(wait_states, self.blocks[path[first]].roles[-REACH:]))
            if (approach := path[first : i + 1]) not in self._sound_approaches:
                before = [*self.roles_along(path[first:i])][-REACH:]
                check_hazards(self.chip, before, self.blocks[start].roles)
                self._sound_approaches.add(approach)
        self._sound_paths.add(path)

    def roles_along(self, path):
        return itertools.chain.from_iterable(self.blocks[start].roles for start in path)

    def text_of(self, block, step):
        instructions = (role.instruction for role in block.roles)
        return next(x.text for x in instructions if self.steps[x] is step)

    def _successors(self, place):
        role = self.roles[place]
        opcode, text = role.instruction.opcode, role.instruction.text
        following = [] if opcode in ("s_branch", "s_endpgm") else [place + 1]
        return following + ([self.kernel.labels[text.split()[1]]] if role.kind == "branch" else [])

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
            "tg_split": 0,
            "user_sgpr_dispatch_ptr": 0,
            "user_sgpr_queue_ptr": 0,
            "uses_dynamic_stack": 0,
        }
        for key, value in emulated.items():
            if descriptor.get(key, value) != value:
                raise Fault(f".amdhsa_{key} {descriptor[key]} is not emulated")
