"""Reductions of the result on a GPU: fused, beside PyTorch's product and a second pass.

It then times a greedy token, the argmax over a vocabulary, beside the bare product.

    python benchmarks/reductions.py

For a machine without the compiler, build the kernels elsewhere and list the folder there in
EPIGEMM_LIBRARY_PATH:

    python benchmarks/reductions.py --target sm_90 --library kernels
"""

import argparse
import statistics
from functools import partial
from itertools import product

import torch

import epigemm as eg
from epigemm._bench.gpu import device_seconds

M, N, K = 8192, 4096, 1024
VOCABULARY, WIDTHS, TOKENS = 128256, (2048, 4096), (1, 4, 16)
GREEDY = "argmax(acc, axis=-1)"
ROUNDS = 3

REDUCTIONS = {
    "none": lambda x: (),
    "amax": lambda x: (x.float().abs().max(),),
    "squares of each row": lambda x: (x.float().square().sum(dim=-1),),
    "sum of each column": lambda x: (x.float().sum(dim=0),),
}


def with_reduction(reduce, acc):
    return acc, *reduce(acc)


def measure(reduce, operands):
    """Microseconds on the device."""
    epilogue, compiled = partial(with_reduction, reduce), torch.compile(reduce, dynamic=False)
    contenders = {
        "epigemm": partial(eg.gemm, epilogue=epilogue),
        "eager": lambda a, b: epilogue(a @ b),
        "compiled": lambda a, b: with_reduction(compiled, a @ b),
    }
    exact = epilogue(torch.mm(*(x.double() for x in operands)))
    for got, wanted in zip(contenders["epigemm"](*operands), exact, strict=True):
        assert (got - wanted).norm() <= 2**-8 * wanted.norm(), "epigemm's result is wrong"
    return microseconds(contenders, operands)


def measure_token(a, b):
    contenders = {
        "epigemm": partial(eg.gemm, epilogue=GREEDY),
        "our bare product": eg.gemm,
        "PyTorch's bare product": torch.mm,
        "eager": lambda a, b: torch.mm(a, b).argmax(-1),
    }
    logits = a.float() @ b.float()
    chosen = logits.gather(1, contenders["epigemm"](a, b).long()[:, None])[:, 0]
    assert torch.allclose(chosen, logits.amax(-1), rtol=1e-4), "epigemm's token is wrong"
    return microseconds(contenders, (a, b))


def microseconds(contenders, operands):
    rounds = [
        {name: device_seconds(call, [operands]) for name, call in contenders.items()}
        for _ in range(ROUNDS)
    ]
    return {name: 1e6 * statistics.median(one[name] for one in rounds) for name in contenders}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", help="only build the kernels, for this target")
    parser.add_argument("--library", help="the folder that --target fills")
    options = parser.parse_args()
    if bool(options.target) != bool(options.library):
        parser.error("--target and --library go together")
    if not (options.target or torch.cuda.is_available()):
        parser.error("PyTorch finds no GPU; give --target and --library")
    place = {"device": "cpu" if options.target else "cuda", "dtype": torch.bfloat16}
    operands = torch.randn(M, K, **place), torch.randn(N, K, **place).T
    if options.target:
        epilogues = [partial(with_reduction, reduce) for reduce in REDUCTIONS.values()]
        problems = [eg.Problem.like(*operands, epilogue=epilogue) for epilogue in epilogues]
        problems += [
            eg.Problem(m, VOCABULARY, k, a="bf16", epilogue=epilogue)
            for m, k, epilogue in product(TOKENS, WIDTHS, (GREEDY, None))
        ]
        built = eg.build_library(problems, targets=[options.target], folder=options.library)
        print(*built, sep="\n")
        return
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; {M}x{N}x{K}, in us")
    for name, reduce in REDUCTIONS.items():
        times = measure(reduce, operands)
        print(f"{name:<22}", ", ".join(f"{x} {time:.0f}" for x, time in times.items()), flush=True)
    for k in WIDTHS:
        weight = torch.randn(VOCABULARY, k, **place)
        for m in TOKENS:
            times = measure_token(torch.randn(m, k, **place), weight.T)
            ratio = times["epigemm"] / times["PyTorch's bare product"]
            listed = ", ".join(f"{x} {time:.1f}" for x, time in times.items())
            print(f"argmax {m}x{VOCABULARY}x{k}: {listed}; over PyTorch's product {ratio:.3f}")


if __name__ == "__main__":
    main()
