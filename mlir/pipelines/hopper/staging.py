"""A consumer warp's own slots of shared memory, through which TMA moves Ds in and outputs out.

A slot holds one chunk: the warp's 16 rows by 32 or 64 columns. No warp waits for another.
"""

from collections.abc import Callable, Mapping
from typing import Any

from epigemm.mlir.conversions import storage_type
from epigemm.mlir.memory import Pointer
from epigemm.mlir.pipelines.hopper import ptx
from epigemm.mlir.pipelines.hopper.tensor_map import Position, TensorMap
from epigemm.mlir.values import Index, Value, pack
from epigemm.spec.dtypes import DType
from epigemm.spec.hopper_tiling import ATOM_ALIGNMENT, HopperTiling
from epigemm.spec.limits import round_up

_SHARED = 3  # LLVM's address space
PREFETCH_REST = True

# A piece is 16 rows by 16 columns. Each thread holds four pairs of it, in wgmma's order.
PIECE_COLUMNS = 16
PAIR_OFFSETS = ((0, 0), (8, 0), (0, 8), (8, 8))

ChunkPosition = Callable[[int], Position]


class Staging:
    def __init__(
        self,
        tiling: HopperTiling,
        maps: Mapping[int, TensorMap],
        memory: Value,
        barriers: ptx.Barrier,
        warp: Value,
        lane: Value,
    ) -> None:
        self.tiling, self._maps, self._lane = tiling, maps, lane
        self._d_slots, self._output_slots = tiling.slots
        self._loaded = barriers[warp * self._d_slots]
        self._boxes: dict[int, list[int]] = {}  # each operand's offset in each of its slots
        end = 0
        for staged, slots in zip(
            (tiling.staged_ds, tiling.staged_outputs), tiling.slots, strict=True
        ):
            for index, dtype in staged.items():
                size = round_up(tiling.box_bytes(dtype), ATOM_ALIGNMENT)
                self._boxes[index] = [end + slot * size for slot in range(slots)]
                end += slots * size
        self._memory = memory + warp * end

    def __contains__(self, operand: int) -> bool:
        return operand in self._boxes

    def _box(self, operand: int, chunk: int) -> Value:
        slots = self._boxes[operand]
        return self._memory + slots[chunk % len(slots)]

    def request_first(self, position: ChunkPosition) -> None:
        """Fills the slots, and brings the rest of the tile's Ds as far as L2."""
        if not self.tiling.staged_ds:
            return
        with ptx.one_lane():
            for chunk in range(self._d_slots):
                self._request(chunk, position)
            for chunk in range(self._d_slots, self.tiling.chunks * PREFETCH_REST):
                for index in self.tiling.staged_ds:
                    self._maps[index].prefetch(position(chunk))

    def _request(self, chunk: int, position: ChunkPosition) -> None:
        loaded = self._loaded[chunk % self._d_slots]
        loaded.expect(sum(map(self.tiling.box_bytes, self.tiling.staged_ds.values())))
        for index in self.tiling.staged_ds:
            self._maps[index].load(self._box(index, chunk), position(chunk), loaded)

    def begin(self, chunk: int, tiles_done: Index) -> None:
        """Waits until the chunk's Ds have come, and its outputs' slot is free."""
        if self.tiling.staged_outputs:
            with ptx.one_lane():
                ptx.await_stores(self._output_slots - 1 if chunk else 0)
            ptx.sync_warp()
        if self.tiling.staged_ds:
            rounds = tiles_done * (self.tiling.chunks // self._d_slots) + chunk // self._d_slots
            self._loaded[chunk % self._d_slots].wait(rounds)

    def end(self, chunk: int, position: ChunkPosition) -> None:
        """Sends the chunk's outputs, and reuses its slot for a later chunk's Ds."""
        if not self._boxes:
            return
        ptx.publish_to_tma()
        ptx.sync_warp()
        with ptx.one_lane():
            if self.tiling.staged_ds and chunk + self._d_slots < self.tiling.chunks:
                self._request(chunk + self._d_slots, position)
            for index in self.tiling.staged_outputs:
                self._maps[index].store(self._box(index, chunk), position(chunk))
            ptx.commit_stores()

    def drain(self) -> None:
        """Shared memory must outlive the stores that read it."""
        with ptx.one_lane():
            ptx.await_stores(0)

    def read(self, operand: int, chunk: int, column: int) -> Value:
        """This thread's eight elements of the piece that starts at `column` of the chunk."""
        dtype = self.tiling.staged_ds[operand]
        if dtype.size == 2:
            return pack(ptx.load_matrices(self._matrix_row(operand, chunk, column))).bitcast(
                dtype.mlir
            )
        pairs = [
            x.load(2, align=2 * dtype.size) for x in self._pairs(operand, dtype, chunk, column)
        ]
        return pack([element for pair in pairs for element in pair.elements()])

    def write(self, operand: int, chunk: int, column: int, piece: Value) -> None:
        dtype = self.tiling.staged_outputs[operand]
        if dtype.size == 2:
            ptx.store_matrices(
                self._matrix_row(operand, chunk, column), piece.bitcast("i32").elements()
            )
            return
        for number, pointer in enumerate(self._pairs(operand, dtype, chunk, column)):
            pointer.store(pack([piece[2 * number], piece[2 * number + 1]]), align=2 * dtype.size)

    def _matrix_row(self, operand: int, chunk: int, column: int) -> Value:
        return self._address(operand, chunk, 2, self._lane % 16, self._lane // 16 * 8 + column)

    def _pairs(self, operand: int, dtype: DType, chunk: int, first: int) -> list[Pointer]:
        row, column = self._lane // 4, self._lane % 4 * 2 + first
        places = [
            self._address(operand, chunk, dtype.size, row + r, column + c) for r, c in PAIR_OFFSETS
        ]
        return [Pointer.at(place, storage_type(dtype), _SHARED) for place in places]

    def _address(self, operand: int, chunk: int, size: int, row: Value, column: Any) -> Value:
        """TMA's swizzle: an offset's 16-byte unit is XORed with the bits above its 128 bytes."""
        line_bytes = self.tiling.chunk_columns * size
        offset = row * line_bytes + column * size
        return self._box(operand, chunk) + (offset ^ ((offset >> 3) & (line_bytes - 16)))  # type: ignore[no-any-return]
