"""An emulator of five AMD GPUs, for tests only.

A stand-in libamdhip64.so (`hip.c`, `driver`) sits under IREE's real `hip` driver, and hands each
launch to an interpreter of the kernel's assembly listing:

    listing      text -> kernels, instructions and operands
    launch       workgroups, waves and barriers
    wave         registers
    memory       global memory, scratch and LDS, with bounds checks and a race detector
    opcodes      opcode -> function, filled in by the rest:
    scalar, vector (with its table, arithmetic), lanes, matrix, transfers

`attach` puts it under epigemm, and `python -m tests.emulator` under a whole program.
It shows what a kernel computes, and says nothing of how fast.
"""

from .chips import CHIPS, Chip, Fault
from .driver import Emulator, build_library, c_compiler

__all__ = ["CHIPS", "Chip", "Emulator", "Fault", "build_library", "c_compiler"]
