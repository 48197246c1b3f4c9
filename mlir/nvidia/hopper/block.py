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
from epigemm.spec.tiling.hopper import TENSOR_MAP_BYTES, HopperTiling
from epigemm.spec.tiling.hopper_feeds import ATOM_ALIGNMENT
from epigemm.spec.tiling.nvidia import WARP_ROWS

_SHARED_REGISTERS = 504  # of a thread of the producer and of each of two consumers, together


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

        self.matrices = matrices = tiling.operands(frame.matrices)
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
        base, stored = frame.address(matrix), frame.bind(matrix).matrix  # 4-bit codes as bytes
        box = feed.box[0], stored.dtype.count_in(feed.box[1])
        address = self.map_address(len(self.side_maps) + number)
        return TensorMap(stored if feed.k_major else stored.transposed(), base, box, address)

    @property
    def producer_registers(self) -> int:
        """The producer gets what can be spared, since groups and its assistants need room."""
        tiling = self.tiling
        if tiling.has_assistants:
            return 120 if tiling.accumulators <= 64 else 56 if tiling.accumulators <= 160 else 40
        return 40 if tiling.problem.groups or tiling.accumulators <= 128 else 24

    def resize_registers(self, is_producer: bool) -> None:
        fewer = self.producer_registers
        if self.tiling.consumer_warpgroups == 2:
            more = (_SHARED_REGISTERS - fewer) // 2
            ptx.resize_registers(*(("dec", fewer) if is_producer else ("inc", more)))
