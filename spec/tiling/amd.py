"""What follows from a config on an AMD GPU. The generator and the config's checks both read it."""

from dataclasses import dataclass
from functools import cached_property

from epigemm.spec.config import Config, Pipeline
from epigemm.spec.limits import ceil_div
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Matrix, Role
from epigemm.spec.targets.amd import AmdGpu
from epigemm.spec.tiling.slices import Slices

DESCRIPTOR_BYTES = 2**31 - 1  # how far a buffer instruction's offset reaches
LOAD_BYTES = 16  # the widest load
_DWORD = 4


@dataclass(frozen=True)
class Tiling:
    problem: Problem
    config: Config  # a complete one
    target: AmdGpu

    @property
    def tile(self) -> dict[str, int]:
        assert self.config.tile
        return dict(zip("mnk", self.config.tile, strict=True))

    @property
    def waves(self) -> int:
        assert self.config.waves
        return self.config.waves[0] * self.config.waves[1]

    @property
    def threads(self) -> int:
        return self.waves * self.target.wave_size

    @property
    def accumulator_registers(self) -> int:
        elements = self.tile["m"] * self.tile["n"] // self.threads
        return elements * self.problem.accumulator_type.size // _DWORD

    @property
    def lds_bytes(self) -> int:
        """Without the padding that is added only if there is room for it."""
        buffers = self.config.stages if self.config.pipeline is Pipeline.COMPUTE_V4 else 1
        elements = (self.tile["m"] + self.tile["n"]) * self.tile["k"]
        return elements * self.problem.product_type.size * (buffers or 1)

    @cached_property
    def slices(self) -> Slices:
        k, split_k = self.problem.k, self.config.split_k or 1
        if split_k == 1:
            return Slices(k, max(k, 1))
        # The tile changes with M, so where the sums must not, the slices ignore it.
        return Slices.of(k, split_k, 128 if self.config.batch_invariant else self.tile["k"], 16)

    @property
    def steps(self) -> int:
        """How many times the main loop runs."""
        return ceil_div(self.slices.length, self.tile["k"])

    @property
    def has_whole_steps(self) -> bool:
        """Whether every step of the main loop can load a whole tile of K, with no mask."""
        return self._is_multiple("k", self.tile["k"]) or self.overhangs_k

    @cached_property
    def overhangs_k(self) -> bool:
        """Whether the last step may run past the end of K, as in a weight gradient.

        When neither A nor B runs along K, that part of both lies past their descriptors' ends.
        """
        return (
            self.has_whole_tiles
            and (self.slices.count == 1 or self.slices.length % self.tile["k"] == 0)
            and not any(self.runs_along_k(x) or self._is_odd(x) for x in (0, 1))
            and all(map(self.has_descriptor, (0, 1)))
        )

    @cached_property
    def operands(self) -> list[tuple[str, Matrix]]:
        """What the product's kernel touches, at the greatest M, each with its axes' names."""
        problem, m = self.problem, self.problem.m_range[-1]
        a, b, *sides = (
            problem.terms(m) if index in problem.reductions else matrix
            for index, matrix in enumerate(problem.matrices(m))
        )
        if self.slices.count > 1:
            shape = (self.slices.count * problem.batch_count, m, problem.n)
            strides = (m * problem.n, problem.n, 1)
            sides = [
                Matrix(
                    "partials", Role.OUTPUT, -1, "mn", problem.accumulator_type, "R", shape, strides
                )
            ]
        return [("mk", a), ("kn", b), *(("mn", side) for side in sides)]

    @property
    def outputs(self) -> list[Matrix]:
        count = len(self.problem.outputs) if self.slices.count == 1 else 1
        return [matrix for _, matrix in self.operands[-count:]]

    # A buffer descriptor ends where its matrix does: loads past the end give zero, and stores are
    # dropped. So a tile may hang over the edge with no test in the kernel, provided that what does
    # not exist lies past the end. One thing spoils this: the hardware drops the whole of a dword
    # that crosses the end, real elements and all.

    @cached_property
    def has_whole_tiles(self) -> bool:
        """Whether every tile can be computed and stored as a whole one."""
        return all(self._is_multiple(x, self.tile[x]) or self._may_overhang(x) for x in "mn")

    @cached_property
    def unit_axis(self) -> str | None:
        """The output's axis of extent 1, if the tiles can be whole only by its help.

        Its stride is ours to choose, and a long one puts all but its first line past the end.
        """
        if all(self._is_multiple(x, self.tile[x]) or self._is_outer(x) for x in "mn"):
            return None
        return "n" if self.problem.n == 1 else "m" if self.problem.m_range[-1] == 1 else None

    @property
    def stores_rows(self) -> bool:
        """Whether a lane should hold consecutive elements of a row, rather than of a column."""
        if self.has_whole_tiles and self.unit_axis:
            return self.unit_axis == "n"  # so that none of its accesses spans two real elements
        return self.outputs[0].layout == "R"

    def runs_along_k(self, factor: int) -> bool:
        """Whether A (factor 0) or B (factor 1) is contiguous along K."""
        return self.operands[factor][1].layout == "RC"[factor]

    def is_turned(self, factor: int) -> bool:
        """Whether its tile is transposed in registers, so that it runs along K in LDS.

        Otherwise each of its elements is read from LDS alone. IREE vectorises the transposition
        only for 16-bit types, and only without masks. It prefetches only if the threads share the
        blocks evenly or some have none, and with three stages it crashes if some have none.
        """
        rounds = self.turning_rounds(factor)
        return (
            not self.runs_along_k(factor)
            and not self.target.transposing_reads
            and self.may_swizzle
            and self.problem.product_type.size == 2
            and not self.masks(factor)
            and (rounds.is_integer() or (rounds < 1 and self.config.stages != 3))
        )

    def turning_rounds(self, factor: int) -> float:
        """How many blocks each thread would transpose. A block is `read_width` whole loads."""
        tile_bytes = self.tile["mn"[factor]] * self.tile["k"] * self.problem.product_type.size
        return tile_bytes / (self.threads * LOAD_BYTES * self.read_width)

    @property
    def read_width(self) -> int:
        """The elements of K that a lane reads from LDS at once."""
        dtype, shape = self.problem.product_type, self.config.instruction
        if not shape:
            return LOAD_BYTES // dtype.size
        name = self.target.instructions_for(dtype)[0].name
        lanes_on_a_row = 1 if "WMMAR3" in name else self.target.wave_size // shape[0]
        return min(shape[2] // lanes_on_a_row, LOAD_BYTES // dtype.size)

    @property
    def may_swizzle(self) -> bool:
        """IREE drops the swizzle of a converted operand, and XOR needs a power of two."""
        depth = self.tile["k"]
        return self.problem.a.dtype == self.problem.b.dtype and depth & depth - 1 == 0

    def masks_edge(self, factor: int) -> bool:
        """Whether the loads of A or B must test for the edge, though the tiles are whole."""
        axis = "mn"[factor]
        return self._is_odd(factor) and not self._is_multiple(axis, self.tile[axis])

    def masks(self, factor: int) -> bool:
        """Whether any load of A or B has a mask."""
        return not (self.has_whole_tiles and self.has_whole_steps) or self.masks_edge(factor)

    def has_descriptor(self, index: int) -> bool:
        """Whether buffer instructions reach this of `operands`. Otherwise global ones do."""
        if self.has_whole_tiles:
            return self._tile_is_in_reach(index)
        is_in_reach: bool = self.operands[index][1].byte_span <= self._reach(index)
        return is_in_reach and not self.problem.groups

    def needs_care_at_end(self, index: int) -> bool:
        """Whether a masked load of this of `operands` may cross its descriptor's end."""
        is_input = index < len(self.operands) - len(self.outputs)
        is_masked = not self.has_whole_tiles or (index < 2 and self.masks(index))
        return is_input and is_masked and self._is_odd(index) and self.has_descriptor(index)

    def _may_overhang(self, axis: str) -> bool:
        along = [index for index, (axes, _) in enumerate(self.operands) if axis in axes]
        # A matrix instruction gives a lane one line of the tile, and plain FMAs several.
        read_across = [] if self.config.instruction else [index for index in along if index > 1]
        return (
            (self._is_outer(axis) or self.unit_axis is not None)
            and not any(map(self._is_odd, read_across))
            and all(map(self._tile_is_in_reach, along))
        )

    def _is_outer(self, axis: str) -> bool:
        return all(output.layout == ("R" if axis == "m" else "C") for output in self.outputs)

    def _is_multiple(self, axis: str, granule: int) -> bool:
        if axis == "k":
            return self.problem.k % granule == 0 and self.slices.length % granule == 0
        extent = self.problem.n if axis == "n" else None if self.problem.groups else self.problem.m
        return granule == 1 or (isinstance(extent, int) and extent % granule == 0)

    def _tile_is_in_reach(self, index: int) -> bool:
        axes, matrix = self.operands[index]
        extents = self.tile | {"k": self.slices.length + self.tile["k"]}
        steps = dict(zip(axes, matrix.strides[1:], strict=True))
        if self.unit_axis and axes == "mn":
            other = axes.replace(self.unit_axis, "")
            steps[self.unit_axis] = extents[other] * steps[other]
        elements: int = sum(extents[axis] * step for axis, step in steps.items())
        return elements * matrix.dtype.size <= self._reach(index)

    def _reach(self, index: int) -> int:
        # The descriptor of an odd operand starts early, by less than twice the operand's span.
        return DESCRIPTOR_BYTES // (3 if self._is_odd(index) else 1)

    def _is_odd(self, index: int) -> bool:
        """Whether its lines may end within a dword."""
        axes, matrix = self.operands[index]
        varying = [axis for axis, step in zip(axes, matrix.strides[1:], strict=True) if step]
        inner = varying[-1:] if matrix.layout == "R" else varying[:1]
        return any(
            not self._is_multiple(axis, max(_DWORD // matrix.dtype.size, 1)) for axis in inner
        )
