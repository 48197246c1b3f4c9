"""Adds the slices of K within the launch. No wave ever waits for another workgroup.

Each wave stores its accumulators as they lie in its registers, and counts itself in. The one that
arrives last, among the waves that have its part of the tile, adds all the slices in the order of K
and goes on to the epilogue. So the bits do not depend on which one that is.

Nothing clears the workspace before a launch. A counter is therefore valid only while its upper 48
bits are one particular pattern, which no float arithmetic produces. The first wave to arrive puts
it there, and the last erases it.
"""

from typing import Any

from iree.compiler.dialects import llvm

from epigemm.mlir.amd.intrinsics import in_a_scalar_register, leave_unless
from epigemm.mlir.amd.scheduled.buffer import Buffer, only_if
from epigemm.mlir.amd.scheduled.tile import Tile
from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.memory import GLOBAL, Pointer
from epigemm.mlir.dsl.values import Index, Value, constant, shaped_type, where
from epigemm.spec.limits import MAX_SPLIT_K, ceil_div
from epigemm.spec.signature import Extents
from epigemm.spec.tiling.amd import LOAD_BYTES
from epigemm.spec.tiling.amd_scheduled import BLOCK_BYTES, FRAGMENT, ScheduledTiling
from epigemm.spec.workspace import Region

_COUNTERS, _SUMS = "arrivals", "slice_sums"
_VALID, _COUNT = 0x7FA1_6E3D_7F93_0000, 0xFFFF  # with any count, two signalling NaNs
_DEVICE = "agent"  # LLVM's name for the scope that takes in every chiplet's L2
_LOADS_IN_FLIGHT = 16
_ORDER = llvm.AtomicOrdering


def regions(tiling: ScheduledTiling) -> list[Region]:
    tile_bytes = 4 * tiling.accumulator_registers * tiling.threads

    def sums_bytes(extents: Extents) -> Any:
        count = tiling.slices_in(extents).number
        is_cut = ceil_div(count - 1, MAX_SPLIT_K)  # 0 or 1; a size may not hold a test
        return tiling.most_tiles(extents) * count * is_cut * tile_bytes

    return [
        Region(_SUMS, sums_bytes, 16),
        Region(_COUNTERS, lambda x: tiling.most_tiles(x) * (8 * tiling.waves), 16),
    ]


class Arrival:
    """This is made before the main loop, which hides the first look at the counter."""

    def __init__(self, tile: Tile) -> None:
        self._tile, frame = tile, tile.frame
        own = tile.number.to("i64") * tile.tiling.waves + tile.wave
        counters, sums = (frame.workspace() + frame.region_offset(x) for x in (_COUNTERS, _SUMS))
        self._counter = Pointer.at(counters, "i64", GLOBAL) + own
        self._slice_bytes = tile.tiling.accumulator_registers // 4 * BLOCK_BYTES
        self._sums = Pointer.at(sums, "i8", GLOBAL) + own * tile.slice_count * self._slice_bytes
        options = {"alignment": 8, "ordering": _ORDER.monotonic, "syncscope": _DEVICE}
        self._found = Value(llvm.load(shaped_type("i64", None), self._counter.ir, **options))

    def add_slices(self, sums: list[Value]) -> None:
        """Ends every wave but the last to arrive, whose `sums` then cover all of K."""
        tile, offsets = self._tile, self._offsets(len(sums))
        with when(tile.slice_count > 1, carry=sums):
            own = self._slice(tile.slice)
            for offset, value in zip(offsets, sums, strict=True):
                own.store(offset, value)
            leave_unless(self._is_last())
            llvm.fence(_ORDER.acquire, syncscope=_DEVICE)

            sums[:] = [x.like(0) for x in sums]
            at_once = max(_LOADS_IN_FLIGHT // len(sums), 1)
            for first in loop(0, tile.slice_count, at_once, carry=sums):
                slices = [self._slice(first + i) for i in range(at_once)]
                for terms in [list(map(x.load, offsets)) for x in slices]:
                    sums[:] = [x + y.bitcast(x.type) for x, y in zip(sums, terms, strict=True)]

    def _offsets(self, count: int) -> list[Value]:
        """Rows past the edge are left out, so one row costs a sixteenth of a fragment."""
        tile, offsets = self._tile, []
        across = count // (tile.tiling.wave_shape[0] // FRAGMENT)
        for number in range(count):
            row = tile.wave_corner[0] + tile.line + number // across * FRAGMENT
            own = (tile.line * 4 + tile.quarter) * LOAD_BYTES
            offsets.append(only_if(row < tile.existing[0], own) + number * BLOCK_BYTES)
        return offsets

    def _slice(self, number: Index) -> Buffer:
        """This wave's part of a slice. A slice past the last is empty, and reads as zeros."""
        size = where(self._tile.slice_count > number, self._slice_bytes, 0)
        return Buffer(self._sums + number * self._slice_bytes, size)

    def _is_last(self) -> Value:
        """If the counter was not valid, either this wave's exchange or another's makes it so."""
        tile, counter, before = self._tile, self._counter.ir, [constant(0)]
        relaxed = _ORDER.monotonic
        with when((tile.lane == 0) & (self._found & ~_COUNT != _VALID)):
            valid = constant(_VALID, "i64").ir
            llvm.cmpxchg(counter, self._found.ir, valid, relaxed, relaxed, syncscope=_DEVICE)
        llvm.fence(_ORDER.release, syncscope=_DEVICE)
        with when(tile.lane == 0, carry=before):
            one = constant(1, "i64").ir
            old = llvm.atomicrmw(llvm.AtomicBinOp.add, counter, one, relaxed, syncscope=_DEVICE)
            before[0] = Value(old).to("i32") & _COUNT
            with when(before[0] == tile.slice_count - 1):
                zero = constant(0, "i64").ir
                llvm.store(zero, counter, alignment=8, ordering=relaxed, syncscope=_DEVICE)
        return in_a_scalar_register(before[0]) == tile.slice_count - 1
