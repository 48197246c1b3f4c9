"""Hopper's part of the workspace: tensor maps, the tail's sums, and repacked operands."""

from epigemm.mlir.dsl.values import Value
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.nvidia.hopper.repack import Repacking
from epigemm.spec.signature import Extents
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

    def repacked(name: str) -> Region:
        return Region(name, lambda extents: repackings(tiling, extents)[name].byte_count)

    tail = [
        for_each_block(TAIL_FLAGS, MOST_WARPS_PER_TILE * FLAG_BYTES),
        for_each_block(TAIL_SUMS, 4 * tiling.rows * tiling.columns),
    ]
    return [
        for_each_block(TENSOR_MAPS, tiling.tensor_maps * TENSOR_MAP_BYTES),
        *(tail if tiling.splits_tail else []),
        *map(repacked, repackings(tiling, tiling.problem.largest)),
        Region("alignment", lambda _: TENSOR_MAP_BYTES),
    ]


def repackings(tiling: HopperTiling, extents: Extents) -> dict[str, Repacking]:
    """The factors that must be repacked, by the names of their regions."""
    operands = tiling.operands(tiling.problem.matrices(extents))
    repacked = (Repacking(operands[x.binding], x.dtype) for x in tiling.feeds if x.repacked)
    return {f"repacked_{x.source.name}": x for x in repacked}


def address(frame: Frame, region: str) -> Value:
    first = frame.region_offset(TENSOR_MAPS)
    aligned = (frame.workspace() + first + (TENSOR_MAP_BYTES - 1)) & -TENSOR_MAP_BYTES
    result: Value = aligned + (frame.region_offset(region) - first)
    return result
