"""The tiles that Hopper's pipelines offer for a problem. Those of the menu are *stocked*."""

from collections.abc import Iterable
from typing import NamedTuple

from epigemm.spec.config import Config, Pipeline
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Parameter
from epigemm.spec.tiling.hopper_feeds import (
    ATOM_BYTES,
    WGMMA_BYTES,
    WGMMA_ROWS,
    operand_types,
    widened_factor,
)
from epigemm.spec.tiling.nvidia import may_transpose, orientation_of
from epigemm.spec.tiling.orientation import Orientation

_SMALL_ATOM_BYTES = 2**14  # a step of K this small is doubled, to halve the barriers
_SMALL_SCALED_ATOM_BYTES = 24 * 2**10  # scales add to the cost of each step
_WIDENED_STEP_BYTES = 48 * 2**10


class Shape(NamedTuple):
    """A tile as wgmma sees it. Turned, its fine steps of 16 columns lie along M."""

    rows: int
    columns: int
    is_turned: bool = False

    def factors(self, problem: Problem) -> tuple[Parameter, Parameter]:
        """The factor that gives its rows, and the one that gives its columns."""
        pair = orientation_of(problem).pair(problem.signature.a, problem.signature.b)
        return Orientation(self.is_turned).pair(*pair)

    def suits(self, problem: Problem) -> bool:
        """An operand that is not K-major loads at half speed if tiles start inside its lines.

        A turned tile would leave a partial result for every 16 columns of a row that is reduced.
        """
        lines = self.columns if problem.is_interleaved else self.columns // problem.accumulators
        is_aligned = self.factors(problem)[1].inner_axis == "k" or lines % 64 == 0
        may_turn = may_transpose(problem) and not problem.epilogue.reductions
        return is_aligned and (may_turn or not self.is_turned)

    def is_wasteful(self, problem: Problem) -> bool:
        height, width = self._extents(problem)
        return self.rows >= 2 * max(height, WGMMA_ROWS) or self.columns >= 2 * max(width, 64)

    def atoms(self, problem: Problem) -> int:
        """How many atoms of K a step should have. Codes to widen fill up to 128 bytes of a line."""
        narrow = self.factors(problem)[0]
        if narrow.name != widened_factor(problem):
            lines = sum(map(min, self[:2], self._extents(problem)))
            most = _SMALL_SCALED_ATOM_BYTES if problem.is_quantized else _SMALL_ATOM_BYTES
            return 2 if lines * ATOM_BYTES <= most else 1
        size = ATOM_BYTES * (self.columns + self.rows * narrow.dtype.bits // 16)
        fitting = (x for x in (1, 2, 4) if x * narrow.dtype.bits <= 16)
        return max(x for x in fitting if x == 1 or x * size <= _WIDENED_STEP_BYTES)

    def config(self, pipeline: Pipeline, depth: int, problem: Problem) -> Config:
        sides, halves = Orientation(self.is_turned).pair, 1
        if self.factors(problem)[0].name == "b":
            halves = problem.accumulators
        blocks = self.rows // (halves * WGMMA_ROWS) if pipeline is Pipeline.WGMMA else 1
        warpgroups = 1 if blocks % 2 else 2
        part = atom_depth(problem) * WGMMA_BYTES // ATOM_BYTES
        return Config(
            pipeline=pipeline,
            tile=(*sides(self.rows, self.columns), depth),
            waves=sides(4 * warpgroups, 1),
            instruction=(*sides(WGMMA_ROWS, self.columns), part),
        )

    def _extents(self, problem: Problem) -> tuple[int, int]:
        """The largest product's rows and columns, as this tile lies on it."""
        m, n = max(problem.largest.m, 1), max(problem.largest.n, 1) * problem.accumulators
        return Orientation(self.is_turned).pair(*orientation_of(problem).pair(m, n))


def _shapes(*plain: tuple[int, int], turned: Iterable[tuple[int, int]] = ()) -> list[Shape]:
    return [*(Shape(*x) for x in plain), *(Shape(*x, is_turned=True) for x in turned)]


# These were picked for what each added over a sweep of serving shapes.
_STOCKED = {
    Pipeline.WGMMA: _shapes(
        (128, 256), (128, 224), (128, 192), (128, 144), (128, 96), (128, 64),
        (64, 128), (64, 64), (64, 32),
        turned=[(256, 160), (128, 208), (64, 112), (64, 80), (64, 32)],
    ),
    Pipeline.WGMMA_PINGPONG: _shapes(
        (128, 192), (128, 160), (128, 128), turned=[(128, 160), (128, 80)]
    ),
}  # fmt: skip
_UNSTOCKED = {
    Pipeline.WGMMA: _shapes((256, 128), (128, 128), (64, 96)),
    Pipeline.WGMMA_PINGPONG: _shapes((128, 64), (64, 128), (64, 64)),
}
# The rows of these count for each product of a pair.
_WIDENING = _shapes((128, 256), (128, 192), (128, 128), (128, 64), (128, 32), (64, 32))


def stocked(pipeline: Pipeline, problem: Problem) -> list[Shape]:
    if not (narrow := widened_factor(problem)):
        shapes = _STOCKED[pipeline]
        if problem.is_quantized or all(x.is_fp8 for x in operand_types(problem) or ()):
            # Promotion needs registers for one block of rows more, so a wide tile is set upright.
            upright = {Shape(128, 256): Shape(256, 128), Shape(128, 144): Shape(128, 128)}
            shapes = [upright.get(x, x) for x in shapes]
        if problem.is_quantized:  # with scales, this turned tile is slower than a padded one
            shapes = [x for x in shapes if x != Shape(64, 32, is_turned=True)]
        return [x for x in shapes if x.suits(problem)]
    is_turned, halves = (
        _is_turned_for(narrow, problem),
        problem.accumulators if narrow == "b" else 1,
    )
    shapes = [Shape(x.rows * halves, x.columns, is_turned) for x in _WIDENING]
    return shapes if pipeline is Pipeline.WGMMA else []


def offered(pipeline: Pipeline, problem: Problem, given: Config) -> list[Shape]:
    """The tiles that agree with what is given, without those that are mostly padding."""
    narrow, is_turned = widened_factor(problem), given.waves and given.waves[1] > 1
    if narrow and problem.is_quantized and is_turned is None:
        is_turned = _is_turned_for(narrow, problem)
    if given.tile:
        is_turned = given.tile[0] % WGMMA_ROWS > 0 if is_turned is None else bool(is_turned)
        return [Shape(*Orientation(is_turned).pair(*given.tile[:2]), is_turned)]
    shapes = [*_STOCKED[pipeline], *_UNSTOCKED[pipeline]]
    if given.instruction:
        is_turned = given.instruction[0] != WGMMA_ROWS if is_turned is None else bool(is_turned)
        return [Shape(x.rows, given.instruction[not is_turned], is_turned) for x in shapes]
    if given.waves:
        return [x._replace(is_turned=bool(is_turned)) for x in shapes]
    shapes = stocked(Pipeline.WGMMA, problem) if narrow else [x for x in shapes if x.suits(problem)]
    return [x for x in shapes if not x.is_wasteful(problem)] or shapes[-1:]


def atom_depth(problem: Problem) -> int:
    types = operand_types(problem)
    assert types
    return types[0].count_in(ATOM_BYTES)


def _is_turned_for(narrow: str, problem: Problem) -> bool:
    """Whether a tile must be turned to have this factor as its rows."""
    return Shape(0, 0).factors(problem)[0].name != narrow
