"""Times calls on a GPU as the profiler's sum over all their device work, with cold inputs."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from epigemm._bench.contenders import Contender
from epigemm.spec.errors import UnavailableError

REST_SECONDS = 0.05  # before each turn, so that every contender starts with the same power budget

_CALLS, _WARM_UP_CALLS = 20, 3
_MARKER = "spin_kernel"  # what torch.cuda._sleep launches
_MARGIN_SECONDS = 0.002  # the profiler drops events that seem to lie outside its session

Sets = Sequence[Sequence[Any]]


def device_seconds(contender: Contender, sets: Sets, rest: float = REST_SECONDS) -> float:
    """The time of one call, from a profiler session of its own."""
    for operands in sets:  # which also leaves the first ones out of the cache
        contender(*operands)
    torch.cuda.synchronize()
    time.sleep(rest)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        _call(contender, itertools.cycle(sets), _CALLS)
        torch.cuda.synchronize()
    microseconds = sum(event.device_time_total for event in profiler.key_averages())
    if not microseconds:
        raise UnavailableError(
            "PyTorch's profiler saw no kernel on this GPU; stop any other profiler, such as "
            "rocprof or Nsight, or time epigemm alone with epigemm run"
        )
    return float(microseconds) / _CALLS / 1e6


def seconds_in_turn(turns: Sequence[Contender], sets: Sets, rest: float) -> list[float]:
    """The time of one call of each contender, all from one session, since sessions are slow.

    A marker kernel runs before and after each turn. The turns share one rotation through `sets`,
    so each call gets the operands that have been out of use for longest.
    """
    rotation = itertools.cycle(sets)
    mark: Callable[[int], None] = torch.cuda._sleep
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        time.sleep(_MARGIN_SECONDS)
        for contender in turns:
            _call(contender, rotation, _WARM_UP_CALLS)
            mark(1)
            torch.cuda.synchronize()
            time.sleep(rest)
            _call(contender, rotation, _CALLS)
            mark(1)
        torch.cuda.synchronize()
        time.sleep(_MARGIN_SECONDS)
    stretches = _between_markers(profiler)
    timed = stretches[1::2]
    is_whole = all(x and len(x) % _CALLS == 0 for x in timed)
    if len(stretches) != 2 * len(turns) + 1 or not is_whole:  # the profiler lost some events
        return [device_seconds(contender, sets, rest) for contender in turns]
    return [sum(nanoseconds) / _CALLS / 1e9 for nanoseconds in timed]


def _call(contender: Contender, rotation: Iterator[Sequence[Any]], count: int) -> None:
    for operands in itertools.islice(rotation, count):
        contender(*operands)


def _between_markers(profiler: Any) -> list[list[int]]:
    """The durations of the device's events, in nanoseconds, cut at each marker."""
    # These are the raw events. Building `profiler.events()` takes longer than the calls did.
    events = profiler.profiler.kineto_results.events()
    on_device = (x for x in events if x.device_type() == torch.autograd.DeviceType.CUDA)
    stretches: list[list[int]] = [[]]
    for event in sorted(on_device, key=lambda x: x.start_ns()):
        if _MARKER in event.name():
            stretches.append([])
        elif not event.is_user_annotation():
            stretches[-1].append(event.duration_ns())
    return stretches
