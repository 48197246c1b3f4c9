"""Where a workgroup's tile lies, and where a lane is in it."""

from dataclasses import replace

from epigemm.mlir.amd.intrinsics import in_a_scalar_register
from epigemm.mlir.amd.placement import narrow_sizes, place
from epigemm.mlir.dsl.values import Index, Value, as_value, minimum
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.parts.tile_order import TileGrid
from epigemm.spec.limits import ceil_div
from epigemm.spec.tiling.amd_scheduled import FRAGMENT, WAVE, ScheduledTiling


def grid_of(tiling: ScheduledTiling) -> TileGrid:
    return TileGrid(tiling, tiling.shape, tiling.orientation)


class Tile:
    """Each pair of values is for the rows and the columns. A lane's own are not uniform."""

    def __init__(self, frame: Frame, tiling: ScheduledTiling) -> None:
        self.frame, self.tiling = frame, tiling
        sizes = narrow_sizes(frame)
        at, number = place(frame, grid_of(tiling), sizes, tiling.target)
        at = replace(at, **{name: _uniform(value) for name, value in vars(at).items()})
        self.number, self.batch, self.slice = _uniform(number), at.batch, at.slice
        self.output_batch = at.output_batch(tiling, sizes)

        self.corner = at.top, at.left
        ends = at.bottom, tiling.orientation.pair(sizes.m, sizes.n)[1]
        self.existing = tuple(
            size if self.is_multiple(axis, size) else minimum(end - start, size)
            for axis, (start, end, size) in enumerate(
                zip(self.corner, ends, tiling.shape, strict=True)
            )
        )

        slices = tiling.slices_in(sizes)
        self.slice_count = _uniform(slices.number)
        self.first_k: Index = 0
        self.length: Index = sizes.k  # of its slice of K, or of its group
        if tiling.problem.k_groups:
            self.first_k, self.length = at.first_k, at.depth
        elif tiling.has_slices:
            self.first_k = _uniform(at.slice * slices.length)
            self.length = _uniform(minimum(sizes.k - self.first_k, slices.length))
        self.steps: Index = ceil_div(self.length, tiling.depth)

        self.thread = frame.thread()
        self.wave, self.lane = _uniform(self.thread // WAVE), self.thread % WAVE
        # A matrix instruction gives each lane one line of a fragment, and each quarter a run of K.
        self.line, self.quarter = self.lane % FRAGMENT, self.lane // FRAGMENT
        (rows, columns), across = tiling.wave_shape, tiling.wave_grid[1]
        self.wave_corner = self.wave // across * rows, self.wave % across * columns

    def is_multiple(self, axis: int, granule: int) -> bool:
        """Whether the rows (0) or the columns (1) of every product are a multiple of this."""
        tiling = self.tiling
        return tiling.problem.is_multiple_in_groups(tiling.orientation.axes[axis], granule)


def _uniform(value: Index) -> Value:
    return in_a_scalar_register(value) if isinstance(value, Value) else as_value(value)
