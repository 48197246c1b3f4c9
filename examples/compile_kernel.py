"""Compiles a linear layer with its bias, GELU and residual. No GPU is needed.

python compile_kernel.py gfx942 layer.vmfb
"""

import argparse

import epigemm as eg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("target", help="gfx942, sm_90, cpu, ...")
parser.add_argument("file", help="where to save the kernel")
options = parser.parse_args()

problem = eg.Problem(
    m=None,  # any number of rows
    n=1024,
    k=512,
    a=eg.Operand("f16", layout="R"),
    b=eg.Operand("f16", layout="C"),  # weights stored as [N, K]
    ds=[eg.Operand("f32", axes="n"), eg.Operand("f16")],
    epilogue=lambda acc, bias, residual: eg.ops.gelu(acc + bias) + residual,
)
artifact = eg.compile(problem, target=options.target)
artifact.save(options.file)
print(f"{options.file}: {artifact.problem} for {artifact.target}")
print(artifact.config)
