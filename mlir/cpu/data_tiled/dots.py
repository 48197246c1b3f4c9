"""The order for a few lines of one factor times a K-major other: vectors run along K.

The long factor is read where it lies and widened in registers. The lines of a register tile lie
far apart, so that each goes on into the line that follows it, and memory serves long streams.
"""

import itertools
import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from epigemm.mlir.cpu.data_tiled.factor import Factor
from epigemm.mlir.cpu.data_tiled.limbs import Limbs
from epigemm.mlir.cpu.data_tiled.packing import Packer
from epigemm.mlir.cpu.data_tiled.prefetching import prefetch_stream
from epigemm.mlir.cpu.data_tiled.streams import Stream, stream_of
from epigemm.mlir.cpu.data_tiled.tile import Block, Tile, least_that_holds, multiply_add
from epigemm.mlir.dsl.control import Branch, loop, when
from epigemm.mlir.dsl.memory import Pointer
from epigemm.mlir.dsl.values import Index, Value, constant, fma, minimum, shuffle
from epigemm.spec.limits import ceil_div
from epigemm.spec.tiling.cpu_memory import limbs_offset, scale_words
from epigemm.spec.tiling.cpu_orders import Multiplier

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
    to = scales + scale_words(tiling)
    stream, heights = stream_of(long_packer, tiling, scales), {y: x for x, y in tiling.dot_shapes}
    limbs = Limbs.of(stream, few.factor.matrix, tiling.target, to + limbs_offset(tiling))
    for block in tile.blocks(block_depth):
        packed = few_packer.pack_lines(to, few.first, few.size, block.k, block.depth)
        for width in least_that_holds(few.size, list(heights)):
            own_limbs = limbs if width == 1 and limbs_offset(tiling) else None
            whole = block.depth - block.depth % (own_limbs or stream).step
            if own_limbs:
                own_limbs.cut(packed.start, whole)
            stream.reorder(packed, few.size, whole)
            spread = ceil_div(long.size, heights[width])
            for number in loop(0, spread):
                rows = [number + x * spread for x in range(heights[width])]
                stream.start([long.first + x for x in rows], block.k, block.depth)
                for left in loop(0, few.size, width):
                    columns = [minimum(left + x, few.size - 1) for x in range(width)]
                    lines = [packed.start + x * packed.line_step for x in columns]
                    totals = _multiply(tile, stream, own_limbs, lines, block, whole)
                    for row, own in zip(rows, totals, strict=True):
                        with when(row < long.size):
                            sums = tile.sums + row * long.sums_step
                            _add([sums + x * few.sums_step for x in columns], own, block)


def _multiply(
    tile: Tile, stream: Stream, limbs: Limbs | None, lines: Sequence[Pointer], block: Block,
    whole: Value,
) -> list[list[Value]]:  # fmt: skip
    """The products of the stream's lines and these packed ones, over one block."""
    packer, rows, width = stream.packer, range(len(stream.lines)), len(lines)
    acc = [constant(0, tile.wide, stream.lanes)] * (len(rows) * width)
    for done in loop(0, whole, limbs.step if limbs else stream.step, carry=acc):
        for row in () if tile.fits_in_cache else rows:
            prefetch_stream(stream.pointer(row, done))
        if not limbs:
            _add_step(acc, stream, lines, done)
            continue
        branch = Branch(limbs.is_exact(done), carry=acc)
        with branch.taken():
            acc[:] = limbs.add(done, acc)
        with branch.otherwise():
            for part in loop(done, done + limbs.step, stream.step, carry=acc):
                _add_step(acc, stream, lines, part)
    for word, mask in packer.steps_along_k(block.depth, acc, whole):
        vectors = [packer.along_k(x, block.k, word, mask) for x in stream.lines]
        _add_products(acc, packer.multiplier, vectors, lines, word)
    return [[*map(_sum_of_lanes, acc[row * width :][:width])] for row in rows]


def _add_step(acc: list[Value], stream: Stream, lines: Sequence[Pointer], done: Value) -> None:
    rows, lanes, multiplier = range(len(stream.lines)), stream.lanes, stream.packer.multiplier

    def in_units(x: Value) -> Value:
        return x if stream.unit == 1 else x * stream.unit

    # With one line, scaling a step's sum is less work than scaling each of its planes. That sum
    # is then kept in parts, so that a multiply-add need not wait for the one before it.
    scales = [x for row in rows if (x := stream.scale(row, done)) is not None]
    scales_late, chains = bool(scales) and len(lines) == 1, [acc]
    if scales_late:
        count = min(ceil_div(_CHAINS, len(rows)), stream.step // lanes)
        chains = [[acc[0].like(-0.0)] * len(rows) for _ in range(count)]
    for offset in range(0, stream.step, stream.chunk):
        readers = [stream.planes(row, done + offset) for row in rows]
        for number, vectors in enumerate(zip(*readers, strict=True)):
            if scales and not scales_late:
                vectors = tuple(in_units(x) * y for x, y in zip(vectors, scales, strict=True))
            word = (done + offset) // multiplier.depth + number * lanes
            sums = chains[(offset // lanes + number) % len(chains)]
            _add_products(sums, multiplier, vectors, lines, word)
    if scales_late:
        totals = (in_units(reduce(operator.add, x)) for x in zip(*chains, strict=True))
        acc[:] = map(fma, totals, scales, [*acc])


def _add_products(
    sums: list[Value], multiplier: Multiplier, vectors: Sequence[Value], lines: Sequence[Pointer],
    word: Value,
) -> None:  # fmt: skip
    ys = [(line + word).load(multiplier.lanes) for line in lines]
    for at, (x, y) in enumerate(itertools.product(vectors, ys)):
        sums[at] = multiply_add(multiplier, x, y, sums[at])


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
