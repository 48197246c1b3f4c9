"""The roles of a thread block's warpgroups, and the kernels that run around it.

One warpgroup produces; one or two consume. In `wgmma` the consumers share each tile. In
`wgmma_pingpong` each has its own tiles, and one's epilogue runs under the other's main loop.
"""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import memref

from epigemm.mlir.dsl.control import Branch, when
from epigemm.mlir.dsl.memory import BoundMatrix, address_of
from epigemm.mlir.dsl.values import Index, Value, ceil_div
from epigemm.mlir.module.plan import Dispatch, Frame, Plan
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.hopper import repack
from epigemm.mlir.nvidia.hopper.epilogue import TileEpilogue
from epigemm.mlir.nvidia.hopper.loader import Loader, operand_map
from epigemm.mlir.nvidia.hopper.main_loop import MainLoop
from epigemm.mlir.nvidia.hopper.reduction import WarpReduction, reduced_blocks
from epigemm.mlir.nvidia.hopper.ring import Ring
from epigemm.mlir.nvidia.hopper.scheduler import Scheduler, Tile
from epigemm.mlir.nvidia.hopper.staging import Staging
from epigemm.mlir.nvidia.hopper.tensor_map import TensorMap
from epigemm.mlir.parts import groups
from epigemm.mlir.parts import split_k as finish
from epigemm.spec.config import Config
from epigemm.spec.problem import Problem
from epigemm.spec.targets.nvidia import NvidiaGpu
from epigemm.spec.tiling.hopper import (
    ATOM_ALIGNMENT,
    TENSOR_MAP_BYTES,
    WARP_ROWS,
    WGMMA_ROWS,
    HopperTiling,
    oriented,
)
from epigemm.spec.workspace import Workspace

# Of a producer's and a consumer's threads. Walking through groups takes the producer more.
_REGISTERS, _REGISTERS_WITH_GROUPS = (24, 240), (40, 232)
# The Ds are asked for this many steps before they are needed: any sooner, and L2 may drop them.
_D_LEAD_STEPS = 8


def plan(problem: Problem, config: Config, target: NvidiaGpu) -> Plan:
    tiling = HopperTiling(problem, config, target)
    attributes = {"nvvm.minctasm": "1 : i32"}  # without it ptxas ignores setmaxnreg
    if tiling.cluster_size > 1:
        attributes["nvvm.cluster_dim"] = f"array<i32: {tiling.cluster_size}, 1, 1>"
    dispatches = [
        Dispatch(
            "gemm",
            lambda frame: _ThreadBlock(frame, tiling).run(),
            lambda m: [Scheduler(tiling, m).blocks],
            tiling.threads,
            tiling.shared_bytes,
            attributes,
        )
    ]
    if any(feed.repacked for feed in tiling.feeds):
        dispatches.insert(0, _repack_dispatch(tiling))
    if tiling.slices.count > 1:
        dispatches.append(finish.dispatch(problem, target, tiling.slices.count))
    none, one = (_Scratch(tiling, m).end for m in (0, 1))
    assert isinstance(none, int) and isinstance(one, int)
    workspace = Workspace(none + TENSOR_MAP_BYTES, one - none)
    blocks = {i: x[::-1] if tiling.is_transposed else x for i, x in reduced_blocks(tiling).items()}
    return Plan(dispatches, workspace, blocks, clears_tail=tiling.slices.count == 1)


class _Scratch:
    """The workspace: split-K's partial sums; then, aligned, tensor maps and repacked operands."""

    def __init__(self, tiling: HopperTiling, m: Index) -> None:
        slices = tiling.slices.count
        self._start = m * (finish.workspace(tiling.problem, slices).per_row if slices > 1 else 0)
        size: Index = tiling.target.compute_units * len(tiling.mapped) * TENSOR_MAP_BYTES
        self.repackings: dict[int, tuple[repack.Repacking, Index]] = {}
        for index, feed in enumerate(tiling.feeds):
            if feed.repacked:
                source = oriented(tiling.problem, tiling.problem.matrices(m))[index]
                repacking = repack.Repacking(source, feed.dtype)
                self.repackings[index] = repacking, size
                size += repacking.byte_count
        self.end = self._start + size

    def address(self, frame: Frame, offset: Index) -> Value:
        unaligned = frame.workspace() + self._start
        return ((unaligned + (TENSOR_MAP_BYTES - 1)) & -TENSOR_MAP_BYTES) + offset


def _binding(tiling: HopperTiling, operand: int) -> int:
    return 1 - operand if tiling.is_transposed and operand < 2 else operand


def _repack_dispatch(tiling: HopperTiling) -> Dispatch:
    def body(frame: Frame) -> None:
        scratch = _Scratch(tiling, frame.m)
        thread = frame.workgroup().to("i64") * repack.THREADS + frame.thread()
        for index, (repacking, offset) in scratch.repackings.items():
            source = frame.bind(repacking.source, frame.address(_binding(tiling, index)))
            destination = frame.bind(repacking.destination, scratch.address(frame, offset))
            repacking.copy(source, destination, thread)
            thread -= repacking.thread_count

    def grid(m: Index) -> Sequence[Index]:
        threads = sum(x.thread_count for x, _ in _Scratch(tiling, m).repackings.values())
        return [ceil_div(threads, repack.THREADS)]

    return Dispatch("repack", body, grid, repack.THREADS)


class _ThreadBlock:
    def __init__(self, frame: Frame, tiling: HopperTiling) -> None:
        self.frame, self.tiling, self.block = frame, tiling, frame.workgroup()
        self.scheduler = Scheduler(tiling, frame.m)
        self.matrices = oriented(tiling.problem, frame.matrices)
        self.registers = _REGISTERS_WITH_GROUPS if tiling.problem.groups else _REGISTERS
        # Taken from one lane, so that the assembler knows that the whole warp agrees.
        self.warp, self.lane = ptx.from_lane(frame.thread() // 32, 0), frame.thread() % 32

        shared = ir.Type.parse(f"memref<{tiling.shared_bytes}xi8, #gpu.address_space<workgroup>>")
        start = address_of(memref.alloc(shared, [], []), "i32")
        self.memory = (start + (ATOM_ALIGNMENT - 1)) & -ATOM_ALIGNMENT
        barriers = ptx.Barrier(self.memory + tiling.barriers_offset)
        self.ring = Ring(tiling, self.memory, barriers)
        self.turns = barriers[self.ring.barrier_count]
        self.staging_barriers = self.turns[2]

        self.maps = self._tensor_maps()
        rank = self.block % tiling.cluster_size
        self.loader = Loader(tiling, self.ring, [self.maps[0], self.maps[1]], rank)

    def _tensor_maps(self) -> dict[int, TensorMap]:
        frame, tiling, maps = self.frame, self.tiling, {}
        scratch = _Scratch(tiling, frame.m)
        for number, index in enumerate(tiling.mapped):
            own = self.block * len(tiling.mapped) + number
            address = scratch.address(frame, own * TENSOR_MAP_BYTES)
            matrix, base = self.matrices[index], frame.address(_binding(tiling, index))
            if index in scratch.repackings:
                repacking, offset = scratch.repackings[index]
                matrix, base = repacking.destination, scratch.address(frame, offset)
            if index < 2:
                maps[index] = operand_map(tiling.feeds[index], matrix, base, address)
            else:
                box = (WARP_ROWS, tiling.chunk_columns)
                maps[index] = TensorMap(matrix, base, box, address, used_once=True)
        return maps

    def run(self) -> None:
        self.set_up()
        role = Branch(self.warp < 4)
        with role.taken():
            self.produce()
        with role.otherwise():
            self.consume()

    def set_up(self) -> None:
        tiling, warps = self.tiling, self.tiling.threads // 32
        with when(self.warp == warps - 1):
            self.ring.initialise(self.lane)
            with when(self.lane < 2):
                self.turns[self.lane].initialise(4)
            with when(self.lane < tiling.consumer_warps * tiling.slots[0]):
                self.staging_barriers[self.lane].initialise(1)
            ptx.publish_barriers()
        if tiling.cluster_size > 1:
            ptx.arrive_in_cluster()
        if not tiling.problem.groups:
            with when(self.warp >= warps - 2):
                first_tile = self.scheduler.tile(self.block, 0)
                self.loader.warm_l2(first_tile, self.frame.thread() % 64, 64)
        for number, tensor_map in enumerate(self.maps.values()):
            with when(self.warp == number % (warps - 2)):
                tensor_map.build(self.memory + number * TENSOR_MAP_BYTES, self.lane)
        ptx.publish_to_tma()
        ptx.sync_block()
        if tiling.cluster_size > 1:
            ptx.await_cluster()

    def produce(self) -> None:
        if self.tiling.consumer_groups > 1:
            ptx.resize_registers("dec", self.registers[0])
        with when(self.warp == 0), ptx.one_lane():
            for tile in self.scheduler.tiles(self.frame):
                self.loader.load(tile)
        if self.tiling.problem.groups and self.tiling.slices.count == 1:
            with when(self.warp > 0):  # these three have nothing else to do
                blocks, thread = self.scheduler.blocks, self.frame.thread() - 32
                groups.clear_tail(self.frame, self.block, blocks, thread, 96)
        self.leave()

    def consume(self) -> None:
        tiling = self.tiling
        if tiling.consumer_groups > 1:
            ptx.resize_registers("inc", self.registers[1])
        group = self.warp // 4 - 1
        group_row = group % tiling.groups_per_tile * (tiling.row_blocks * WGMMA_ROWS)
        warp_row = group_row + self.warp % 4 * WARP_ROWS
        main_loop = MainLoop(tiling, self.ring, group_row, self.lane)
        ds, outputs = self._sides()
        slots = self.memory + tiling.ring_bytes
        staging = Staging(
            tiling, ds | outputs, self.maps, slots, self.staging_barriers, self.warp - 4, self.lane
        )
        reductions = {
            index: WarpReduction(tiling, index, outputs[index], self.frame.m, self.lane)
            for index in reduced_blocks(tiling)
        }
        first, step = (group, 2) if tiling.takes_turns else (0, 1)
        for tile in self.scheduler.tiles(self.frame, first, step):
            epilogue = TileEpilogue(tiling, ds, outputs, staging, tile, warp_row, self.lane)
            acc = self._multiply(main_loop, epilogue, tile, group)
            epilogue.store(acc, tile.number // step, reductions)
        staging.drain()
        self.leave()

    def _multiply(
        self, main_loop: MainLoop, epilogue: TileEpilogue, tile: Tile, group: Value
    ) -> list[Value]:
        request_step = self.tiling.k_steps - _D_LEAD_STEPS

        def request_ds(k_step: Value) -> None:
            if request_step > 0:
                with when(k_step == request_step):
                    epilogue.request_ds(prefetch_rest=False)

        def pass_turn() -> None:
            if self.tiling.takes_turns:
                with ptx.one_lane():
                    self.turns[1 - group].arrive()

        if request_step <= 0:
            epilogue.request_ds(prefetch_rest=True)
        if self.tiling.takes_turns:
            self.turns[group].wait((tile.number - 1) >> 1)
        return main_loop.multiply(tile, request_ds, pass_turn)

    def _sides(self) -> tuple[dict[int, BoundMatrix], dict[int, BoundMatrix]]:
        """The Ds and the outputs, by their index. With split-K there is only the partial sums."""
        frame, tiling = self.frame, self.tiling
        if tiling.slices.count > 1:
            partials = finish.bound_partials(frame, tiling.slices.count)
            partials = partials.transposed() if tiling.is_transposed else partials
            return {}, {frame.workspace_index: partials}
        sides = [(i, frame.bind(x, frame.address(i))) for i, x in enumerate(self.matrices)][2:]
        return dict(sides[: len(tiling.problem.ds)]), dict(sides[-len(tiling.problem.outputs) :])

    def leave(self) -> None:
        """A block's barriers must stay while its neighbour may still arrive at them."""
        if self.tiling.cluster_size > 1:
            ptx.sync_warp()
            ptx.arrive_in_cluster()
            ptx.await_cluster()
