"""A consumer warpgroup: for each of its tiles it runs the main loop and then the epilogue."""

from epigemm.mlir.dsl.control import when
from epigemm.mlir.dsl.values import Value
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.hopper.block import ThreadBlock
from epigemm.mlir.nvidia.hopper.epilogue import TileEpilogue, WarpEpilogue
from epigemm.mlir.nvidia.hopper.head_start import HeadStart
from epigemm.mlir.nvidia.hopper.main_loop import MainLoop
from epigemm.mlir.nvidia.hopper.promotion import PromotingLoop
from epigemm.mlir.nvidia.hopper.scheduler import Scheduler, Tile
from epigemm.mlir.nvidia.hopper.staging import Staging
from epigemm.mlir.nvidia.hopper.tail import TailSums
from epigemm.mlir.nvidia.hopper.widening import WideningLoop
from epigemm.spec.tiling.hopper_feeds import WGMMA_ROWS
from epigemm.spec.tiling.nvidia import WARP_ROWS

# The Ds are asked for this many steps before they are needed: any sooner, and L2 may drop them.
_D_LEAD_STEPS = 8


class Consumer:
    def __init__(self, block: ThreadBlock) -> None:
        self._block, self._tiling = block, block.tiling
        self._warp, self._warpgroup = block.warp - 4, block.warp // 4 - 1
        self._scheduler = Scheduler(block.tiling, block.frame.extents)
        self._first = self._scheduler.first_place(block.frame)
        self._head = HeadStart.of(block, self._scheduler, self._first) if self._first else None

    def run(self) -> None:
        block, tiling, frame, lane = self._block, self._tiling, self._block.frame, self._block.lane
        if self._head:
            self._head.load(frame.thread() - 128, self._initialise_barriers)
        else:
            self._initialise_barriers()
        block.resize_registers(is_producer=False)

        first_row = (
            self._warpgroup % tiling.warpgroups_per_tile * (tiling.output_blocks * WGMMA_ROWS)
        )
        warp_row = first_row + self._warp % 4 * WARP_ROWS
        kind = WideningLoop if tiling.widens else PromotingLoop if tiling.promotes else MainLoop
        main_loop = kind(block, self._head, first_row)
        warp = WarpEpilogue(frame, tiling, warp_row, lane)
        staging = Staging(block, warp.operands, self._warp)
        own_warp = self._warp % (4 * tiling.warpgroups_per_tile)
        tail = TailSums(frame, tiling, own_warp, warp_row, lane)
        first, step = (self._warpgroup, 2) if tiling.is_pingpong else (0, 1)
        for tile in self._scheduler.tiles(frame, first, step, self._first):
            epilogue = TileEpilogue(warp, staging, tile)
            acc = self._multiply(main_loop, epilogue, tile)
            if tiling.splits_tail:
                tail.combine(tile, acc)
            with when(tile.is_owner):
                epilogue.store(acc, tile.number // step)
        staging.drain()

    def _initialise_barriers(self) -> None:
        """The hardware takes them one at a time, so three warps share the work."""
        block = self._block
        with when(self._warp == 0), ptx.one_lane():
            block.ring.initialise_full(self._head.steps if self._head else 0)
        with when(self._warp == 1), ptx.one_lane():
            block.ring.initialise_empty()
        with when(self._warp == 2), ptx.one_lane():
            for consumer in range(2 * self._tiling.is_pingpong):
                block.turns[consumer].initialise(4)
            block.sides_mapped.initialise(3)
            if self._head:
                self._head.initialise()
        ptx.publish_barriers()
        block.ready_to_load.arrive()
        ptx.NamedBarrier(2, 32 * self._tiling.consumer_warps).sync()

    def _multiply(self, main_loop: MainLoop, epilogue: TileEpilogue, tile: Tile) -> list[Value]:
        tiling, turns = self._tiling, self._block.turns
        request_step = tile.k_steps - _D_LEAD_STEPS
        is_short, is_long = request_step <= 0, request_step > 0
        if isinstance(tile.is_owner, Value):  # a helper reads no Ds
            is_short, is_long = tile.is_owner & is_short, tile.is_owner & is_long
        reads_ds = any(d in tiling.mapped for d in tiling.staged_ds)

        def request_ds(k_step: Value) -> None:
            if reads_ds and is_long is not False:
                with when((k_step == request_step) & is_long):
                    epilogue.request_ds(prefetch_rest=not tiling.is_pingpong)

        def pass_turn() -> None:
            if tiling.is_pingpong:
                with ptx.one_lane():
                    turns[1 - self._warpgroup].arrive()

        if reads_ds and is_short is not False:
            with when(is_short):
                epilogue.request_ds(prefetch_rest=True)
        if tiling.is_pingpong:
            turns[self._warpgroup].wait((tile.number - 1) >> 1)
        return main_loop.multiply(tile, request_ds, pass_turn)
