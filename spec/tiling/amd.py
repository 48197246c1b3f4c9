"""What a config implies on an AMD GPU: slices, buffer descriptors, and the way into LDS."""

from dataclasses import dataclass, replace
from functools import cached_property

from epigemm.spec.config import Pipeline
from epigemm.spec.limits import ceil_div
from epigemm.spec.signature import Matrix, Role, Signature
from epigemm.spec.targets.amd import AmdGpu
from epigemm.spec.tiling.base import GpuConfig, Tiling
from epigemm.spec.tiling.intermediates import partial_sums, product_operands
from epigemm.spec.tiling.slices import Slices

DESCRIPTOR_BYTES = 2**31 - 1  # how far a buffer instruction's offset reaches
LOAD_BYTES = 16  # the widest load
_DWORD = 4


@dataclass(frozen=True)
class AmdTiling(Tiling):
    """The methods that ask about an operand take one of `operands`. A factor is A or B."""

    config: GpuConfig
    target: AmdGpu

    @cached_property
    def tile(self) -> dict[str, int]:
        return dict(zip("mnk", self.config.tile, strict=True))

    @property
    def waves(self) -> int:
        return self.config.waves[0] * self.config.waves[1]

    @property
    def threads(self) -> int:
        return self.waves * self.target.wave_size

    @property
    def accumulator_registers(self) -> int:
        elements = self.tile["m"] * self.tile["n"] // self.threads
        return elements * self.problem.accumulator_type.bits // 32

    def tile_bytes(self, factor: Matrix) -> int:
        """The LDS that one step's tile of A or B takes."""
        rows, columns = (self.tile[axis] for axis in factor.axes)
        return int(self.problem.product_type.bytes_for(rows * columns))

    @property
    def lds_bytes(self) -> int:
        """The LDS that the tiles need. Rows are padded on top of this only if there is room."""
        buffers = self.config.stages if self.config.pipeline is Pipeline.COMPUTE_V4 else 1
        return buffers * sum(map(self.tile_bytes, self.factors))

    def cut(self, k: int) -> Slices:
        split_k = self.config.split_k
        if split_k == 1:
            return Slices.of(k, 1)
        # The tile changes with M, so under batch_invariant the slices must not depend on it.
        return Slices.of(k, split_k, 128 if self.config.batch_invariant else self.tile["k"], 16)

    @property
    def steps(self) -> int:
        """How many times the main loop runs."""
        return ceil_div(self.slices.length, self.tile["k"])

    @cached_property
    def operands(self) -> Signature[Matrix]:
        """What the product's kernel reads and writes in the largest call."""
        problem, extents = self.problem, self.problem.largest
        whole = product_operands(problem, extents, self.reduced_blocks)
        if not self.is_split:
            return whole
        return replace(whole, ds=(), outputs=(partial_sums(problem, extents, self.slices.number),))

    @property
    def factors(self) -> tuple[Matrix, Matrix]:
        return self.operands.a, self.operands.b

    def operand(self, binding: int) -> Matrix:
        return next(matrix for matrix in self.operands if matrix.binding == binding)

    # The edges of the matrices
    #
    # A buffer descriptor ends where its matrix does: loads past the end give zero, and stores are
    # dropped. So a tile may hang over the edge with no test in the kernel, provided that what does
    # not exist lies past the end. One thing spoils this: the hardware drops the whole of a dword
    # that crosses the end, including the real elements in it.

    @cached_property
    def has_whole_tiles(self) -> bool:
        """Whether every tile can be computed and stored as if it were whole."""
        return all(self._is_multiple(x, self.tile[x]) or self._may_overhang(x) for x in "mn")

    @property
    def has_whole_steps(self) -> bool:
        """Whether every step of the main loop can load a whole tile of K, with no mask."""
        return self._is_multiple("k", self.tile["k"]) or self.overhangs_k

    @cached_property
    def overhangs_k(self) -> bool:
        """Whether the last step may run past the end of K, as in a weight gradient.

        When neither A nor B is K-major, that part of both lies past their descriptors' ends.
        """
        return (
            self.has_whole_tiles
            and (not self.is_split or self.slices.length % self.tile["k"] == 0)
            and not any(x.is_k_major or self._has_partial_dword(x) for x in self.factors)
            and all(map(self.has_descriptor, self.factors))
        )

    @cached_property
    def unit_axis(self) -> str | None:
        """The output's axis of extent 1, if the tiles can only be whole by making use of it.

        Any stride is valid along such an axis. A long one puts every row or column of the tile
        but the first past the descriptor's end.
        """
        if all(self._is_multiple(x, self.tile[x]) or self._is_outer(x) for x in "mn"):
            return None
        return "n" if self.problem.n == 1 else "m" if self.problem.largest.m == 1 else None

    @property
    def stores_rows(self) -> bool:
        """Whether a lane should hold consecutive elements of a row, rather than of a column."""
        if self.has_whole_tiles and self.unit_axis:
            return self.unit_axis == "n"  # so that none of its accesses spans two real elements
        return self.operands.outputs[0].layout == "R"

    def masks_edge(self, factor: Matrix) -> bool:
        """Whether the loads of A or B must test for the edge, though the tiles are whole."""
        axis = factor.axes.replace("k", "")
        return self._has_partial_dword(factor) and not self._is_multiple(axis, self.tile[axis])

    def masks(self, factor: Matrix) -> bool:
        """Whether any load of A or B has a mask."""
        return not (self.has_whole_tiles and self.has_whole_steps) or self.masks_edge(factor)

    def has_descriptor(self, operand: Matrix) -> bool:
        """Whether buffer instructions reach this operand. Otherwise global ones do."""
        if self.has_whole_tiles:
            return self._tile_is_in_reach(operand)
        return operand.byte_span <= self._reach(operand) and not self.problem.groups

    def may_load_across_end(self, operand: Matrix) -> bool:
        """Whether a masked load of this operand may take a dword that crosses its end."""
        is_masked = not self.has_whole_tiles or ("k" in operand.axes and self.masks(operand))
        return (
            operand.role is not Role.OUTPUT
            and is_masked
            and self._has_partial_dword(operand)
            and self.has_descriptor(operand)
        )

    def _may_overhang(self, axis: str) -> bool:
        along = [matrix for matrix in self.operands if axis in matrix.axes]
        # A matrix instruction gives a lane one row or column of the tile, and plain FMAs several.
        read_across = [] if self.config.instruction else [x for x in along if x.axes == "mn"]
        return (
            (self._is_outer(axis) or self.unit_axis is not None)
            and not any(map(self._has_partial_dword, read_across))
            and all(map(self._tile_is_in_reach, along))
        )

    def _is_outer(self, axis: str) -> bool:
        """Whether `axis` has the longer stride in every output."""
        return all(x.layout == ("R" if axis == "m" else "C") for x in self.operands.outputs)

    def _is_multiple(self, axis: str, granule: int) -> bool:
        """Whether the extent along `axis` is a multiple of `granule` in every call."""
        if axis == "k":
            return self.problem.k % granule == 0 and self.slices.length % granule == 0
        extent = self.problem.n if axis == "n" else None if self.problem.groups else self.problem.m
        return granule == 1 or (isinstance(extent, int) and extent % granule == 0)

    def _tile_is_in_reach(self, operand: Matrix) -> bool:
        extents = self.tile | {"k": self.slices.length + self.tile["k"]}
        steps = dict(zip(operand.axes, operand.strides[1:], strict=True))
        if self.unit_axis and operand.axes == "mn":
            other = operand.axes.replace(self.unit_axis, "")
            steps[self.unit_axis] = extents[other] * steps[other]
        elements = sum(extents[axis] * step for axis, step in steps.items())
        return bool(operand.dtype.bytes_for(elements) <= self._reach(operand))

    def _reach(self, operand: Matrix) -> int:
        # With a partial dword the descriptor starts early, by less than twice the operand's span.
        return DESCRIPTOR_BYTES // (3 if self._has_partial_dword(operand) else 1)

    def _has_partial_dword(self, operand: Matrix) -> bool:
        """Whether a contiguous row or column may not be a multiple of 4 bytes."""
        steps = zip(operand.axes, operand.strides[1:], strict=True)
        varying = [axis for axis, step in steps if step]
        inner = varying[-1:] if operand.layout == "R" else varying[:1]
        per_dword = max(operand.dtype.count_in(_DWORD), 1)
        return any(not self._is_multiple(axis, per_dword) for axis in inner)

    # The way into LDS

    def is_transposed_in_lds(self, factor: Matrix) -> bool:
        """Whether this tile is transposed in registers, so that it is K-major in LDS.

        Otherwise each of its elements is read from LDS alone. IREE vectorises the transposition
        only for 16-bit types, and only without masks. It prefetches only if the threads share the
        blocks evenly or some have none, and with three stages it crashes if some have none.
        """
        rounds = self.transposing_rounds(factor)
        return (
            not factor.is_k_major
            and not self.target.transposing_reads
            and self.may_swizzle
            and self.problem.product_type.bits == 16
            and not self.masks(factor)
            and (rounds.is_integer() or (rounds < 1 and self.config.stages != 3))
        )

    def transposing_rounds(self, factor: Matrix) -> float:
        """How many blocks each thread would transpose. A block is `read_width` whole loads."""
        return self.tile_bytes(factor) / (self.threads * LOAD_BYTES * self.read_width)

    @property
    def read_width(self) -> int:
        """The elements of K that a lane reads from LDS at once."""
        dtype, shape = self.problem.product_type, self.config.instruction
        if not shape:
            return dtype.count_in(LOAD_BYTES)
        copies = self.target.instructions_for(dtype)[0].copies
        lanes_on_a_row = self.target.wave_size // shape[0] // copies
        return min(shape[2] // lanes_on_a_row, dtype.count_in(LOAD_BYTES))

    @property
    def may_swizzle(self) -> bool:
        """IREE drops the swizzle of a converted operand, and XOR needs a power of two."""
        depth = self.tile["k"]
        return self.problem.a.dtype == self.problem.b.dtype and depth & depth - 1 == 0
