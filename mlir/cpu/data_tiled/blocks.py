"""The usual order: a block of B stays in L2, while panels of A pass down the tile through L1."""

from epigemm.mlir.cpu.data_tiled.prefetching import (
    Prefetcher,
    RepeatingWalk,
    Walk,
    prefetch_ahead,
    prefetch_piece,
)
from epigemm.mlir.cpu.data_tiled.tile import Block, Tile, least_that_holds
from epigemm.mlir.dsl.control import Branch, loop, when
from epigemm.mlir.dsl.memory import Pointer, Position, is_known
from epigemm.mlir.dsl.values import Value, maximum, minimum, multiple_of, where
from epigemm.spec.limits import ceil_div, round_up
from epigemm.spec.tiling.cpu_orders import is_narrow, may_stream_a

# The words of K between prefetches. A walk has more to compute at each, so its steps are longer.
_STEP_WORDS, _WALK_STEP_WORDS = 16, 32


def compute(tile: Tile) -> None:
    place_a, prefetcher, step_words = tile.a.pack, _prefetcher, _WALK_STEP_WORDS
    if may_stream_a(tile.problem, tile.panel_columns, tile.multiplier):
        place_a, prefetcher, step_words = tile.a.in_place_or_packed, _stream_prefetcher, _STEP_WORDS
    elif is_narrow(tile.problem, tile.panel_columns) and not tile.a.factor.is_gathered:
        prefetcher, step_words = _narrow_prefetcher, _STEP_WORDS
    for block in tile.blocks(tile.block_depth):
        k, depth = block.k, block.depth
        tile.b.pack_panels(tile.packed_b, tile.left, tile.width, tile.panel_columns, k, depth)
        for row in loop(0, tile.height, tile.panel_rows):
            sums = tile.sums_of_panel(row)
            a = place_a(tile.packed_a, tile.top + row, tile.panel_rows, k, depth)
            for column in loop(0, tile.width, tile.panel_columns):
                fetchers = [] if tile.fits_in_cache else [prefetcher(tile, block, row, column)]
                if tile.has_blocks is not False:
                    fetchers.append(_sums_prefetcher(tile, sums, column))
                b = tile.packed_b + column * tile.words
                for width in least_that_holds(tile.width - column, _widths(tile)):
                    shape = tile.panel_rows, width
                    tile.multiply(sums + column, a, b, block, fetchers, shape, step_words)
            with when(block.is_last):
                tile.store_rows(sums, row, tile.panel_rows)


def _widths(tile: Tile) -> list[int]:
    """A fixed N has a register tile that suits it. An open one also needs one of half the width."""
    full, half = tile.panel_columns, round_up(tile.panel_columns // 2, tile.lanes)
    is_known_to_fit = isinstance(tile.b.lines, int) or multiple_of(tile.b.lines) % full == 0
    return [full] if is_known_to_fit or half == full else [full, half]


def _sums_prefetcher(tile: Tile, sums: Pointer, column: Value) -> Prefetcher:
    """Each register tile fetches the sums of the next one."""
    is_rightmost = column + tile.panel_columns >= tile.width
    first = sums + where(is_rightmost, tile.panel_rows * tile.columns, column + tile.panel_columns)
    return lambda step: tile.prefetch_row(first + minimum(step, tile.panel_rows - 1) * tile.columns)


def _stream_prefetcher(tile: Tile, block: Block, row: Value, column: Value) -> Prefetcher:
    """Fetches a piece ahead of the rows of A, which are read in place."""
    a, pace, rows = tile.a.factor, _STEP_WORDS * tile.multiplier.depth, tile.panel_rows
    corner, shape = a.corner(tile.top + row, block.k), (rows, tile.block_depth)
    return lambda step: prefetch_ahead(a.source, corner, shape, step * pace, (rows, pace))


def _narrow_prefetcher(tile: Tile, block: Block, row: Value, column: Value) -> Prefetcher:
    """Fetches A's next panel. It goes a little faster than the multiplications, to finish early."""
    source, elements = tile.a.factor.source, _STEP_WORDS * tile.multiplier.depth
    count = elements * min(tile.a.factor.matrix.dtype.bits, 8) // 8
    first, pace = source.pointer(*_next_panel(tile, block, row)), count + count // 8
    return lambda step: prefetch_piece(source, first + step * pace, (tile.panel_rows, count))


def _prefetcher(tile: Tile, block: Block, row: Value, column: Value) -> Prefetcher:
    """The register tiles fetch what comes next: A's panel, and B's block or the Ds."""
    steps = maximum(ceil_div(block.depth, _WALK_STEP_WORDS * tile.multiplier.depth), 1)
    in_panel = steps * ceil_div(tile.width, tile.panel_columns)
    a, b = tile.a.factor, tile.b.factor
    panels, blocks = [], []  # a gathered factor has no block to walk through
    if not a.is_gathered:
        shape = a.stored(tile.panel_rows, tile.block_depth)
        panels = [Walk(a.source, _next_panel(tile, block, row), shape, in_panel)]
    if not b.is_gathered:
        corner = b.corner(tile.left, block.k + tile.block_depth)
        share = row // tile.panel_rows, ceil_div(tile.height, tile.panel_rows)
        blocks = [Walk(b.source, corner, b.stored(tile.width, tile.block_depth), in_panel, *share)]
    corner = (tile.output_batch, tile.top + row, tile.output_left)
    sides = [
        RepeatingWalk(x, corner, (tile.panel_rows, tile.output_width), in_panel)
        for x in tile.epilogue.whole_operands
        if not any(is_known(stride, 0) for stride in x.matrix.strides[1:])  # a vector stays cached
    ]

    def fetch(step: Value) -> None:
        step = step + column // tile.panel_columns * steps
        for walk in panels:
            walk.fetch(step)
        ending = Branch(block.is_last)
        with ending.taken():
            for side in sides:
                side.fetch(step)
        with ending.otherwise():
            for walk in blocks:
                walk.fetch(step)

    return fetch


def _next_panel(tile: Tile, block: Block, row: Value) -> Position:
    is_bottom = row + tile.panel_rows >= tile.height
    top = tile.top + where(is_bottom, 0, row + tile.panel_rows)
    return tile.a.factor.corner(top, where(is_bottom, block.k + tile.block_depth, block.k))
