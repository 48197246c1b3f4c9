"""A linear layer and its cross-entropy, forward and backward: the time and the peak of memory.

    python benchmarks/cross_entropy.py
    python benchmarks/cross_entropy.py --tokens 4096 --width 4096 --classes 32000

The peers are eager PyTorch, torch.compile and, if `liger-kernel` is installed, Liger. A peak counts
the operands and their gradients. Times are the wall clock's.
"""

import argparse
import importlib.util
import sys
from functools import partial

import torch
import torch.nn.functional as F
from wall_clock import milliseconds, report_kernels

import epigemm as eg


def plain(x, weight, labels):
    return F.cross_entropy(F.linear(x, weight).float(), labels)


def liger(x, weight, labels):
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

    return LigerFusedLinearCrossEntropyFunction.apply(x, weight, labels)[0]


def step(loss_of, x, weight, labels):
    loss = loss_of(x, weight, labels)
    return loss.detach(), *torch.autograd.grad(loss, [x, weight])


def peak_gigabytes(run, options):
    if options.device != "cuda":
        return float("nan")
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated() / 1e9


def differences(run, wanted):
    """Those of the loss and the two gradients from eager PyTorch's, in norm."""
    pairs = zip(run(), wanted, strict=True)
    return [
        float((x - y).norm(dtype=torch.float32) / y.norm(dtype=torch.float32)) for x, y in pairs
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    for name, default in (("tokens", 8192), ("width", 2048), ("classes", 128256), ("rounds", 4)):
        add(f"--{name}", type=int, default=default)
    add("--turn", type=float, default=100, help="how long a contender runs in each round, in ms")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--compile", action=argparse.BooleanOptionalAction, default=True, help="time torch.compile")
    add("--profile", action="store_true", help="print our kernels at the end")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; give --device cpu, with small sizes")

    torch.manual_seed(0)
    with torch.device(options.device):
        x = torch.randn(options.tokens, options.width).bfloat16().requires_grad_()
        weight = torch.randn(options.classes, options.width).mul_(options.width**-0.5)
        weight = weight.bfloat16().requires_grad_()
        labels = torch.randint(options.classes, [options.tokens])
    losses = {"epigemm": eg.torch.linear_cross_entropy, "eager": plain}
    if options.compile:
        losses["torch.compile"] = torch.compile(plain)
    if options.device == "cuda" and importlib.util.find_spec("liger_kernel"):
        losses["Liger"] = liger
    steps = {name: partial(step, loss_of, x, weight, labels) for name, loss_of in losses.items()}
    wanted = steps["eager"]()
    errors = {name: max(differences(run, wanted)) for name, run in steps.items()}
    del wanted
    if not errors["epigemm"] < 0.01:
        sys.exit(f"epigemm differs from eager PyTorch by {errors['epigemm']:.3f} in norm")

    times = milliseconds(steps, options)
    print(f"{options.tokens} x {options.width} x {options.classes}, bf16")
    print(f"{'':<15}{'ms':>8}{'peak GB':>9}  difference from eager")
    for name, run in steps.items():
        print(f"{name:<15}{times[name]:8.2f}{peak_gigabytes(run, options):9.2f}{errors[name]:8.4f}")
    if options.profile:
        report_kernels({"epigemm": steps["epigemm"]}, options)


if __name__ == "__main__":
    main()
