"""The Hopper pipelines' part of the workspace: tensor maps, and the repacked operands."""

from epigemm.mlir.dsl.values import Value
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.nvidia.hopper.repack import Repacking
from epigemm.spec.signature import Extents
from epigemm.spec.tiling.hopper import TENSOR_MAP_BYTES, HopperTiling
from epigemm.spec.workspace import Region

TENSOR_MAPS = "tensor_maps"


def regions(tiling: HopperTiling) -> list[Region]:
    """Each is a multiple of 128 bytes. The last is room for moving the others up to a multiple."""
    maps = tiling.target.compute_units * len(tiling.mapped) * TENSOR_MAP_BYTES

    def repacked(name: str) -> Region:
        return Region(name, lambda extents: repackings(tiling, extents)[name].byte_count)

    return [
        Region(TENSOR_MAPS, lambda _: maps),
        *map(repacked, repackings(tiling, tiling.problem.largest)),
        Region("alignment", lambda _: TENSOR_MAP_BYTES),
    ]


def repackings(tiling: HopperTiling, extents: Extents) -> dict[str, Repacking]:
    """The factors that must be repacked, by the names of their regions."""
    operands = tiling.orientation.operands(tiling.problem.matrices(extents))
    return {
        f"repacked_{factor.name}": Repacking(factor, feed.dtype)
        for factor, feed in zip((operands.a, operands.b), tiling.feeds, strict=True)
        if feed.repacked
    }


def address(frame: Frame, region: str) -> Value:
    first = frame.region_offset(TENSOR_MAPS)
    aligned = (frame.workspace() + first + (TENSOR_MAP_BYTES - 1)) & -TENSOR_MAP_BYTES
    result: Value = aligned + (frame.region_offset(region) - first)
    return result
