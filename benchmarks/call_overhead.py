"""What a call on GPU tensors costs the host: when it is repeated, and at an M that is new.

It uses no profiler, which would slow every later launch. The products are small and each round is
short, so the stream's queue never fills and the host never waits for the GPU. The contenders
take turns, so that all of them meet the same load on the host.
"""

import argparse
import itertools
import random
import time
from functools import partial
from statistics import mean, median

import torch
from wall_clock import seconds

import epigemm as eg

N, K, MOST_ROWS, WARM_ROWS = 1024, 1024, 1024, 64
CALLS, ROUNDS = 200, 25
EPILOGUE = "gelu(acc + d0)"


def in_turns(functions, inputs, calls=1):
    """Deals the inputs out to the functions, and returns each one's microseconds for a call."""
    options = argparse.Namespace(device=inputs[0].device.type)
    samples = {name: [] for name in functions}
    for name, x in zip(itertools.cycle(functions), inputs):
        run = partial(functions[name], x)
        samples[name].append(1e6 * seconds(run, options, calls, host_only=True))
    return samples


def main(device):
    def tensor(*shape):
        return torch.randn(shape, device=device).bfloat16()

    rows, w, bias, out = tensor(MOST_ROWS, K), tensor(N, K).T, tensor(N), tensor(WARM_ROWS, N)
    ds = [eg.Operand("bf16", axes="n")]
    problem = eg.Problem(range(2, MOST_ROWS + 1), N, K, a="bf16", ds=ds, epilogue=EPILOGUE)
    started = time.perf_counter()
    eg.warm(problem, rows.device)
    print(f"eg.warm took {time.perf_counter() - started:.1f} s")
    target = "cpu" if device == "cpu" else None
    kernel = eg.load(eg.compile(problem, target=target, config=eg.Config(split_k=1)))

    def activation(acc, bias):
        return eg.ops.gelu(acc + bias)

    functions = {
        "a loaded kernel": lambda x: kernel(x, w, bias),
        "eg.gemm": lambda x: eg.gemm(x, w, bias, epilogue=EPILOGUE),
        "eg.gemm with a function": lambda x: eg.gemm(x, w, bias, epilogue=activation),
        "eg.torch.gemm": lambda x: eg.torch.gemm(x, w, bias, epilogue=EPILOGUE),
        "torch.mm": lambda x: torch.mm(x, w),
        "torch.addmm": lambda x: torch.addmm(bias, x, w),
    }
    with_out = functions | {"a loaded kernel with out=": lambda x: kernel(x, w, bias, out=out)}
    again = in_turns(with_out, [rows[:WARM_ROWS]] * ROUNDS * len(with_out), CALLS)
    # Each function gets its own values of M, since some of them share what they remember.
    sizes = [m for m in range(2, MOST_ROWS + 1) if m != WARM_ROWS]
    random.Random(0).shuffle(sizes)
    first = in_turns(functions, [rows[:m] for m in sizes])
    print(f"{'host time (us)':26} {'repeated':>8} {'new M':>8} {'its mean':>8}")
    for name, samples in again.items():
        new = [median(first[name]), mean(first[name])] if name in first else []
        print(f"{name:26}", *(f"{x:8.1f}" for x in (median(samples), *new)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="on the CPU, times include the product")
    main(parser.parse_args().device)
