"""CPUs: their pipelines, their compiler flags, and what can be read from their assembly."""

import re
from collections.abc import Sequence

from epigemm.compiler.cpu.data_tiled import DataTiled
from epigemm.compiler.cpu.linalg import Linalg
from epigemm.compiler.search.record import Family
from epigemm.runtime.store.artifact import Resources
from epigemm.spec.config import Config
from epigemm.spec.problem import Problem
from epigemm.spec.targets.cpu import Cpu
from epigemm.spec.targets.hardware import Target


class CpuFamily(Family):
    records, listing_suffix = (DataTiled(), Linalg()), ".s"

    def flags(self, target: Cpu) -> list[str]:
        """Skylake decodes a loop anew at each pass if its branch touches a 32-byte boundary."""
        # Each kernel's thread would read LLVM's flags again, in a race that crashes the compiler.
        return ["--x86-branches-within-32B-boundaries", "--mlir-disable-threading"] * target.is_x86

    def size_class(self, call: Problem, target: Target) -> Problem:
        return call  # PLACEHOLDER

    def stock(self, size_class: Problem, target: Target) -> list[Config]:
        return []  # PLACEHOLDER

    def resources(self, listings: Sequence[str], target: Cpu) -> Resources:
        pattern = r"\b(vdpbf16ps|vpdpwssd|vfmadd\d+p[sd]|fmla|v?pmulld|v?mulp[sd])\b"
        found = re.findall(pattern, "\n".join(listings))
        return Resources(len(listings), max(found, key=found.count, default=None))
