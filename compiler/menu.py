"""The menu: a few kernels with open sizes, from which each call takes the one that suits it.

A call belongs to a *size class*, which is an open problem. The class has a small *stock* of
configs. The cost model picks among them for the call's own sizes, so the choice depends on nothing
but the call and the device, and never on what was run or compiled before.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from epigemm.compiler.choice import (
    UNSPLIT,
    best_tiling,
    fastest_split,
    may_choose_split,
    predicted_seconds,
)
from epigemm.compiler.families import family_of
from epigemm.compiler.search.loop import overridden
from epigemm.compiler.search.size_classes import opened
from epigemm.spec.config import Config, Pipeline, most_slices
from epigemm.spec.errors import UsageError
from epigemm.spec.limits import round_up
from epigemm.spec.problem import Problem
from epigemm.spec.signature import DIMENSIONS, Extents
from epigemm.spec.sizes import nearest
from epigemm.spec.targets.hardware import Gpu, Target
from epigemm.spec.tiling.base import Tiling

_LARGEST_BUCKET = 2**16
_LARGEST_ALIGNMENT = 1024  # that a size class promises
_FAR_STRIDE = 2**20  # as the last token of each sequence has; some classes cannot reach so far
_STEP_BYTES, _MOST_SLICES = 128, 32  # of the kernels that `linalg` has for indirect operands
_SHAPE_FIELDS = ("pipeline", "tile", "waves", "instruction", "stages")


class Entry(NamedTuple):
    """A kernel of the menu, and for one call the `split` that it is to be launched with."""

    problem: Problem
    config: Config
    split: int | None = None  # with None, the config's own


def entry_for(call: Problem, target: Target, given: Config, units: int) -> Entry:
    """The kernel for a call with fixed sizes, on a device with this many SMs, CUs or cores."""
    if 0 in (call.m, call.n, call.batch):
        return Entry(call, given)  # it launches nothing, so it is quick to compile
    sizes = call.largest._replace(units=units)
    return entry_in(_size_class(call, target, given), target, given, sizes) or Entry(call, given)


def entry_in(size_class: Problem, target: Target, given: Config, call: Extents) -> Entry | None:
    """The same, for a call whose class is known. It is None if that class has no kernel."""
    rounded = _bucket(call.m), call.n, call.k, call.batch
    return best_entry(size_class, target, given, call.units, rounded)


def menu(problem: Problem, target: Target, given: Config, units: int) -> list[Entry]:
    """Every kernel that a call within `problem` may get."""
    if problem.open_ranges.keys() <= {"m"}:
        calls = _calls(problem, lambda _, values: (nearest(values, m) for m in _buckets()))
        chosen = (entry_for(call, target, given, units) for call in calls)
        return list(dict.fromkeys(entry._replace(split=None) for entry in chosen))
    calls = _calls(problem, partial(_probes, target))
    classes = dict.fromkeys(_size_class(x, target, given) for x in calls)
    return [
        Entry(size_class, tiling.config.stored)
        for size_class in classes
        for tiling in stock_of(size_class, target, given)
    ]


def _size_class(call: Problem, target: Target, given: Config) -> Problem:
    if not call.multiplies or _is_left_to_linalg(call, target, given):
        return opened(call)
    return family_of(target).size_class(call, target, given)


def _is_left_to_linalg(problem: Problem, target: Target, given: Config) -> bool:
    """Whether it is indirect and no faster pipeline takes it. Such calls share one class."""
    if not problem.is_indirect or given.pipeline in (Pipeline.LINALG, Pipeline.UNFUSED):
        return problem.is_indirect
    records = family_of(target).defaults(target, given)
    others = (x for x in records if x.pipeline is not Pipeline.LINALG)
    return not given.pipeline and all(x.refusal(problem, target) for x in others)


def _stock(size_class: Problem, target: Target, given: Config) -> Iterable[Config]:
    if not size_class.multiplies:
        return ()
    if not _is_left_to_linalg(size_class, target, given):
        return family_of(target).stock(size_class, target, given)
    whole = Config(pipeline=Pipeline.LINALG, split_k=1)
    if not isinstance(target, Gpu):
        return [whole]
    depth = size_class.product_type.count_in(_STEP_BYTES)
    thin = replace(whole, tile=(16, 64, depth), split_k=_MOST_SLICES)
    return [replace(whole, tile=(64, 64, depth)), thin]


def _bucket(m: int) -> int:
    """Rounds M up by a few percent at most, so that nearby values share one look-up."""
    width = max(2 ** m.bit_length() // 64, 8)
    return m if m <= 8 else min(round_up(m, width), _LARGEST_BUCKET)


def _buckets() -> Iterator[int]:
    """Two values of M in each bucket, since its last may be better aligned than the others."""
    m = 0
    while m < _LARGEST_BUCKET:
        yield from (m + 1, m := _bucket(m + 1))


@lru_cache(maxsize=2**14)
def best_entry(
    size_class: Problem, target: Target, given: Config, units: int, sizes: tuple[int, ...]
) -> Entry | None:
    """The fastest of a class's kernels for this M, N, K and batch, or None if it has none."""
    call = size_class.smallest.with_values(dict(zip(DIMENSIONS, sizes, strict=True), units=units))
    seconds: dict[Entry, float] = {}
    stock = stock_of(size_class, target, given)
    for tiling in stock:
        entry = Entry(size_class, tiling.config.stored)
        if "split" in tiling.choices and most_slices(given) == 1 and size_class.multiplies:
            least, split = fastest_split(tiling, call)
            if least < math.inf:
                seconds[entry._replace(split=split)] = least
        elif len(stock) == 1:
            return entry
        else:
            seconds[entry] = predicted_seconds(tiling, call)
    return min(seconds, key=seconds.__getitem__, default=None)


@lru_cache(maxsize=256)
def stock_of(size_class: Problem, target: Target, given: Config) -> list[Tiling]:
    """The class's kernels that agree with `given`, or else one that is made for it, or none.

    With none, as when a given pipeline cannot take open sizes, each call compiles its sizes in.
    """

    def valid(configs: Iterable[Config]) -> list[Tiling]:
        tilings = []
        for config in configs:
            with suppress(UsageError):
                tilings.append(best_tiling(size_class, target, config))
        return list(dict.fromkeys(tilings))

    def agrees(config: Config) -> bool:
        pairs = ((getattr(config, name), getattr(given, name)) for name in _SHAPE_FIELDS)
        return all(None in pair or pair[0] == pair[1] for pair in pairs)

    configs = filter(agrees, _stock(size_class, target, given))
    is_settled = given.split_k or given.tail_split or not may_choose_split(size_class, given)
    unsplit = UNSPLIT if is_settled else Config()
    tilings = valid(overridden(overridden(x, unsplit), given) for x in configs)
    if given.batch_invariant and (given.split_k or 1) > 1:  # all must cut K in the same places
        granules = {tiling.slice_granule for tiling in valid([given])}
        tilings = [tiling for tiling in tilings if tiling.slice_granule in granules]
    return [tiling for tiling in tilings if tiling.is_lean] or valid([given])


def _probes(target: Target, name: str, values: range) -> Iterator[int]:
    """For each of the family's probes, the nearest value, and the nearest that is as well aligned.

    Otherwise a range such as 1024..8192/8 would be tried only at its ends, which are not ragged.
    """
    for probe in family_of(target).probes(name):
        yield (near := nearest(values, probe))
        wanted, at = math.gcd(probe, _LARGEST_ALIGNMENT), values.index(near)
        around = values[max(at - _LARGEST_ALIGNMENT, 0) : at + _LARGEST_ALIGNMENT]
        yield min(
            filter(None, around),
            key=lambda x: (abs(math.gcd(x, _LARGEST_ALIGNMENT) - wanted), abs(x - probe)),
            default=near,
        )


def _calls(problem: Problem, tried: Callable[[str, range], Iterable[int]]) -> Iterator[Problem]:
    """Calls within `problem`. `tried` picks values of M, N or K from its name and its range."""
    choices = [dict.fromkeys(tried(name, problem.ranges[name])) for name in "mnk"]
    batches = dict.fromkeys(nearest(problem.ranges["batch"], x) for x in (1, 2))
    for dimensions in itertools.product(*choices, batches):
        call = problem.packed(**dict(zip(DIMENSIONS, dimensions, strict=True)))
        with suppress(UsageError):  # an operand would be larger than any call may have
            yield problem.fixed(call)
            # Open strides may also be less well aligned than the packed ones, or far longer.
            for least in (0, _FAR_STRIDE) if call.strides else ():
                wider = {
                    name: nearest(problem.ranges[name], max(stride + 1, least))
                    for name, stride in call.strides.items()
                }
                yield problem.fixed(call.with_values(wider))
