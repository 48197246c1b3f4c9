"""Runs what compile_kernel.py saved, and checks it. The compiler is not needed.

python run_kernel.py layer.vmfb
"""

import argparse

import numpy as np

import epigemm as eg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file", help="a kernel that compile_kernel.py saved")
options = parser.parse_args()

kernel = eg.load(options.file)  # on the first device of the kind that it was compiled for
problem = kernel.artifact.problem

random = np.random.default_rng(0)
weights = random.normal(0, problem.k**-0.5, (problem.n, problem.k)).astype(np.float16)
bias = random.normal(size=problem.n).astype(np.float32)

for rows in (1, 100, 1000):
    x = random.normal(size=(rows, problem.k)).astype(np.float16)
    residual = random.normal(size=(rows, problem.n)).astype(np.float16)
    y = kernel(x, weights.T, bias, residual)
    expected = eg.reference(x, weights.T, bias, residual, epilogue=problem.epilogue)
    np.testing.assert_allclose(y, expected, rtol=1e-3, atol=1e-3)
    print(f"{rows} row(s) on {kernel.device}: correct")
