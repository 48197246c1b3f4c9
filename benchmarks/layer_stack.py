"""A stack of Llama-shaped layers in wall-clock time: epigemm, eager PyTorch and torch.compile.

    python benchmarks/layer_stack.py
    python benchmarks/layer_stack.py --tokens 512 4000 --passes training --no-compile
    python benchmarks/layer_stack.py --profile training:8192

A layer has no attention. It is a projection with a residual, RMSNorm, and a SwiGLU MLP with a
residual, all in bf16. A step of training is the forward and backward passes, with no optimizer.
torch.compile gets one graph for each token count, with static shapes, which all layers share.
A score is the faster peer's time over ours.
"""

import argparse
import itertools
import multiprocessing
import os
import sys
import time
from functools import partial

os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # each case has a process instead

import torch
import torch._inductor.config
import torch.nn.functional as F
from wall_clock import host_seconds, milliseconds, profiled, report_kernels, wait

import epigemm as eg

PEERS = ("eager", "torch.compile")

# A choice of launch that was timed while other processes shared the GPU must not be kept.
torch._inductor.config.autotune_local_cache = False
torch._dynamo.config.cache_size_limit = 256


def plain(x, proj, gain, gate, up, down):
    x = x + F.linear(x, proj)
    n = F.rms_norm(x, gain.shape, gain, 1e-6)
    return x + F.linear(F.silu(F.linear(n, gate)) * F.linear(n, up), down)


def fused(x, proj, gain, gate, up, down):
    x = eg.torch.gemm(x, proj.T, x, epilogue="acc + d0")
    n = F.rms_norm(x, gain.shape, gain, 1e-6)
    hidden = eg.torch.gemm(n, (gate.T, up.T), epilogue="silu(acc0) * acc1")
    return eg.torch.gemm(hidden, down.T, x, epilogue="acc + d0")


def contenders(options):
    layers = {"eager": plain}
    if options.compile:
        layers["torch.compile"] = torch.compile(plain, fullgraph=True, dynamic=False)
        layers["backend"] = torch.compile(plain, fullgraph=True, dynamic=False, backend="epigemm")
    layers["epigemm"] = fused
    return layers


def random(options, *shape, scale=1.0):
    return (torch.randn(shape, device=options.device) * scale).bfloat16().requires_grad_()


def make_weights(options, count):
    """The scales keep the residual stream about as large from layer to layer."""
    width, hidden = options.width, options.hidden
    return [
        [
            random(options, width, width, scale=0.3 * width**-0.5),
            (1 + random(options, width, scale=0.1)).detach().requires_grad_(),
            random(options, hidden, width, scale=width**-0.5),
            random(options, hidden, width, scale=width**-0.5),
            random(options, width, hidden, scale=hidden**-0.5),
        ]
        for _ in range(count)
    ]


def make_inputs(options, tokens):
    """The first layer's input, and the gradient of the last one's result."""
    return random(options, tokens, options.width), random(options, tokens, options.width).detach()


def step(layer, which_pass, weights, x, seed):
    """Returns the result, and in training the gradient of `x` and of each weight too."""
    leaves = [x, *itertools.chain(*weights)]
    x = x if which_pass == "training" else x.detach()  # or the first layer would get its own graph
    with torch.set_grad_enabled(which_pass == "training"):
        for of_layer in weights:
            x = layer(x, *of_layer)
    return [x.detach(), *torch.autograd.grad(x, leaves, seed)] if x.requires_grad else [x]


def fill_caches(options, name, which_pass, tokens):
    """Runs one layer once, which leaves its kernels in the compiler's cache on disk."""
    layer = contenders(options)[name]
    step(layer, which_pass, make_weights(options, 1), *make_inputs(options, tokens))
    wait(options)


def compile_side_by_side(options, cases):
    jobs = [(options, name, *case) for case in cases for name in contenders(options)]
    jobs = sorted((job for job in jobs if job[1] != "eager"), key=lambda job: job[2] == "forward")
    with multiprocessing.get_context("spawn").Pool(min(options.jobs, len(jobs))) as pool:
        for job, result in [(job, pool.apply_async(fill_caches, job)) for job in jobs]:
            try:
                result.get(timeout=120)
            except Exception as error:  # the case will then compile in this process, or fail here
                print(f"could not compile {job[1:]} ahead: {error!r:.200}")


def check(steps, which_pass, weights, x, seed):
    """Against f32, each tensor may err by at most twice what eager PyTorch's does, in norm."""

    def widened(tensor):
        return tensor.detach().float().requires_grad_()

    wide = [list(map(widened, of_layer)) for of_layer in weights]
    exact = step(plain, which_pass, wide, widened(x), seed.float())
    errors = {
        name: torch.stack([(y - z).norm() / z.norm() for y, z in zip(run(), exact, strict=True)])
        for name, run in steps.items()
    }
    for name in steps.keys() - PEERS:
        if not (errors[name] <= 2 * errors["eager"]).all():
            sys.exit(f"{name} is wrong in {which_pass} on {len(x)} tokens; the errors are {errors}")
    return float((errors["epigemm"] / errors["eager"]).max())


def report_host(steps, options, tokens):
    print(f"\nThe host in a step of training on {tokens} tokens")
    times = {name: host_seconds(run, options) for name, run in steps.items()}
    for name, run in steps.items():  # last, since the profiler slows all later launches
        count, total = max(len(profiled(run, options)), 1), times[name] * 1e6
        print(f"{name:<15}{total:8.0f} us{count:6} kernels{total / count:7.1f} us for each")


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, passes = parser.add_argument, ["forward", "training"]
    add("--tokens", type=int, nargs="+", default=[8192, 1500, 1, 3000, 2900])
    add("--passes", nargs="+", choices=passes, default=passes)
    for name, default in (("layers", 8), ("width", 2048), ("hidden", 8192), ("rounds", 6)):
        add(f"--{name}", type=int, default=default)
    add("--turn", type=float, default=50, help="how long a contender runs in each round, in ms")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--compile", action=argparse.BooleanOptionalAction, default=True, help="time torch.compile")
    add("--profile", metavar="PASS:TOKENS", help="print the kernels of this case at the end")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="processes that compile")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; give --device cpu, with small sizes")
    cases = {f"{x}:{y}": (x, y) for x in options.passes for y in options.tokens}
    if options.profile and options.profile not in cases:
        parser.error(f"--profile is {options.profile}; give one of {', '.join(cases)}")
    options.profile = cases.get(options.profile)
    return options, list(cases.values())


def main():
    options, cases = parse()
    sys.stdout.reconfigure(line_buffering=True)
    start, on_gpu = time.perf_counter(), options.device == "cuda"
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, PyTorch {torch.__version__}")
    print(f"{options.layers} layers, width {options.width}, hidden {options.hidden}, bf16")
    if options.jobs > 1:
        compile_side_by_side(options, cases)
        print(f"compiled in {time.perf_counter() - start:.0f} s")
    torch.manual_seed(0)
    weights, all_steps = make_weights(options, options.layers), {}
    names = list(contenders(options))
    print(f"\n{'ms':<9}{'tokens':>7}", *(f"{x:>14}" for x in names), "  score  error / eager's")
    for which_pass, tokens in cases:
        arguments = which_pass, weights, *make_inputs(options, tokens)
        layers = contenders(options)
        steps = {name: partial(step, layer, *arguments) for name, layer in layers.items()}
        all_steps[which_pass, tokens], error = steps, check(steps, *arguments)
        times = milliseconds(steps, options)
        score = min(times[name] for name in PEERS if name in times) / times["epigemm"]
        cells = (f"{times[name]:14.2f}" if name in times else " " * 14 for name in names)
        print(f"{which_pass:<9}{tokens:>7}", *cells, f"{score:7.3f}{error:7.2f}")
    if "training" in options.passes:
        tokens = min(options.tokens)
        report_host(all_steps["training", tokens], options, tokens)
    if options.profile:
        report_kernels(all_steps[options.profile], options)
    print(f"\n{time.perf_counter() - start:.0f} s in all")


if __name__ == "__main__":
    main()
