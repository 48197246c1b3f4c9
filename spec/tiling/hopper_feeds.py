"""How A, B and their scales reach Hopper's shared memory, and where they lie in a stage.

Shared memory is swizzled in lines of 128 bytes, and an *atom* is that much of K. A factor that is
narrower than the other, or quantised beside a 16-bit one, is *widened*: its codes are loaded as
they are, and converted in registers. wgmma takes only its rows' factor from registers.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from epigemm.spec.dtypes import BF16, E2M1, E4M3, E5M2, E8M0, F16, F32, I4, I8, U4, U8, DType
from epigemm.spec.limits import round_up
from epigemm.spec.problem import Problem
from epigemm.spec.quantization import WHOLE
from epigemm.spec.signature import Matrix, Signature
from epigemm.spec.tiling.nvidia import aligned

ATOM_BYTES = 128
ATOM_ALIGNMENT = 1024  # the swizzle repeats every eight lines
WGMMA_ROWS, WGMMA_BYTES = 64, 32  # the M of an instruction, and its K in bytes

_WIDENED_TYPES = (I4, U4, E2M1, I8, E4M3, E5M2)
_EXACT_SCALES = {F16: (F16, E4M3, E5M2), BF16: (BF16, E4M3, E5M2, E8M0)}


def operand_types(problem: Problem) -> tuple[DType, DType] | None:
    """The types in which wgmma multiplies A and B, or None if it would lose precision."""
    a, b = problem.signature.a.dtype, problem.signature.b.dtype
    if {a, b} <= {E4M3, E5M2} or a is b is U8 or a is b is I8:
        return a, b
    return (product, product) if (product := problem.product_type).bits <= 16 else None


def widened_factor(problem: Problem) -> str | None:
    """Names the factor that can be widened in registers, if there is one: "a" or "b"."""
    a, b = problem.signature.a, problem.signature.b
    for narrow, wide in (a, b), (b, a):
        if narrow.dtype in _WIDENED_TYPES and wide.dtype in (F16, BF16):
            is_plain = not (problem.is_interleaved or problem.k_groups)
            is_moved = narrow is a and (
                problem.gathered or (problem.groups and a.inner_axis == "m")
            )
            is_aligned = narrow.binding in aligned(problem).strides
            return narrow.name if is_plain and is_aligned and not is_moved else None
    return None


class Table(NamedTuple):
    """The scales of a feed's step, as 32-bit entries. Any zero points follow, negated."""

    lines: int  # how many lines share an entry
    depth: int  # and how many elements of K
    shape: tuple[int, int]  # the entries along the lines, and along K
    dtype: DType  # f32, or the 16-bit type that multiplies, in both halves of the entry
    has_zeros: bool
    offset: int = 0  # among the step's tables

    @property
    def pitch(self) -> int:
        """The entries from one line's to the next's. It is odd, to spread them over the banks."""
        return self.shape[1] | 1

    @property
    def plane_bytes(self) -> int:
        return 4 * self.shape[0] * self.pitch

    @property
    def byte_count(self) -> int:
        return self.plane_bytes * (1 + self.has_zeros)


class Box(NamedTuple):
    """One of the boxes that make up a feed's step, relative to the first."""

    offset: int  # in the stage
    down: int  # in the matrix as it lies in memory, in bytes if it has codes to widen
    across: int


@dataclass(frozen=True)
class Feed:
    """How one factor reaches shared memory. Its *lines* are the tile's rows or columns."""

    binding: int
    side: int  # 0 if it gives the tile's rows, and 1 if it gives columns
    dtype: DType  # in shared memory
    k_major: bool
    lines: int  # how many are loaded
    depth: int  # the elements of K in one of its atoms; codes to widen have one for the whole step
    atoms: int
    box: tuple[
        int, int
    ]  # what TMA moves at once: a number of rows in memory, and the bytes of each
    # TMA fills a line outside the matrix several times more slowly than it loads one. So a last
    # tile that may be cut short has a tensor map of its own, whose box has only the real lines.
    has_edge: bool = False
    repacked: bool = False  # TMA or wgmma cannot take it as it lies, so a first kernel copies it
    is_widened: bool = False
    is_gathered: bool = False  # by cp.async, since TMA cannot
    table: Table | None = None
    product: int = 0  # 1 in the second half of the summed form's main loop
    offset: int = 0  # of its first atom in a stage
    pitch: int = 0  # the bytes from one of its atoms to the next

    @property
    def atom_bytes(self) -> int:
        return int(self.dtype.bytes_for(self.lines * self.depth))

    @property
    def boxes(self) -> list[Box]:
        """An operand that is not K-major lies in squares, each of whose rows has a single k."""
        height, width = self.box
        count, elements = self.atom_bytes // (height * width), self.dtype.count_in(width)
        return [
            Box(
                self.offset + atom * self.pitch + number * height * width,
                *(
                    (number * height, atom * elements)
                    if self.k_major
                    else (atom * height, number * elements)
                ),
            )
            for atom in range(self.atoms)
            for number in range(count)
        ]


@dataclass(frozen=True)
class Stage:
    """One step's data: the rows' factors and then the columns', and apart from them the tables."""

    problem: Problem
    operands: Signature[Matrix]  # in the largest call, with the rows' factor as `a`
    types: tuple[DType, DType]  # in which wgmma multiplies the rows' factor and the columns'
    tile: tuple[int, int, int]

    @property
    def widens(self) -> bool:
        """Whether the rows' codes are widened in registers. A box of them is at most 128 bytes."""
        factor, (rows, _, depth) = self.operands.a, self.tile
        along = depth if factor.is_k_major else rows // len(self._halves(0))
        fits = factor.dtype.bytes_for(along) in (32, 64, 128) and depth <= 256
        return fits and factor.name == widened_factor(self.problem)

    def feeds(self) -> list[Feed]:
        """The summed form's second factors come last. They take the places of the first ones."""
        feeds, end = list[Feed](), 0
        for side in (0, 1):
            halves = self._halves(side)
            feed = self._feed(halves[0], side, self.tile[side] // len(halves))
            size = round_up(feed.atom_bytes, ATOM_ALIGNMENT)
            for number, half in enumerate(halves):
                offset, pitch = end + number * size, len(halves) * size
                feeds.append(replace(feed, binding=half.binding, offset=offset, pitch=pitch))
            end += feed.atoms * len(halves) * size
        end = 0
        for number, feed in enumerate(feeds):
            if feed.table:
                feeds[number] = replace(feed, table=feed.table._replace(offset=end))
                end += feed.table.byte_count
        if self.operands.a1 and self.operands.b1:
            seconds = zip(feeds[:], (self.operands.a1, self.operands.b1), strict=True)
            feeds += [replace(x, binding=y.binding, product=1) for x, y in seconds]
        return feeds

    def _halves(self, side: int) -> list[Matrix]:
        """The factors that share a side of the tile: one, or the two of a pair."""
        first, second = ((self.operands.a, self.operands.a1), (self.operands.b, self.operands.b1))[
            side
        ]
        return [first, second] if second and not self.problem.is_summed else [first]

    def _feed(self, factor: Matrix, side: int, lines: int) -> Feed:
        problem, depth, table = self.problem, self.tile[2], self._table(factor, side, lines)
        if side == 0 and self.widens:
            k_major, dtype = factor.is_k_major, factor.dtype
            box = (lines, dtype.bytes_for(depth)) if k_major else (depth, dtype.bytes_for(lines))
            has_edge = k_major and not (
                problem.groups or problem.is_multiple(factor.axes[0], lines)
            )
            return Feed(
                factor.binding, side, dtype, k_major, lines, depth, 1, box, has_edge,
                is_widened=True, table=table,
            )  # fmt: skip
        dtype, is_grouped = self.types[side], problem.groups and "m" in factor.axes
        height = atom = dtype.count_in(ATOM_BYTES)
        is_half = side == 1 and lines < self.tile[1]  # the other half must follow it with no gap
        # wgmma transposes only 16-bit types, and they are loaded in squares.
        readable = factor.is_k_major or (dtype.bits == 16 and not (is_half and lines % atom))
        is_aligned = factor.binding in aligned(problem).strides
        if is_grouped and not factor.is_k_major:
            is_aligned = False  # a group may start at any row, but a box must start on 16 bytes
        repacked = not (factor.dtype is dtype and readable and is_aligned)
        if k_major := repacked or factor.is_k_major:
            # Lines past the operand's end, or past a group's, only make results that are unused.
            lines = lines if is_half else min(lines, round_up(max(factor.shape[1], 1), 8))
            height = min(lines, WGMMA_ROWS) if is_grouped and side == 0 else lines
        granule = lines // 2 if side == 1 and problem.is_interleaved else lines
        is_ragged = not problem.is_multiple(factor.axes[0], granule)
        return Feed(
            factor.binding, side, dtype, k_major, round_up(lines, height), atom, depth // atom,
            (height, ATOM_BYTES), k_major and is_ragged and not problem.groups, repacked,
            is_gathered=factor.name == problem.gathered, table=table,
        )  # fmt: skip

    def _table(self, factor: Matrix, side: int, lines: int) -> Table | None:
        """An entry covers as much as never straddles two blocks, wherever the tile lies."""
        if not (scaling := factor.scaling):
            return None
        is_even = scaling.block[1] == WHOLE and not (scaling.zeros or self.problem.is_summed)
        if is_even and self.widens:  # the sums are scaled, once
            return None
        sizes = lines, self.tile[2]
        down, along = (
            x if y == WHOLE else math.gcd(x, y) for x, y in zip(sizes, scaling.block, strict=True)
        )
        starts_anywhere = self.problem.groups and "m" in factor.axes and scaling.block[0] != WHOLE
        # A thread's neighbours in a fragment lie within 8 columns and within 16 elements of K.
        down = 1 if starts_anywhere or down % 8 else down
        along = 1 if along % 16 else along
        shape = lines // down, self.tile[2] // along
        return Table(down, along, shape, self._scale_type(factor, side), bool(scaling.zeros))

    def _scale_type(self, factor: Matrix, side: int) -> DType:
        """16-bit multiplications are used where they round the true weight only once."""
        assert factor.scaling
        scales, dtype = factor.scaling.scales.dtype, self.types[side]
        is_exact = scales in _EXACT_SCALES.get(dtype, ())
        if factor.scaling.tensor_scale:  # the sums are then scaled, after the main loop
            is_exact &= (factor.dtype, scales) == (E2M1, E4M3) and not self.problem.is_summed
        return dtype if is_exact else F32
