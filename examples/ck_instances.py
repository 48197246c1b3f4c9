"""Builds Composable Kernel's set of GEMM instances as a library.

    python examples/ck_instances.py --n 4096 --k 4096 --target gfx942 --target gfx950 -o kernels

That is f16 and bf16, the four layouts of A and B, and a compute and a memory pipeline, each with M
left to run time. With the folder in EPIGEMM_LIBRARY_PATH, `eg.gemm` takes whichever of the two the
cost model predicts to be faster for the call's M.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import epigemm as eg

# Without a split, one kernel suits every M.
CONFIGS = (
    eg.Config(pipeline="compute_v3", split_k=1),
    eg.Config(pipeline="memory", tile=(32, 128, 64), split_k=1),
)


def instances(n, k, epilogue="PassThrough", d_count=0):
    for dtype, a_layout, b_layout, config in product(("f16", "bf16"), "RC", "RC", CONFIGS):
        a, b = eg.Operand(dtype, a_layout), eg.Operand(dtype, b_layout)
        yield eg.Problem(None, n, k, a=a, b=b, ds=[dtype] * d_count, epilogue=epilogue), config


def build(wanted, targets, folder):
    def build_one(instance, target):
        problem, config = instance
        name = f"{target}_{problem.a.dtype}_{problem.layouts}_{problem.n}x{problem.k}"
        artifact = eg.compile(problem, target=target, config=config)
        artifact.save(folder / f"{name}_{config.pipeline}.vmfb")

    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as pool:
        for built in [pool.submit(build_one, *pair) for pair in product(wanted, targets)]:
            built.result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--n", type=int, default=4096)
    parser.add_argument("--k", type=int, default=4096)
    parser.add_argument("--epilogue", default="PassThrough")
    parser.add_argument("--ds", type=int, default=0, help="how many Ds the epilogue takes")
    parser.add_argument("--target", action="append", required=True, help="an AMD GPU")
    parser.add_argument("-o", type=Path, required=True, help="the library's folder")
    options = parser.parse_args()
    build(instances(options.n, options.k, options.epilogue, options.ds), options.target, options.o)
