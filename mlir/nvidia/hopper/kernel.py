"""The roles of a thread block's warpgroups, and the kernels that run around it.

One warpgroup produces; one or two consume. In `wgmma` the consumers share each tile. In
`wgmma_pingpong` each has its own tiles, and one's epilogue runs under the other's main loop.
"""

import itertools
from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import memref

from epigemm.mlir.dsl.control import Branch, when
from epigemm.mlir.dsl.memory import address_of
from epigemm.mlir.dsl.values import Index, Value, constant
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.module.plan import Dispatch, Plan
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.hopper import repack, workspace
from epigemm.mlir.nvidia.hopper.epilogue import TileEpilogue, WarpEpilogue
from epigemm.mlir.nvidia.hopper.loader import Loader, operand_map
from epigemm.mlir.nvidia.hopper.main_loop import MainLoop
from epigemm.mlir.nvidia.hopper.ring import Ring
from epigemm.mlir.nvidia.hopper.scheduler import Place, Scheduler, Tile
from epigemm.mlir.nvidia.hopper.staging import Staging
from epigemm.mlir.nvidia.hopper.tail import TailSums
from epigemm.mlir.nvidia.hopper.tensor_map import TensorMap
from epigemm.mlir.parts import groups
from epigemm.spec.limits import ceil_div
from epigemm.spec.signature import Extents
from epigemm.spec.tiling.hopper import (
    ATOM_ALIGNMENT,
    TENSOR_MAP_BYTES,
    WARP_ROWS,
    WGMMA_ROWS,
    HopperTiling,
)

# The registers of a producer's and of a consumer's threads. The producer gets more if they can be
# spared, and with groups it must.
_REGISTERS, _ROOMY_REGISTERS = (24, 240), (40, 232)
# The Ds are asked for this many steps before they are needed: any sooner, and L2 may drop them.
_D_LEAD_STEPS = 8


def plan(tiling: HopperTiling) -> Plan:
    attributes = {"nvvm.minctasm": "1 : i32"}  # without it ptxas ignores setmaxnreg
    if tiling.cluster_size > 1:
        attributes["nvvm.cluster_dim"] = f"array<i32: {tiling.cluster_size}, 1, 1>"
    gemm = Dispatch(
        "gemm",
        lambda frame: _ThreadBlock(frame, tiling).run(),
        lambda extents: [Scheduler(tiling, extents, on_host=True).blocks],
        tiling.threads,
        tiling.shared_bytes,
        attributes,
    )
    before = [_repack_dispatch(tiling)] if any(feed.repacked for feed in tiling.feeds) else []
    return Plan([*before, gemm], workspace.regions(tiling), clears_tail=not tiling.is_split)


def _repack_dispatch(tiling: HopperTiling) -> Dispatch:
    def body(frame: Frame) -> None:
        thread = frame.workgroup().to("i64") * repack.THREADS + frame.thread()
        for region, repacking in workspace.repackings(tiling, frame.extents).items():
            source = frame.bind(repacking.source)
            destination = frame.bind(repacking.destination, workspace.address(frame, region))
            repacking.copy(source, destination, thread)
            thread -= repacking.thread_count

    def grid(extents: Extents) -> Sequence[Index]:
        threads = sum(x.thread_count for x in workspace.repackings(tiling, extents).values())
        return [ceil_div(threads, repack.THREADS)]

    return Dispatch("repack", body, grid, repack.THREADS)


class _ThreadBlock:
    def __init__(self, frame: Frame, tiling: HopperTiling) -> None:
        self.frame, self.tiling, self.block = frame, tiling, frame.workgroup()
        self.scheduler = Scheduler(tiling, frame.extents)
        is_roomy = tiling.problem.groups or tiling.accumulators <= 128
        self.registers = _ROOMY_REGISTERS if is_roomy else _REGISTERS
        # It is taken from one lane, so that the assembler knows that the whole warp agrees.
        self.warp, self.lane = ptx.from_lane(frame.thread() // 32, 0), frame.thread() % 32

        shared = ir.Type.parse(f"memref<{tiling.shared_bytes}xi8, #gpu.address_space<workgroup>>")
        start = address_of(memref.alloc(shared, [], []), "i32")
        self.memory = (start + (ATOM_ALIGNMENT - 1)) & -ATOM_ALIGNMENT
        barriers = ptx.Barrier(self.memory + tiling.barriers_offset)
        self.ring = Ring(tiling, self.memory, barriers)
        self.turns = barriers[self.ring.barrier_count]  # for ping-pong, one for each consumer
        self.staging_barriers = self.turns[2]

        self.maps = self._tensor_maps()
        whole = [self.maps[feed.binding] for feed in tiling.feeds]
        spare = map(self._map_address, itertools.count(len(self.maps)))
        self.loader = Loader(tiling, self.ring, whole, spare, self.block % tiling.cluster_size)

    def _map_address(self, number: int) -> Value:
        offset = (self.block * self.tiling.tensor_maps + number) * TENSOR_MAP_BYTES
        address: Value = workspace.address(self.frame, workspace.TENSOR_MAPS) + offset
        return address

    def _tensor_maps(self) -> dict[int, TensorMap]:
        """The descriptors of the operands that TMA moves, by their bindings."""
        frame, tiling, maps = self.frame, self.tiling, {}
        matrices = {x.binding: x for x in tiling.orientation.operands(frame.matrices)}
        feeds = {feed.binding: feed for feed in tiling.feeds}
        repackings = workspace.repackings(tiling, frame.extents)
        regions = {x.source.binding: region for region, x in repackings.items()}
        for number, binding in enumerate(tiling.mapped):
            address = self._map_address(number)
            if region := regions.get(binding):
                matrix, base = repackings[region].destination, workspace.address(frame, region)
            else:
                matrix, base = matrices[binding], frame.address(matrices[binding])
            if binding in feeds:
                maps[binding] = operand_map(feeds[binding], matrix, base, address)
            else:
                box = (WARP_ROWS, tiling.chunk_columns)
                maps[binding] = TensorMap(matrix, base, box, address, used_once=True)
        return maps

    def run(self) -> None:
        first = self.set_up()
        role = Branch(self.warp < 4)
        with role.taken():
            self.produce(first)
        with role.otherwise():
            self.consume()

    def set_up(self) -> Place | None:
        """Small calls are mostly this, so its steps run side by side, on different warps.

        The producer's warp gets the place of the block's first tile, unless that needs groups.
        """
        tiling, warps = self.tiling, self.tiling.threads // 32
        self._initialise_barriers()
        if tiling.cluster_size > 1:
            ptx.arrive_in_cluster()
        first = None if tiling.problem.groups else self._look_ahead(self.warp >= warps - 2)
        sides = [(x, True) for x in list(self.maps.values())[len(tiling.feeds) :]]
        needed = [*self.loader.whole_maps(), *sides, *self.loader.edge_maps()]
        for number, (tensor_map, is_needed) in enumerate(x for x in needed if x[1] is not False):
            with when((self.warp == 1 + number % (warps - 3)) & is_needed):
                tensor_map.build(self.memory + number * TENSOR_MAP_BYTES, self.lane)
        ptx.sync_block()
        if tiling.cluster_size > 1:
            ptx.await_cluster()
        return first

    def _initialise_barriers(self) -> None:
        """The hardware takes them one at a time, so several warps share the work."""
        tiling = self.tiling
        with when(self.warp == 0), ptx.one_lane():
            self.ring.initialise_full()
            ptx.publish_barriers()
        with when(self.warp == tiling.threads // 32 - 3), ptx.one_lane():
            self.ring.initialise_empty()
            for consumer in range(2 * tiling.is_pingpong):
                self.turns[consumer].initialise(4)
            ptx.publish_barriers()

    def _look_ahead(self, warms_l2: Value) -> Place:
        scheduler, place = self.scheduler, [constant(0)] * len(Place._fields)
        with when((self.warp == 0) | warms_l2, carry=place):
            place[:] = scheduler.place(self.block // self.tiling.cluster_size)
        tile = scheduler.tile(self.block, Place(*place), constant(0))
        # Where both factors are shared, prefetching costs more than it saves: it puts the blocks
        # out of step, and L2 seems to merge only those requests for a line that come together.
        if (streams := tile.uses_once[0] | tile.uses_once[1]) is not False:
            with when(warms_l2 & streams):
                self.loader.warm_l2(tile, self.frame.extents.k, self.frame.thread() % 64, 64)
        return Place(*place)

    def produce(self, first: Place | None) -> None:
        if self.tiling.consumer_warpgroups > 1:
            ptx.resize_registers("dec", self.registers[0])
        with when(self.warp == 0), ptx.one_lane():
            for tile in self.scheduler.tiles(self.frame, ready=first):
                self.loader.load(tile)
        if self.tiling.problem.groups and not self.tiling.is_split:
            with when(self.warp > 0):  # these three have nothing else to do
                blocks, thread = self.scheduler.blocks, self.frame.thread() - 32
                groups.clear_tail(self.frame, self.block, blocks, thread, 96)
        self.leave()

    def consume(self) -> None:
        tiling = self.tiling
        if tiling.consumer_warpgroups > 1:
            ptx.resize_registers("inc", self.registers[1])
        warpgroup = self.warp // 4 - 1
        first_row = warpgroup % tiling.warpgroups_per_tile * (tiling.row_blocks * WGMMA_ROWS)
        warp_row = first_row + self.warp % 4 * WARP_ROWS
        main_loop = MainLoop(tiling, self.ring, first_row, self.lane)
        warp = WarpEpilogue(self.frame, tiling, warp_row, self.lane)
        slots = self.memory + tiling.ring_bytes
        staging = Staging(
            tiling, warp.operands, self.maps, slots, self.staging_barriers, self.warp - 4, self.lane
        )
        own_warp = (self.warp - 4) % (4 * tiling.warpgroups_per_tile)
        tail = TailSums(self.frame, tiling, own_warp, warp_row, self.lane)
        first, step = (warpgroup, 2) if tiling.is_pingpong else (0, 1)
        for tile in self.scheduler.tiles(self.frame, first, step):
            epilogue = TileEpilogue(warp, staging, tile)
            acc = self._multiply(main_loop, epilogue, tile, warpgroup)
            if tiling.splits_tail:
                tail.combine(tile, acc)
            with when(tile.is_owner):
                epilogue.store(acc, tile.number // step)
        staging.drain()
        self.leave()

    def _multiply(
        self, main_loop: MainLoop, epilogue: TileEpilogue, tile: Tile, warpgroup: Value
    ) -> list[Value]:
        request_step = tile.k_steps - _D_LEAD_STEPS
        is_short, is_long = request_step <= 0, request_step > 0
        if isinstance(tile.is_owner, Value):  # a helper reads no Ds
            is_short, is_long = tile.is_owner & is_short, tile.is_owner & is_long
        reads_ds = any(d in self.maps for d in self.tiling.staged_ds)

        def request_ds(k_step: Value) -> None:
            if reads_ds and is_long is not False:
                with when((k_step == request_step) & is_long):
                    epilogue.request_ds(prefetch_rest=False)

        def pass_turn() -> None:
            if self.tiling.is_pingpong:
                with ptx.one_lane():
                    self.turns[1 - warpgroup].arrive()

        if reads_ds and is_short is not False:
            with when(is_short):
                epilogue.request_ds(prefetch_rest=True)
        if self.tiling.is_pingpong:
            self.turns[warpgroup].wait((tile.number - 1) >> 1)
        return main_loop.multiply(tile, request_ds, pass_turn)

    def leave(self) -> None:
        """A block's barriers must stay while its neighbour may still arrive at them."""
        if self.tiling.cluster_size > 1:
            ptx.sync_warp()
            ptx.arrive_in_cluster()
            ptx.await_cluster()
