"""Teams of warps, which each multiply their own part of every step of K.

A thin tile has too few pieces to give an SM the warps that hide its latencies. Teams add them,
without the second kernel that split-K takes.
"""

from collections.abc import Sequence
from typing import NamedTuple

from epigemm.mlir.dsl.control import when
from epigemm.mlir.dsl.memory import SHARED, Pointer
from epigemm.mlir.dsl.values import Value, constant
from epigemm.mlir.nvidia import ptx
from epigemm.spec.tiling.mma import MmaTiling


class Warp(NamedTuple):
    """A warp's place in the tile's grid of warps, and its team."""

    down: Value
    across: Value
    team: Value

    @staticmethod
    def of(tiling: MmaTiling, number: Value) -> "Warp":
        (height, width), has_teams = tiling.warp_grid, tiling.teams > 1
        row = number // width
        if has_teams:
            return Warp(row % height, number % width, row // height)
        return Warp(row, number % width, constant(0))


def added(
    tiling: MmaTiling, acc: Sequence[Value], warp: Warp, memory: Value, lane: Value
) -> list[Value]:
    """Adds the other teams' sums to the first's, in order. `memory` is this warp's own."""
    sums, distance = list(acc), tiling.waves // tiling.teams * tiling.warp_bytes
    if tiling.teams == 1:
        return sums

    def places(team: int) -> list[Pointer]:
        first = Pointer.at(memory + team * distance, acc[0].type, SHARED) + lane
        return [first + 32 * number for number in range(len(acc))]

    with when(warp.team > 0):
        for place, value in zip(places(0), acc, strict=True):
            place.store(value)
    ptx.NamedBarrier(0, tiling.threads).sync()
    with when(warp.team == 0, carry=sums):
        for team in range(1, tiling.teams):
            sums[:] = [x + place.load() for x, place in zip(sums, places(team), strict=True)]
    return sums
