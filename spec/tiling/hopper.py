"""What a config implies on Hopper: which warps compute what, and what lies where in shared memory.

The *rows* are wgmma's M, which comes in blocks of 64, and the *columns* its N, which is finer. They
are the output's own if it is row-major and the warps lie along M. A column-major output transposes
the product, and so do warps that lie along N. Shared memory is swizzled in lines of 128 bytes, and
an *atom* is that much of K.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from epigemm.spec.config import Pipeline
from epigemm.spec.dtypes import U8, DType
from epigemm.spec.limits import ceil_div, round_up
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Extents, Matrix
from epigemm.spec.tiling.nvidia import WARP_ROWS, NvidiaTiling, aligned, orientation_of
from epigemm.spec.tiling.orientation import Orientation
from epigemm.spec.tiling.slices import Slices

ATOM_BYTES = 128
ATOM_ALIGNMENT = 1024  # the swizzle repeats every eight lines
TMA_ALIGNMENT = 16
TENSOR_MAP_BYTES = 128
WGMMA_ROWS, WGMMA_BYTES = 64, 32  # the M of an instruction, and its K in bytes

_MOST_STAGED_BITS = 64  # for each element, over the Ds and again over the outputs
_BARRIER_BYTES, _SCRATCH_BYTES = 1024, 4 * TENSOR_MAP_BYTES
_HEAD_BYTES = 5 * 2**14  # about what could arrive while the tensor maps are built and fetched
_ENOUGH_STAGES, _MOST_USEFUL_STAGES = 4, 8


def operand_types(problem: Problem) -> tuple[DType, DType] | None:
    """The types in which wgmma multiplies A and B, or None if it would lose precision."""
    a, b = problem.signature.a.dtype, problem.signature.b.dtype
    if (a.is_fp8 and b.is_fp8) or a is b is U8:
        return a, b
    return (product, product) if (product := problem.product_type).bits <= 16 else None


@dataclass(frozen=True)
class Feed:
    """How one factor reaches shared memory."""

    binding: int
    side: int  # 0 if it gives the tile's rows, and 1 if it gives columns
    product: int  # 1 in the second half of the summed form's main loop, and otherwise 0
    offset: int  # where its lines start, in bytes from the start of an atom
    dtype: DType
    repacked: bool  # TMA or wgmma cannot take it as it lies, so a first kernel copies it
    k_major: bool
    lines: int  # how many of the tile's rows or columns are loaded
    box: tuple[int, int]  # what TMA moves at once, which is one atom wide
    # TMA fills a line outside the matrix several times more slowly than it loads one. So a last
    # tile that may be cut short has a tensor map of its own, whose box has only the real lines.
    has_edge: bool

    @property
    def atom_bytes(self) -> int:
        """The bytes that all its lines take for one atom of K."""
        return self.lines * ATOM_BYTES


@dataclass(frozen=True)
class HopperTiling(NvidiaTiling):
    # The tile

    @property
    def is_turned(self) -> bool:
        """Whether the warps lie along the second side of the config's tile."""
        return self.config.waves[1] > 1

    @property
    def rows(self) -> int:
        return self.config.tile[self.is_turned]

    @property
    def columns(self) -> int:
        return self.config.tile[not self.is_turned]

    @property
    def width(self) -> int:
        """The columns of the output that a tile covers. A pair's products take half each."""
        return self.columns // self.problem.accumulators

    @property
    def warp_width(self) -> int:
        return self.width

    @cached_property
    def orientation(self) -> Orientation:
        return Orientation(orientation_of(self.problem).is_transposed != self.is_turned)

    @property
    def slice_granule(self) -> int:
        return self.depth

    def cut(self, k: int) -> Slices:
        """TMA cannot stop inside a step, so a slice is whole steps even if that makes fewer."""
        return Slices.in_multiples(max(k, 1), self.config.split_k, self.depth)

    def product_steps(self, extents: Extents) -> Any:
        return ceil_div(self.slices_in(extents).length, self.depth)

    def k_steps(self, extents: Extents) -> Any:
        """How many steps a tile's main loop has, unless it is in the tail."""
        return self.product_steps(extents) * self.products

    @property
    def splits_tail(self) -> bool:
        return self.config.tail_split > 1

    def tile_count(self, call: Extents) -> int:
        """How many tiles a call has, on the host."""
        down, across = self.orientation.pair(max(call.m, 1), max(call.n, 1))
        return int(ceil_div(down, self.rows) * ceil_div(across, self.width) * max(call.batch, 1))

    def tail_slices(self, call: Extents) -> int:
        """How many slices the scheduler cuts each tile of the last wave into."""
        if not (self.splits_tail and (tail := self.tile_count(call) % call.units)):
            return 1
        return int(min(call.split, max(self.k_steps(call), 1), call.units // tail))

    @property
    def choices(self) -> dict[str, int]:
        """The grid follows the device's SMs, unless every tile has a thread block of its own."""
        tail = {"split": self.config.tail_split} if self.splits_tail else {}
        blocks = self.tile_count(self.problem.largest) * self.config.split_k
        is_one_wave = blocks <= self.target.compute_units and not (tail or self.problem.groups)
        return (
            super().choices | tail | ({} if is_one_wave else {"units": self.target.compute_units})
        )

    # Threads

    @property
    def is_pingpong(self) -> bool:
        return self.config.pipeline is Pipeline.WGMMA_PINGPONG

    @property
    def warpgroups_per_tile(self) -> int:
        return max(self.config.waves) // 4

    @property
    def consumer_warpgroups(self) -> int:
        return 2 if self.is_pingpong else self.warpgroups_per_tile

    @property
    def consumer_warps(self) -> int:
        return 4 * self.consumer_warpgroups

    @property
    def threads(self) -> int:
        return 128 * (1 + self.consumer_warpgroups)

    @property
    def row_blocks(self) -> int:
        """How many blocks of 64 rows each consumer warpgroup multiplies."""
        return self.rows // self.warpgroups_per_tile // WGMMA_ROWS

    @property
    def accumulators(self) -> int:
        """The registers in which each consumer thread holds sums."""
        return (self.row_blocks + self.promotes) * self.columns // 2

    # The main loop

    @cached_property
    def _types(self) -> tuple[DType, DType]:
        types = operand_types(self.problem)
        assert types
        return self.orientation.pair(*types)

    @property
    def atom_depth(self) -> int:
        return self._types[0].count_in(ATOM_BYTES)

    @property
    def atoms(self) -> int:
        """How many atoms of K a step has."""
        return self.depth // self.atom_depth

    @property
    def promotes(self) -> bool:
        """Whether sums move to f32 after each atom. The fp8 instructions keep about 14 bits."""
        return self._types[0].is_fp8

    @cached_property
    def feeds(self) -> list[Feed]:
        """The rows' factor comes first, then the columns', and then any second factors."""
        operands = self._operands
        rows = self._feed(operands.a, 0, self.rows, 0)
        is_halved = operands.b1 and not self.problem.is_summed
        lines = self.width if is_halved else self.columns
        feeds = [rows, columns := self._feed(operands.b, 1, lines, rows.atom_bytes)]
        if operands.a1 and operands.b1:
            seconds = zip(feeds, (operands.a1, operands.b1), strict=True)
            return feeds + [replace(x, binding=y.binding, product=1) for x, y in seconds]
        if operands.b1:
            end = columns.offset + columns.atom_bytes
            feeds.append(replace(columns, binding=operands.b1.binding, offset=end))
        return feeds

    @property
    def repacked(self) -> list[tuple[int, DType]]:
        return [(feed.binding, feed.dtype) for feed in self.feeds if feed.repacked]

    def _feed(self, factor: Matrix, side: int, lines: int, offset: int) -> Feed:
        problem, dtype, height = self.problem, self._types[side], self.atom_depth
        is_grouped = problem.groups and side == 0
        is_half = side == 1 and lines < self.columns  # the other half must follow it with no gap
        # wgmma transposes only 16-bit types, and they are loaded in squares.
        readable = factor.is_k_major or (dtype.bits == 16 and not (is_half and lines % height))
        is_aligned = factor.binding in aligned(problem).strides
        if is_grouped and not factor.is_k_major:
            is_aligned = False  # a group may start at any row, but a box must start on 16 bytes
        repacked = not (factor.dtype is dtype and readable and is_aligned)
        if k_major := repacked or factor.is_k_major:
            # Lines past the operand's end, or past a group's, only make results that are unused.
            lines = lines if is_half else min(lines, round_up(max(factor.shape[1], 1), 8))
            height = min(lines, WGMMA_ROWS) if is_grouped else lines
        lines, box = round_up(lines, height), (height, self.atom_depth)
        granule = lines // 2 if side == 1 and problem.is_interleaved else lines
        is_ragged = not problem.is_multiple(factor.axes[0], granule)
        has_edge = k_major and is_ragged and not problem.groups
        return Feed(factor.binding, side, 0, offset, dtype, repacked, k_major, lines, box, has_edge)

    @cached_property
    def atom_bytes(self) -> int:
        """The bytes of a stage for each atom of K."""
        return sum(feed.atom_bytes for feed in self.feeds if not feed.product)

    @property
    def stage_bytes(self) -> int:
        return self.atoms * self.atom_bytes

    @property
    def head_steps(self) -> int:
        """How many of a block's first steps the consumers load themselves. See `HeadStart`."""
        wanted = min(ceil_div(_HEAD_BYTES, self.stage_bytes), self.config.stages, 8)
        # It copies 16 bytes at a time, and must not pass the end of a line.
        whole = aligned(self.problem).lines
        is_safe = all(feed.k_major or feed.binding in whole for feed in self.feeds)
        return int(wanted) if is_safe and not self.problem.groups else 0

    # The epilogue. Each warp moves its 16 rows through shared memory, a chunk of columns at a time.

    @cached_property
    def staged_ds(self) -> dict[int, DType]:
        """The types of the Ds that pass through shared memory, by their bindings."""
        return self._staged(self._operands.ds)

    @cached_property
    def staged_outputs(self) -> dict[int, DType]:
        return self._staged(self._operands.outputs)

    def _staged(self, sides: Sequence[Matrix]) -> dict[int, DType]:
        staged: dict[int, DType] = {}
        for side in () if self.is_split else sides:
            fits = sum(x.bits for x in (*staged.values(), side.dtype)) <= _MOST_STAGED_BITS
            if fits and side.dtype.bits <= 32 and 0 not in side.strides[1:]:
                staged[side.binding] = side.dtype
        return staged

    @cached_property
    def mapped(self) -> list[int]:
        """The staged operands that TMA moves: those with whole, aligned lines.

        A box must start on 16 bytes, and a group may start at any row.
        """
        staged = (self.staged_ds | self.staged_outputs).keys() & aligned(self.problem).lines
        sides = (x for x in self._operands if x.binding in staged)
        return [x.binding for x in sides if x.layout == "R" or not self.problem.groups]

    @property
    def tensor_maps(self) -> int:
        """How many descriptors each thread block has room for."""
        return len(self.mapped) + sum(1 + feed.has_edge for feed in self.feeds)

    @cached_property
    def chunk_columns(self) -> int:
        widths = [x.bits for x in (*self.staged_ds.values(), *self.staged_outputs.values())]
        return 64 if self.width % 64 < 32 and max(widths, default=16) <= 16 else 32

    @property
    def chunks(self) -> int:
        """Columns that do not fill a chunk go straight between registers and global memory."""
        return self.row_blocks * (self.width // self.chunk_columns)

    def box_bytes(self, dtype: DType) -> int:
        """The bytes of one chunk of an operand."""
        return int(dtype.bytes_for(WARP_ROWS * self.chunk_columns))

    @cached_property
    def slots(self) -> tuple[int, int]:
        """How many chunks of the Ds, and of the outputs, fit in a warp's share of what is left."""
        room = self._room - self.config.stages * self.stage_bytes
        depths = [depth for depth in (4, 3, 2, 1) if self.chunks % depth == 0]
        choices = ((ds, outputs) for ds in depths for outputs in (2, 1))
        return next((x for x in choices if self._slots_bytes(*x) <= room), (1, 1))

    def _slots_bytes(self, ds: int, outputs: int) -> int:
        d_bytes, output_bytes = self._slot_bytes
        return self.consumer_warps * (ds * d_bytes + outputs * output_bytes)

    @cached_property
    def _slot_bytes(self) -> list[int]:
        return [
            sum(round_up(self.box_bytes(dtype), ATOM_ALIGNMENT) for dtype in staged.values())
            for staged in (self.staged_ds, self.staged_outputs)
        ]

    # Shared memory holds slack for alignment, the stages, the slots, and then the barriers.

    def with_best_stages(self) -> Self:
        """As many stages as fit, except that beyond four a second slot is worth more."""
        most, roomy = (
            (self._room - self._slots_bytes(slots, slots)) // self.stage_bytes for slots in (1, 2)
        )
        stages = max(min(most, _ENOUGH_STAGES), min(roomy, _MOST_USEFUL_STAGES), 2)
        return replace(self, config=replace(self.config, stages=stages))

    @cached_property
    def _overreach(self) -> int:
        """The bytes past the last stage that wgmma reads where fewer lines are loaded."""
        ends = self.rows * ATOM_BYTES, self.feeds[1].offset + self.columns * ATOM_BYTES
        return max(*ends, self.atom_bytes) - self.atom_bytes

    @property
    def _room(self) -> int:
        """The bytes that the stages and the slots can share."""
        others = ATOM_ALIGNMENT + self._overreach + _SCRATCH_BYTES + _BARRIER_BYTES
        return self.target.shared_bytes - others

    @property
    def ring_bytes(self) -> int:
        return self.config.stages * self.stage_bytes + self._overreach

    @cached_property
    def scratch_offset(self) -> int:
        """Each of the producer's warps has room there to build a tensor map."""
        return self.ring_bytes + self._slots_bytes(*self.slots)

    @property
    def barriers_offset(self) -> int:
        return self.scratch_offset + _SCRATCH_BYTES

    @property
    def shared_bytes(self) -> int:
        return ATOM_ALIGNMENT + self.barriers_offset + _BARRIER_BYTES
