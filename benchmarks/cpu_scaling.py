"""The CPU path at its two ends: the cost of a tiny call, and ten times the default problem."""

import resource
import timeit

import numpy as np

import epigemm as eg


def best_seconds(call, number, repeat):
    call()
    return min(timeit.repeat(call, number=number, repeat=repeat)) / number


def tiny():
    x = np.ones((8, 8), np.float32)
    return best_seconds(
        lambda: eg.gemm(x, x, x, epilogue=lambda acc, d: eg.ops.relu(acc + d)), 2000, 7
    )


def large(m, n, k):
    """The seconds, and the bytes by which the calls raised the process's peak."""
    row = np.random.default_rng(0).standard_normal(max(n, k)).astype(np.float16)
    a, b, d0, d1, out = (np.tile(row[:y], (x, 1)) for x, y in [(m, k), (n, k), *[(m, n)] * 3])
    kernel = eg.load(
        eg.compile(eg.Problem.like(a, b.T, d0, d1, epilogue="MultiplyMultiply"), target="cpu")
    )
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = best_seconds(lambda: kernel(a, b.T, d0, d1, out=out), 1, 3)
    return seconds, 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)


print(f"8x8x8 with a lambda: {1e6 * tiny():.1f} us")
default, _ = large(3840, 4096, 4096)
tenfold, extra = large(8274, 8824, 8824)
print(f"default {default:.3f} s; ten times its work {tenfold:.3f} s, {tenfold / default:.1f} times")
print(f"extra memory at that size: {extra / 2**20:.1f} MiB")
