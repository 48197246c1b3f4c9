"""The order for fewer columns than a vector has lanes: vectors run along K.

A is read where it lies and widened in registers. Each sum is a vector until the end of its block.
"""

from epigemm.mlir.cpu.data_tiled.packing import Panel
from epigemm.mlir.cpu.data_tiled.tile import Block, Tile, multiply_add
from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.memory import Pointer
from epigemm.mlir.dsl.values import Value, constant, minimum, shuffle


def compute(tile: Tile) -> None:
    for block in tile.blocks():
        b = tile.b.pack_lines(tile.packed_b, tile.left, tile.width, block.k, block.depth)
        for row in loop(0, tile.height, tile.panel_rows):
            sums = tile.sums_of_panel(row)
            for column in loop(0, tile.width, tile.panel_columns):
                _multiply(tile, sums, row, b, column, block)
            with when(block.is_last):
                tile.store_rows(sums, row, tile.panel_rows)


def _multiply(tile: Tile, sums: Pointer, top: Value, b: Panel, left: Value, block: Block) -> None:
    """Adds a few rows of A times a few columns of B to their sums."""
    rows, columns = range(tile.panel_rows), range(tile.panel_columns)
    lines = [b.start + minimum(left + x, tile.width - 1) * b.line_step for x in columns]
    acc = [constant(0, tile.wide, tile.lanes)] * (len(rows) * len(columns))
    for word, mask in tile.a.steps_along_k(block.depth, carry=acc):
        if not tile.fits_in_cache:
            tile.prefetch_stream(top, block, word * tile.multiplier.depth)
        ys = [(line + word).load(tile.lanes) for line in lines]
        for row in rows:
            x = tile.a.along_k(tile.top + top + row, block.k, word, mask)
            for at, y in enumerate(ys, row * len(columns)):
                acc[at] = multiply_add(tile.multiplier, x, y, acc[at])
    places = [sums + (left + (row * tile.columns + column)) for row in rows for column in columns]
    totals = [_sum_of_lanes(x) for x in acc]
    with when(~block.is_first, carry=totals):
        totals[:] = [place.load() + total for place, total in zip(places, totals, strict=True)]
    for place, total in zip(places, totals, strict=True):
        place.store(total)


def _sum_of_lanes(x: Value) -> Value:
    while half := (x.lanes or 1) // 2:
        x = shuffle(x, x, range(half)) + shuffle(x, x, range(half, 2 * half))
    return x[0]
