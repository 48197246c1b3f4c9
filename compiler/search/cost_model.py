"""Predicts a config's time. One model serves every target.

A pipeline's record says what the config makes a workgroup do (`Schedule`), and the hardware table
says how fast the target is (`Rates`). The prediction is good for ranking; it is not a measurement.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from epigemm.spec.epilogue.graph import Epilogue
from epigemm.spec.epilogue.op_table import OPS
from epigemm.spec.limits import ceil_div, round_up
from epigemm.spec.problem import Problem
from epigemm.spec.signature import Extents
from epigemm.spec.targets.rates import Rates

_OPERATIONS_PER_FUNCTION = 8.3  # an exponential, say, against an addition
_SHARPNESS = 2.9  # two limits that are about equal cost more than either, since they overlap badly
_PARTIAL_SUM_COST = 4.5  # of writing split-K's partial sums, against reading them back
_TAIL_WAITS, _TAIL_SUM_COST = 1.2, 2.2  # the same for a split tail, and the loads' worth of waiting
_LEAST_STEP = 32  # of K
_BURST = 5.0  # caches let simultaneous epilogues exceed the memory's bandwidth by this much


def tile_count(problem: Problem, tile: Sequence[int], call: Extents | None = None) -> int:
    """Counts a call's tiles, or the typical call's. Each group adds about half a tile.

    A tile's columns, here and in a `Schedule`, count both products of a pair.
    """
    m, n, _, batch, *_ = call or problem.typical
    down = ceil_div(max(m, 1), tile[0]) + min(problem.groups or 1, max(m, 1)) // 2
    return int(max(down * ceil_div(n * problem.accumulators, tile[1]) * batch, 1))


def filling_split(problem: Problem, tile: Sequence[int], units: int, least_k: int) -> int:
    """The largest power of two that gives no unit two workgroups, nor a slice under `least_k`."""
    most = min(units // tile_count(problem, tile), problem.typical.k // least_k)
    return 1 << max(most, 1).bit_length() - 1


class Schedule(NamedTuple):
    """What one workgroup does."""

    tile: tuple[int, int]  # along M and N
    depth: int  # its slice of K, with padding; the summed form runs over it twice
    slices: int
    flops: float  # the rate at which its main loop can multiply
    loaded: float  # bytes of A and B that it takes in, for each element of K
    in_flight: float  # bytes that it can have asked for and not yet used
    tail_slices: int = 1  # that each tile of the last wave is cut into, within the launch
    overlaps: bool = False  # its epilogue runs under another workgroup's main loop
    epilogue_share: float = 1.0  # of a unit's speed, that its epilogue can use
    waits: float = 0.0  # times that its epilogue waits as long as a load takes
    packs: bool = False  # it loads A and B between its multiplications, not during them
    repacked: float = 0.0  # bytes that a kernel before it reads and writes


@dataclass(frozen=True)
class Prediction:
    """The model's estimate of a call. Times are in seconds."""

    total: float
    compute: float  # the busiest unit's main loops and epilogues
    memory: float  # moving each operand once
    other_kernels: float  # repacking, and split-K's reduction
    workgroups: int
    useful: float  # the share of the multiplications that is not padding or idle units

    @property
    def is_memory_bound(self) -> bool:
        return self.memory > self.compute


@lru_cache(maxsize=64)
def operation_count(epilogue: Epilogue) -> float:
    """What an epilogue costs for each element, in additions."""
    return len(epilogue.results) + sum(
        _OPERATIONS_PER_FUNCTION if node.op in OPS and OPS[node.op].approximate else 1
        for node in epilogue.nodes
    )


class _Work(NamedTuple):
    factor_bytes: int  # of A and B, with any scales
    side_bytes: int  # of the Ds and the outputs
    operations: float  # of the epilogue, for each element of an accumulator


@lru_cache(maxsize=64)
def _work(problem: Problem, m: int, n: int, k: int, batch: int) -> _Work:
    matrices = problem.matrices(problem.packed(m=m, n=n, k=k, batch=batch))
    sizes = matrices.map(lambda x: x.dtype.bytes_for(math.prod(x.own_shape)))
    factors = sum(sizes.factors) + sum(sizes.scales)
    operations = operation_count(problem.epilogue) / problem.accumulators
    return _Work(factors, sum(sizes) - factors, operations)


def predict(problem: Problem, schedule: Schedule, rates: Rates, call: Extents) -> Prediction:
    m, units, (rows, columns) = max(call.m, 1), call.units, schedule.tile
    work, passes = _work(problem, m, call.n, call.k, call.batch), 1 + problem.is_summed
    if problem.k_groups:  # a group has its share of K, in whole steps
        schedule = schedule._replace(depth=round_up(ceil_div(call.k, call.batch), _LEAST_STEP))
        call = call._replace(k=ceil_div(call.k, call.batch))
    elements = max(m * call.n * call.batch, 1) * problem.accumulators
    workgroups = tile_count(problem, schedule.tile, call) * schedule.slices
    tail = workgroups % units * (schedule.tail_slices - 1)
    active, rounds = min(workgroups + tail, units), ceil_div(workgroups, units)

    loop = passes * schedule.depth * _seconds_for_each_k(schedule, rates, active)
    other_kernels = rates.launch + schedule.repacked / rates.bandwidth if schedule.repacked else 0.0
    stored, operations = float(work.side_bytes), work.operations
    # Epilogues that do not overlap all come at once, and only the caches soften the rush.
    burst = math.inf if schedule.overlaps else _BURST
    store_rate = min(rates.unit_bandwidth, burst * rates.bandwidth / active)
    if schedule.slices > 1:
        partial_sums = problem.accumulator_type.bytes_for(elements * schedule.slices)
        stored, operations = _PARTIAL_SUM_COST * partial_sums, 1
        reducing = partial_sums / rates.cache_bandwidth + work.side_bytes / rates.bandwidth
        other_kernels += rates.launch + reducing
    evaluating = rows * columns * operations / rates.unit_operations
    storing = stored / workgroups / store_rate
    epilogue = (evaluating + storing) / schedule.epilogue_share + schedule.waits * rates.latency

    # The last round may leave units idle, and then the others run faster. With groups, how full it
    # is depends on their sizes, so it must not decide between tiles.
    longest = rounds - 1 + 1 / schedule.tail_slices
    loops = longest - (1 if problem.groups else rates.boost) * (longest - workgroups / active)
    compute = loops * loop + (rounds if tail else loops) * epilogue
    if schedule.overlaps:
        compute = max(loops * loop + epilogue, (compute + min(loops, 1) * loop) / 2)
    adding_tail = 0.0
    if tail:
        sums = problem.accumulator_type.bytes_for(min(rows, round_up(m, 16)) * columns)
        adding_tail = _TAIL_SUM_COST * schedule.tail_slices * sums / rates.unit_bandwidth
        adding_tail += _TAIL_WAITS * rates.latency
    in_memory = work.side_bytes if schedule.slices == 1 else 0
    memory = (work.factor_bytes + in_memory) / min(rates.bandwidth, active * rates.unit_bandwidth)
    useful = elements * call.k / max(rounds * units * rows * columns * schedule.depth, 1)
    # Little memory traffic is left to overlap with the last epilogue.
    total = rates.launch + _together(max(compute - epilogue, 0), memory) + epilogue
    total += adding_tail + other_kernels
    return Prediction(total, compute, memory, other_kernels, workgroups, useful)


def _seconds_for_each_k(schedule: Schedule, rates: Rates, active: int) -> float:
    """What a main loop takes for one element of K, while this many units are at work."""
    multiplying = 2 * math.prod(schedule.tile) / schedule.flops
    feeding = max(
        schedule.loaded / rates.unit_bandwidth,
        schedule.loaded * active / rates.cache_bandwidth,
        schedule.loaded / schedule.in_flight * rates.latency,
    )
    return multiplying + feeding if schedule.packs else _together(multiplying, feeding)


def _together(first: float, second: float) -> float:
    return float((first**_SHARPNESS + second**_SHARPNESS) ** (1 / _SHARPNESS))
