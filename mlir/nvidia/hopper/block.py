"""What the warps of a thread block share: its memory, its barriers and its tensor maps."""

from iree.compiler import ir
from iree.compiler.dialects import memref

from epigemm.mlir.dsl.memory import address_of
from epigemm.mlir.dsl.values import Value
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.hopper import workspace
from epigemm.mlir.nvidia.hopper.ring import Ring
from epigemm.mlir.nvidia.hopper.tensor_map import TensorMap
from epigemm.mlir.nvidia.repack import Repacking
from epigemm.spec.signature import Matrix
from epigemm.spec.tiling.hopper import ATOM_ALIGNMENT, TENSOR_MAP_BYTES, HopperTiling
from epigemm.spec.tiling.nvidia import WARP_ROWS

# The registers of a producer's and of a consumer's threads. The producer gets more if they can be
# spared, and with groups it must.
_REGISTERS, _ROOMY_REGISTERS = (24, 240), (40, 232)


class ThreadBlock:
    def __init__(self, frame: Frame, tiling: HopperTiling) -> None:
        self.frame, self.tiling, self.number = frame, tiling, frame.workgroup()
        # It is taken from one lane, so that the assembler knows that the whole warp agrees.
        self.warp, self.lane = ptx.from_lane(frame.thread() // 32, 0), frame.thread() % 32

        shared = ir.Type.parse(f"memref<{tiling.shared_bytes}xi8, #gpu.address_space<workgroup>>")
        start = address_of(memref.alloc(shared, [], []), "i32")
        self.memory = (start + (ATOM_ALIGNMENT - 1)) & -ATOM_ALIGNMENT
        barriers = ptx.Barrier(self.memory + tiling.barriers_offset)
        self.ring = Ring(tiling, self.memory, barriers)
        self.turns = barriers[self.ring.barrier_count]  # for ping-pong, one for each consumer
        self.sides_mapped = self.turns[2]  # it completes when the Ds and outputs have their maps
        self.head_barriers = self.sides_mapped[1]
        self.staging_barriers = self.head_barriers[tiling.head_steps]
        # The producer starts loading once the barriers are initialised, and A and B have maps.
        self.ready_to_load = ptx.NamedBarrier(1, tiling.threads)

        matrices = tiling.operands(frame.matrices)
        self.side_maps = {x: self._side_map(matrices[x], i) for i, x in enumerate(tiling.mapped)}
        self.feed_maps = [self._feed_map(matrices, i) for i in range(len(tiling.feeds))]

    def map_address(self, number: int) -> Value:
        """The Ds' and outputs' descriptors come first, then the feeds', then their edges'."""
        offset = (self.number * self.tiling.tensor_maps + number) * TENSOR_MAP_BYTES
        address: Value = workspace.address(self.frame, workspace.TENSOR_MAPS) + offset
        return address

    def _side_map(self, matrix: Matrix, number: int) -> TensorMap:
        box, base = (WARP_ROWS, self.tiling.chunk_columns), self.frame.address(matrix)
        if matrix.layout == "C":
            matrix, box = matrix.transposed(), box[::-1]
        return TensorMap(matrix, base, box, self.map_address(number), used_once=True)

    def _feed_map(self, matrices: dict[int, Matrix], number: int) -> TensorMap:
        frame, feed = self.frame, self.tiling.feeds[number]
        matrix = matrices[feed.binding]
        matrix = Repacking(matrix, feed.dtype).destination if feed.repacked else matrix
        base = frame.address(matrix)
        address = self.map_address(len(self.side_maps) + number)
        return TensorMap(matrix if feed.k_major else matrix.transposed(), base, feed.box, address)

    def resize_registers(self, is_producer: bool) -> None:
        tiling = self.tiling
        is_roomy = tiling.problem.groups or tiling.accumulators <= 128
        fewer, more = _ROOMY_REGISTERS if is_roomy else _REGISTERS
        if tiling.consumer_warpgroups > 1:
            ptx.resize_registers(*(("dec", fewer) if is_producer else ("inc", more)))
