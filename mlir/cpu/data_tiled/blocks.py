"""The usual order: a block of B stays in L2, while panels of A pass down the tile through L1."""

from epigemm.mlir.cpu.data_tiled.prefetching import walk
from epigemm.mlir.cpu.data_tiled.tile import Block, Prefetcher, Tile
from epigemm.mlir.dsl.control import Branch, loop, when
from epigemm.mlir.dsl.memory import Pointer, Position
from epigemm.mlir.dsl.values import Value, minimum, where


def compute(tile: Tile) -> None:
    # Packing pays by reuse, and a tile that is one panel wide has none.
    is_narrow = tile.columns == tile.panel_columns and not tile.problem.groups
    streams_a = is_narrow and tile.a.is_packed_already(tile.panel_rows)
    for block in tile.blocks():
        k, depth = block.k, block.depth
        tile.b.pack_panels(tile.packed_b, tile.left, tile.width, tile.panel_columns, k, depth)
        for row in loop(0, tile.height, tile.panel_rows):
            top, sums = tile.top + row, tile.sums_of_panel(row)
            if streams_a:
                a = tile.a.in_place(top, k)
            else:
                a = tile.a.pack(tile.packed_a, top, tile.panel_rows, k, depth)
            for column in loop(0, tile.width, tile.panel_columns):
                if streams_a:
                    operands = _stream_prefetcher(tile, block, row)
                else:
                    operands = _prefetcher(tile, block, row, column)
                fetch = _with_next_sums(tile, operands, sums, column)
                tile.multiply(sums + column, a, tile.packed_b + column * tile.words, block, fetch)
            with when(block.is_last):
                tile.store_rows(sums, row, tile.panel_rows)


def _with_next_sums(tile: Tile, operands: Prefetcher, sums: Pointer, column: Value) -> Prefetcher:
    is_rightmost = column + tile.panel_columns >= tile.width
    upcoming = sums + where(
        is_rightmost, tile.panel_rows * tile.columns, column + tile.panel_columns
    )

    def fetch(step: Value) -> None:
        if not tile.fits_in_cache:
            operands(step)
        if not tile.is_only_block:
            tile.prefetch_row(upcoming + minimum(step, tile.panel_rows - 1) * tile.columns)

    return fetch


def _stream_prefetcher(tile: Tile, block: Block, row: Value) -> Prefetcher:
    return lambda step: tile.prefetch_stream(row, block, step * tile.multiplier.vector_depth)


def _prefetcher(tile: Tile, block: Block, row: Value, column: Value) -> Prefetcher:
    """Each register tile fetches a share of what comes next: A's panel, and B's block or the Ds."""
    top, next_k, steps = tile.top + row, block.k + tile.block_depth, tile.words // tile.lanes
    part, parts = column // tile.panel_columns, tile.columns // tile.panel_columns
    is_bottom = row + tile.panel_rows >= tile.height
    below = where(is_bottom, tile.top, top + tile.panel_rows), where(is_bottom, next_k, block.k)
    corner: Position
    corner, shape = (tile.batch, *below), (tile.panel_rows, tile.block_depth)
    a = walk(tile.a.source, corner, shape, part, parts, steps)
    corner, shape = (tile.output_batch, top, tile.left), (tile.panel_rows, tile.columns)
    sides = [walk(x, corner, shape, part, parts, steps) for x in tile.epilogue.whole_operands]
    part = part + row // tile.panel_rows * parts
    parts = parts * (tile.rows // tile.panel_rows)
    corner, shape = (tile.batch, tile.left, next_k), (tile.columns, tile.block_depth)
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
