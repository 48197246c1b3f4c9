"""The records of the Hopper pipelines: the configs worth trying, their limits, and their costs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from epigemm.compiler.search.checks import either, require, spelled
from epigemm.compiler.search.cost_model import Schedule, tile_count
from epigemm.compiler.search.features import ALL_FEATURES
from epigemm.compiler.search.record import PipelineRecord
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.limits import MAX_TAIL_SPLIT, round_up
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Extents
from epigemm.spec.targets.nvidia import NvidiaGpu
from epigemm.spec.tiling.base import GpuConfig
from epigemm.spec.tiling.hopper import (
    ATOM_BYTES,
    WGMMA_BYTES,
    WGMMA_ROWS,
    HopperTiling,
    operand_types,
)
from epigemm.spec.tiling.nvidia import may_transpose, orientation_of
from epigemm.spec.tiling.orientation import Orientation

_LEAST_STAGES, _MOST_STAGES = 2, 32  # their barriers must fit in 1 KiB
_MOST_ACCUMULATORS = 192
_SMALL_ATOM_BYTES = 2**14
_LEAST_STEPS_PER_SLICE = 2
_MOST_SLICES = 128
_TAIL_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32)

# These were fitted on an H100.
_ISSUE_COLUMNS = 9.2  # each wgmma costs as much as this many more columns would
_PROMOTION_SPEED = 0.92
_LONE_PROMOTION_SPEED = 0.65
_WAITS_PER_CHUNK = 0.094
_WAITS_PER_REFILL = 0.43  # of the Ds' slots
_WAITS_WITHOUT_TMA = 0.12  # for each chunk of an operand that the warp moves itself
_LONE_EPILOGUE_SHARE = 0.72  # one warpgroup has too few warps to keep an SM's pipes busy


class _Shape(NamedTuple):
    """A tile as wgmma sees it. Turned, its fine steps of 16 columns lie along M."""

    rows: int
    columns: int
    is_turned: bool = False

    def suits(self, problem: Problem) -> bool:
        """An operand that is not K-major loads at half speed if tiles start inside its lines.

        A turned tile would leave a partial result for every 16 columns of a row that is reduced.
        """
        is_transposed = orientation_of(problem).is_transposed != self.is_turned
        factor = problem.signature.a if is_transposed else problem.signature.b
        lines = self.columns if problem.is_interleaved else self.columns // problem.accumulators
        may_turn = may_transpose(problem) and not problem.epilogue.reductions
        return (factor.inner_axis == "k" or lines % 64 == 0) and (may_turn or not self.is_turned)

    def config(self, pipeline: Pipeline, depth: int, atom: int) -> Config:
        sides = Orientation(self.is_turned).pair
        is_shared = pipeline is Pipeline.WGMMA and self.rows % (2 * WGMMA_ROWS) == 0
        return Config(
            pipeline=pipeline,
            tile=(*sides(self.rows, self.columns), depth),
            waves=sides(8 if is_shared else 4, 1),
            instruction=(*sides(WGMMA_ROWS, self.columns), atom * WGMMA_BYTES // ATOM_BYTES),
        )


def _shapes(*plain: tuple[int, int], turned: Iterable[tuple[int, int]] = ()) -> list[_Shape]:
    return [*(_Shape(*x) for x in plain), *(_Shape(*x, is_turned=True) for x in turned)]


class Wgmma(PipelineRecord):
    pipeline, splits_tail, features = Pipeline.WGMMA, True, ALL_FEATURES
    wave_grids: Sequence[tuple[int, int]] = ((4, 1), (8, 1), (1, 4), (1, 8))
    # The menu's tiles were picked for what each added over a sweep of serving shapes.
    stocked = _shapes(
        (128, 256), (128, 224), (128, 192), (128, 144), (128, 96), (128, 64),
        (64, 128), (64, 64), (64, 32),
        turned=[(256, 160), (128, 208), (64, 112), (64, 80), (64, 32)],
    )  # fmt: skip
    unstocked = _shapes((256, 128), (128, 128), (64, 96))

    def exists_on(self, target: NvidiaGpu) -> bool:
        return target.has_wgmma

    def refusal(self, problem: Problem, target: NvidiaGpu) -> str | None:
        if not operand_types(problem):
            return f"wgmma has no exact {problem.product_type} product, and linalg has"
        return super().refusal(problem, target)

    def is_worthwhile(self, tiles: int, target: NvidiaGpu) -> bool:
        """Whether to propose this pipeline, unasked, for a problem with this many tiles."""
        return True

    def proposals(self, problem: Problem, target: NvidiaGpu, given: Config) -> Iterator[Config]:
        atom = _atom_depth(problem)
        for shape in self._shapes_for(problem, given):
            # The tile's K fixes the split-K boundaries, so under batch_invariant it must not
            # depend on M.
            is_deep = problem.typical.k > 8 * atom and not given.batch_invariant
            depth = (
                given.tile[2] if given.tile else atom * (_atoms(shape, problem) if is_deep else 1)
            )
            config = shape.config(self.pipeline, depth, atom)
            assert config.tile
            tiles = tile_count(problem, orientation_of(problem).pair(*config.tile[:2]))
            if not given.pipeline and not given.tile and not self.is_worthwhile(tiles, target):
                continue
            most = min(
                target.compute_units // tiles, problem.typical.k // depth // _LEAST_STEPS_PER_SLICE
            )
            idle = target.compute_units // (tiles % target.compute_units or target.compute_units)
            splits: list[tuple[int, int | None]] = [(max(x, 1), None) for x in (1, most // 2, most)]
            splits += [(1, min(x, MAX_TAIL_SPLIT)) for x in (idle // 2, idle) if x > 1]
            for split_k, tail_split in splits:
                yield replace(
                    config, split_k=split_k, tail_split=None if given.split_k else tail_split
                )

    def _shapes_for(self, problem: Problem, given: Config) -> list[_Shape]:
        """The tiles that agree with what is given, without those that are mostly padding."""
        is_turned = given.waves[1] > 1 if given.waves else None
        if given.tile:
            is_turned = given.tile[0] % WGMMA_ROWS > 0 if is_turned is None else is_turned
            return [_Shape(*Orientation(is_turned).pair(*given.tile[:2]), is_turned)]
        shapes = [*self.stocked, *self.unstocked]
        if given.instruction:
            is_turned = given.instruction[0] != WGMMA_ROWS if is_turned is None else is_turned
            return [_Shape(x.rows, given.instruction[not is_turned], is_turned) for x in shapes]
        if given.waves:
            return [x._replace(is_turned=bool(is_turned)) for x in shapes]
        return [x for x in shapes if x.suits(problem) and not _is_wasteful(x, problem)]

    def checked(self, problem: Problem, config: Config, target: NvidiaGpu) -> HopperTiling:
        """Unless the stages are given, they follow from the room that the rest leaves."""
        complete = GpuConfig.of(config if config.stages else replace(config, stages=_LEAST_STAGES))
        grids, atom = either(map(spelled, self.wave_grids)), _atom_depth(problem)
        require(complete.waves in self.wave_grids, config, f"its waves must be {grids}")
        tiling = HopperTiling(problem, complete, target)
        sides = Orientation(tiling.is_turned).pair
        may_turn = may_transpose(problem) or not tiling.is_turned
        require(may_turn, config, "groups and a pair of Bs need waves along M")
        step = tiling.warpgroups_per_tile * WGMMA_ROWS, 16 * problem.accumulators
        require(
            tiling.rows % step[0] == tiling.columns % step[1] == tiling.depth % atom == 0
            and tiling.width >= 32
            and max(complete.tile[:2]) <= 256,
            config,
            f"the tile must be a multiple of {spelled((*sides(*step), atom))}, from "
            f"{spelled(sides(step[0], 2 * step[1]))} to 256x256",
        )
        own = (*sides(WGMMA_ROWS, tiling.columns), atom * WGMMA_BYTES // ATOM_BYTES)
        require(complete.instruction == own, config, f"its instruction must be {spelled(own)}")
        require(
            _LEAST_STAGES <= complete.stages <= _MOST_STAGES,
            config,
            f"it takes {_LEAST_STAGES} to {_MOST_STAGES} stages",
        )
        may_split_tail = complete.split_k == 1 and not (problem.groups or config.batch_invariant)
        require(
            complete.tail_split == 1 or may_split_tail,
            config,
            "tail_split goes with neither split_k, groups nor batch_invariant",
        )
        tiling = tiling if config.stages else tiling.with_best_stages()
        require(
            tiling.accumulators <= _MOST_ACCUMULATORS,
            config,
            f"each thread needs {tiling.accumulators} accumulators; the limit is "
            f"{_MOST_ACCUMULATORS}",
        )
        require(
            tiling.shared_bytes <= target.shared_bytes,
            config,
            f"it needs {tiling.shared_bytes} bytes of shared memory, of {target.shared_bytes}",
        )
        return tiling

    def splits(self, tiling: Any, call: Extents) -> Iterable[int]:
        if not tiling.splits_tail:
            depth = tiling.depth * _LEAST_STEPS_PER_SLICE
            most = min(
                call.units // tiling.tile_count(call), call.k // depth, tiling.config.split_k
            )
            return sorted({x for x in (most // 2, most) if x > 1})
        bounds = (min(x, tiling.config.tail_split) for x in _TAIL_SPLITS)
        return sorted({tiling.tail_slices(call._replace(split=x)) for x in bounds})

    def schedule(self, tiling: HopperTiling, call: Extents) -> Schedule:
        target, dtype = tiling.target, tiling.feeds[0].dtype
        is_alone = tiling.warpgroups_per_tile == 1
        speed = tiling.columns / (tiling.columns + _ISSUE_COLUMNS) * 16 / dtype.bits
        if tiling.promotes:
            speed *= _LONE_PROMOTION_SPEED if is_alone else _PROMOTION_SPEED
        extents = tiling.orientation.pair(call.m, call.n * (1 + tiling.problem.is_interleaved))
        feeds = [(feed, extents[feed.side]) for feed in tiling.feeds]
        slices = tiling.slices_in(call)
        repacked = sum(min(extent, 2**16) for feed, extent in feeds if feed.repacked)
        return Schedule(
            tile=tiling.orientation.pair(tiling.rows, tiling.columns),
            depth=round_up(slices.length, tiling.depth),
            slices=slices.number,
            flops=target.matrix_flops / target.compute_units * speed,
            loaded=dtype.bytes_for(
                sum(min(x.lines, extent) for x, extent in feeds if not x.product)
            ),
            in_flight=(tiling.config.stages - 1) * tiling.stage_bytes,
            tail_slices=tiling.tail_slices(call),
            overlaps=tiling.is_pingpong,
            epilogue_share=_LONE_EPILOGUE_SHARE if is_alone else 1.0,
            waits=_waits(tiling),
            repacked=2 * dtype.bytes_for(repacked * call.k),
        )


class WgmmaPingPong(Wgmma):
    pipeline, wave_grids = Pipeline.WGMMA_PINGPONG, ((4, 1), (1, 4))
    stocked = _shapes((128, 192), (128, 160), (128, 128), turned=[(128, 160), (128, 80)])
    unstocked = _shapes((128, 64), (64, 128), (64, 64))

    def is_worthwhile(self, tiles: int, target: NvidiaGpu) -> bool:
        """With few tiles, its warpgroups have nothing to take turns at."""
        return 2 * tiles > target.compute_units


def serves(problem: Problem, target: NvidiaGpu) -> bool:
    return target.has_wgmma and operand_types(problem) is not None


def stock(size_class: Problem) -> Iterator[Config]:
    atom = _atom_depth(size_class)
    is_fp8 = size_class.signature.a.dtype.is_fp8 and size_class.signature.b.dtype.is_fp8
    for record in (Wgmma, WgmmaPingPong):
        for shape in record.stocked:
            if is_fp8 and shape.columns == 256:  # its promotion needs registers, which this has
                shape = _Shape(shape.columns, shape.rows)
            if shape.suits(size_class):
                config = shape.config(record.pipeline, _atoms(shape, size_class) * atom, atom)
                yield replace(config, split_k=1, tail_split=MAX_TAIL_SPLIT)
    # One block adds a tail's slices, so for many of them a second kernel is faster.
    widths = (x * size_class.accumulators for x in (32, 64))
    narrow = next(shape for x in widths if (shape := _Shape(WGMMA_ROWS, x)).suits(size_class))
    yield replace(narrow.config(Pipeline.WGMMA, 2 * atom, atom), split_k=_MOST_SLICES)


def _extents(shape: _Shape, problem: Problem) -> tuple[int, int]:
    """The largest product's rows and columns, as a tile of this shape lies on it."""
    m, n = max(problem.largest.m, 1), max(problem.largest.n, 1) * problem.accumulators
    spelled_as = orientation_of(problem).pair(m, n)
    return Orientation(shape.is_turned).pair(*spelled_as)


def _is_wasteful(shape: _Shape, problem: Problem) -> bool:
    height, width = _extents(shape, problem)
    return shape.rows >= 2 * max(height, WGMMA_ROWS) or shape.columns >= 2 * max(width, 64)


def _atoms(shape: _Shape, problem: Problem) -> int:
    """A small step of K is doubled, to halve the barriers."""
    lines = sum(map(min, shape[:2], _extents(shape, problem)))
    return 2 if lines * ATOM_BYTES <= _SMALL_ATOM_BYTES else 1


def _atom_depth(problem: Problem) -> int:
    types = operand_types(problem)
    assert types
    return types[0].count_in(ATOM_BYTES)


def _waits(tiling: HopperTiling) -> float:
    """How many times a tile's epilogue waits for about as long as a load takes."""
    refills = tiling.chunks // tiling.slots[0] - 1 if tiling.staged_ds else 0
    unmapped = len({*tiling.staged_ds, *tiling.staged_outputs} - {*tiling.mapped})
    per_chunk = _WAITS_PER_CHUNK + unmapped * _WAITS_WITHOUT_TMA
    return tiling.chunks * per_chunk + refills * _WAITS_PER_REFILL
