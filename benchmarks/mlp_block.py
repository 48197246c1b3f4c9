"""A transformer's MLP block in wall-clock time: epigemm, eager PyTorch and torch.compile.

    python benchmarks/mlp_block.py

For a machine without the compiler, build the kernels elsewhere and list the folder there in
EPIGEMM_LIBRARY_PATH:

    python benchmarks/mlp_block.py --target sm_90 --library kernels
"""

import argparse
import statistics
import sys
import time
from functools import partial

import torch
import torch.nn.functional as F

import epigemm as eg

UP, DOWN = "gelu(acc + d0)", "acc + d0 + d1"
CALLS_IN_A_ROUND = 100  # few enough that a launch never waits for room in the GPU's queue


def fused(x, w_up, b_up, w_down, b_down):
    hidden = eg.torch.gemm(x, w_up.T, b_up, epilogue=UP)
    return eg.torch.gemm(hidden, w_down.T, b_down, x, epilogue=DOWN)


def plain(x, w_up, b_up, w_down, b_down):
    return F.linear(F.gelu(F.linear(x, w_up, b_up)), w_down, b_down) + x


def operands(tokens, width, hidden, device):
    torch.manual_seed(0)
    up, down = torch.nn.Linear(width, hidden), torch.nn.Linear(hidden, width)
    tensors = torch.randn(tokens, width), up.weight, up.bias, down.weight, down.bias
    return [x.detach().to(device, torch.bfloat16) for x in tensors]


def build(tensors, target, library):
    x, w_up, b_up, w_down, b_down = tensors
    hidden = x.new_empty(len(x), len(w_up))
    problems = [
        eg.Problem.like(x, w_up.T, b_up, epilogue=UP),
        eg.Problem.like(hidden, w_down.T, b_down, x, epilogue=DOWN),
    ]
    print(*eg.build_library(problems, targets=[target], folder=library), sep="\n")


def microseconds(calls, rounds, wait, host_only=False):
    """Each call's time in each round. They take turns, so that all meet the same GPU clocks."""
    times = {name: [] for name in calls}
    for _ in range(1 + rounds):
        for name, call in calls.items():
            wait()
            start = time.perf_counter()
            for _ in range(CALLS_IN_A_ROUND):
                call()
            if not host_only:
                wait()
            times[name].append((time.perf_counter() - start) / CALLS_IN_A_ROUND * 1e6)
    return {name: samples[1:] for name, samples in times.items()}


def report(title, times, notes):
    print(f"\n{title:<46}{'median us':>10}{'least':>9}{'most':>9}")
    for name, samples in times.items():
        figures = f"{statistics.median(samples):10.1f}{min(samples):9.1f}{max(samples):9.1f}"
        print(f"{name:<46}{figures}{notes.get(name, '')}")


def compare_blocks(tensors, options, wait):
    blocks = {"epigemm": fused, "eager": plain}
    if options.compile:
        for mode in ("max-autotune", "max-autotune-no-cudagraphs"):
            blocks[f"torch.compile {mode}"] = torch.compile(plain, mode=mode, fullgraph=True)
    for tensor in tensors:  # or a CUDA graph would copy each one at every call
        torch._dynamo.mark_static_address(tensor)
    exact = plain(*(x.double() for x in tensors))
    errors = {
        name: float((block(*tensors) - exact).norm() / exact.norm())
        for name, block in blocks.items()
    }
    if not errors["epigemm"] <= 2 * errors["eager"]:
        sys.exit(f"epigemm's result is wrong; the relative errors are {errors}")
    calls = {name: partial(block, *tensors) for name, block in blocks.items()}
    notes = {name: f"   relative error {error:.2e}" for name, error in errors.items()}
    report("The block, wall clock", microseconds(calls, options.rounds, wait), notes)


def compare_host_costs(tensors, options, wait):
    x, w, bias, *_ = tensors
    b, epilogues = w.T, ("gelu(acc)", torch.nn.GELU())
    with_text, with_module = (
        eg.torch.Linear(*b.shape, device="meta", epilogue=f) for f in epilogues
    )
    for layer in (with_text, with_module):
        layer.load_state_dict({"weight": w, "bias": bias}, assign=True)
    calls = {
        "eg.torch.gemm, text": lambda: eg.torch.gemm(x, b, bias, epilogue=UP),
        "eg.torch.gemm, lambda": lambda: eg.torch.gemm(
            x, b, bias, epilogue=lambda acc, bias: F.gelu(acc + bias)
        ),
        "eg.torch.Linear, text": lambda: with_text(x),
        "eg.torch.Linear, nn.GELU()": lambda: with_module(x),
        "eg.gemm, text": lambda: eg.gemm(x, b, bias, epilogue=UP),
        "the operator, through the dispatcher": lambda: torch.ops.epigemm.gemm.default(
            x, b, [bias], UP, "", ""
        ),
        "F.gelu(F.linear(...))": lambda: F.gelu(F.linear(x, w, bias)),
    }
    report("One warm call, host only", microseconds(calls, options.rounds, wait, True), {})


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in (("tokens", 8192), ("width", 1024), ("hidden", 4096), ("rounds", 15)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--target", help="only build the kernels, for this target")
    parser.add_argument("--library", help="the folder that --target fills")
    options = parser.parse_args()
    sizes = options.tokens, options.width, options.hidden
    if bool(options.target) != bool(options.library):
        parser.error("--target and --library go together")
    if options.target:
        build(operands(*sizes, "cpu"), options.target, options.library)
        return
    on_gpu = options.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; give --device cpu, or --target and --library")
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, PyTorch {torch.__version__}")
    print("{} tokens, width {}, hidden {}, bf16".format(*sizes))
    tensors = operands(*sizes, options.device)
    if on_gpu:  # on the CPU the host runs the kernel too
        compare_host_costs(tensors, options, torch.cuda.synchronize)
    compare_blocks(tensors, options, torch.cuda.synchronize if on_gpu else lambda: None)


if __name__ == "__main__":
    main()
