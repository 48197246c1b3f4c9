"""What a warm call on GPU tensors costs the host, and how tightly calls follow each other.

It uses no profiler, which would slow every later launch. The kernel's time is that of the same
calls replayed as a CUDA graph.
"""

import statistics
import time

import torch

import epigemm as eg
from epigemm._bench import SUITE
from epigemm.cli.shapes_file import read_shapes

CALLS, ROUNDS, REST_SECONDS = 200, 5, 0.1


def microseconds(function, count):
    """The medians, for each of CALLS: until `function` has returned, and until the GPU is done."""
    samples = []
    for _ in range(ROUNDS):
        time.sleep(REST_SECONDS)
        started = time.perf_counter()
        for _ in range(count):
            function()
        returned = time.perf_counter()
        torch.cuda.synchronize()
        samples.append((returned - started, time.perf_counter() - started))
    return [1e6 * statistics.median(column) / CALLS for column in zip(*samples, strict=True)]


def measure(case):
    kernel = eg.load(eg.compile(case.problem))
    *inputs, out = (
        torch.randn(x.span, device="cuda")
        .to(getattr(torch, x.dtype.numpy.name))
        .as_strided(x.own_shape[1:], x.strides[1:])
        for x in kernel.artifact.problem.matrices(case.problem.largest)
    )
    kernel(*inputs, out=out)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(CALLS):
            kernel(*inputs, out=out)
    _, device = microseconds(graph.replay, 1)
    host, wall = microseconds(lambda: kernel(*inputs, out=out), CALLS)
    print(f"{case.name:14} {host:6.1f} {wall:8.1f} {device:8.1f} {wall / device - 1:+8.1%}")


print("case (us)        host     wall   kernel")
for case in read_shapes(SUITE):
    measure(case)
