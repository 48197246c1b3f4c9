"""An emulator of AMD GPUs, for tests only; docs/emulator.md is its manual.

A stand-in libamdhip64.so (`hip.c`, `driver`) sits under IREE's real `hip` driver, and hands each
launch to an interpreter of the kernel's assembly listing:

    listing, program   text -> instructions and operands -> blocks of steps
    launch, wave       workgroups, waves and barriers; registers
    opcodes            opcode -> function, filled in by scalar, vector (with its table,
                       arithmetic), small_floats, lanes, matrix and transfers
    memory, lds        the memories, with bounds checks and race detectors; native.c moves the bytes
    roles              each instruction's kind and registers, for the checks of a wave's path:
    waits, hazards     counters, and wait states
    coherence          release and acquire between workgroups
    trace, banks       what each wave did, with its bank conflicts

`attach` puts it under epigemm, and `python -m tests.emulator` under a whole program.
It shows what a kernel computes, and says nothing of how fast.
"""

from .chips import ARCHITECTURES, CHIPS, RELATIVES, Chip, Fault
from .driver import Emulator, build_library
from .native import c_compiler

__all__ = [
    "ARCHITECTURES",
    "CHIPS",
    "RELATIVES",
    "Chip",
    "Emulator",
    "Fault",
    "build_library",
    "c_compiler",
]
