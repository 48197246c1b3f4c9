"""Loads a feed's step with `cp.async`, and lays it out as TMA would."""

from collections.abc import Sequence
from typing import NamedTuple

from epigemm.mlir.dsl.control import when
from epigemm.mlir.dsl.memory import Position
from epigemm.mlir.dsl.values import Value, as_value, where
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.hopper.tensor_map import TensorMap, swizzled
from epigemm.spec.tiling.hopper_feeds import Box, Feed
from epigemm.spec.tiling.nvidia import WIDE_BYTES


def corner_of(feed: Feed, batch: Value, line: Value, k: Value) -> Position:
    """Where a step starts in the feed's matrix as it lies in memory, as its map counts."""
    row, column = (line, k) if feed.k_major else (k, line)
    return batch, row, column // 2 if feed.dtype.bits < 8 else column


class _Round(NamedTuple):
    """In a round each thread copies a part of one row, to each box of those side by side."""

    top: int  # the step's row at which the boxes start
    row: int  # the first thread's, from there
    rows_left: int  # from that row to the boxes' end
    boxes: list[Box]


def _rounds(feed: Feed, threads: int) -> list[_Round]:
    """The boxes of a K-major feed lie below one another in the stage, so they count as one."""
    height, width = feed.box
    height = feed.lines if feed.k_major else height
    tops = dict.fromkeys(box.down for box in feed.boxes if box.down % height == 0)
    return [
        _Round(top, row, height - row, [box for box in feed.boxes if box.down == top])
        for top in tops
        for row in range(0, height, threads * WIDE_BYTES // width)
    ]


def rows_of(feed: Feed, thread: Value, threads: int) -> list[Value]:
    """The rows of the step of which a thread copies a part."""
    own_row = thread // (feed.box[1] // WIDE_BYTES)
    return [own_row + (x.top + x.row) for x in _rounds(feed, threads)]


def copy_step(
    feed: Feed, source: TensorMap, stage: Value, corner: Position, end: Value,
    thread: Value, threads: int, gathered: Sequence[Value] | None = None,
) -> None:  # fmt: skip
    """Rows from `end` on become zeros, and so does what is past the end of a row.

    `gathered` has the array's row for each of `rows_of`. Such an array spans less than 2 GiB.
    """
    (batch, top, left), width, dtype = corner, feed.box[1], source.matrix.dtype
    units = width // WIDE_BYTES
    own_row, column = thread // units, left + thread % units * dtype.count_in(WIDE_BYTES)
    batch_stride, stride, _ = source.matrix.strides
    first = batch.to("i64") * batch_stride + column.to("i64")
    first += 0 if gathered else (top + own_row).to("i64") * stride
    start, rows_left = source.base + dtype.bytes_for(first), end - top - own_row
    for number, (first_row, row, room, boxes) in enumerate(_rounds(feed, threads)):
        if gathered:
            address = ptx.moved(start, gathered[number] * as_value(stride), dtype.bytes_for(1))
        else:
            address = start + dtype.bytes_for((first_row + row) * stride)
        # The swizzle repeats every eight rows, so most of the offset stays a constant.
        own = stage + swizzled(thread * WIDE_BYTES + row % 8 * width, width)
        with when(threads // units <= room or own_row < room):
            for offset, _, across in boxes:
                wanted = where(column + across < as_value(source.matrix.shape[2]), rows_left, 0)
                place = ptx.Place(own, offset + (row - row % 8) * width)
                origin = ptx.Place(address, dtype.bytes_for(across))
                ptx.copy_async(place, origin, WIDE_BYTES, (wanted, first_row + row))
