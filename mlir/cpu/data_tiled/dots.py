"""The order for fewer columns than a vector has lanes: vectors run along K.

A is read where it lies and widened in registers. Each sum is a vector until the end of its block.
"""

from epigemm.mlir.cpu.data_tiled.packing import Panel
from epigemm.mlir.cpu.data_tiled.tile import Block, Tile, least_that_holds, multiply_add
from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.memory import Pointer
from epigemm.mlir.dsl.values import Value, constant, minimum, shuffle
from epigemm.spec.tiling.cpu import CACHE_LINE


def compute(tile: Tile) -> None:
    heights = {columns: rows for rows, columns in tile.tiling.dot_shapes}
    for block in tile.blocks():
        b = tile.b.pack_lines(tile.packed_b, tile.left, tile.width, block.k, block.depth)
        for row in loop(0, tile.height, tile.panel_rows):
            sums = tile.sums_of_panel(row)
            for width in least_that_holds(tile.width, list(heights)):
                for part in loop(0, tile.panel_rows, height := heights[width]):
                    for column in loop(0, tile.width, width):
                        own = sums + part * tile.columns
                        _multiply(tile, own, row + part, b, column, block, (height, width))
            with when(block.is_last):
                tile.store_rows(sums, row, tile.panel_rows)


def _multiply(
    tile: Tile, sums: Pointer, top: Value, b: Panel, left: Value, block: Block,
    shape: tuple[int, int],
) -> None:  # fmt: skip
    """Adds a few rows of A times a few columns of B to their sums."""
    rows, columns = map(range, shape)
    lines = [b.start + minimum(left + x, tile.width - 1) * b.line_step for x in columns]
    acc = [constant(0, tile.wide, tile.lanes)] * (len(rows) * len(columns))

    def add(word: Value, mask: Value | None) -> None:
        ys = [(line + word).load(tile.lanes) for line in lines]
        for row in rows:
            x = tile.a.along_k(tile.top + top + row, block.k, word, mask)
            for at, y in enumerate(ys, row * len(columns)):
                acc[at] = multiply_add(tile.multiplier, x, y, acc[at])

    # A step is a cache line of each row, since prefetching for each vector would cost too much.
    per_line, per_word = tile.a.source.matrix.dtype.count_in(CACHE_LINE), tile.multiplier.depth
    whole = block.depth // per_line * per_line
    for done in loop(0, whole, per_line, carry=acc):
        if not tile.fits_in_cache:
            tile.prefetch_stream(top, block, done, (len(rows), per_line))
        for offset in range(0, per_line // per_word, tile.lanes):
            add(done // per_word + offset, None)
    for word, mask in tile.a.steps_along_k(block.depth, acc, whole):
        add(word, mask)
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
