"""The main loop of `scheduled`: two groups of four waves take turns on the matrix cores.

Each SIMD has one wave of each group. A wave alternates between a loading turn, with all its memory
instructions, and a multiplying turn, with nothing but matrix instructions. A barrier ends each, and
the second group is one barrier behind the first, so one always loads while the other multiplies.

A step's last loading turn reads nothing. By then both groups have read the whole of the step's
tile, so that turn may overwrite it: with the next step's from registers, or by direct loads with
that of the step after next.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

from epigemm.mlir.amd import intrinsics
from epigemm.mlir.amd.scheduled.loader import Loader, each_step
from epigemm.mlir.amd.scheduled.product import Fragment, Task, WaveProduct
from epigemm.mlir.amd.scheduled.tile import Tile
from epigemm.mlir.dsl.control import when
from epigemm.mlir.dsl.values import Index, Value
from epigemm.spec.limits import ceil_div

_GROUP_WAVES = 4


def multiply(tile: Tile, product: WaveProduct, sums: list[Value]) -> list[Value]:
    """Returns the wave's accumulators, which start as `sums`."""
    tiling, loaders = tile.tiling, product.loaders
    supply = (_DirectSupply if tiling.loads_directly else _RegisterSupply)(loaders, tiling.turns)
    first = [x.fetch_first() for x in loaders]
    state = [*sums, *supply.start()]
    for loader, loaded in zip(loaders, first, strict=True):
        loader.stash(0, loader.trim_first(loaded))
    intrinsics.lds_barrier()

    count = len(sums)
    with when(tile.wave >= _GROUP_WAVES):
        intrinsics.barrier()
    for step in each_step(loaders, tile.steps, carry=state):
        sums, in_flight = state[:count], state[count:]
        operands: dict[Fragment, list[Value]] = {}
        for turn, (fragments, tasks) in enumerate(_turns(product, tiling.turns)):
            supply.advance(step, turn, in_flight)
            operands |= product.read(step, fragments)
            intrinsics.lds_barrier()
            with intrinsics.high_priority():
                product.multiply(tasks, operands, sums)
            intrinsics.barrier()
        state[:] = [*sums, *in_flight]
    with when(tile.wave < _GROUP_WAVES):
        intrinsics.barrier()
    if tiling.loads_directly:  # the loads past K still write zeros, and LDS has other uses now
        intrinsics.await_direct_loads(0)
        intrinsics.barrier()
    return state[:count]


def _turns(product: WaveProduct, count: int) -> Iterator[tuple[list[Fragment], Sequence[Task]]]:
    """What each turn reads and multiplies. All but the last share the reads, evenly if they can."""
    tasks, fragments, read = product.tasks, product.fragments_of(product.tasks), 0
    for turn in range(count):
        start, end = (len(tasks) * x // count for x in (turn, turn + 1))
        share = ceil_div(len(fragments) * (turn + 1), count - 1)
        needed = max(len(product.fragments_of(tasks[:end])), share)
        yield fragments[read:needed], tasks[start:end]
        read = needed


class _RegisterSupply:
    """Loads go to registers, and from there to the one buffer in LDS.

    With four turns, each factor is fetched in one of the first two. With two turns that would be
    too late, so both are fetched a step ahead, as soon as their registers are free.
    """

    def __init__(self, loaders: Sequence[Loader], turns: int) -> None:
        self._loaders, self._last, self._is_early = loaders[::-1], turns - 1, turns == 2

    def start(self) -> list[Value]:
        """Returns the loads that are in flight when a step begins."""
        return self._fetch(self._loaders, 1) if self._is_early else []

    def advance(self, step: Value, turn: int, in_flight: list[Value]) -> None:
        if turn == self._last:
            loaded = iter(in_flight)
            intrinsics.pin()
            for loader in self._loaders:
                loader.stash(step + 1, list(islice(loaded, loader.loads)))
            in_flight[:] = self._fetch(self._loaders, step + 2) if self._is_early else []
        elif not self._is_early and turn < 2:
            due = [x for x in self._loaders if x.layout.axis != turn]
            in_flight += self._fetch(due, step + 1)

    @staticmethod
    def _fetch(loaders: Sequence[Loader], step: Index) -> list[Value]:
        return [dwords for loader in loaders for dwords in loader.fetch(step)]


class _DirectSupply:
    """Loads go straight to two buffers in LDS. With four turns, the first and last share them."""

    def __init__(self, loaders: Sequence[Loader], turns: int) -> None:
        self._last = turns - 1
        self._late = [x for x in loaders if turns > 2 and x.layout.axis]
        self._early = [x for x in loaders if x not in self._late]

    def start(self) -> list[Value]:
        self._send(self._early, 1)
        return []

    def advance(self, step: Value, turn: int, in_flight: list[Value]) -> None:
        if turn == 0 and self._late:
            self._send(self._late, step + 1)
        elif turn == self._last:
            self._send(self._early, step + 2)
            intrinsics.await_direct_loads(1)

    @staticmethod
    def _send(loaders: Sequence[Loader], step: Index) -> None:
        for loader in loaders:
            loader.send(step)
        intrinsics.mark_direct_loads()
