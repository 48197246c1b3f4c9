"""The tilings of the `linalg` form, where IREE does most of the work. AMD's builds on these."""

from dataclasses import dataclass
from functools import cached_property

from epigemm.spec.dtypes import DType
from epigemm.spec.limits import ceil_div, round_up
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Matrix
from epigemm.spec.targets.cpu import Cpu
from epigemm.spec.targets.nvidia import NvidiaGpu
from epigemm.spec.tiling.base import GpuConfig, Tiling
from epigemm.spec.tiling.intermediates import product_operands
from epigemm.spec.tiling.slices import Slices

_LEAST_NOMINAL_STEPS = 2**14  # so that no other loop of the kernel is nearly as long


def needs_own_grid(problem: Problem) -> bool:
    """Whether each workgroup must find its own tile, where otherwise IREE could deal them out.

    IREE derives its grid on the host, which does not have a grouped product's offsets. It also
    gives all workgroups one length of K, and the last slice of an open K may have any length.
    """
    return bool(problem.groups or problem.open_ranges.keys() - {"m"})


@dataclass(frozen=True)
class TileAndFuseTiling(Tiling):
    """A tiling for IREE's TileAndFuse pipeline, on any GPU. A factor is A or B."""

    config: GpuConfig

    @cached_property
    def tile(self) -> dict[str, int]:
        return dict(zip("mnk", self.config.tile, strict=True))

    @property
    def slice_granule(self) -> int:
        return self.loop_granule

    @property
    def has_open_sizes(self) -> bool:
        """Whether more than M is open."""
        return bool(self.problem.open_ranges.keys() - {"m"})

    @property
    def has_nominal_loop(self) -> bool:
        """Whether IREE is given a fixed K in place of an open one. See `mlir.linalg.amendments`."""
        return self.has_open_k

    @property
    def needs_amending(self) -> bool:
        return self.has_open_sizes

    @property
    def loop_granule(self) -> int:
        """The main loop covers a multiple of this much K."""
        return self.tile["k"]

    @property
    def longest_slice(self) -> int:
        """With an open K this is the whole of it, since a launch may choose not to split."""
        return int(self.problem.largest.k if self.has_open_k else self.slices.length)

    @property
    def steps(self) -> int:
        """How many times the main loop runs at most, as IREE sees it."""
        if not self.has_nominal_loop:
            return ceil_div(self.longest_slice, self.tile["k"])
        depth = max(self.longest_slice, _LEAST_NOMINAL_STEPS * self.tile["k"])
        return round_up(depth, self.loop_granule) // self.tile["k"]

    @property
    def has_whole_tiles(self) -> bool:
        """Whether every tile can be computed and stored as if it were whole."""
        return all(self.is_multiple(x, self.tile[x]) for x in "mn")

    @property
    def staged_bytes(self) -> int:
        """With open sizes, IREE passes the results of a tile that is cut through shared memory."""
        problem, elements = self.problem, self.tile["m"] * self.tile["n"]
        if self.has_whole_tiles or not self.has_open_sizes:
            return 0
        outputs = [x.dtype for x in product_operands(problem, problem.largest, {}).outputs]
        return sum(
            x.bytes_for(elements)
            for x in ([problem.accumulator_type] if self.is_split else outputs)
        )

    def masks(self, factor: Matrix) -> bool:
        """Whether the loads of this factor must know where K ends."""
        return not self.is_multiple("k", self.loop_granule)

    def is_multiple(self, axis: str, granule: int) -> bool:
        """Whether the extent along `axis` is a multiple of `granule`, in every slice and group."""
        if axis == "m" and self.problem.groups:
            return granule == 1
        is_cut_evenly = axis != "k" or self.has_slices_of(granule)
        return is_cut_evenly and self.problem.is_multiple(axis, granule)

    def has_slices_of(self, granule: int) -> bool:
        """Whether every slice of K but the last is a multiple of `granule`."""
        length = self.slice_granule if self.has_open_k else self.slices.length
        return not self.is_split or length % granule == 0


@dataclass(frozen=True)
class NvidiaLinalgTiling(TileAndFuseTiling):
    target: NvidiaGpu

    def cut(self, k: int) -> Slices:
        return Slices.of(k, self.config.split_k, self.config.tile[2], 16)

    @property
    def operand_type(self) -> DType:
        """The type that A and B are converted to on their way into shared memory."""
        return self.target.linalg_operand_type(self.problem.product_type)


@dataclass(frozen=True)
class CpuLinalgTiling(Tiling):
    target: Cpu

    def cut(self, k: int) -> Slices:
        # IREE fails on a strided operand whose slices are one element long.
        return Slices.of(k, min(self.config.split_k, max(k // 2, 1)), 16)
