"""The producer warpgroup: it builds the tensor maps, and then keeps the ring full.

One thread of its first warp drives TMA. The other three warps do what TMA cannot.
"""

from collections.abc import Sequence
from functools import partial

from epigemm.mlir.dsl.control import Branch, when
from epigemm.mlir.dsl.values import Value, where
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.hopper.assistant import Assistant
from epigemm.mlir.nvidia.hopper.block import ThreadBlock
from epigemm.mlir.nvidia.hopper.head_start import HeadStart
from epigemm.mlir.nvidia.hopper.loader import Loader
from epigemm.mlir.nvidia.hopper.scheduler import Scheduler
from epigemm.mlir.nvidia.hopper.tensor_map import TensorMap
from epigemm.mlir.parts import groups
from epigemm.spec.tiling.hopper import TENSOR_MAP_BYTES


def produce(block: ThreadBlock) -> None:
    block.resize_registers(is_producer=True)
    loader = Loader(block)
    _build_maps(block, [*loader.whole_maps(), *loader.edge_maps()], warps=4)
    role = Branch(block.warp == 0)
    with role.taken():
        _load(block, loader)
    with role.otherwise():
        _assist(block)


def _load(block: ThreadBlock, loader: Loader) -> None:
    scheduler = Scheduler(block.tiling, block.frame.extents)
    first = scheduler.first_place(block.frame)
    head = first and HeadStart.of(block, scheduler, first)
    block.ready_to_load.sync()
    with ptx.one_lane():
        for tile in scheduler.tiles(block.frame, ready=first):
            loader.load(tile, where(tile.number == 0, head.steps, 0) if head else 0)


def _assist(block: ThreadBlock) -> None:
    frame, tiling = block.frame, block.tiling
    block.ready_to_load.sync()
    if tiling.has_assistants:
        Assistant(block).run(partial(_map_sides, block))
    else:
        _map_sides(block)
    if tiling.problem.groups and not (tiling.is_split or tiling.problem.gathered):
        blocks = Scheduler(tiling, frame.extents).blocks
        groups.clear_tail(frame, block.number, blocks, frame.thread() - 32, 96)


def _map_sides(block: ThreadBlock) -> None:
    if block.side_maps:
        _build_maps(block, [(x, True) for x in block.side_maps.values()], warps=3)
        with ptx.one_lane():
            block.sides_mapped.arrive()


def _build_maps(
    block: ThreadBlock, maps: Sequence[tuple[TensorMap, bool | Value]], warps: int
) -> None:
    """The last `warps` warps share the work. Each map comes with whether this call needs it."""
    scratch = block.memory + block.tiling.scratch_offset + block.warp * TENSOR_MAP_BYTES
    for number, (tensor_map, is_needed) in enumerate(x for x in maps if x[1] is not False):
        with when((block.warp == 3 - number % warps) & is_needed):
            tensor_map.build(scratch, block.lane)
