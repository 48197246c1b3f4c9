"""How close the heuristic's pick, and CK's M > 512 rule, come to the best measured candidate.

    python benchmarks/heuristic_quality.py --device cuda
    python benchmarks/heuristic_quality.py --device cpu --smallest 10
    python benchmarks/heuristic_quality.py --target sm_90 --library FOLDER    # only builds

It times every candidate with the tuner, into tunings of its own.
"""

import argparse
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean

from epigemm._artifacts import request_for, write_library
from epigemm._tuning import Search
from epigemm.cli.shapes_file import read_shapes
from epigemm.compiler.choice import candidates
from epigemm.runtime.devices import open_device
from epigemm.spec.config import Config

# CK's compute and memory tiles. A Hopper block's registers hold only half of the first.
CK_TILES = {"cuda": ((128, 256), (128, 32))}
USUAL_CK_TILES = ((256, 256), (128, 32))


def ck_rule(request):
    compute, memory = CK_TILES.get(request.target.driver, USUAL_CK_TILES)
    depth = 128 if request.problem.product_type.bits == 8 else 64
    given = Config(tile=(*(compute if request.problem.m > 512 else memory), depth), split_k=1)
    return candidates(request.problem, request.target, given)[0]


def configs_of(request):
    """The heuristic's pick comes first, and CK's last."""
    return [*candidates(request.problem, request.target, Config()), ck_rule(request)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--shapes", type=Path, default=Path(__file__).with_name("held_out_shapes.csv")
    )
    parser.add_argument("--smallest", type=int, help="only this many, by their flop")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--target")
    parser.add_argument("--library", type=Path)
    options = parser.parse_args()
    problems = [case.problem for case in read_shapes(options.shapes)]
    problems = sorted(problems, key=lambda x: x.m * x.n * x.k)[: options.smallest]
    if options.library:
        requests = [request_for(problem, options.target, None) for problem in problems]
        write_library(
            [replace(x, config=y) for x in requests for y in configs_of(x)], options.library
        )
        return
    device, shares = open_device(options.device), []
    print("heuristic  CK's rule  candidates  best (us)  problem")
    for problem in problems:
        request = request_for(problem, device.target, None)
        search, configs = Search(request, device), configs_of(request)
        search.pending = list(dict.fromkeys(configs))
        best = search.run(3600, None, lambda _: None).microseconds
        shares.append([best / search.trials[configs[i]].microseconds for i in (0, -1)])
        print(
            "{:9.1%}  {:9.1%}  {:10}  {:9.4g}  {}".format(
                *shares[-1], len(search.trials), best, problem
            ),
            flush=True,
        )
    for name, column in zip(("heuristic", "CK's rule"), zip(*shares, strict=True), strict=True):
        print(f"{name}: geometric mean {geometric_mean(column):.1%}, least {min(column):.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EPIGEMM_TUNINGS"] = folder
        main()
