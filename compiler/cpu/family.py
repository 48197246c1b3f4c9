"""CPUs: their pipelines, their compiler flags, and what can be read from their assembly."""

import re
from collections.abc import Sequence
from dataclasses import replace

from epigemm.compiler.cpu import size_classes
from epigemm.compiler.cpu.data_tiled import DataTiled
from epigemm.compiler.cpu.linalg import Linalg
from epigemm.compiler.search.record import Family
from epigemm.runtime.store.artifact import Resources
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.problem import Problem
from epigemm.spec.targets.cpu import Cpu

_MOST_SLICES = 64  # one for each of the most threads that IREE runs


class CpuFamily(Family):
    records, listing_suffix = (DataTiled(), Linalg()), ".s"
    class_edges = size_classes.EDGES

    def flags(self, target: Cpu) -> list[str]:
        """Skylake decodes a loop anew at each pass if its branch touches a 32-byte boundary."""
        # Each kernel's thread would read LLVM's flags again, in a race that crashes the compiler.
        return ["--x86-branches-within-32B-boundaries", "--mlir-disable-threading"] * target.is_x86

    def size_class(self, call: Problem, target: Cpu, given: Config) -> Problem:
        return size_classes.size_class(call, target)

    def stock(self, size_class: Problem, target: Cpu, given: Config) -> list[Config]:
        """One kernel serves the whole class, since it fits its tile to each call."""
        whole = Config(pipeline=Pipeline.DATA_TILED, split_k=1)
        return [whole, replace(whole, split_k=_MOST_SLICES)] if size_class.multiplies else [whole]

    def resources(self, listings: Sequence[str], target: Cpu) -> Resources:
        pattern = r"\b(vdpbf16ps|vpdpwssd|vfmadd\d+p[sd]|fmla|v?pmulld|v?mulp[sd])\b"
        found = re.findall(pattern, "\n".join(listings))
        return Resources(len(listings), max(found, key=found.count, default=None))
