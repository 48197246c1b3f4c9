"""Times whole steps of a model by the wall clock, for the scripts beside this one.

`options` has the `device`, the number of `rounds`, and the milliseconds of a contender's `turn`.
"""

import statistics
import time

import torch
from torch.profiler import ProfilerActivity

HOST_SAMPLES = 5


def wait(options):
    if options.device == "cuda":
        torch.cuda.synchronize()


def seconds(run, options, repeats=1, host_only=False):
    wait(options)
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    if not host_only:
        wait(options)
    return (time.perf_counter() - start) / repeats


def host_seconds(run, options):
    """One step on an idle GPU never fills the launch queue, so the host does not wait."""
    return statistics.median(seconds(run, options, host_only=True) for _ in range(HOST_SAMPLES))


def milliseconds(steps, options):
    """Each median. The contenders take turns in a rotating order, so all meet the same clocks."""
    names, times = list(steps), {name: [] for name in steps}
    repeats = max(round(options.turn / 1e3 / max(seconds(x, options) for x in steps.values())), 2)
    for number in range(options.rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            times[name].append(seconds(steps[name], options, repeats))
    return {name: statistics.median(samples) * 1e3 for name, samples in times.items()}


def profiled(run, options):
    """The name and the microseconds of each kernel of one step. On a CPU, of each op."""
    on_gpu = options.device == "cuda"
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profile:
        seconds(run, options)
    events = [x for x in profile.events() if x.device_type.name == options.device.upper()]
    events.sort(key=lambda event: event.time_range.start)
    return [(event.name, event.time_range.elapsed_us()) for event in events]


def report_kernels(steps, options):
    """Lists each contender's kernels in the order of their launches, since ours share names."""
    for name, run in steps.items():
        kernels = profiled(run, options)
        print(f"\n{name}: {len(kernels)} kernels, {sum(x for _, x in kernels):.0f} us")
        for kernel, duration in kernels:
            print(f"{duration:9.1f}  {kernel[:80]}")
