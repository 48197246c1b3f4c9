"""The main loop of `decode`, whose speed is that at which the weights leave memory.

Registers hold `stages` steps of loads in flight. Each step then passes through one small buffer in
LDS, so that the loads take whole cache lines in every layout, and several workgroups fit on a CU.
"""

from itertools import islice

from epigemm.mlir.amd import intrinsics
from epigemm.mlir.amd.scheduled.loader import each_step
from epigemm.mlir.amd.scheduled.product import WaveProduct
from epigemm.mlir.amd.scheduled.tile import Tile
from epigemm.mlir.dsl.values import Value


def multiply(tile: Tile, product: WaveProduct, sums: list[Value]) -> list[Value]:
    """Returns the accumulators, which start as `sums`. The last round may end in empty steps."""
    stages, loaders, count = tile.tiling.config.stages, product.loaders, len(sums)
    first, later = [x.fetch_first() for x in loaders], list[Value]()
    for stage in range(1, stages):
        intrinsics.pin()  # loads return in order, so the first to be needed must leave first
        later += (dwords for x in loaders for dwords in x.fetch(stage))
    intrinsics.pin()
    trimmed = (x.trim_first(loaded) for x, loaded in zip(loaders, first, strict=True))
    state = [*sums, *(dwords for loaded in trimmed for dwords in loaded), *later]

    for oldest in each_step(loaders, tile.steps, stages, carry=state):
        sums, arriving, in_flight = state[:count], iter(state[count:]), list[Value]()
        for step in (oldest + stage for stage in range(stages)):
            for loader in loaders:
                loader.stash(step, list(islice(arriving, loader.loads)))
            intrinsics.pin()
            in_flight += (dwords for x in loaders for dwords in x.fetch(step + stages))
            intrinsics.lds_barrier()
            operands = product.read(step, product.fragments_of(product.tasks))
            product.multiply(product.tasks, operands, sums)
            intrinsics.lds_barrier()
        state[:] = [*sums, *in_flight]
    return state[:count]
