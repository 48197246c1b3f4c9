"""Loads a feed's step with `cp.async`, and lays it out as TMA would."""

from collections.abc import Callable

from epigemm.mlir.dsl.control import when
from epigemm.mlir.dsl.memory import Position
from epigemm.mlir.dsl.values import Value, as_value, where
from epigemm.mlir.nvidia import ptx
from epigemm.mlir.nvidia.hopper.tensor_map import TensorMap, swizzled
from epigemm.spec.tiling.hopper_feeds import Feed
from epigemm.spec.tiling.nvidia import WIDE_BYTES


def corner_of(feed: Feed, batch: Value, line: Value, k: Value) -> Position:
    """Where a step starts in the feed's matrix as it lies in memory, as its map counts."""
    row, column = (line, k) if feed.k_major else (k, line)
    return batch, row, column // 2 if feed.dtype.bits < 8 else column


def copy_step(
    feed: Feed, source: TensorMap, stage: Value, corner: Position, end: Value,
    thread: Value, threads: int, gathered: Callable[[int, Value], Value] | None = None,
) -> None:  # fmt: skip
    """Rows from `end` on become zeros, and so does what is past the end of a row.

    `gathered` gives the array's row for a row of the step, which it takes as a number and a value
    that is less than 32. The two add up to no more than the next multiple of 32.
    """
    (batch, top, left), (height, width), dtype = corner, feed.box, source.matrix.dtype
    units = width // WIDE_BYTES
    own_row, column = thread // units, left + thread % units * dtype.count_in(WIDE_BYTES)
    batch_stride, stride, _ = source.matrix.strides
    first = batch.to("i64") * batch_stride + column.to("i64")
    first += 0 if gathered else (top + own_row).to("i64") * stride
    start, rows_left = source.base + dtype.bytes_for(first), end - top - own_row
    addresses: dict[int, Value] = {}
    for box in feed.boxes:
        wanted = where(column + box.across < as_value(source.matrix.shape[2]), rows_left, 0)
        for row in range(0, height, threads // units):
            if (down := box.down + row) not in addresses:
                moved = gathered(down, own_row).to("i64") if gathered else down
                addresses[down] = start + dtype.bytes_for(moved * stride)
            # The swizzle repeats every eight rows, so most of the offset stays a constant.
            own = swizzled(thread * WIDE_BYTES + row % 8 * width, width)
            place = ptx.Place(stage + own, box.offset + (row - row % 8) * width)
            with when(row + threads // units <= height or own_row < height - row):
                origin = ptx.Place(addresses[down], dtype.bytes_for(box.across))
                ptx.copy_async(place, origin, WIDE_BYTES, (wanted, down))
