"""Reads from the compiler's output what it takes to launch each kernel without IREE."""

import re

from epigemm.compiler import toolchain
from epigemm.runtime.store.artifact import Launch


def launches_in(output: toolchain.Output) -> tuple[Launch, ...]:
    """PTX does not say how much shared memory it is launched with, but IREE's exports do."""
    launches = []
    for export in output.translated.split("hal.executable.export public @")[1:]:
        name, attributes = export.partition(" ")[0], export.partition("builtin.module")[0]
        threads = re.findall(r"workgroup_size = \[(\d+)", attributes)
        shared = re.findall(r"workgroup_local_memory = (\d+)", attributes) or [0]
        number = next(i for i, ptx in enumerate(output.listings) if f".entry {name}(" in ptx)
        start = sum(map(len, output.listings[:number]))
        stop = start + len(output.listings[number])
        launches.append(Launch(name, int(threads[0]), int(shared[0]), start, stop))
    return tuple(launches)
