"""The records of the Hopper pipelines: the configs worth trying, their limits, and their costs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from epigemm.compiler.search.checks import either, require, spelled
from epigemm.compiler.search.cost_model import Schedule, tile_count
from epigemm.compiler.search.record import PipelineRecord
from epigemm.compiler.search.size_classes import opened
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.limits import MAX_TAIL_SPLIT, round_up
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Extents
from epigemm.spec.sizes import multiples
from epigemm.spec.targets.nvidia import NvidiaGpu
from epigemm.spec.tiling.base import GpuConfig
from epigemm.spec.tiling.hopper import (
    ATOM_BYTES,
    LEAST_PAIRED_SIZE,
    WGMMA_BYTES,
    WGMMA_ROWS,
    HopperTiling,
    is_large,
    operand_types,
    orientation_of,
)

_LEAST_STAGES, _MOST_STAGES = 2, 32  # their barriers must fit in 1 KiB
_MOST_ACCUMULATORS = 192
_SMALL_ATOM_BYTES = 2**14  # a step of K this small is doubled, to halve the barriers
_LEAST_STEPS_PER_SLICE = 2
_MOST_SLICES = 128
_TAIL_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32)

# These were fitted on an H100.
_ISSUE_COLUMNS = 25.0  # each wgmma costs as much as this many more columns would
_LONE_WARPGROUP_COLUMNS = 7.4  # and this many more, with no other warpgroup to fill its gaps
_PROMOTION_SPEED = 0.95
_LONE_PROMOTION_SPEED = 0.67
_WAITS_PER_CHUNK = 0.13
_WAITS_PER_REFILL = 0.47  # of the Ds' slots
_WAITS_WITHOUT_TMA = 0.15  # for each chunk of an operand that the warp moves itself
_LONE_EPILOGUE_SHARE = 0.61  # one warpgroup has too few warps to keep an SM's pipes busy

# The menu's kernels: each has its pipeline, its tile's rows and columns, and the atoms of a step.
# They were picked one at a time, each for what it added over a sweep of serving shapes.
_SHARED, _PINGPONG = Pipeline.WGMMA, Pipeline.WGMMA_PINGPONG
_STOCK = (
    (_SHARED, 64, 32, 2), (_SHARED, 64, 64, 2), (_SHARED, 64, 96, 1), (_SHARED, 64, 128, 1),
    (_SHARED, 128, 96, 1), (_SHARED, 128, 192, 1), (_SHARED, 128, 224, 1), (_SHARED, 128, 256, 1),
    (_PINGPONG, 128, 128, 1), (_PINGPONG, 128, 160, 1), (_PINGPONG, 128, 192, 1),
)  # fmt: skip
_LARGE_STOCK = (
    (_SHARED, 128, 192, 1), (_SHARED, 128, 256, 1), (_SHARED, 256, 160, 1),
    (_PINGPONG, 128, 128, 1), (_PINGPONG, 128, 160, 1), (_PINGPONG, 128, 192, 1),
)  # fmt: skip
CLASS_EDGES = (LEAST_PAIRED_SIZE - 1,)


class Wgmma(PipelineRecord):
    pipeline, splits_tail = Pipeline.WGMMA, True
    wave_grids: Sequence[tuple[int, int]] = ((4, 1), (8, 1))
    tiles: Sequence[tuple[int, int]] = (
        (128, 256), (256, 128), (128, 192), (128, 128), (128, 96), (128, 64),
        (64, 128), (64, 96), (64, 64), (64, 32),
    )  # fmt: skip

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
        atom, orientation = _atom_depth(problem), orientation_of(problem)
        height, width = orientation.pair(max(problem.largest.m, 1), max(problem.largest.n, 1))
        for rows, columns in self.tiles:
            is_wasteful = rows >= 2 * max(height, WGMMA_ROWS) or columns >= 2 * max(width, 64)
            if given.instruction:
                columns = given.instruction[1]
            elif is_wasteful and not given.waves:
                continue
            is_small = (min(rows, height) + columns) * ATOM_BYTES <= _SMALL_ATOM_BYTES
            # The tile's K fixes the split-K boundaries, so under batch_invariant it must not
            # depend on M.
            is_deep = is_small and problem.typical.k > 8 * atom and not given.batch_invariant
            tile = given.tile or (rows, columns, 2 * atom if is_deep else atom)
            tiles = tile_count(problem, orientation.pair(*tile[:2]))
            if not given.pipeline and not given.tile and not self.is_worthwhile(tiles, target):
                continue
            most = min(
                target.compute_units // tiles,
                problem.typical.k // tile[2] // _LEAST_STEPS_PER_SLICE,
            )
            idle = target.compute_units // (tiles % target.compute_units or target.compute_units)
            splits: list[tuple[int, int | None]] = [(max(x, 1), None) for x in (1, most // 2, most)]
            splits += [(1, min(x, MAX_TAIL_SPLIT)) for x in (idle // 2, idle) if x > 1]
            for split_k, tail_split in splits:
                yield Config(
                    pipeline=self.pipeline,
                    tile=tile,
                    waves=self.wave_grids[-1 if tile[0] > WGMMA_ROWS else 0],
                    instruction=(WGMMA_ROWS, tile[1], atom * WGMMA_BYTES // ATOM_BYTES),
                    split_k=split_k,
                    tail_split=None if given.split_k else tail_split,
                )

    def checked(self, problem: Problem, config: Config, target: NvidiaGpu) -> HopperTiling:
        """Unless the stages are given, they follow from the room that the rest leaves."""
        complete = GpuConfig.of(config if config.stages else replace(config, stages=_LEAST_STAGES))
        (rows, columns, depth), atom = complete.tile, _atom_depth(problem)
        grids = either(map(spelled, self.wave_grids))
        require(complete.waves in self.wave_grids, config, f"its waves must be {grids}")
        least_rows = complete.waves[0] // 4 * WGMMA_ROWS
        require(
            rows % least_rows == columns % 32 == depth % atom == 0 and max(rows, columns) <= 256,
            config,
            f"the tile must be a multiple of {least_rows}x32x{atom}, and at most 256x256",
        )
        own = (WGMMA_ROWS, columns, atom * WGMMA_BYTES // ATOM_BYTES)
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
        tiling = HopperTiling(problem, complete, target)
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
            most = min(call.units // tiling.patches(call), call.k // depth, tiling.config.split_k)
            return sorted({x for x in (most // 2, most) if x > 1})
        bounds = (min(x, tiling.config.tail_split) for x in _TAIL_SPLITS)
        return sorted({tiling.tail_slices(call._replace(split=x)) for x in bounds})

    def schedule(self, tiling: HopperTiling, call: Extents) -> Schedule:
        target, dtype = tiling.target, tiling.feeds[0].dtype
        is_alone = tiling.warpgroups_per_tile == 1
        overhead = _ISSUE_COLUMNS + _LONE_WARPGROUP_COLUMNS * (is_alone and tiling.row_blocks == 1)
        speed = tiling.columns / (tiling.columns + overhead) * 16 / dtype.bits
        if tiling.promotes:
            speed *= _LONE_PROMOTION_SPEED if is_alone else _PROMOTION_SPEED
        feeds = list(zip(tiling.feeds, tiling.orientation.pair(call.m, call.n), strict=True))
        slices = tiling.slices_in(call)
        repacked = sum(min(extent, 2**16) for feed, extent in feeds if feed.repacked)
        return Schedule(
            tile=tiling.orientation.pair(tiling.rows, tiling.columns),
            cluster=tiling.orientation.pair(*tiling.cluster),
            depth=round_up(slices.length, tiling.depth),
            slices=slices.number,
            flops=target.matrix_flops / target.compute_units * speed,
            # Multicast saves power, but measurably no bandwidth.
            loaded=dtype.bytes_for(sum(min(feed.lines, extent) for feed, extent in feeds)),
            in_flight=(tiling.config.stages - 1) * tiling.stage_bytes,
            tail_slices=tiling.tail_slices(call),
            overlaps=tiling.is_pingpong,
            epilogue_share=_LONE_EPILOGUE_SHARE if is_alone else 1.0,
            waits=_waits(tiling),
            repacked=2 * dtype.bytes_for(repacked * call.k),
        )


class WgmmaPingPong(Wgmma):
    pipeline, wave_grids = Pipeline.WGMMA_PINGPONG, ((4, 1),)
    tiles = ((128, 192), (128, 160), (128, 128), (128, 64), (64, 128), (64, 64))

    def is_worthwhile(self, tiles: int, target: NvidiaGpu) -> bool:
        """With one tile for each thread block, its warpgroups have nothing to take turns at."""
        return tiles > target.compute_units


def serves(problem: Problem, target: NvidiaGpu) -> bool:
    return target.has_wgmma and operand_types(problem) is not None


def size_class(call: Problem) -> Problem:
    """Large calls have a class of their own, whose kernels pair up their thread blocks."""
    own = opened(call)
    if call.groups or not is_large(call):
        return own
    m, n, k = (multiples(own.ranges[axis].step, LEAST_PAIRED_SIZE) for axis in "mnk")
    return opened(call, m=m, n=n, k=k)


def stock(size_class: Problem) -> Iterator[Config]:
    atom = _atom_depth(size_class)
    columns_factor = orientation_of(size_class).operands(size_class.matrices(size_class.typical)).b
    is_fp8 = size_class.signature.a.dtype.is_fp8 and size_class.signature.b.dtype.is_fp8
    for pipeline, rows, columns, atoms in _LARGE_STOCK if is_large(size_class) else _STOCK:
        # wgmma transposes only whole atoms, and any other tile would have to repack the operand.
        if columns_factor.is_k_major or columns % 64 == 0:
            if is_fp8 and columns == 256:  # its promotion needs registers, which this way round has
                rows, columns = columns, rows
            tile = rows, columns, atoms * atom
            yield Config(pipeline=pipeline, tile=tile, split_k=1, tail_split=MAX_TAIL_SPLIT)
    # One block adds a tail's slices, so for many of them a second kernel is faster.
    if not is_large(size_class):
        tile = WGMMA_ROWS, 32 if columns_factor.is_k_major else 64, 2 * atom
        yield Config(pipeline=_SHARED, tile=tile, split_k=_MOST_SLICES)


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
