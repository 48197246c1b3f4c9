"""The copies that bring a tile's lines of A and B to the stages, one step of K at a time."""

from collections.abc import Callable

from epigemm.mlir.dsl.values import Index, Value, as_value, minimum, multiple_of, where
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.nvidia.mma.panels import FmaPanel, Panel, SwizzledPanel, Window
from epigemm.mlir.nvidia.repack import Repacking
from epigemm.mlir.parts.tile_order import TilePosition
from epigemm.spec.limits import ceil_div
from epigemm.spec.signature import Extents
from epigemm.spec.tiling.mma import PIECE, Feed, MmaTiling
from epigemm.spec.tiling.nvidia import WIDE_BYTES


def panel_of(tiling: MmaTiling, feed: Feed) -> Panel:
    shape = (feed.lines, tiling.depth) if feed.k_major else (tiling.depth, feed.lines)
    if feed.by_element:
        has_four_rows = feed.side == 0 and tiling.warp_rows % (2 * PIECE) == 0
        group = PIECE * (1 + has_four_rows)
        return FmaPanel(feed.dtype, *shape, feed.k_major, run=1 + feed.side, group=group)
    return SwizzledPanel(feed.dtype, *shape, WIDE_BYTES * (1 if suits_ldmatrix(feed) else 2))


def suits_ldmatrix(feed: Feed) -> bool:
    """ldmatrix gives a lane four bytes of a row, or transposes elements of two."""
    return feed.dtype.bits <= (32 if feed.k_major else 16)


class Loader:
    """In the summed form, the steps of the second product follow those of the first."""

    def __init__(self, frame: Frame, tiling: MmaTiling, extents: Extents, at: TilePosition) -> None:
        self._tiling, self._length = tiling, extents.k
        if tiling.is_split:
            self._length = minimum(extents.k - at.first_k, tiling.slices_in(extents).length)
        self._product_steps = ceil_div(self._length, tiling.depth)
        self.steps: Index = self._product_steps * tiling.products
        self._sources = [_Source(frame, tiling, feed, at) for feed in tiling.feeds]

    def copies(self, step: Value, stage: Value) -> list[Callable[[], None]]:
        """Lists this thread's copies. Those past the end of K write zeros, and read nothing."""
        is_second = step >= self._product_steps if self._tiling.problem.is_summed else None
        if is_second is not None:
            step = where(is_second, step - self._product_steps, step)
        k = step * self._tiling.depth
        return [y for x in self._sources for y in x.copies(stage, k, self._length - k, is_second)]


class _Source:
    """Where one thread finds its part of a feed."""

    def __init__(self, frame: Frame, tiling: MmaTiling, feed: Feed, at: TilePosition) -> None:
        self._feed, self._panel = feed, panel_of(tiling, feed)
        self._sweep = sweep = self._panel.sweep(frame.thread(), tiling.threads)
        operands = tiling.operands(frame.matrices)
        matrices = [operands[binding] for binding in feed.bindings]
        if feed.repacked:
            matrices = [Repacking(x, feed.dtype).destination for x in matrices]
        first, end = at.top, at.bottom
        if feed.side:
            first, end = at.left * (1 + tiling.problem.is_interleaved), matrices[0].shape[1]
        is_ragged = multiple_of(end) % feed.lines
        self._lines = as_value(end) - first if is_ragged else None
        line, k = (sweep.row, sweep.column) if feed.k_major else (sweep.column, sweep.row)
        own = at.batch, first.to("i64") + line, at.first_k.to("i64") + k
        self._addresses = [frame.bind(x).pointer(*own).address() for x in matrices]
        self._stride = matrices[0].strides[1 if feed.k_major else 2]

    def copies(
        self, stage: Value, k: Value, depth: Value, is_second: Value | None
    ) -> list[Callable[[], None]]:
        """`depth` is what is left of the slice, from its `k`th element on."""
        feed, address = self._feed, self._addresses[0]
        if is_second is not None:
            address = where(is_second, self._addresses[1], address)
        skipped = feed.dtype.bytes_for(k.to("i64") * (1 if feed.k_major else self._stride))
        rows, columns = (self._lines, depth) if feed.k_major else (depth, self._lines)
        window = Window(address + skipped, self._stride, rows, columns, feed.has_whole_copies)
        return self._panel.copies(stage + feed.offset, self._sweep, window)
