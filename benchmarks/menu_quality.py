"""How close the kernel and the split that `eg.gemm` picks come to the best of its menu.

python benchmarks/menu_quality.py --device cuda
"""

import argparse
import time
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from epigemm._supply import compile_all
from epigemm.cli.shapes_file import read_shapes
from epigemm.compiler.families import family_of
from epigemm.compiler.menu import Entry, entry_for, stock_of
from epigemm.compiler.search.loop import record_of
from epigemm.runtime.devices import open_device
from epigemm.runtime.store.requests import Request
from epigemm.runtime.timing import ResidentProblem
from epigemm.spec.config import Config

TIMED_SECONDS, MOST_LAUNCHES = 3e-4, 16
FINALISTS, ROUNDS = 4, 3
NUMBERS = np.random.default_rng(0).standard_normal(2**20 + 7, np.float32)


def entries(problem, pick, device):
    """Every kernel of the call's size class, at every split that the cost model considers."""
    target, call = device.target, problem.largest._replace(units=device.units)
    for tiling in stock_of(pick.problem, target, Config()):
        record = record_of(family_of(target), tiling.config.pipeline, target)
        for split in record.splits(tiling, call) if "split" in tiling.choices else [None]:
            yield Entry(pick.problem, tiling.config.stored, split)


def measure(problem, device):
    """Returns the pick, and the seconds of each entry. The best few and the pick are retimed."""
    pick = entry_for(problem, device.target, Config(), device.units)
    listed = list(dict.fromkeys([pick, *entries(problem, pick, device)]))
    requests = [Request(problem, Config(), device.target).served_by(*x[:2]) for x in listed]
    artifacts = dict(zip(listed, compile_all(requests), strict=True))
    matrices = problem.matrices(problem.largest).inputs
    inputs = [np.resize(NUMBERS.astype(x.dtype.numpy), x.own_shape) for x in matrices]
    resident = ResidentProblem(artifacts[pick], device, inputs, problem, pick.split, cold=True)
    count = max(min(int(TIMED_SECONDS / resident.seconds_per_launch(1)), MOST_LAUNCHES), 2)

    def seconds(entry):
        resident.swap(artifacts[entry], entry.split)
        time.sleep(10 * TIMED_SECONDS)  # so that each starts with the same power budget
        return resident.seconds_per_launch(count)

    times = {entry: seconds(entry) for entry in listed}
    finalists = dict.fromkeys([pick, *sorted(times, key=times.get)[:FINALISTS]])
    rounds = [[seconds(entry) for entry in finalists] for _ in range(ROUNDS)]
    return pick, dict(zip(finalists, np.median(rounds, axis=0), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--shapes", type=Path, default=Path(__file__).with_name("held_out_shapes.csv")
    )
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    device, shares = open_device(options.device), []
    for case in read_shapes(options.shapes):
        pick, times = measure(case.problem, device)
        best = min(times, key=times.get)
        shares.append(times[best] / times[pick])
        print(f"{shares[-1]:6.1%}  {case.problem}")
        for name, entry in ("pick", pick), ("best", best):
            print(
                f"  {name} {1e6 * times[entry]:7.1f} us  {entry.config}, split {entry.split}",
                flush=True,
            )
    print(f"geometric mean {geometric_mean(shares):.1%}, least {min(shares):.1%}")


if __name__ == "__main__":
    main()
