"""The order for a few lines of one factor times a K-major other: vectors run along K.

The long factor is read where it lies and widened in registers. The lines of a register tile lie
far apart, so that each goes on into the line that follows it, and memory serves long streams.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from epigemm.mlir.cpu.data_tiled.factor import Factor
from epigemm.mlir.cpu.data_tiled.packing import Packer
from epigemm.mlir.cpu.data_tiled.prefetching import prefetch_stream
from epigemm.mlir.cpu.data_tiled.streams import Stream, stream_of
from epigemm.mlir.cpu.data_tiled.tile import Block, Tile, least_that_holds, multiply_add
from epigemm.mlir.dsl.control import loop, when
from epigemm.mlir.dsl.memory import Pointer
from epigemm.mlir.dsl.values import Index, Value, constant, fma, minimum, shuffle
from epigemm.spec.limits import ceil_div

_CHAINS = 4


class _Side(NamedTuple):
    """A factor's lines in this tile, and the distance between the sums of two of them."""

    factor: Factor
    first: Value
    size: Value
    sums_step: Index


def compute(tile: Tile) -> None:
    """The tile has few columns. If it can, it keeps each column's sums together."""
    is_turned = tile.tiling.stores_columns
    down, across = (1, tile.tiling.column_pitch) if is_turned else (tile.columns, 1)
    long = _Side(tile.a.factor, tile.top, tile.height, down)
    _compute(tile, long, _Side(tile.b.factor, tile.left, tile.width, across), tile.block_depth)
    if is_turned:
        tile.store_columns()
    else:
        tile.store_rows(tile.sums, 0, tile.rows)


def compute_few_rows(tile: Tile) -> None:
    """The tile of a group that has few rows."""
    few = _Side(tile.a.factor, tile.top, tile.height, tile.columns)
    _compute(tile, _Side(tile.b.factor, tile.left, tile.width, 1), few, tile.tiling.dot_depth)
    tile.store_rows(tile.sums, 0, tile.rows)


def _compute(tile: Tile, long: _Side, few: _Side, block_depth: Index) -> None:
    tiling, multiplier = tile.tiling, tile.tiling.dot_multiplier
    words = tiling.dot_depth // multiplier.depth
    long_packer, few_packer = (
        Packer(x.factor, multiplier, words, tile.slices) for x in (long, few)
    )
    scales = tile.packed_b.cast(multiplier.word)
    stream, heights = stream_of(long_packer, tiling, scales), {y: x for x, y in tiling.dot_shapes}
    for block in tile.blocks(block_depth):
        to = scales + tiling.scale_words
        packed = few_packer.pack_lines(to, few.first, few.size, block.k, block.depth)
        stream.reorder(packed, few.size, block.depth)
        for width in least_that_holds(few.size, list(heights)):
            spread = ceil_div(long.size, heights[width])
            for number in loop(0, spread):
                rows = [number + x * spread for x in range(heights[width])]
                stream.start([long.first + x for x in rows], block.k, block.depth)
                for left in loop(0, few.size, width):
                    columns = [minimum(left + x, few.size - 1) for x in range(width)]
                    lines = [packed.start + x * packed.line_step for x in columns]
                    totals = _multiply(tile, stream, len(rows), lines, block)
                    for row, own in zip(rows, totals, strict=True):
                        with when(row < long.size):
                            sums = tile.sums + row * long.sums_step
                            _add([sums + x * few.sums_step for x in columns], own, block)


def _multiply(
    tile: Tile, stream: Stream, height: int, lines: Sequence[Pointer], block: Block
) -> list[list[Value]]:
    """The products of the stream's lines and these packed ones, over one block."""
    packer, lanes, width = stream.packer, stream.lanes, len(lines)

    def add(sums: list[Value], word: Value, vectors: Sequence[Value]) -> None:
        ys = [(line + word).load(lanes) for line in lines]
        for row, x in enumerate(vectors):
            for at, y in enumerate(ys, row * width):
                sums[at] = multiply_add(packer.multiplier, x, y, sums[at])

    def scaled(x: Value) -> Value:
        return x if stream.unit == 1 else x * stream.unit

    acc = [constant(0, tile.wide, lanes)] * (height * width)
    whole = block.depth // stream.step * stream.step
    for done in loop(0, whole, stream.step, carry=acc):
        if not tile.fits_in_cache:
            for row in range(height):
                prefetch_stream(stream.pointer(row, done))
        scales = [x for row in range(height) if (x := stream.scale(row, done)) is not None]
        # With one line, scaling a step's sum is less work than scaling each of its planes.
        scales_late = bool(scales) and width == 1
        # Each sum is then several, so that a multiply-add need not wait for the one before it.
        chains = min(ceil_div(_CHAINS, height), stream.step // lanes) if scales_late else 1
        sums = (
            [[constant(-0.0, tile.wide, lanes)] * height for _ in range(chains)]
            if scales_late
            else [acc]
        )
        for offset in range(0, stream.step, stream.chunk):
            readers = [stream.planes(row, done + offset) for row in range(height)]
            for number, vectors in enumerate(zip(*readers, strict=True)):
                if scales and not scales_late:
                    vectors = tuple(scaled(x) * y for x, y in zip(vectors, scales, strict=True))
                word = (done + offset) // packer.multiplier.depth + number * lanes
                add(sums[(offset // lanes + number) % chains], word, vectors)
        if scales_late:
            totals = (scaled(reduce(operator.add, x)) for x in zip(*sums, strict=True))
            acc[:] = map(fma, totals, scales, [*acc])
    for word, mask in packer.steps_along_k(block.depth, acc, whole):
        add(acc, word, [packer.along_k(x, block.k, word, mask) for x in stream.lines])
    return [[*map(_sum_of_lanes, acc[row * width :][:width])] for row in range(height)]


def _add(places: Sequence[Pointer], totals: list[Value], block: Block) -> None:
    """At an edge two places may be the same, so all are read before any is written."""
    with when(~block.is_first, carry=totals):
        totals[:] = [place.load() + total for place, total in zip(places, totals, strict=True)]
    for place, total in zip(places, totals, strict=True):
        place.store(total)


def _sum_of_lanes(x: Value) -> Value:
    while half := (x.lanes or 1) // 2:
        x = shuffle(x, x, range(half)) + shuffle(x, x, range(half, 2 * half))
    return x[0]
