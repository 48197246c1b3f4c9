"""The geometry of the Hopper pipelines: who computes what, and what lies where in shared memory.

Both the choice of a config and the generator read it. A column-major output is computed as its
transpose, so "rows" are always those of a row-major output.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache

from epigemm.spec.config import Config, Pipeline
from epigemm.spec.dtypes import DType
from epigemm.spec.limits import ceil_div, round_up
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Matrix
from epigemm.spec.targets.nvidia import NvidiaGpu
from epigemm.spec.tiling.slices import Slices

ATOM_BYTES = 128  # a swizzled line of shared memory
ATOM_ALIGNMENT = 1024  # eight of them, the period of the swizzle
TMA_ALIGNMENT = 16
TENSOR_MAP_BYTES = 128
WGMMA_ROWS, WGMMA_BYTES = 64, 32  # the M of an instruction, and its K in bytes
WARP_ROWS = 16

_MOST_STAGED_BYTES = 8  # for each element, over the Ds and again over the outputs
_BARRIER_BYTES = 1024
_ENOUGH_STAGES, _MOST_USEFUL_STAGES = 4, 8


@lru_cache(maxsize=64)
def operand_types(problem: Problem) -> tuple[DType, DType] | None:
    """The types in which wgmma multiplies A and B, or None if it would lose precision."""
    a, b = (matrix.dtype for matrix in problem.matrices(1)[:2])
    if a.is_fp8 and b.is_fp8:
        return a, b
    return (problem.product_type,) * 2 if problem.product_type.size <= 2 else None


def is_transposed(problem: Problem) -> bool:
    return problem.outputs[0].layout == "C" and not problem.groups


def oriented(problem: Problem, matrices: Iterable[Matrix]) -> list[Matrix]:
    """A as [rows, K], B as [columns, K], then the others as [rows, columns]."""
    a, b, *sides = matrices
    if not is_transposed(problem):
        return [a, b.transposed(), *sides]
    return [b.transposed(), a, *(side.transposed() for side in sides)]


@lru_cache(maxsize=64)
def _samples(problem: Problem) -> list[list[Matrix]]:
    """What holds for two consecutive values of a run-time M holds for all."""
    return [oriented(problem, problem.matrices(m)) for m in problem.m_range[-2:]]


@dataclass(frozen=True)
class Feed:
    """How A or B reaches shared memory."""

    dtype: DType
    repacked: bool  # TMA or wgmma cannot take it as it lies, so a first kernel copies it
    k_major: bool
    lines: int  # rows or columns of the tile that are loaded
    shared_by: int  # thread blocks, which each load a part and multicast it
    box: tuple[int, int]  # what TMA moves at once: a block's part of the lines, one atom wide
    used_once: bool  # the output is only one tile wide in the other direction

    @property
    def atom_bytes(self) -> int:
        """Of all its lines, for one atom's worth of K."""
        return self.lines * ATOM_BYTES


class HopperTiling:
    def __init__(self, problem: Problem, config: Config, target: NvidiaGpu) -> None:
        assert config.tile and config.waves and config.split_k
        self.problem, self.config, self.target = problem, config, target
        self.rows, self.columns, self.depth = config.tile
        self.is_transposed = is_transposed(problem)
        self.takes_turns = config.pipeline is Pipeline.WGMMA_PINGPONG
        self.groups_per_tile = config.waves[0] // 4
        self.consumer_groups = 2 if self.takes_turns else self.groups_per_tile
        self.row_blocks = self.rows // self.groups_per_tile // WGMMA_ROWS  # of each warpgroup
        self.slices = Slices(
            problem.k, round_up(ceil_div(max(problem.k, 1), config.split_k), self.depth)
        )
        self.k_steps = self.slices.length // self.depth

        types = operand_types(problem)
        assert types
        self._types = types[::-1] if self.is_transposed else types
        self.atom_depth = ATOM_BYTES // types[0].size
        self.atoms = self.depth // self.atom_depth
        self.promotes = types[0].is_fp8  # its instruction sums in only about 14 bits
        self._samples = _samples(problem)
        self.most_rows, self.most_columns = self._samples[-1][-1].shape[1:]
        self.stages = config.stages or self._best_stages()

    # Threads

    @property
    def threads(self) -> int:
        return 128 * (1 + self.consumer_groups)

    @property
    def consumer_warps(self) -> int:
        return 4 * self.consumer_groups

    @property
    def accumulators(self) -> int:
        """Registers of each consumer thread."""
        return (self.row_blocks + self.promotes) * self.columns // 2

    @cached_property
    def cluster(self) -> tuple[int, int]:
        """Tiles down and across. A pair shares its larger operand, if padding to pairs is free.

        With one tile for each block, starting a cluster costs more than multicast saves. With
        groups, a tile that is partly empty would wait for a neighbour that is full.
        """
        if self.problem.groups:
            return 1, 1
        down = ceil_div(self.most_rows, self.rows)
        across = ceil_div(self.most_columns, self.columns)

        def rounds(pair: tuple[int, int]) -> int:
            tiles = round_up(down, pair[0]) * round_up(across, pair[1]) * self.problem.batch_count
            return ceil_div(tiles, self.target.compute_units)

        alone, pairs = rounds((1, 1)), [(2, 1), (1, 2)][:: 1 if self.columns >= self.rows else -1]
        free = (pair for pair in pairs if alone > 1 and rounds(pair) <= alone + alone // 32)
        return next(free, (1, 1))

    @property
    def cluster_size(self) -> int:
        return math.prod(self.cluster)

    # The main loop

    @cached_property
    def feeds(self) -> tuple[Feed, Feed]:
        def feed(index: int, lines: int, most_lines: int, shared_by: int, used_once: bool) -> Feed:
            matrix, dtype = self._samples[-1][index], self._types[index]
            # wgmma transposes only 16-bit types, and then in whole atoms.
            readable = matrix.layout == "R" or (dtype.size == 2 and lines % self.atom_depth == 0)
            repacked = not (matrix.dtype is dtype and readable and self._is_aligned(index))
            k_major = repacked or matrix.layout == "R"
            height = self.atom_depth // shared_by
            if k_major:  # lines past the operand's end only make results that are thrown away
                lines = min(lines, round_up(max(most_lines, 1), 8 * shared_by))
                height = lines // shared_by
            if k_major and index == 0 and self.problem.groups:  # as do those past a group's end
                height = min(lines, WGMMA_ROWS)
                lines = round_up(lines, height)
            box = (height, self.atom_depth)
            return Feed(dtype, repacked, k_major, lines, shared_by, box, used_once)

        down, across = self.cluster
        return (
            feed(0, self.rows, self.most_rows, across, self.most_columns <= self.columns),
            feed(1, self.columns, self.most_columns, down, self.most_rows <= self.rows),
        )

    def _is_aligned(self, index: int) -> bool:
        def aligned(matrix: Matrix) -> bool:
            if matrix.layout == "C":
                return aligned(matrix.transposed())
            outer = zip(matrix.shape[:2], matrix.strides, strict=False)
            return all(n == 1 or step * matrix.dtype.size % TMA_ALIGNMENT == 0 for n, step in outer)

        return all(aligned(sample[index]) for sample in self._samples)

    @cached_property
    def stage_bytes(self) -> int:
        return self.atoms * sum(feed.atom_bytes for feed in self.feeds)

    # The epilogue. Each warp moves its 16 rows through shared memory, a chunk of columns at a time.

    @cached_property
    def staged_ds(self) -> dict[int, DType]:
        """By their index among the operands."""
        return self._staged(range(2, 2 + len(self.problem.ds)))

    @cached_property
    def staged_outputs(self) -> dict[int, DType]:
        return self._staged(range(self.problem.input_count, len(self._samples[0])))

    def _staged(self, indices: range) -> dict[int, DType]:
        staged: dict[int, DType] = {}
        for index in indices if self.slices.count == 1 else ():
            matrix = self._samples[-1][index]
            fits = sum(x.size for x in (*staged.values(), matrix.dtype)) <= _MOST_STAGED_BYTES
            if fits and matrix.dtype.size <= 4 and 0 not in matrix.strides[1:]:
                staged[index] = matrix.dtype
        return staged

    @cached_property
    def mapped(self) -> list[int]:
        """The operands that TMA moves: A, B, and the staged ones with whole, aligned rows."""

        def has_whole_rows(matrix: Matrix) -> bool:
            return matrix.layout == "R" and matrix.shape[2] * matrix.dtype.size % TMA_ALIGNMENT == 0

        return [0, 1] + [
            index
            for index in (*self.staged_ds, *self.staged_outputs)
            if self._is_aligned(index) and all(has_whole_rows(x[index]) for x in self._samples)
        ]

    @cached_property
    def chunk_columns(self) -> int:
        sizes = [x.size for x in (*self.staged_ds.values(), *self.staged_outputs.values())]
        return 64 if self.columns % 64 == 0 and max(sizes, default=2) <= 2 else 32

    @property
    def chunks(self) -> int:
        return self.row_blocks * self.columns // self.chunk_columns

    def box_bytes(self, dtype: DType) -> int:
        return WARP_ROWS * self.chunk_columns * dtype.size

    @cached_property
    def slots(self) -> tuple[int, int]:
        """For the Ds and for the outputs: as many as the main loop's stages leave room for."""
        room = self._room - self.stages * self.stage_bytes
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

    # Shared memory: slack for alignment, the stages, the slots and the barriers.

    def _best_stages(self) -> int:
        """Beyond four stages, a second slot is worth more than another stage."""
        most, roomy = (
            (self._room - self._slots_bytes(slots, slots)) // self.stage_bytes for slots in (1, 2)
        )
        return max(min(most, _ENOUGH_STAGES), min(roomy, _MOST_USEFUL_STAGES), 2)

    @cached_property
    def _overreach(self) -> int:
        """wgmma reads whole tiles, also where fewer lines are loaded."""
        a, b = self.feeds
        return max(self.rows - a.lines - b.lines, self.columns - b.lines, 0) * ATOM_BYTES

    @property
    def _room(self) -> int:
        """For the stages and the slots."""
        return self.target.shared_bytes - ATOM_ALIGNMENT - self._overreach - _BARRIER_BYTES

    @property
    def ring_bytes(self) -> int:
        return self.stages * self.stage_bytes + self._overreach

    @cached_property
    def barriers_offset(self) -> int:
        return self.ring_bytes + self._slots_bytes(*self.slots)

    @property
    def shared_bytes(self) -> int:
        return ATOM_ALIGNMENT + self.barriers_offset + _BARRIER_BYTES
