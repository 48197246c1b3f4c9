"""A mixture-of-experts layer: `eg.torch.moe` beside PyTorch, forward and in training.

    python benchmarks/moe_layer.py                  # three models' shapes, at 16 and 4096 tokens
    python benchmarks/moe_layer.py --device cpu     # beside a loop over the experts
    python benchmarks/moe_layer.py --models qwen3 --tokens 4096 --profile

On a GPU the peer sorts, gathers, calls `torch._grouped_mm` twice and combines, eagerly and under
torch.compile. A time there is the profiler's sum over a step's kernels. On a CPU it is the wall
clock's. A score is the fastest peer's time over ours.
"""

import argparse
import statistics
import sys
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from wall_clock import host_seconds, milliseconds, profiled, report_kernels

import epigemm as eg


class Shape(NamedTuple):
    experts: int
    choices: int
    width: int
    hidden: int


MODELS = {
    "qwen3": Shape(128, 8, 2048, 768),  # Qwen3-30B-A3B
    "mixtral": Shape(8, 2, 4096, 14336),  # Mixtral 8x7B
    "deepseek": Shape(64, 6, 2048, 1408),  # DeepSeek-V2-Lite
}
PASSES = "forward", "training"
STEPS_IN_A_PROFILE = 4


def ours(x, weights, gate_up, down, ids):
    gate, up = gate_up.mT[..., : down.shape[2]], gate_up.mT[..., down.shape[2] :]
    return eg.torch.moe(x, ids, weights, (gate, up), down.mT)


def grouped(x, weights, gate_up, down, ids):
    experts, order = ids.flatten().sort()
    every = torch.arange(len(down), device=x.device)
    ends = torch.searchsorted(experts, every, right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, ends).chunk(2, -1)
    terms = torch._grouped_mm(F.silu(gate) * up, down.mT, ends)
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (terms[rows].view(*ids.shape, -1) * weights[..., None]).sum(1)


def looped(x, weights, gate_up, down, ids):
    """Unbinding once spares each expert's gradient a tensor of zeros as large as all of them."""
    y, firsts, seconds = torch.zeros_like(x), gate_up.unbind(), down.unbind()
    for expert in ids.unique().tolist():
        tokens, choices = torch.where(ids == expert)
        gate, up = F.linear(x[tokens], firsts[expert]).chunk(2, -1)
        terms = F.linear(F.silu(gate) * up, seconds[expert]) * weights[tokens, choices, None]
        y.index_add_(0, tokens, terms)
    return y


def experts_of(shape, options):
    """The weights lie as transformers stores them."""
    experts, _, width, hidden = shape
    where = {"device": options.device, "dtype": getattr(torch, options.dtype)}
    sizes = (experts, 2 * hidden, width), (experts, width, hidden)
    return [torch.empty(x, **where).uniform_(-1, 1).mul_((3 / x[-1]) ** 0.5) for x in sizes]


def step(layer, tensors, ids, g):
    """The result, and with `g` the gradients too."""
    with torch.set_grad_enabled(g is not None):
        y = layer(*tensors, ids)
    return [y] if g is None else [y.detach(), *torch.autograd.grad(y, tensors, g)]


def steps_of(shape, experts, tokens, kind, options):
    torch.manual_seed(0)
    x, g = (experts[0].new_empty(tokens, shape.width).normal_() for _ in range(2))
    weights, ids = torch.randn(tokens, shape.experts, device=x.device).topk(shape.choices)
    tensors = [y.detach().requires_grad_() for y in (x, weights.softmax(1).to(x.dtype), *experts)]
    layers = {"epigemm": ours, "eager": grouped if x.is_cuda else looped}
    if x.is_cuda and options.compile:
        torch.compiler.reset()
        layers["compiled"] = torch.compile(grouped, dynamic=False, fullgraph=True)
    g = g if kind == "training" else None
    return {name: partial(step, layer, tensors, ids, g) for name, layer in layers.items()}


def check(steps, case):
    """Both sides round to the same types, so they agree to a few units in the last place."""
    wanted = steps["eager"]()
    for name in steps.keys() - {"eager"}:
        for x, y in zip(steps[name](), wanted, strict=True):
            error = float(torch.dist(x, y) / y.norm())
            if not error <= max(4 * torch.finfo(x.dtype).eps, 1e-5):
                sys.exit(f"{name} is wrong for {case}: a relative error of {error:.2g}")


def microseconds(steps, options):
    if options.device == "cpu":
        return {name: 1e3 * x for name, x in milliseconds(steps, options).items()}
    times = {name: [] for name in steps}
    for _ in range(options.rounds):
        for name, run in steps.items():
            kernels = profiled(partial(repeated, run), options)
            times[name].append(sum(x for _, x in kernels) / STEPS_IN_A_PROFILE)
    return {name: statistics.median(samples) for name, samples in times.items()}


def repeated(run):
    for _ in range(STEPS_IN_A_PROFILE):
        run()


def peak_megabytes(run):
    """What a step needs beyond its inputs. In training that includes the gradients."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def report(case, steps, options):
    times = microseconds(steps, options)
    score = min(x for name, x in times.items() if name != "epigemm") / times["epigemm"]
    line = f"{case:<26}" + "".join(f"{name} {x:<9.0f}" for name, x in times.items())
    line += f"score {score:.2f}"
    if options.device == "cuda":
        line += "   peak MB " + ", ".join(f"{peak_megabytes(x):.0f}" for x in steps.values())
        line += "   host us " + ", ".join(
            f"{host_seconds(x, options) * 1e6:.0f}" for x in steps.values()
        )
    print(line, flush=True)
    if options.profile:
        report_kernels({"epigemm": steps["epigemm"]}, options)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--models", nargs="+", choices=MODELS, help="(all; on a CPU, qwen3)")
    parser.add_argument("--shape", nargs=4, type=int, metavar=("E", "k", "H", "I"))
    parser.add_argument("--tokens", nargs="+", type=int, help="(16 4096; on a CPU, 1 16 256)")
    parser.add_argument("--passes", nargs="+", choices=PASSES, default=PASSES)
    parser.add_argument("--rounds", type=int, default=5, help="with 0 it only compiles and checks")
    parser.add_argument("--turn", type=float, default=200, help="on a CPU, a turn's milliseconds")
    for name in ("compile", "check"):
        parser.add_argument(f"--{name}", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--profile", action="store_true", help="list our kernels' times")
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; give --device cpu")
    shapes = {name: MODELS[name] for name in options.models or (MODELS if on_gpu else ["qwen3"])}
    device = torch.cuda.get_device_name() if on_gpu else "CPU"
    print(f"{device}, PyTorch {torch.__version__}, {options.dtype}; times in us")
    for model, shape in ({"given": Shape(*options.shape)} if options.shape else shapes).items():
        experts = experts_of(shape, options)
        for kind in options.passes:
            for tokens in options.tokens or ((16, 4096) if on_gpu else (1, 16, 256)):
                case, steps = (
                    f"{model} {kind} {tokens}",
                    steps_of(shape, experts, tokens, kind, options),
                )
                if options.check:
                    check(steps, case)
                for run in steps.values():
                    run()
                if options.rounds:
                    report(case, steps, options)
                else:
                    print(f"{case} is ready", flush=True)


if __name__ == "__main__":
    main()
