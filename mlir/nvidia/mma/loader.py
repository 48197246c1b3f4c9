"""The copies that bring a tile's lines of A and B to the stages, one step of K at a time."""

from collections.abc import Callable

from epigemm.mlir.dsl.values import Index, Value, as_value, minimum, multiple_of, where
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.nvidia.mma.panels import FmaPanel, Panel, SwizzledPanel, Window
from epigemm.mlir.nvidia.mma.scales import TableFill
from epigemm.mlir.nvidia.repack import Repacking
from epigemm.mlir.parts import groups
from epigemm.mlir.parts.quantization import Decoder, times
from epigemm.mlir.parts.tile_order import TilePosition
from epigemm.spec.limits import ceil_div
from epigemm.spec.signature import Extents
from epigemm.spec.tiling.mma import PIECE, Feed, MmaTiling
from epigemm.spec.tiling.nvidia import WIDE_BYTES


def panel_of(tiling: MmaTiling, feed: Feed) -> Panel:
    depth = tiling.depth // feed.packing
    shape = (feed.lines, depth) if feed.k_major else (depth, feed.lines)
    if feed.by_element:
        has_four_rows = feed.side == 0 and tiling.warp_rows % (2 * PIECE) == 0
        group = PIECE * (1 + has_four_rows)
        return FmaPanel(feed.dtype, *shape, feed.k_major, run=1 + feed.side, group=group)
    if tiling.reads_words:  # four lanes read 32 elements of a line
        return SwizzledPanel(feed.dtype, *shape, (feed.codes or feed.dtype).bytes_for(32))
    return SwizzledPanel(feed.dtype, *shape, WIDE_BYTES * (1 if suits_ldmatrix(feed) else 2))


def suits_ldmatrix(feed: Feed) -> bool:
    """ldmatrix gives a lane four bytes of a row, or transposes elements of two."""
    return feed.dtype.bits <= (32 if feed.k_major else 16)


class Loader:
    """In the summed form, the steps of the second product follow those of the first."""

    def __init__(self, frame: Frame, tiling: MmaTiling, extents: Extents, at: TilePosition) -> None:
        self._tiling, self._length = tiling, at.depth if tiling.problem.k_groups else extents.k
        if tiling.is_split:
            self._length = minimum(extents.k - at.first_k, tiling.slices_in(extents).length)
        self._product_steps = ceil_div(self._length, tiling.depth)
        self.steps: Index = self._product_steps * tiling.products
        self._sources = {feed: _Source(frame, tiling, feed, at) for feed in tiling.feeds}

    def copies(self, step: Value, stage: Value) -> list[Callable[[], None]]:
        """This thread's copies for a step. Those past K's end read nothing and write zeros."""
        is_second = step >= self._product_steps if self._tiling.problem.is_summed else None
        if is_second is not None:
            step = where(is_second, step - self._product_steps, step)
        k = step * self._tiling.depth
        sources, depth = self._sources.values(), self._length - k
        return [y for x in sources for y in x.copies(stage, k, depth, is_second)]

    def convert_scales(self, step: Value, stage: Value) -> None:
        """This thread's copies for the step must have landed."""
        k = step * self._tiling.depth
        for fill in filter(None, (x.table_fill for x in self._sources.values())):
            fill.convert(stage, k, self._length - k)

    def scale_of(self, feed: Feed, line: Value) -> Value:
        """The scale of one of the tile's lines, if that does not vary along K."""
        return self._sources[feed].scale_of(line)


class _Source:
    """Where one thread finds its part of a feed.

    A step starts at the `k`th element of the tile's slice of K, of which `depth` is then left.
    """

    def __init__(self, frame: Frame, tiling: MmaTiling, feed: Feed, at: TilePosition) -> None:
        self._frame, self._tiling, self._feed, self._at = frame, tiling, feed, at
        self._panel = panel_of(tiling, feed)
        self._sweep = sweep = self._panel.sweep(frame.thread(), tiling.threads)
        operands = tiling.operands(frame.matrices)
        matrices = [operands[binding] for binding in feed.bindings]
        if feed.repacked:
            matrices = [Repacking(x, feed.dtype).destination for x in matrices]
        self._matrix, self._first, end = matrices[0], at.top, at.bottom
        if feed.side:
            self._first, end = at.left * tiling.problem.weave, self._matrix.shape[1]
        self._lines = as_value(end) - self._first if multiple_of(end) % feed.lines else None

        order = 1 if feed.k_major else -1
        corner = (self._first, at.first_k // feed.packing)[::order]
        self._is_gathered = self._matrix.name == tiling.problem.gathered
        # Even a copy that reads nothing gets an aligned address, which a lone row's stride lacks.
        is_still = feed.has_one_row and not self._is_gathered
        row = 0 if self._is_gathered or is_still else corner[0].to("i64") + sweep.row
        own = (row, corner[1].to("i64") + sweep.column)[::order]
        bound = [frame.bind(x) for x in matrices]
        self._addresses = [x.pointer(at.batch, *own).address() for x in bound]
        self._stride = 0 if is_still else bound[0].matrix.strides[1 if feed.k_major else 2]
        self._rows = self._gathered(self._first) if feed.k_major else None
        self.table_fill = feed.table and TableFill(
            tiling, feed.table, Decoder(frame, self._matrix), (at.batch, self._first, at.first_k),
            frame.thread(),
        )  # fmt: skip

    def _gathered(self, first: Value) -> dict[int, Value] | None:
        """The thread's rows of a gathered factor's array, for the panel that starts at `first`."""
        if not self._is_gathered:
            return None
        matrix = self._matrix if self._feed.k_major else self._matrix.transposed()
        last, own = as_value(matrix.shape[1]) - 1, first + self._sweep.row
        return {
            down: as_value(groups.in_array(self._frame, matrix, minimum(own + down, last), 0)[0])
            for down in dict(self._sweep.steps)
        }

    def copies(
        self, stage: Value, k: Value, depth: Value, is_second: Value | None
    ) -> list[Callable[[], None]]:
        feed, address, lines = self._feed, self._addresses[0], self._lines
        if is_second is not None:
            address = where(is_second, self._addresses[1], address)
        of_scales = self.table_fill.copies(stage, k, depth) if self.table_fill else []
        if feed.packing > 1:
            k, depth = k >> 1, (depth + 1) >> 1
        if feed.k_major:
            address += feed.dtype.bytes_for(k.to("i64"))
            window = Window(address, self._stride, lines, depth, feed.has_whole_copies, self._rows)
        else:
            rows = self._gathered(self._at.first_k + k)
            address += 0 if rows else feed.dtype.bytes_for(k.to("i64") * self._stride)
            window = Window(address, self._stride, depth, lines, feed.has_whole_copies, rows)
        return of_scales + self._panel.copies(stage + feed.offset, self._sweep, window)

    def scale_of(self, line: Value) -> Value:
        decoder, batch = Decoder(self._frame, self._matrix), self._at.batch
        return times(decoder.scale_at(batch, self._first + line, 0), decoder.tensor_scale(batch))
