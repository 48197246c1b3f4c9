"""What a config implies on Hopper: which warps compute what, and what lies where in shared memory.

The *rows* are wgmma's M, which comes in blocks of 64, and the *columns* its N, which is finer. They
are the output's own if it is row-major and the warps lie along M. A column-major output transposes
the product, and so do warps that lie along N.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from epigemm.spec.config import Pipeline
from epigemm.spec.dtypes import F32, DType
from epigemm.spec.limits import ceil_div, round_up
from epigemm.spec.quantization import Scaling
from epigemm.spec.signature import Extents, Matrix
from epigemm.spec.tiling.hopper_feeds import (
    ATOM_ALIGNMENT,
    ATOM_BYTES,
    WGMMA_ROWS,
    Feed,
    Stage,
    Table,
    operand_types,
)
from epigemm.spec.tiling.nvidia import WARP_ROWS, NvidiaTiling, aligned, orientation_of
from epigemm.spec.tiling.orientation import Orientation
from epigemm.spec.tiling.slices import Slices

ASSISTANTS = 3  # the warps of the producer that do not drive TMA
ASSISTING_THREADS = 32 * ASSISTANTS
TMA_ALIGNMENT = 16
TENSOR_MAP_BYTES = 128

_MOST_STAGED_BITS = 64  # for each element, over the Ds and again over the outputs
_BARRIER_BYTES, _SCRATCH_BYTES = 1024, 4 * TENSOR_MAP_BYTES
_HEAD_BYTES = 5 * 2**14  # about what could arrive while the tensor maps are built and fetched
_ENOUGH_STAGES, _MOST_USEFUL_STAGES = 4, 8
_SCALES_PER_FILL = 4  # of each line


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

    @cached_property
    def halves(self) -> tuple[int, int]:
        """How many products share the rows, and the columns. A pair's take half each."""
        return self.orientation.pair(1, self.problem.accumulators)

    @property
    def height(self) -> int:
        """The rows of the output that a tile covers."""
        return self.rows // self.halves[0]

    @property
    def width(self) -> int:
        return self.columns // self.halves[1]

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
        return int(ceil_div(down, self.height) * ceil_div(across, self.width) * max(call.batch, 1))

    def tail_slices(self, call: Extents) -> int:
        """How many slices the scheduler cuts each tile of the last wave into."""
        if not (self.splits_tail and (tail := self.tile_count(call) % call.units)):
            return 1
        return int(self.slices_for_tail(call, max(self.k_steps(call), 1), tail))

    @staticmethod
    def slices_for_tail(
        extents: Extents, steps: Any, tiles: Any, lesser: Callable[[Any, Any], Any] = min
    ) -> Any:
        """Each slice needs a step and an SM. A kernel passes its own `lesser`, for its values."""
        return lesser(lesser(extents.split, steps), extents.units // tiles)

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
    def output_blocks(self) -> int:
        """How many blocks of the output those give. With a pair as the rows, it is half."""
        return self.row_blocks // self.halves[0]

    @property
    def accumulators(self) -> int:
        """The registers in which each consumer thread holds sums."""
        return (self.row_blocks + self.promotes) * self.columns // 2

    # The main loop

    @cached_property
    def types(self) -> tuple[DType, DType]:
        """The types in which wgmma multiplies the rows' factor and the columns'."""
        types = operand_types(self.problem)
        assert types
        return self.orientation.pair(*types)

    @property
    def atom_depth(self) -> int:
        return self.types[0].count_in(ATOM_BYTES)

    @property
    def atoms(self) -> int:
        """How many atoms of K a step has."""
        return self.depth // self.atom_depth

    @property
    def promotes(self) -> bool:
        """Whether sums move to f32 as they go, to be scaled or since fp8's keep about 14 bits."""
        return self.types[0].is_fp8 or (self.problem.is_quantized and self.types[0].is_integer)

    @cached_property
    def feeds(self) -> list[Feed]:
        tile = self.rows, self.columns, self.depth
        return Stage(self.problem, self._operands, self.types, tile).feeds()

    def feeds_of(self, side: int) -> list[Feed]:
        """The feeds that fill one side of a stage."""
        return [feed for feed in self.feeds if feed.side == side and not feed.product]

    @property
    def widens(self) -> bool:
        return self.feeds[0].is_widened

    @property
    def repacked(self) -> list[tuple[int, DType]]:
        return [(feed.binding, feed.dtype) for feed in self.feeds if feed.repacked]

    @property
    def has_copies(self) -> bool:
        """Whether the assistants load lines of a factor, with cp.async."""
        return bool(self.problem.gathered or self.problem.k_groups)

    @property
    def has_tables(self) -> bool:
        return any(feed.table for feed in self.feeds)

    @cached_property
    def copies_tables(self) -> bool:
        """Whether it has tables, and cp.async can fill them with the scales as they are.

        Each assisting thread then keeps to one column, and its scales lie equally far apart.
        """
        scalings = {x.binding: x.scaling for x in self._operands.factors if x.scaling}

        def is_plain(table: Table, scaling: Scaling[Matrix]) -> bool:
            rows, rest = divmod(ASSISTING_THREADS, table.shape[1] * self.steps_per_fill)
            is_even = not rest and (table.shape[0] <= rows or table.lines == scaling.block[0])
            return is_even and [x.dtype for x in scaling.parts] == [F32]

        plain = [is_plain(x.table, scalings[x.binding]) for x in self.feeds if x.table]
        return self.has_tables and all(plain)

    @property
    def has_assistants(self) -> bool:
        """Whether the producer's other three warps have a part in each step."""
        return self.has_copies or self.has_tables

    @cached_property
    def stage_bytes(self) -> int:
        last = self.feeds_of(1)[0]
        return int(round_up(last.offset + last.atoms * last.pitch, ATOM_ALIGNMENT))

    @cached_property
    def steps_per_fill(self) -> int:
        """How many steps' tables the assistants fill at once."""
        widest = max((x.table.shape[1] for x in self.feeds if x.table), default=1)
        return max(_SCALES_PER_FILL // widest, 1)

    @cached_property
    def table_bytes(self) -> int:
        """Those of a step's tables, padded to put the steps of a fill in different banks."""
        size = sum(x.table.byte_count for x in self.feeds if x.table and not x.product)
        return size and int(round_up(size, ATOM_BYTES)) + ATOM_BYTES // self.steps_per_fill // 4 * 4

    @property
    def table_sets(self) -> int:
        """Once a step's stage is free, so are the tables of the whole fill that starts with it."""
        return self.config.stages + self.steps_per_fill - 1

    @property
    def head_steps(self) -> int:
        """How many of a block's first steps the consumers load themselves. See `HeadStart`."""
        wanted = min(ceil_div(_HEAD_BYTES, self.stage_bytes), self.config.stages, 8)
        # It copies 16 bytes at a time, and must not pass the end of a line.
        whole = aligned(self.problem).lines
        is_safe = all(feed.k_major or feed.binding in whole for feed in self.feeds)
        return int(wanted) if is_safe and self.knows_first_tile else 0

    @property
    def knows_first_tile(self) -> bool:
        """Whether a block can place its first tile without reading the offsets."""
        return not (self.problem.groups or self.problem.k_groups)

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
        inner = {x.binding: x.axes[x.layout == "R"] for x in sides}
        return [x for x, axis in inner.items() if axis == "n" or not self.problem.groups]

    @property
    def tensor_maps(self) -> int:
        """How many descriptors each thread block has room for."""
        return len(self.mapped) + sum(1 + feed.has_edge for feed in self.feeds)

    @cached_property
    def chunk_columns(self) -> int:
        """It is 64 where that is at most 128 bytes, unless such slots would cost a needed stage."""
        widths = [x.bits for x in (*self.staged_ds.values(), *self.staged_outputs.values())]
        narrow_slots = self.consumer_warps * len(widths) * ATOM_ALIGNMENT
        is_tight = narrow_slots <= self._room - _ENOUGH_STAGES * self._step_bytes < 2 * narrow_slots
        return 32 if is_tight or self.width % 64 >= 32 or max(widths, default=16) > 16 else 64

    @property
    def chunks(self) -> int:
        """Columns that do not fill a chunk go straight between registers and global memory."""
        return self.output_blocks * (self.width // self.chunk_columns)

    def box_bytes(self, dtype: DType) -> int:
        """The bytes of one chunk of an operand."""
        return int(dtype.bytes_for(WARP_ROWS * self.chunk_columns))

    @cached_property
    def slots(self) -> tuple[int, int]:
        """How many chunks of the Ds, and of the outputs, fit in a warp's share of what is left."""
        room = self._room - self.config.stages * self._step_bytes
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

    # Shared memory holds slack for alignment, the stages, the slots, the barriers and the tables.

    def with_best_stages(self, least: int) -> Self:
        """As many stages as fit, except that beyond four a second slot is worth more."""
        most, roomy = (
            (self._room - self._slots_bytes(slots, slots)) // self._step_bytes for slots in (1, 2)
        )
        stages = max(min(most, _ENOUGH_STAGES), min(roomy, _MOST_USEFUL_STAGES), least)
        return replace(self, config=replace(self.config, stages=stages))

    @cached_property
    def _overreach(self) -> int:
        """The bytes past the last stage that wgmma reads where fewer lines are loaded."""
        ends = (
            x.offset + (x.atoms - 1) * x.pitch + (self.height, self.width)[x.side] * ATOM_BYTES
            for x in self.feeds
            if not x.is_widened
        )
        return max(*ends, self.stage_bytes) - self.stage_bytes

    @property
    def _step_bytes(self) -> int:
        """What each further stage costs."""
        return self.stage_bytes + self.table_bytes

    @property
    def _room(self) -> int:
        """The bytes that the stages and the slots can share."""
        others = ATOM_ALIGNMENT + self._overreach + _SCRATCH_BYTES + _BARRIER_BYTES
        return self.target.shared_bytes - others - (self.steps_per_fill - 1) * self.table_bytes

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
    def tables_offset(self) -> int:
        return self.barriers_offset + _BARRIER_BYTES

    @property
    def shared_bytes(self) -> int:
        return ATOM_ALIGNMENT + self.tables_offset + self.table_sets * self.table_bytes
