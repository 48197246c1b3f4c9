"""A consumer warp's own slots of shared memory, through which Ds come in and outputs go out.

A slot holds one chunk: the warp's 16 rows by 32 or 64 columns. TMA moves the operands whose lines
are aligned, and the warp itself moves the others. No warp waits for another.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping

from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.memory import SHARED, BoundMatrix, Pointer, Position
from epigemm.mlir.dsl.values import Index, Value, as_value, pack
from epigemm.mlir.numerics.conversions import storage_type
from epigemm.mlir.nvidia import fragments, ptx
from epigemm.mlir.nvidia.hopper.block import ThreadBlock
from epigemm.mlir.nvidia.hopper.tensor_map import swizzled
from epigemm.spec.limits import round_up
from epigemm.spec.tiling.hopper_feeds import ATOM_ALIGNMENT
from epigemm.spec.tiling.nvidia import WARP_ROWS, WIDE_BYTES

_ACCESSES_IN_FLIGHT = 16

ChunkPosition = Callable[[int], Position]


class Staging:
    """Each `operand` here is the binding of a D or an output."""

    def __init__(
        self, block: ThreadBlock, operands: Mapping[int, BoundMatrix], warp: Value
    ) -> None:
        tiling, maps, self._mapped = block.tiling, block.side_maps, block.sides_mapped
        self.tiling, self._operands, self._maps, self._lane = tiling, operands, maps, block.lane
        self._d_slots, self._output_slots = tiling.slots
        self._tma_ds = [operand for operand in tiling.staged_ds if operand in maps]
        self._tma_outputs = [operand for operand in tiling.staged_outputs if operand in maps]
        self._loaded = block.staging_barriers[warp * self._d_slots]
        self._boxes: dict[int, list[int]] = {}  # each operand's offset in each of its slots
        end = 0
        for staged, slots in zip(
            (tiling.staged_ds, tiling.staged_outputs), tiling.slots, strict=True
        ):
            for operand, dtype in staged.items():
                size = round_up(tiling.box_bytes(dtype), ATOM_ALIGNMENT)
                self._boxes[operand] = [end + slot * size for slot in range(slots)]
                end += slots * size
        self._memory = block.memory + tiling.ring_bytes + warp * end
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

    def _is_turned(self, operand: int) -> bool:
        """TMA cannot transpose, so the slots of a column-major operand are column-major too."""
        return operand in self._maps and self._operands[operand].matrix.layout == "C"

    def _in_map(self, operand: int, at: Position) -> Position:
        return (at[0], at[2], at[1]) if self._is_turned(operand) else at

    # Between global memory and the slots

    def request_by_tma(self, position: ChunkPosition, prefetch_rest: bool) -> None:
        """Fills the slots, and may bring the rest of the tile's Ds as far as L2."""
        if not self._tma_ds:
            return
        self._mapped.wait(0)
        with ptx.one_lane():
            for chunk in range(self._d_slots):
                self._request(chunk, position(chunk))
            for chunk in range(self._d_slots, self.tiling.chunks * prefetch_rest):
                for operand in self._tma_ds:
                    self._maps[operand].prefetch(self._in_map(operand, position(chunk)))

    def fetch_by_warp(self, position: ChunkPosition) -> None:
        """Fills the slots of the Ds that TMA cannot load."""
        for chunk in range(self._d_slots):
            self._fetch(chunk, position(chunk))

    def begin(self, chunk: int, tiles_done: Index) -> None:
        """Waits until the chunk's Ds have come, and its outputs' slot is free."""
        if self._tma_outputs:
            if chunk == 0:
                self._mapped.wait(0)
            with ptx.one_lane():
                ptx.await_stores(self._output_slots - 1 if chunk else 0)
        ptx.sync_warp()
        if self._tma_ds:
            rounds = tiles_done * (self.tiling.chunks // self._d_slots) + chunk // self._d_slots
            self._loaded[chunk % self._d_slots].wait(rounds)

    def end(self, chunk: int, position: ChunkPosition, bottom: Value | None) -> None:
        """Sends the chunk's outputs, and reuses its slot for a later chunk's Ds.

        From `bottom` on, M is another group's. TMA would not stop there, so the warp sends a
        chunk that straddles it.
        """
        later, corner = chunk + self._d_slots, position(chunk)
        pair = self.tiling.orientation.pair
        first, length = pair(*corner[1:])[0], pair(WARP_ROWS, self.tiling.chunk_columns)[0]
        is_whole = True if bottom is None else first + length <= bottom
        if self._tma_outputs:
            ptx.publish_to_tma()
        ptx.sync_warp()
        with ptx.one_lane():
            if self._tma_ds and later < self.tiling.chunks:
                self._request(later, position(later))
            with when(is_whole):
                for operand in self._tma_outputs:
                    at = self._in_map(operand, corner)
                    self._maps[operand].store(self._box(operand, chunk), at)
            if self._tma_outputs:
                ptx.commit_stores()
        self._send(self.tiling.staged_outputs.keys() - self._maps, chunk, corner, bottom)
        if bottom is not None:
            with when((first < bottom) & (first + length > bottom)):
                for operand in self._tma_outputs:
                    self._send_lines(operand, chunk, corner, bottom)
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
            self._maps[operand].load(self._box(operand, chunk), self._in_map(operand, at), loaded)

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

    def _send_lines(self, operand: int, chunk: int, corner: Position, bottom: Value) -> None:
        """Sends what TMA would, but only the lines before `bottom`."""
        output, is_turned = self._operands[operand], self._is_turned(operand)
        output, dtype = output.transposed() if is_turned else output, output.matrix.dtype
        line_bytes = dtype.bytes_for(WARP_ROWS if is_turned else self.tiling.chunk_columns)
        batch, top, left = self._in_map(operand, corner)
        for first in loop(0, ptx.opaque(self.tiling.box_bytes(dtype)), 32 * WIDE_BYTES):
            own = first + self._lane * WIDE_BYTES
            row, column = top + own // line_bytes, left + own % line_bytes // dtype.bytes_for(1)
            place = ptx.Place(self._box(operand, chunk) + swizzled(own, line_bytes))
            is_inside = (row < bottom) & (column < as_value(output.matrix.shape[2]))
            address = output.pointer(batch, row, column).address()
            ptx.store_words_if(is_inside, address, ptx.load_shared(place, "i32", 4))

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
            row = self._matrix_row(operand, chunk, column)
            return pack(ptx.load_matrices(row, self._is_turned(operand))).bitcast(dtype.mlir)
        if self._is_turned(operand):
            return pack([x.load() for x in self._places(operand, chunk, column)])
        pairs = self._places(operand, chunk, column, fragments.PAIR_OFFSETS)
        return pack([y for x in pairs for y in x.load(2, align=dtype.bytes_for(2)).elements()])

    def write(self, operand: int, chunk: int, column: int, piece: Value) -> None:
        dtype, elements = self.tiling.staged_outputs[operand], piece.elements()
        if dtype.bits == 16:
            row = self._matrix_row(operand, chunk, column)
            ptx.store_matrices(row, piece.bitcast("i32").elements(), self._is_turned(operand))
        elif self._is_turned(operand):
            for place, element in zip(self._places(operand, chunk, column), elements, strict=True):
                place.store(element)
        else:
            for i, place in enumerate(self._places(operand, chunk, column, fragments.PAIR_OFFSETS)):
                place.store(pack(elements[2 * i : 2 * i + 2]), align=dtype.bytes_for(2))

    def _matrix_row(self, operand: int, chunk: int, first: int) -> Value:
        """Eight lanes give the lines of each of the piece's four 8x8 matrices."""
        lane = self._lane
        row, column = lane % 16, lane // 16 * 8
        if self._is_turned(operand):
            row, column = lane & 8, column + lane % 8
        return self._address(operand, chunk, row, column + first)

    def _places(
        self, operand: int, chunk: int, first: int,
        offsets: Iterable[tuple[int, int]] = fragments.ELEMENT_OFFSETS,
    ) -> list[Pointer]:  # fmt: skip
        row, column = fragments.first_row(self._lane), fragments.first_column(self._lane) + first
        return [self._pointer(operand, chunk, row + r, column + c) for r, c in offsets]

    def _pointer(self, operand: int, chunk: int, row: Value, column: Value) -> Pointer:
        element = storage_type(self._operands[operand].matrix.dtype)
        return Pointer.at(self._address(operand, chunk, row, column), element, SHARED)

    def _address(self, operand: int, chunk: int, row: Value, column: Value) -> Value:
        dtype, width = self._operands[operand].matrix.dtype, self.tiling.chunk_columns
        if self._is_turned(operand):
            row, column, width = column, row, WARP_ROWS
        line_bytes = dtype.bytes_for(width)
        offset = row * line_bytes + dtype.bytes_for(column)
        return self._box(operand, chunk) + swizzled(offset, line_bytes)
