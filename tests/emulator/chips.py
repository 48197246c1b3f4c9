"""The emulated chips.

These facts are kept apart from epigemm's own hardware table on purpose: they are what a device
would say of itself, and what that table is tested against.
"""

from dataclasses import dataclass

import ml_dtypes


class Fault(Exception):
    """A kernel did what the hardware forbids or leaves undefined, or what is not emulated."""


@dataclass(frozen=True)
class Chip:
    name: str
    generation: int  # of the instruction set: 9 is CDNA, 11 is RDNA 3, 12 is RDNA 4
    elf_machine: int  # EF_AMDGPU_MACH, by which a code object names its chip
    wave_size: int
    compute_units: int
    lds_bytes: int
    cdna: int = 0  # which CDNA it is, or 0 for RDNA
    features: str = ""  # what ROCm appends to the architecture's name
    fp8: type = ml_dtypes.float8_e4m3fn
    bf8: type = ml_dtypes.float8_e5m2
    flushes_subnormals: bool = False  # in the inputs and results of f16 and bf16 MFMAs
    lds_banks: int = 32

    def __hash__(self):
        return hash(self.name)  # a chip is in the key of every cache of decoded code


_SERVER = ":sramecc+:xnack-"
_FNUZ = ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz

CHIPS = {
    chip.name: chip
    for chip in (
        Chip("gfx90a", 9, 0x3F, 64, 104, 65536, 2, _SERVER, flushes_subnormals=True),
        Chip("gfx942", 9, 0x4C, 64, 304, 65536, 3, _SERVER, *_FNUZ),
        Chip("gfx950", 9, 0x4F, 64, 256, 163840, 4, _SERVER, lds_banks=64),
        Chip("gfx1100", 11, 0x41, 32, 48, 65536),
        Chip("gfx1101", 11, 0x46, 32, 30, 65536),
        Chip("gfx1103", 11, 0x44, 32, 6, 65536),
        Chip("gfx1150", 11, 0x43, 32, 8, 65536),
        Chip("gfx1151", 11, 0x4A, 32, 20, 65536),
        Chip("gfx1200", 12, 0x48, 32, 16, 65536),
        Chip("gfx1201", 12, 0x4E, 32, 32, 65536),
    )
}

# Most tests run on one chip of each architecture. Each of the others is a relative of one of those.
RELATIVES = dict.fromkeys(["gfx1101", "gfx1103", "gfx1150", "gfx1151"], "gfx1100")
RELATIVES["gfx1200"] = "gfx1201"
ARCHITECTURES = [name for name in CHIPS if name not in RELATIVES]
