"""A consumer warp's own slots of shared memory, through which Ds come in and outputs go out.

A slot holds one chunk: the warp's 16 rows by 32 or 64 columns. TMA moves the operands whose rows
are aligned, and the warp itself moves the others. No warp waits for another.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping

from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.memory import BoundMatrix, Pointer, Position
from epigemm.mlir.dsl.values import Index, Value, as_value, pack
from epigemm.mlir.numerics.conversions import storage_type
from epigemm.mlir.nvidia import fragments, ptx
from epigemm.mlir.nvidia.hopper.tensor_map import TensorMap
from epigemm.spec.limits import round_up
from epigemm.spec.tiling.hopper import ATOM_ALIGNMENT, WARP_ROWS, HopperTiling

_SHARED = 3  # LLVM's address space
_ACCESSES_IN_FLIGHT = 16

ChunkPosition = Callable[[int], Position]


class Staging:
    """Each `operand` here is the binding of a D or an output."""

    def __init__(
        self,
        tiling: HopperTiling,
        operands: Mapping[int, BoundMatrix],
        maps: Mapping[int, TensorMap],
        memory: Value,
        barriers: ptx.Barrier,
        warp: Value,
        lane: Value,
    ) -> None:
        self.tiling, self._operands, self._maps, self._lane = tiling, operands, maps, lane
        self._d_slots, self._output_slots = tiling.slots
        self._tma_ds = [operand for operand in tiling.staged_ds if operand in maps]
        self._tma_outputs = [operand for operand in tiling.staged_outputs if operand in maps]
        self._loaded = barriers[warp * self._d_slots]
        self._boxes: dict[int, list[int]] = {}  # each operand's offset in each of its slots
        end = 0
        for staged, slots in zip(
            (tiling.staged_ds, tiling.staged_outputs), tiling.slots, strict=True
        ):
            for operand, dtype in staged.items():
                size = round_up(tiling.box_bytes(dtype), ATOM_ALIGNMENT)
                self._boxes[operand] = [end + slot * size for slot in range(slots)]
                end += slots * size
        self._memory = memory + warp * end
        if self._tma_ds:  # no other warp uses these barriers
            with ptx.one_lane():
                for slot in range(self._d_slots):
                    self._loaded[slot].initialise(1)
                ptx.publish_barriers()
                ptx.publish_to_tma()
            ptx.sync_warp()

    def __contains__(self, operand: int) -> bool:
        return operand in self._boxes

    def _box(self, operand: int, chunk: int) -> Value:
        slots = self._boxes[operand]
        return self._memory + slots[chunk % len(slots)]

    # Between global memory and the slots

    def request_by_tma(self, position: ChunkPosition, prefetch_rest: bool) -> None:
        """Fills the slots, and may bring the rest of the tile's Ds as far as L2."""
        if not self._tma_ds:
            return
        with ptx.one_lane():
            for chunk in range(self._d_slots):
                self._request(chunk, position(chunk))
            for chunk in range(self._d_slots, self.tiling.chunks * prefetch_rest):
                for operand in self._tma_ds:
                    self._maps[operand].prefetch(position(chunk))

    def fetch_by_warp(self, position: ChunkPosition) -> None:
        """Fills the slots of the Ds that TMA cannot load."""
        for chunk in range(self._d_slots):
            self._fetch(chunk, position(chunk))

    def begin(self, chunk: int, tiles_done: Index) -> None:
        """Waits until the chunk's Ds have come, and its outputs' slot is free."""
        if self._tma_outputs:
            with ptx.one_lane():
                ptx.await_stores(self._output_slots - 1 if chunk else 0)
        ptx.sync_warp()
        if self._tma_ds:
            rounds = tiles_done * (self.tiling.chunks // self._d_slots) + chunk // self._d_slots
            self._loaded[chunk % self._d_slots].wait(rounds)

    def end(self, chunk: int, position: ChunkPosition, bottom: Value | None) -> None:
        """Sends the chunk's outputs, and reuses its slot for a later chunk's Ds.

        Rows from `bottom` on are another group's. TMA would not stop there, so the warp sends a
        chunk that straddles it.
        """
        later, corner = chunk + self._d_slots, position(chunk)
        is_whole = True if bottom is None else corner[1] + WARP_ROWS <= bottom
        if self._tma_outputs:
            ptx.publish_to_tma()
        ptx.sync_warp()
        with ptx.one_lane():
            if self._tma_ds and later < self.tiling.chunks:
                self._request(later, position(later))
            with when(is_whole):
                for operand in self._tma_outputs:
                    self._maps[operand].store(self._box(operand, chunk), corner)
            if self._tma_outputs:
                ptx.commit_stores()
        self._send(self.tiling.staged_outputs.keys() - self._maps, chunk, corner, bottom)
        if bottom is not None:
            with when((corner[1] < bottom) & (corner[1] + WARP_ROWS > bottom)):
                self._send(self._tma_outputs, chunk, corner, bottom)
        if later < self.tiling.chunks:
            self._fetch(later, position(later))

    def drain(self) -> None:
        """Shared memory must outlive the stores that read it."""
        if self._tma_outputs:
            with ptx.one_lane():
                ptx.await_stores(0)

    def _request(self, chunk: int, at: Position) -> None:
        loaded = self._loaded[chunk % self._d_slots]
        loaded.expect(sum(self.tiling.box_bytes(self.tiling.staged_ds[i]) for i in self._tma_ds))
        for operand in self._tma_ds:
            self._maps[operand].load(self._box(operand, chunk), at, loaded)

    def _fetch(self, chunk: int, corner: Position) -> None:
        batch, top, left = corner
        for operand in self.tiling.staged_ds.keys() - self._maps:
            d = self._operands[operand]
            for places in self._sweep(operand):
                values = [fragments.clamped_load(d, (batch, top + r, left + c)) for r, c in places]
                for place, value in zip(places, values, strict=True):
                    self._pointer(operand, chunk, *place).store(value)

    def _send(
        self, outputs: Iterable[int], chunk: int, corner: Position, bottom: Value | None
    ) -> None:
        batch, top, left = corner
        for operand in outputs:
            output = self._operands[operand].above(bottom)
            _, height, width = map(as_value, output.matrix.shape)
            for places in self._sweep(operand):
                values = [self._pointer(operand, chunk, *place).load() for place in places]
                for (row, column), value in zip(places, values, strict=True):
                    is_inside = (top + row < height) & (left + column < width)
                    ptx.store_if(is_inside, output.pointer(batch, top + row, left + column), value)

    def _sweep(self, operand: int) -> Iterator[list[tuple[Value, Value]]]:
        """Covers a chunk in rounds, with consecutive lanes on consecutive memory."""
        lane, steps = self._lane, range(_ACCESSES_IN_FLIGHT)
        for left in loop(0, as_value(self.tiling.chunk_columns), 32):
            if self._operands[operand].matrix.layout == "R":
                yield [(as_value(row), left + lane) for row in steps]
            else:
                yield [(lane % WARP_ROWS, left + lane // WARP_ROWS + 2 * pair) for pair in steps]

    # Between the slots and registers

    def read(self, operand: int, chunk: int, column: int) -> Value:
        """Reads this lane's eight elements of the piece that starts at `column` of the chunk."""
        dtype = self.tiling.staged_ds[operand]
        if dtype.bits == 16:
            return pack(ptx.load_matrices(self._matrix_row(operand, chunk, column))).bitcast(
                dtype.mlir
            )
        pairs = [x.load(2, align=dtype.bytes_for(2)) for x in self._pairs(operand, chunk, column)]
        return pack([element for pair in pairs for element in pair.elements()])

    def write(self, operand: int, chunk: int, column: int, piece: Value) -> None:
        dtype = self.tiling.staged_outputs[operand]
        if dtype.bits == 16:
            ptx.store_matrices(
                self._matrix_row(operand, chunk, column), piece.bitcast("i32").elements()
            )
            return
        for number, pointer in enumerate(self._pairs(operand, chunk, column)):
            pointer.store(
                pack([piece[2 * number], piece[2 * number + 1]]), align=dtype.bytes_for(2)
            )

    def _matrix_row(self, operand: int, chunk: int, column: int) -> Value:
        return self._address(operand, chunk, self._lane % 16, self._lane // 16 * 8 + column)

    def _pairs(self, operand: int, chunk: int, first: int) -> list[Pointer]:
        row, column = fragments.first_row(self._lane), fragments.first_column(self._lane) + first
        return [
            self._pointer(operand, chunk, row + r, column + c) for r, c in fragments.PAIR_OFFSETS
        ]

    def _pointer(self, operand: int, chunk: int, row: Value, column: Value) -> Pointer:
        element = storage_type(self._operands[operand].matrix.dtype)
        return Pointer.at(self._address(operand, chunk, row, column), element, _SHARED)

    def _address(self, operand: int, chunk: int, row: Value, column: Value) -> Value:
        """TMA's swizzle: an offset's 16-byte unit is XORed with the bits above its 128 bytes."""
        dtype = self._operands[operand].matrix.dtype
        line_bytes = dtype.bytes_for(self.tiling.chunk_columns)
        offset = row * line_bytes + dtype.bytes_for(column)
        swizzled: Value = offset ^ ((offset >> 3) & (line_bytes - 16))
        return self._box(operand, chunk) + swizzled
