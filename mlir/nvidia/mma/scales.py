"""A quantised feed's table in a stage, which has a word for each line and each run of K.

Scales have no alignment for cp.async. So threads load them as a step's copies start, and convert
and store them after that step's products. Zero points follow in a second table.
"""

from collections.abc import Callable

from epigemm.mlir.dsl.control import when
from epigemm.mlir.dsl.memory import SHARED, Pointer
from epigemm.mlir.dsl.values import Index, Value, minimum, where
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.codes import as_pair
from epigemm.mlir.parts.quantization import Decoder, times
from epigemm.spec.dtypes import F32
from epigemm.spec.tiling.mma import MmaTiling, Table


def entry(table: Table, stage: Value, own_line: Value, line: int, k: int) -> ptx.Place:
    """Where the scale of an element is. Its zero point is `table.plane_bytes` further on."""
    distance = table.offset + 4 * (line * table.pitch + k // table.depth)
    return ptx.Place(stage + own_line * (4 * table.pitch), distance)


def fetch(
    tiling: MmaTiling, table: Table, decoder: Decoder, corner: tuple[Value, Value, Value],
    depth: Index, thread: Value,
) -> Callable[[Value], None]:  # fmt: skip
    """Starts this thread's loads for the step at `corner`, and returns what stores them in a stage.

    `depth` is what is left of K. Past it the scales are 0, as a real one might be infinite.
    """
    (batch, first_line, first_k), count = corner, table.lines * table.runs
    whole, found = decoder.tensor_scale(batch), []
    for first in range(0, count, tiling.threads):
        number = thread + first
        number = minimum(number, count - 1) if first + tiling.threads > count else number
        line, run = number // table.runs, number % table.runs
        at = batch, first_line + line, first_k + run * table.depth
        scale = times(decoder.scale_at(*at), whole)
        scale = where(run * table.depth < depth, scale, 0)
        found.append((first, line * table.pitch + run, scale, decoder.zero_at(*at)))

    def store(stage: Value) -> None:
        words, dtype = Pointer.at(stage + table.offset, "i32", SHARED), tiling.types[0]
        for first, place, scale, zero in found:
            with when(first + tiling.threads <= count or thread < count - first):
                word = scale.bitcast("i32") if table.dtype is F32 else as_pair(scale, dtype)
                (words + place).store(word)
                if zero is not None:
                    (words + (place + table.plane_bytes // 4)).store(as_pair(-zero, dtype))

    return store
