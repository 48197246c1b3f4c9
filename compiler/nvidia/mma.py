"""The record of the `mma` pipeline: the configs worth trying, their limits, and their costs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import log2, prod
from typing import Any, NamedTuple

from epigemm.compiler.search.checks import either, require, require_multiple, spelled
from epigemm.compiler.search.cost_model import Schedule, tile_count
from epigemm.compiler.search.features import ALL_FEATURES, INDIRECT_FEATURES, LISTED
from epigemm.compiler.search.record import PipelineRecord
from epigemm.spec.config import Config, Pipeline
from epigemm.spec.dtypes import E4M3, E5M2, F32, F64, I8, I32
from epigemm.spec.limits import ceil_div, round_up
from epigemm.spec.problem import Problem
from epigemm.spec.quantization import WHOLE
from epigemm.spec.signature import Extents
from epigemm.spec.targets.nvidia import NvidiaGpu
from epigemm.spec.tiling.base import GpuConfig
from epigemm.spec.tiling.mma import (
    BANK_ROW_BYTES,
    FMA_DEPTH,
    PIECE,
    RESERVED_BYTES,
    MmaTiling,
    instructions,
    multiplied_types,
)
from epigemm.spec.tiling.nvidia import aligned, orientation_of

_LEAST_STAGES, _ENOUGH_STAGES, _MOST_STAGES = 2, 3, 16
_WARPS = (1, 2, 4, 8, 16)
_MOST_ACCUMULATORS = 160
_MOST_SLICES = 128
_LEAST_SLICE_BYTES = 256
_LEAST_STEP_BYTES = 64
_SCHEDULERS = 4  # of an SM

# These were fitted on Hopper.
_FMA_SHARE = 0.8  # of the peak, since loads and copies take the same issue slots
_ELEMENT_COPY_COST = 5
_OPERATIONS_PER_CODE = 5
_STEP_SECONDS = 70e-9
_WAITS = 2.0  # for the first stage and for the Ds
_WAITS_PER_SLICE = 0.1  # in the kernel that adds them


class _Shape(NamedTuple):
    """A tile, as the kernel's rows and columns. Its depth and stages shrink to fit the target."""

    rows: int
    columns: int
    warps: tuple[int, int]
    depth_bytes: int
    stages: int
    blocks: int = 1  # that an SM should have room for
    splits: bool = False  # whether the menu also has it with split-K


_TENSOR_CORE_SHAPES = (
    _Shape(160, 256, (2, 4), 128, 4),
    _Shape(256, 128, (4, 2), 128, 4),
    _Shape(128, 128, (2, 2), 128, 4, blocks=2),
    _Shape(64, 128, (2, 2), 128, 4, blocks=2),
    _Shape(64, 64, (2, 2), 256, 4, blocks=2, splits=True),
    _Shape(32, 64, (2, 2), 256, 4, blocks=2, splits=True),
    _Shape(32, 32, (2, 2), 512, 3),
    _Shape(16, 64, (1, 4), 256, 4, splits=True),
    _Shape(16, 32, (1, 2), 512, 4),
)
_F64_SHAPES = (
    _Shape(128, 64, (2, 2), 128, 3, blocks=2),
    _Shape(64, 64, (2, 2), 128, 3, splits=True),
    _Shape(32, 32, (2, 2), 256, 6, splits=True),
    _Shape(16, 32, (1, 2), 512, 4, splits=True),
)
# The warps lie side by side, so that each code is widened only once.
_NARROW_WEIGHT_SHAPES = (
    _Shape(128, 128, (1, 4), 128, 4, blocks=2),
    _Shape(64, 128, (1, 4), 128, 4, blocks=2, splits=True),
    _Shape(32, 128, (1, 4), 256, 4, blocks=2, splits=True),
    _Shape(16, 64, (1, 4), 512, 3, blocks=2, splits=True),
)
# Sums that move to f32 need registers on their way.
_PROMOTING_SHAPES = (_Shape(128, 128, (2, 4), 128, 4), *_TENSOR_CORE_SHAPES[3:])
_FMA_SHAPES = (
    _Shape(256, 128, (4, 2), 32, 4),
    _Shape(128, 128, (2, 2), 32, 4),
    _Shape(128, 64, (2, 2), 64, 3, splits=True),
    _Shape(64, 64, (2, 2), 64, 4),
    _Shape(32, 128, (1, 4), 64, 4, splits=True),
    _Shape(16, 64, (1, 4), 256, 4, splits=True),
)


class Mma(PipelineRecord):
    pipeline, features = Pipeline.MMA, ALL_FEATURES | INDIRECT_FEATURES | {LISTED}

    def is_last_resort(self, problem: Problem) -> bool:
        """On Hopper it takes only what wgmma cannot. Elsewhere it comes first."""
        return True

    def refusal(self, problem: Problem, target: NvidiaGpu) -> str | None:
        return (
            _quantized_refusal(problem)
            or _indirect_refusal(problem)
            or super().refusal(problem, target)
        )

    def proposals(self, problem: Problem, target: NvidiaGpu, given: Config) -> Iterator[Config]:
        depth = multiplied_types(problem)[0].bytes_for(problem.typical.k)
        for shape in _shapes_for(problem, target, given):
            config = _config(shape, problem, target, given)
            tiles = tile_count(problem, config.tile or ())
            for split_k in _splits(tiles, depth, target.compute_units, _MOST_SLICES):
                yield replace(config, split_k=split_k)

    def checked(self, problem: Problem, config: Config, target: NvidiaGpu) -> MmaTiling:
        dtype, complete = multiplied_types(problem)[0], GpuConfig.of(config)
        tiling = MmaTiling(problem, complete, target)
        tiling = replace(tiling, target=target.for_fp8_mma()) if tiling.promotes else tiling
        shapes = instructions(problem, target, config.tf32)
        require(
            complete.instruction in shapes or not (shapes or complete.instruction),
            config,
            f"for {dtype}, the matrix instruction of {target} is "
            f"{either(map(spelled, shapes)) or 'none'}",
        )
        require(tiling.warps in _WARPS, config, f"it takes {either(_WARPS)} warps")
        m, n = (PIECE * count for count in complete.waves)
        depth = (
            max(complete.instruction[2], 32 if problem.is_quantized else 8) if shapes else FMA_DEPTH
        )
        require_multiple(complete, complete.tile, (m, n * problem.accumulators, depth))
        require(
            _LEAST_STAGES <= complete.stages <= _MOST_STAGES,
            config,
            f"it takes {_LEAST_STAGES} to {_MOST_STAGES} stages",
        )
        most = _MOST_ACCUMULATORS if tiling.warps <= 8 else 64
        require(
            tiling.accumulators <= most,
            config,
            f"each thread needs {tiling.accumulators} accumulators; the limit is {most}",
        )
        require(
            tiling.shared_bytes <= target.shared_bytes,
            config,
            f"it needs {tiling.shared_bytes} bytes of shared memory, of {target.shared_bytes}",
        )
        return tiling

    def splits(self, tiling: Any, call: Extents) -> Iterable[int]:
        tiles = tile_count(tiling.problem, tiling.config.tile, call)
        depth = tiling.types[0].bytes_for(call.k)
        return _splits(tiles, depth, call.units, tiling.config.split_k)

    def schedule(self, tiling: MmaTiling, call: Extents) -> Schedule:
        dtype, slices, (m, n, depth) = tiling.types[0], tiling.slices_in(call), tiling.config.tile
        blocks = tile_count(tiling.problem, (m, n), call) * slices.number
        resident = min(tiling.resident_blocks, ceil_div(blocks, call.units))
        limits = (
            _multiplying(tiling),
            _shared_bytes(tiling) / tiling.target.shared_rate,
            _decoding(tiling),
        )
        seconds = sum(x**3 for x in limits) ** (1 / 3)  # they overlap, but not fully
        if resident * tiling.warps <= _SCHEDULERS:  # no other warp runs while one waits
            seconds += _STEP_SECONDS / depth
        extents = tiling.orientation.pair(call.m, call.n * (1 + tiling.problem.is_interleaved))
        loaded = sum(
            min(x.lines, extents[x.side]) * (x.codes or x.dtype).bits / 8 for x in tiling.feeds
        )
        repacked = sum(min(extents[x.side], 2**16) for x in tiling.feeds if x.repacked)
        return Schedule(
            tile=(m, n),
            depth=round_up(slices.length, depth),
            slices=slices.number,
            flops=2 * m * n / seconds,
            loaded=loaded,
            in_flight=resident * (tiling.config.stages - 1) * depth * loaded,
            overlaps=resident > 1,
            waits=_WAITS / resident + _WAITS_PER_SLICE * (slices.number - 1),
            repacked=2 * dtype.bytes_for(repacked * call.k * tiling.products),
        )


def _quantized_refusal(problem: Problem) -> str | None:
    quantized = [x for x in (problem.signature.a, problem.signature.b) if x.operand.block]
    if not quantized:
        return None
    dtype, granule = multiplied_types(problem)[0], 16 * len(quantized)
    if dtype.bits != 16 // len(quantized) or (
        dtype is I8 and any(x.operand.zeros for x in quantized)
    ):
        return (
            "mma takes a quantised factor beside f16 or bf16, or two of fp8 or of i8 with no zeros"
        )
    for factor in quantized:
        length = (factor.operand.block or ())[factor.role.axes.index("k")]
        if factor.dtype.is_fp8 and factor.dtype not in (E4M3, E5M2):
            return f"mma takes no {factor.dtype} codes"
        if factor.inner_axis != "k" or factor.binding not in aligned(problem).strides:
            return "mma takes codes only in lines along K that are aligned to 16 bytes"
        if length != WHOLE and length % granule:
            return f"mma takes only blocks of a multiple of {granule} along K"
    return "mma takes no quantised factor in the summed form" if problem.is_summed else None


def _indirect_refusal(problem: Problem) -> str | None:
    """Such a factor cannot be repacked."""
    dtype = multiplied_types(problem)[0]
    for factor in problem.signature.factors:
        is_aligned = factor.binding in aligned(problem).strides and dtype.bits >= 16
        is_readable = factor.dtype is dtype and (is_aligned or dtype in (F32, I32))
        if (problem.k_groups or factor.name == problem.gathered) and not is_readable:
            return (
                "mma gathers, or groups along K, only aligned lines of one type of 16 bits or more"
            )
    return None


def _multiplying(tiling: MmaTiling) -> float:
    """The seconds that an SM's arithmetic takes for a tile and one element of K."""
    target, dtype = tiling.target, tiling.types[0]
    flops = target.matrix_flops * target.mma_share * (1 if tiling.widens else 16 / dtype.bits)
    if tiling.uses_fmas or dtype is F64:
        flops = target.f32_flops * _FMA_SHARE if tiling.uses_fmas else target.f64_flops
    return 2 * tiling.rows * tiling.columns * target.compute_units / flops


def _decoding(tiling: MmaTiling) -> float:
    """The same for widening codes. An SM has as many lanes as its shared memory moves bytes."""
    codes = sum(x.lines * tiling.warp_grid[1 - x.side] for x in tiling.feeds if x.codes)
    return codes * _OPERATIONS_PER_CODE * (tiling.types[0].bits == 16) / tiling.target.shared_rate


def _shared_bytes(tiling: MmaTiling) -> float:
    """What passes through shared memory for one element of K. A narrow access counts for more."""
    read = tiling.warp_rows + tiling.warp_columns
    read = 2 * tiling.warp_rows + 4 * tiling.warp_columns if tiling.uses_fmas else read
    written = sum(x.lines * (_ELEMENT_COPY_COST if x.by_element else 1) for x in tiling.feeds)
    return float(tiling.types[0].bytes_for(tiling.warps * read + written))


def _splits(tiles: int, depth_bytes: int, units: int, bound: int) -> list[int]:
    """The numbers of slices that give each SM about half a block, one, or a few."""
    most = max(min(depth_bytes // _LEAST_SLICE_BYTES, bound), 1)
    return sorted({1, *(min(max(x * units // (2 * tiles), 1), most) for x in (1, 2, 4, 8))})


def stock(size_class: Problem, target: NvidiaGpu, tf32: bool) -> Iterator[Config]:
    given = Config(tf32=tf32)
    for shape in _shapes_for(size_class, target, given):
        config = _config(shape, size_class, target, given)
        yield from (replace(config, split_k=x) for x in (1, _MOST_SLICES)[: 1 + shape.splits])


def _shapes_for(problem: Problem, target: NvidiaGpu, given: Config) -> list[_Shape]:
    """The tiles that agree with what is given, without those that are mostly padding."""
    sides, dtype = orientation_of(problem).pair, multiplied_types(problem)[0]
    granule = PIECE * problem.accumulators  # a warp has both products of a pair
    if given.tile:
        rows, columns = sides(*given.tile[:2])
        registers = PIECE * granule * problem.accumulator_type.bits // 32**2
        warps = _warps_for(rows // PIECE, columns // granule, registers)
        depth, blocks = dtype.bytes_for(given.tile[2]), 1 if prod(warps) == 8 else 2
        return [_Shape(rows, columns, warps, depth, 4, blocks)]
    table = _table(problem, target, given.tf32)
    shapes = [x._replace(columns=round_up(x.columns, granule * x.warps[1])) for x in table]
    height, _ = sides(problem.largest.m, problem.largest.n)
    return [x for x in shapes if given.waves or x.rows < 2 * max(height, PIECE)]


def _table(problem: Problem, target: NvidiaGpu, tf32: bool) -> Sequence[_Shape]:
    dtype = multiplied_types(problem)[0]
    if not instructions(problem, target, tf32):
        return _FMA_SHAPES
    if problem.is_quantized:
        return _PROMOTING_SHAPES if dtype.bits == 8 else _NARROW_WEIGHT_SHAPES
    if dtype.is_fp8 and not target.has_wgmma:
        return _PROMOTING_SHAPES
    return _F64_SHAPES if dtype is F64 else _TENSOR_CORE_SHAPES


def _warps_for(down: int, across: int, registers: int) -> tuple[int, int]:
    """Four warps if the tile has the pieces and they the registers, with about square parts."""

    def rank(warps: tuple[int, int]) -> tuple[bool, float, int]:
        rows, columns = down // warps[0], across // warps[1]
        is_crowded = rows * columns * registers > _MOST_ACCUMULATORS
        return is_crowded, abs(log2(prod(warps)) - 2), rows + columns

    grids = [(x, y) for x in _WARPS for y in _WARPS if x * y <= 8 and down % x == across % y == 0]
    return min(grids, key=rank)


def _config(shape: _Shape, problem: Problem, target: NvidiaGpu, given: Config) -> Config:
    sides, dtype = orientation_of(problem).pair, multiplied_types(problem)[0]
    shapes, tile = instructions(problem, target, given.tf32), sides(shape.rows, shape.columns)
    room = min(target.shared_bytes, target.shared_bytes_per_sm // shape.blocks - RESERVED_BYTES)
    depth = shape.depth_bytes
    while True:
        config = GpuConfig(
            pipeline=Pipeline.MMA, tile=(*tile, dtype.count_in(depth)), waves=sides(*shape.warps),
            instruction=shapes[0] if shapes else (), stages=0, split_k=1, batch_invariant=False,
        )  # fmt: skip
        stages = (room - BANK_ROW_BYTES) // max(MmaTiling(problem, config, target).stage_bytes, 1)
        if stages >= (given.stages or _ENOUGH_STAGES) or depth <= _LEAST_STEP_BYTES or given.tile:
            return replace(config, stages=max(min(stages, shape.stages), _LEAST_STAGES)).stored
        depth //= 2
