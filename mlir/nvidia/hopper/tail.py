"""Adds the slices of a tile of the tail inside the launch, in the order of K.

Each warp of a helping block stores its accumulators as they lie in its registers, and raises a
flag. The same warp of the owning block waits for the flags, adds the sums and lowers the flags.
An owner waits only for blocks that were started before it, and helpers never wait, so the launch
ends even if the GPU does not hold all the blocks at once.

Nothing clears the workspace before a launch. A raised flag is therefore one particular 64-bit
pattern, which every launch erases again, and which no float arithmetic produces.
"""

from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.memory import GLOBAL, Pointer
from epigemm.mlir.dsl.values import Index, Value, constant, minimum, pack, where
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.hopper import workspace
from epigemm.mlir.nvidia.hopper.scheduler import Tile
from epigemm.spec.tiling.hopper import HopperTiling

_RAISED = 0x7FA1_6E3D_7F93_C5B7  # two signalling NaNs
_LANES = 4  # of each access
_REGISTERS_IN_FLIGHT = 128


class TailSums:
    """`warp` is this warp's number among those of a tile, and `first_row` its first in the tile."""

    def __init__(
        self, frame: Frame, tiling: HopperTiling, warp: Value, first_row: Value, lane: Value
    ) -> None:
        self._frame, self._tiling = frame, tiling
        self._warp, self._first_row, self._lane = warp, first_row, lane

    def combine(self, tile: Tile, acc: list[Value]) -> None:
        """Afterwards an owner's `acc` holds the sums over all of K."""
        assert isinstance(tile.is_owner, Value) and tile.helpers is not None
        has_rows = tile.at.top + self._first_row < tile.at.bottom
        # A vector's registers are consecutive. In their own order, promoted sums would each lie in
        # the bank of the register that is added to them, and those FMAs would take longer.
        order = [number ^ self._tiling.promotes for number in range(len(acc))]
        sums = [acc[number] for number in order]
        with when(~tile.is_owner & has_rows):
            self._hand_over(sums)
        with when(tile.is_owner & (tile.helpers > 0) & has_rows, carry=sums):
            self._gather(tile.helpers, tile.helper_step, sums)
        acc[:] = [sums[number] for number in order]

    def _hand_over(self, acc: list[Value]) -> None:
        block = self._frame.workgroup()
        sums = self._sums(block, len(acc))
        for first in range(0, len(acc), _LANES):
            (sums + first * 32).store(pack(acc[first : first + _LANES]), align=16)
        ptx.sync_warp()
        with ptx.one_lane():
            ptx.store_release(self._flag(block), constant(_RAISED, "i64"))

    def _gather(self, helpers: Value, step: Index, acc: list[Value]) -> None:
        first_block = self._frame.workgroup() - helpers * step
        flag = self._flag(first_block + minimum(self._lane, helpers - 1) * step)
        ptx.await_value(flag, constant(_RAISED, "i64"))
        ptx.sync_warp()
        ptx.store_if(self._lane < helpers, Pointer.at(flag, "i64", GLOBAL), constant(0, "i64"))
        at_once = min(max(_REGISTERS_IN_FLIGHT // len(acc), 1), 4)
        for first_helper in loop(0, helpers, at_once, carry=acc):
            for helper in (first_helper + offset for offset in range(at_once)):
                sums = self._sums(first_block + minimum(helper, helpers - 1) * step, len(acc))
                for first in range(0, len(acc), _LANES):
                    terms = (sums + first * 32).load(_LANES, align=16)
                    terms = terms if at_once == 1 else where(helper < helpers, terms, 0)
                    for register, term in enumerate(terms.elements(), first):
                        acc[register] += term

    def _flag(self, block: Value) -> Value:
        number = block * workspace.MOST_WARPS_PER_TILE + self._warp
        return workspace.address(self._frame, workspace.TAIL_FLAGS) + number * workspace.FLAG_BYTES

    def _sums(self, block: Value, registers: int) -> Pointer:
        """Consecutive lanes have consecutive 16 bytes."""
        tiling, address = self._tiling, workspace.address(self._frame, workspace.TAIL_SUMS)
        start = Pointer.at(address, tiling.problem.accumulator_type.mlir, GLOBAL)
        own = self._warp * (32 * registers) + self._lane * _LANES
        return start + (block * (tiling.rows * tiling.columns) + own)
