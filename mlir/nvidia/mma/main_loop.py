"""The loop over K. While one stage is multiplied, the copies to all the others are in flight."""

from collections.abc import Callable

from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.values import Value, as_value, constant, where
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.mma.loader import Loader
from epigemm.mlir.nvidia.mma.products import WarpProduct
from epigemm.spec.limits import ceil_div
from epigemm.spec.tiling.mma import MmaTiling

_MOST_BURSTS = 4  # of copies in a step. Each costs a few idle cycles after a load of fragments.


class MainLoop:
    """A warp multiplies each pair of fragments while it loads the next.

    So a step's last product falls after the next step's barrier, where it covers the first loads.
    """

    def __init__(
        self, tiling: MmaTiling, loader: Loader, product: WarpProduct, memory: Value
    ) -> None:
        self._tiling, self._loader, self._product, self._memory = tiling, loader, product, memory
        self._barrier = ptx.NamedBarrier(0, tiling.threads)

    def fill(self) -> None:
        """Starts the copies to all the stages but one."""
        tiling = self._tiling
        for step in loop(0, as_value(tiling.config.stages - 1)):
            for copy in self._loader.copies(step, self._memory + step * tiling.stage_bytes):
                copy()
            ptx.commit_copies()

    def run(self, stages_are_free: Callable[[], None]) -> list[Value]:
        """Returns this thread's accumulators."""
        tiling, product, stages = self._tiling, self._product, self._tiling.config.stages
        count = len(acc := product.sums())
        last = (stages - 1) * tiling.stage_bytes
        state = [constant(0), constant(last), *acc, *product.zeros()]
        for step in loop(0, as_value(self._loader.steps), carry=state):
            (full, free), acc, fragments = state[:2], state[2 : 2 + count], state[2 + count :]
            ptx.await_copies(stages - 2)
            self._loader.convert_scales(step, self._memory + full)
            self._barrier.sync()  # every warp has now read the stage before, so that is free
            copies = self._loader.copies(step + (stages - 1), self._memory + free)
            for k, share in zip(self._ks, self._shares(copies), strict=True):
                following = None if tiling.is_crowded else product.load(self._memory + full, k)
                for copy in share:
                    copy()
                product.multiply(acc, fragments)
                # With no room for two sets, ptxas moves each load up as far as its registers allow.
                fragments = following or product.load(self._memory + full, k)
            ptx.commit_copies()
            state[:] = where(full == last, 0, full + tiling.stage_bytes), full, *acc, *fragments
        ptx.await_copies(0)
        self._barrier.sync()
        stages_are_free()
        product.multiply(acc := state[2 : 2 + count], state[2 + count :])
        return product.finish(acc)

    @property
    def _ks(self) -> range:
        return range(0, self._tiling.team_depth, self._product.depth)

    def _shares(self, copies: list[Callable[[], None]]) -> list[list[Callable[[], None]]]:
        """Spreads a step's copies among its products, if those are long enough to hide them."""
        is_spread = self._tiling.config.stages > 2 and self._tiling.accumulators >= 64
        parts = min(len(self._ks), _MOST_BURSTS) if is_spread else 1
        size = ceil_div(len(copies), parts)
        return [copies[i * size : (i + 1) * size] for i in range(len(self._ks))]
