"""NVIDIA GPUs: their pipelines, and what can be read from their PTX."""

import re
from collections.abc import Iterable, Sequence

from epigemm.compiler.nvidia import hopper, linalg, mma
from epigemm.compiler.search.record import Family
from epigemm.compiler.search.size_classes import opened
from epigemm.runtime.store.artifact import Launch, Resources
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.problem import Problem
from epigemm.spec.targets.nvidia import NvidiaGpu


class NvidiaFamily(Family):
    records = (hopper.Wgmma(), hopper.WgmmaPingPong(), mma.Mma(), linalg.Linalg())
    listing_suffix, reads_launches = ".ptx", True

    def size_class(self, call: Problem, target: NvidiaGpu, given: Config) -> Problem:
        return opened(call)

    def probes(self, dimension: str) -> Sequence[int]:
        """One for each alignment, since the operands along an axis may differ in width."""
        return 1, 4095, 4096, 4098, 4100, 4104, 4112

    def stock(self, size_class: Problem, target: NvidiaGpu, given: Config) -> Iterable[Config]:
        if given.pipeline is Pipeline.MMA or not hopper.serves(size_class, target):
            return mma.stock(size_class, target, given.tf32)
        rivals = mma.team_stock(size_class, target) if mma.rivals_wgmma(size_class, given) else ()
        return *hopper.stock(size_class), *rivals

    def resources(self, listings: Sequence[str], target: NvidiaGpu) -> Resources:
        """Registers and spills are for the driver's assembler to decide, so they are not known."""
        instruction = re.search(r"\b(?:wgmma\.mma_async|mma\.sync)[\w.]+", "\n".join(listings))
        return Resources(len(listings), instruction[0] if instruction else None)

    def launches(self, listings: Sequence[str], lowered: str) -> tuple[Launch, ...]:
        """PTX does not say how much shared memory it is launched with, but IREE's exports do."""
        launches = []
        for export in lowered.split("hal.executable.export public @")[1:]:
            name, attributes = export.partition(" ")[0], export.partition("builtin.module")[0]
            threads = re.findall(r"workgroup_size = \[(\d+)", attributes)
            shared = re.findall(r"workgroup_local_memory = (\d+)", attributes) or [0]
            number = next(i for i, ptx in enumerate(listings) if f".entry {name}(" in ptx)
            start = sum(map(len, listings[:number]))
            stop = start + len(listings[number])
            launches.append(Launch(name, int(threads[0]), int(shared[0]), start, stop))
        return tuple(launches)
