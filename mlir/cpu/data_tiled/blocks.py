"""The usual order: a block of B stays in L2, while panels of A pass down the tile through L1."""

from epigemm.mlir.cpu.data_tiled.prefetching import Shape, walk
from epigemm.mlir.cpu.data_tiled.tile import Block, Prefetcher, Tile, least_that_holds
from epigemm.mlir.dsl.control import Branch, loop, when
from epigemm.mlir.dsl.memory import Pointer, Position
from epigemm.mlir.dsl.values import Value, minimum, multiple_of, where
from epigemm.spec.limits import ceil_div, round_up
from epigemm.spec.tiling.cpu import may_stream_a


def compute(tile: Tile) -> None:
    streams_a = may_stream_a(tile.problem, tile.panel_columns, tile.multiplier)
    place_a = tile.a.in_place_or_packed if streams_a else tile.a.pack
    for block in tile.blocks():
        k, depth = block.k, block.depth
        tile.b.pack_panels(tile.packed_b, tile.left, tile.width, tile.panel_columns, k, depth)
        for row in loop(0, tile.height, tile.panel_rows):
            sums = tile.sums_of_panel(row)
            a = place_a(tile.packed_a, tile.top + row, tile.panel_rows, k, depth)
            for column in loop(0, tile.width, tile.panel_columns):
                if streams_a:
                    operands = _stream_prefetcher(tile, block, row)
                else:
                    operands = _prefetcher(tile, block, row, column)
                fetch = _with_next_sums(tile, operands, sums, column)
                b = tile.packed_b + column * tile.words
                for width in least_that_holds(tile.width - column, _widths(tile)):
                    tile.multiply(sums + column, a, b, block, fetch, (tile.panel_rows, width))
            with when(block.is_last):
                tile.store_rows(sums, row, tile.panel_rows)


def _widths(tile: Tile) -> list[int]:
    """A fixed N has a register tile that suits it. An open one also needs one of half the width."""
    half = round_up(tile.panel_columns // 2, tile.lanes)
    is_open = not isinstance(tile.b.lines, int) and multiple_of(tile.b.lines) % tile.panel_columns
    return [tile.panel_columns, *[half] * bool(is_open and half < tile.panel_columns)]


def _with_next_sums(tile: Tile, operands: Prefetcher, sums: Pointer, column: Value) -> Prefetcher:
    is_rightmost = column + tile.panel_columns >= tile.width
    upcoming = sums + where(
        is_rightmost, tile.panel_rows * tile.columns, column + tile.panel_columns
    )

    def fetch(step: Value) -> None:
        if not tile.fits_in_cache:
            operands(step)
        if tile.has_blocks is not False:
            tile.prefetch_row(upcoming + minimum(step, tile.panel_rows - 1) * tile.columns)

    return fetch


def _stream_prefetcher(tile: Tile, block: Block, row: Value) -> Prefetcher:
    return lambda step: tile.prefetch_stream(row, block, step * tile.multiplier.vector_depth)


def _prefetcher(tile: Tile, block: Block, row: Value, column: Value) -> Prefetcher:
    """Each register tile fetches a share of what comes next: A's panel, and B's block or the Ds."""
    top, next_k = tile.top + row, block.k + tile.block_depth
    rows, columns = (tile.height, tile.width) if tile.is_fitted else (tile.rows, tile.columns)
    steps = tile.block_depth // tile.multiplier.vector_depth
    part, parts = column // tile.panel_columns, ceil_div(columns, tile.panel_columns)
    is_bottom = row + tile.panel_rows >= tile.height
    below = where(is_bottom, tile.top, top + tile.panel_rows), where(is_bottom, next_k, block.k)
    corner: Position
    shape: Shape
    corner, shape = (tile.batch, *below), (tile.panel_rows, tile.block_depth)
    a = walk(tile.a.source, corner, shape, part, parts, steps)
    corner, shape = (tile.output_batch, top, tile.left), (tile.panel_rows, columns)
    sides = [walk(x, corner, shape, part, parts, steps) for x in tile.epilogue.whole_operands]
    part = part + row // tile.panel_rows * parts
    parts = parts * ceil_div(rows, tile.panel_rows)
    corner, shape = (tile.batch, tile.left, next_k), (columns, tile.block_depth)
    b = walk(tile.b.source, corner, shape, part, parts, steps)

    def fetch(step: Value) -> None:
        a.fetch(step)
        ending = Branch(block.is_last)
        with ending.taken():
            for side in sides:
                side.fetch(step)
        with ending.otherwise():
            b.fetch(step)

    return fetch
