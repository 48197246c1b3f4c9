"""The records of the Hopper pipelines: the configs worth trying, their limits, and their costs."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from epigemm.compiler.nvidia import hopper_tiles
from epigemm.compiler.nvidia.hopper_tiles import Shape, atom_depth
from epigemm.compiler.search.checks import (
    either,
    require,
    require_accumulators,
    require_shared_memory,
    require_stages,
    spelled,
)
from epigemm.compiler.search.cost_model import Schedule, operation_count, tile_count
from epigemm.compiler.search.features import ALL_FEATURES, LISTED
from epigemm.compiler.search.record import PipelineRecord
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.limits import MAX_TAIL_SPLIT, round_up
from epigemm.spec.problem import Problem
from epigemm.spec.quantization import WHOLE
from epigemm.spec.signature import Extents
from epigemm.spec.targets.nvidia import NvidiaGpu
from epigemm.spec.tiling.base import GpuConfig
from epigemm.spec.tiling.hopper import HopperTiling
from epigemm.spec.tiling.hopper_feeds import (
    ATOM_BYTES,
    WGMMA_BYTES,
    WGMMA_ROWS,
    operand_types,
    widened_factor,
)
from epigemm.spec.tiling.nvidia import aligned, orientation_of
from epigemm.spec.tiling.orientation import Orientation

_LEAST_STAGES, _MOST_STAGES = 2, 32  # their barriers must fit in 1 KiB
_MOST_ACCUMULATORS = 192
_LEAST_STEPS_PER_SLICE = 2
_MOST_SLICES = 128
_TAIL_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32)

# These were fitted on an H100.
_ISSUE_COLUMNS = 9.2  # each wgmma costs as much as this many more columns would
_PROMOTION_SPEED = 0.92
_LONE_PROMOTION_SPEED = 0.65
_SCALED_SPEED = 0.95  # for each 64x128 sums that a warpgroup scales
_WAITS_PER_CHUNK = 0.094
_WAITS_PER_REFILL = 0.43  # of the Ds' slots
_WAITS_WITHOUT_TMA = 0.12  # for each chunk of an operand that the warp moves itself
_LONE_EPILOGUE_SHARE = 0.72  # one warpgroup has too few warps to keep an SM's pipes busy
# Beside more accumulators than this, a long epilogue lacks the registers to overlap its elements.
_ROOMY_ACCUMULATORS, _LONG_EPILOGUE, _CROWDED_SPEED = 128, 26, 0.5
_WAITS_WHEN_TURNED = 0.25  # for each chunk of a D that comes in lines of only 16 elements
_WAITS_WHEN_WIDENING = 1.5  # for the first codes and their scales
_WAITS_FOR_A_REST = 0.6  # of columns, whose Ds are not fetched ahead
# Widening a fragment takes as long as multiplying it by this many columns, for each number of
# warpgroups. It is bound by latency, which more warps hide.
_WIDENING_COLUMNS = {1: 140.0, 2: 100.0}


class Wgmma(PipelineRecord):
    pipeline, splits_tail = Pipeline.WGMMA, True
    features = ALL_FEATURES | {LISTED}
    wave_grids: Sequence[tuple[int, int]] = ((4, 1), (8, 1), (1, 4), (1, 8))

    def exists_on(self, target: NvidiaGpu) -> bool:
        return target.has_wgmma

    def refusal(self, problem: Problem, target: NvidiaGpu) -> str | None:
        if not operand_types(problem):
            return f"wgmma cannot multiply in {problem.product_type}; the nearest is {Pipeline.MMA}"
        return (
            _quantized_refusal(problem)
            or _gathered_refusal(problem)
            or super().refusal(problem, target)
        )

    def is_worthwhile(self, tiles: int, target: NvidiaGpu) -> bool:
        """Whether to propose this pipeline, unasked, for a problem with this many tiles."""
        return True

    def proposals(self, problem: Problem, target: NvidiaGpu, given: Config) -> Iterator[Config]:
        for shape in hopper_tiles.offered(self.pipeline, problem, given):
            # The tile's K fixes the split-K boundaries, so under batch_invariant it must not
            # depend on M.
            atom = atom_depth(problem)
            is_deep = problem.typical.k > 8 * atom and not given.batch_invariant
            depth = given.tile[2] if given.tile else atom * (shape.atoms(problem) if is_deep else 1)
            config = shape.config(self.pipeline, depth, problem)
            assert config.tile
            tiles = tile_count(problem, orientation_of(problem).pair(*config.tile[:2]))
            if not given.pipeline and not given.tile and not self.is_worthwhile(tiles, target):
                continue
            yield replace(config, split_k=1)
            if _is_never_split(problem):
                continue
            units = target.compute_units
            for split_k in _filling_splits(units // tiles, problem.typical.k // depth):
                yield replace(config, split_k=split_k)
            idle = units // (tiles % units or units)  # the SMs for each tile of the last wave
            for slices in (idle // 2, idle):
                if slices > 1 and not given.split_k:
                    yield replace(config, split_k=1, tail_split=min(slices, MAX_TAIL_SPLIT))

    def checked(self, problem: Problem, config: Config, target: NvidiaGpu) -> HopperTiling:
        """Unless the stages are given, they follow from the room that the rest leaves."""
        complete = GpuConfig.of(replace(config, stages=config.stages or _LEAST_STAGES))
        grids = either(map(spelled, self.wave_grids))
        require(complete.waves in self.wave_grids, config, f"its waves must be {grids}")
        _check_tile(tiling := HopperTiling(problem, complete, target), config)
        require_stages(complete, _LEAST_STAGES, _MOST_STAGES)
        may_split_tail = complete.split_k == 1 and not (problem.groups or config.batch_invariant)
        require(
            complete.tail_split == 1 or may_split_tail,
            config,
            "tail_split goes with neither split_k, groups nor batch_invariant",
        )
        is_whole = complete.split_k == complete.tail_split == 1
        require(
            is_whole or not _is_never_split(problem),
            config,
            "gathered, listed and K-grouped products cannot be split",
        )
        tiling = tiling if config.stages else tiling.with_best_stages(_LEAST_STAGES)
        require_shared_memory(tiling, tiling.shared_bytes)
        return tiling

    def splits(self, tiling: HopperTiling, call: Extents) -> Iterable[int]:
        if not tiling.splits_tail:
            most = min(call.units // tiling.tile_count(call), tiling.config.split_k)
            return _filling_splits(most, call.k // tiling.depth)
        bounds = (min(x, tiling.config.tail_split) for x in _TAIL_SPLITS)
        return sorted({tiling.tail_slices(call._replace(split=x)) for x in bounds})

    def schedule(self, tiling: HopperTiling, call: Extents) -> Schedule:
        target, is_alone = tiling.target, tiling.warpgroups_per_tile == 1
        cost = tiling.columns + _ISSUE_COLUMNS
        if tiling.widens:
            cost = math.hypot(cost, _WIDENING_COLUMNS[tiling.warpgroups_per_tile])
        speed = tiling.columns / cost * 16 / tiling.types[0].bits
        if tiling.promotes:
            speed *= _LONE_PROMOTION_SPEED if is_alone else _PROMOTION_SPEED
            speed *= _SCALED_SPEED ** (tiling.row_blocks * tiling.columns / 128 * tiling.has_tables)
        extents = tiling.orientation.pair(call.m, call.n * tiling.problem.weave)
        feeds = [(feed, extents[feed.side]) for feed in tiling.feeds]
        slices = tiling.slices_in(call)
        repacked = sum(min(extent, 2**16) for feed, extent in feeds if feed.repacked)
        return Schedule(
            tile=tiling.orientation.pair(tiling.rows, tiling.columns),
            depth=round_up(slices.length, tiling.depth),
            slices=slices.number,
            flops=target.matrix_flops / target.compute_units * speed,
            loaded=sum(min(x.lines, n) * x.dtype.bits / 8 for x, n in feeds if not x.product),
            in_flight=(tiling.config.stages - 1) * tiling.stage_bytes,
            tail_slices=tiling.tail_slices(call),
            overlaps=tiling.is_pingpong,
            epilogue_share=_epilogue_share(tiling),
            waits=_waits(tiling),
            repacked=2 * tiling.types[0].bytes_for(repacked * call.k),
        )


class WgmmaPingPong(Wgmma):
    pipeline, wave_grids = Pipeline.WGMMA_PINGPONG, ((4, 1), (1, 4))

    def is_worthwhile(self, tiles: int, target: NvidiaGpu) -> bool:
        """With few tiles, its warpgroups have nothing to take turns at."""
        return 2 * tiles > target.compute_units


def serves(problem: Problem, target: NvidiaGpu) -> bool:
    return target.has_wgmma and not Wgmma().refusal(problem, target)


def stock(size_class: Problem) -> Iterator[Config]:
    atom = atom_depth(size_class)
    for pipeline in (Pipeline.WGMMA, Pipeline.WGMMA_PINGPONG):
        for shape in hopper_tiles.stocked(pipeline, size_class):
            config = shape.config(pipeline, shape.atoms(size_class) * atom, size_class)
            yield replace(config, split_k=1, tail_split=MAX_TAIL_SPLIT)
    # One block adds a tail's slices, so for many of them a second kernel is faster.
    if not (widened_factor(size_class) or size_class.groups or _is_never_split(size_class)):
        widths = (x * size_class.accumulators for x in (32, 64))
        narrow = next(shape for x in widths if (shape := Shape(WGMMA_ROWS, x)).suits(size_class))
        yield replace(narrow.config(Pipeline.WGMMA, 2 * atom, size_class), split_k=_MOST_SLICES)


def _filling_splits(most: int, steps: int) -> list[int]:
    """The values of `split_k` above 1 that are worth trying, for a K of so many whole steps."""
    most = min(most, steps // _LEAST_STEPS_PER_SLICE)
    return [x for x in (most // 2, most) if x > 1]


def _is_never_split(problem: Problem) -> bool:
    return bool(problem.gathered or problem.k_groups or problem.listed)


def _quantized_refusal(problem: Problem) -> str | None:
    """A quantised factor is never repacked, so it must suit TMA and wgmma as it lies."""
    if not problem.is_quantized or widened_factor(problem):
        return None
    for factor in (x for x in (problem.signature.a, problem.signature.b) if x.operand.block):
        block = factor.block_depth
        if factor.binding not in aligned(problem).strides:
            return f"wgmma needs the lines of a quantised {factor.name} to start on 16 bytes"
        if factor.dtype not in (operand_types(problem) or ()) or factor.inner_axis != "k":
            return f"wgmma cannot multiply {factor.operand.spelled_type} in this layout as it is"
        if block != WHOLE and block % WGMMA_BYTES:
            return f"wgmma scales sums of {WGMMA_BYTES} codes, and a block has {block} along K"
    return None


def _gathered_refusal(problem: Problem) -> str | None:
    """What cp.async loads is never repacked either."""
    types, whole = operand_types(problem) or (), aligned(problem).lines
    for factor, dtype in zip((problem.signature.a, problem.signature.b), types, strict=True):
        is_ready = factor.binding in whole and factor.dtype is dtype
        if problem.k_groups and not (is_ready and dtype.bits == 16):
            return "wgmma sums groups along K only of one 16-bit type, in multiples of 16 bytes"
        if factor.name == problem.gathered and not is_ready:
            return "wgmma gathers only lines of its own type, in multiples of 16 bytes"
    return None


def _check_tile(tiling: HopperTiling, config: Config) -> None:
    problem, sides = tiling.problem, Orientation(tiling.is_turned).pair
    may_turn = not (problem.is_interleaved and tiling.is_turned)
    require(may_turn, config, "an interleaved pair needs waves along M")
    step = tiling.warpgroups_per_tile * WGMMA_ROWS * tiling.halves[0], 16 * tiling.halves[1]
    require(
        tiling.rows % step[0] == tiling.columns % step[1] == tiling.depth % tiling.atom_depth == 0
        and tiling.width >= 32
        and max(tiling.rows, tiling.columns) <= 256,
        config,
        f"the tile must be a multiple of {spelled((*sides(*step), tiling.atom_depth))}, from "
        f"{spelled(sides(step[0], 2 * step[1]))} to 256x256",
    )
    own = (*sides(WGMMA_ROWS, tiling.columns), tiling.atom_depth * WGMMA_BYTES // ATOM_BYTES)
    require(tiling.config.instruction == own, config, f"its instruction must be {spelled(own)}")
    most = _MOST_ACCUMULATORS - 32 * tiling.widens  # the widened fragments need the rest
    require_accumulators(tiling.config, tiling.accumulators, most)
    repacked = (feed for feed in tiling.feeds if feed.repacked)
    require(
        not any(feed.table or feed.is_gathered or problem.k_groups for feed in repacked),
        config,
        "quantised weights must lie along the waves, with 32, 64 or 128 bytes of a line in a step",
    )


def _epilogue_share(tiling: HopperTiling) -> float:
    if tiling.warpgroups_per_tile > 1:
        return 1.0
    is_long = operation_count(tiling.problem.epilogue) > _LONG_EPILOGUE
    is_crowded = is_long and tiling.accumulators > _ROOMY_ACCUMULATORS
    return _LONE_EPILOGUE_SHARE * (_CROWDED_SPEED if is_crowded else 1.0)


def _waits(tiling: HopperTiling) -> float:
    """How many times a tile's epilogue waits for about as long as a load takes."""
    ds = len(tiling.staged_ds)
    refills = tiling.chunks // tiling.slots[0] - 1 if ds else 0
    rests = tiling.output_blocks if ds and tiling.width % tiling.chunk_columns else 0
    unmapped = len({*tiling.staged_ds, *tiling.staged_outputs} - {*tiling.mapped})
    per_chunk = _WAITS_PER_CHUNK + unmapped * _WAITS_WITHOUT_TMA
    per_chunk += _WAITS_WHEN_TURNED * ds * tiling.is_turned
    waits = tiling.chunks * per_chunk + refills * _WAITS_PER_REFILL + rests * _WAITS_FOR_A_REST
    return waits + _WAITS_WHEN_WIDENING * tiling.widens
