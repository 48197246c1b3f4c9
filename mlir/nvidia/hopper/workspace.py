"""Hopper's part of the workspace: tensor maps and the tail's sums."""

from epigemm.mlir.dsl.values import Value
from epigemm.mlir.module.frame import Frame
from epigemm.spec.tiling.hopper import TENSOR_MAP_BYTES, HopperTiling
from epigemm.spec.workspace import Region

TENSOR_MAPS, TAIL_FLAGS, TAIL_SUMS = "tensor_maps", "tail_flags", "tail_sums"
FLAG_BYTES, MOST_WARPS_PER_TILE = 32, 8  # each flag has a sector of its own


def regions(tiling: HopperTiling) -> list[Region]:
    """Each is a multiple of 128 bytes. The last is room for moving the others up to a multiple."""

    def for_each_block(name: str, size: int) -> Region:
        if "units" not in tiling.choices:
            return Region(name, lambda _: tiling.target.compute_units * size)
        return Region(name, lambda extents: extents.units * size)

    tail = [
        for_each_block(TAIL_FLAGS, MOST_WARPS_PER_TILE * FLAG_BYTES),
        for_each_block(TAIL_SUMS, 4 * tiling.rows * tiling.columns),
    ]
    return [
        for_each_block(TENSOR_MAPS, tiling.tensor_maps * TENSOR_MAP_BYTES),
        *(tail if tiling.splits_tail else []),
        Region("alignment", lambda _: TENSOR_MAP_BYTES),
    ]


def address(frame: Frame, region: str) -> Value:
    first = frame.region_offset(TENSOR_MAPS)
    aligned = (frame.workspace() + first + (TENSOR_MAP_BYTES - 1)) & -TENSOR_MAP_BYTES
    result: Value = aligned + (frame.region_offset(region) - first)
    return result
