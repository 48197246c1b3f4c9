"""Mixture-of-experts products on a GPU: `eg.grouped_gemm` beside `torch._grouped_mm`.

    python benchmarks/grouped_gemm.py

For a machine without the compiler, build the kernels elsewhere and list the folder there in
EPIGEMM_LIBRARY_PATH:

    python benchmarks/grouped_gemm.py --target sm_90 --library kernels
"""

import argparse
import statistics
import sys
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

import epigemm as eg
from epigemm._bench.gpu import device_seconds

ROUNDS = 3


def gated(acc, gate):
    return acc * F.silu(gate)


def weighted(acc, weight):
    return acc * weight


class Case(NamedTuple):
    experts: int
    rows: int
    n: int
    k: int
    epilogue: object  # gated takes a matrix, and weighted a number for each row

    def __str__(self):
        return f"{self.experts} x {self.rows}x{self.n}x{self.k} {self.epilogue.__name__}"

    def problem(self):
        d = eg.Operand("bf16", axes="mn" if self.epilogue is gated else "m")
        options = {"a": "bf16", "ds": [d], "epilogue": self.epilogue, "groups": self.experts}
        return eg.Problem(None, self.n, self.k, **options)

    def operands(self):
        """The sizes are uneven: the largest expert has a few times the mean."""
        generator = np.random.default_rng(0)
        sizes = generator.multinomial(self.rows, generator.dirichlet([2.0] * self.experts))
        shapes = [(self.rows, self.k), (self.experts, self.n, self.k)]
        shapes.append((self.rows, self.n if self.epilogue is gated else 1))
        a, w, d = (torch.randn(x, device="cuda", dtype=torch.bfloat16) for x in shapes)
        return a, w.mT, d, torch.tensor(sizes.cumsum(), device="cuda", dtype=torch.int32)


# The widths of Mixtral 8x7B and of DeepSeek-V2-Lite, at 4096 tokens and at 64.
CASES = [
    Case(8, 8192, 14336, 4096, gated),
    Case(8, 8192, 4096, 14336, weighted),
    Case(8, 128, 14336, 4096, gated),
    Case(64, 24576, 1408, 2048, gated),
    Case(64, 24576, 2048, 1408, weighted),
    Case(64, 384, 1408, 2048, gated),
]


def ours(epilogue, a, b, d, offsets):
    return eg.grouped_gemm(a, b, d, offsets=offsets, epilogue=epilogue)


def theirs(epilogue, a, b, d, offsets):
    return epilogue(torch._grouped_mm(a, b, offsets), d)


def error_of(result, epilogue, a, b, d, offsets):
    ends = offsets.tolist()
    groups = zip(map(slice, [0, *ends], ends), b, strict=True)
    exact = torch.cat([epilogue(a[x].double() @ w.double(), d[x].double()) for x, w in groups])
    return float((result - exact).norm() / exact.norm())


def measure(case, compiles):
    """Each contender's microseconds on the device. They take turns, to meet the same clocks."""
    operands, epilogue = case.operands(), case.epilogue
    contenders = {"epigemm": partial(ours, epilogue), "eager": partial(theirs, epilogue)}
    if compiles:
        contenders["compiled"] = partial(theirs, torch.compile(epilogue, dynamic=False))
    errors = {x: error_of(f(*operands), epilogue, *operands) for x, f in contenders.items()}
    if not errors["epigemm"] <= errors["eager"]:
        sys.exit(f"epigemm's result for {case} is wrong; the relative errors are {errors}")
    contenders["product alone"] = partial(theirs, lambda acc, _: acc)
    rounds = [
        {name: device_seconds(call, [operands]) for name, call in contenders.items()}
        for _ in range(ROUNDS)
    ]
    return {name: 1e6 * statistics.median(one[name] for one in rounds) for name in contenders}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--target", help="only build the kernels, for this target")
    parser.add_argument("--library", help="the folder that --target fills")
    options = parser.parse_args()
    if bool(options.target) != bool(options.library):
        parser.error("--target and --library go together")
    if options.target:
        problems = [case.problem() for case in CASES]
        print(
            *eg.build_library(problems, targets=[options.target], folder=options.library), sep="\n"
        )
        return
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; give --target and --library")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; times in us")
    for case in CASES:
        times = measure(case, options.compile)
        score = min(times["eager"], times.get("compiled", np.inf)) / times["epigemm"]
        figures = ", ".join(f"{name} {time:.0f}" for name, time in times.items())
        print(f"{case!s:<32} {figures}; score {score:.2f}", flush=True)


if __name__ == "__main__":
    main()
