"""Unchanged `transformers` models under backend="epigemm", against Inductor's own modes.

    python benchmarks/whole_models.py
    python benchmarks/whole_models.py --layers 2 --peers default --cases llama training:large

The models have their real widths and random weights, in bf16. A step of training is the forward and
backward passes, with the config's dropout and no optimizer. Each case compiles in a process of its
own, beside the others. Then the processes take turns to time their contenders.
A score is the faster peer's time over ours.
"""

import argparse
import faulthandler
import itertools
import multiprocessing
import os
import signal
import statistics
import sys
import time
from functools import partial, wraps
from pathlib import Path

# Each case has a process instead. With more threads, Inductor compiles its templates while
# it measures them, and `autotune_in_turn` makes all the other cases wait for that.
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"

import torch
from wall_clock import host_seconds, milliseconds, report_kernels, seconds

# Each model's class, its config, and the shapes of a small and a large batch.
MODELS = {
    "llama": (
        "LlamaForCausalLM",  # Llama 3.2 1B
        {
            "num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192,
            "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256,
            "use_cache": False,
        },
        {"small": (1, 512), "large": (8, 1024)},
    ),
    "bert": (
        "BertForMaskedLM",
        {
            "num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 4096,
            "num_attention_heads": 16, "vocab_size": 30522,
        },
        {"small": (2, 512), "large": (32, 512)},
    ),
    "vit": (
        "ViTForImageClassification",
        {
            "num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 4096,
            "num_attention_heads": 16, "num_labels": 1000,
        },
        {"small": (4, 3, 224, 224), "large": (64, 3, 224, 224)},
    ),
    "gpt2": (
        "GPT2LMHeadModel",
        {"num_hidden_layers": 12, "vocab_size": 50257, "use_cache": False},
        {"small": (1, 1024), "large": (16, 1024)},
    ),
}  # fmt: skip
# Each contender's mode, without CUDA graphs and with them.
MODES = {
    "epigemm": ("default", "reduce-overhead"),
    "default": ("default", "reduce-overhead"),
    "max-autotune": ("max-autotune-no-cudagraphs", "max-autotune"),
}
MOST_DIFFERENCE = 0.05  # in norm, between two contenders that each round to bf16 in their own way


def built(name, options):
    """With fewer layers, the vocabulary shrinks too. So the head keeps its share of the work."""
    import transformers

    kind, fields, _ = MODELS[name]
    kind, fields = getattr(transformers, kind), dict(fields)
    share = min((options.layers or fields["num_hidden_layers"]) / fields["num_hidden_layers"], 1)
    fields["num_hidden_layers"] = round(fields["num_hidden_layers"] * share)
    if words := fields.get("vocab_size"):
        fields["vocab_size"] = int(words * share) // 128 * 128 + words % 128
    transformers.logging.set_verbosity_error()
    with torch.device(options.device):
        return kind(kind.config_class(**fields)).bfloat16()


def make_inputs(model, shape, is_training):
    if len(shape) == 4:
        x = torch.randn(shape, device=model.device).bfloat16()
        labels = torch.randint(model.config.num_labels, shape[:1], device=model.device)
    else:
        x = labels = torch.randint(model.config.vocab_size, shape, device=model.device)
    return {model.main_input_name: x} | ({"labels": labels} if is_training else {})


def step(model, parameters, inputs):
    """Returns the logits, or in training the gradients."""
    torch.compiler.cudagraph_mark_step_begin()
    if "labels" in inputs:
        return torch.autograd.grad(model(**inputs).loss, parameters)
    with torch.no_grad():
        return [model(**inputs).logits]


def autotune_in_turn(lock):
    """Two processes that measured at once would both pick badly, and so weaken the peers."""
    from torch._inductor.runtime.benchmarking import benchmarker

    measure = benchmarker.benchmark_gpu

    @wraps(measure)
    def measure_alone(*arguments, **named):
        with lock:
            return measure(*arguments, **named)

    benchmarker.benchmark_gpu = measure_alone


def serve(case, options, lock, parent):
    """Compiles one case, and then does each job that the parent sends."""
    sys.stdout.reconfigure(line_buffering=True)
    faulthandler.enable()
    autotune_in_turn(lock)
    name, which_pass, size = case.split(":")
    torch.manual_seed(0)
    model = built(name, options).train(which_pass == "training")
    inputs = make_inputs(model, MODELS[name][2][size], model.training)
    steps, first_calls, results = {}, {}, {}
    for contender in ("epigemm", *options.peers):  # ours finds the compilers' caches empty
        backend = "epigemm" if contender == "epigemm" else "inductor"
        compiled = torch.compile(model, backend=backend, mode=MODES[contender][options.graphs])
        steps[contender] = run = partial(step, compiled, [*model.parameters()], inputs)
        first_calls[contender] = seconds(run, options)
        print(f"{case}: {contender} took {first_calls[contender]:.0f} s", file=sys.stderr)
        seconds(run, options, repeats=2)
        torch.manual_seed(0)  # for the same dropout
        results[contender] = torch.cat([x.flatten() for x in run()])
    ours, theirs = results["epigemm"], results[options.peers[0]]
    difference = float((ours - theirs).norm(dtype=torch.float32) / theirs.norm(dtype=torch.float32))
    del results, ours, theirs
    if not difference <= MOST_DIFFERENCE:
        sys.exit(f"{case}: epigemm's result differs from Inductor's by {difference:.3f} in norm")
    release_memory(options)
    parent.send(first_calls)
    for job in iter(parent.recv, None):
        answer = job(steps, options)
        release_memory(options)
        parent.send(answer)


def release_memory(options):
    if options.device == "cuda":
        torch.cuda.empty_cache()


def timed(steps, options):
    for run in steps.values():
        run()
    return milliseconds(steps, options), {x: host_seconds(y, options) for x, y in steps.items()}


def compiled_side_by_side(cases, options):
    """For each case that compiles in time, the pipe to its process and its first calls' times."""
    context, deadline = multiprocessing.get_context("spawn"), time.monotonic() + options.patience
    lock, started, ready = context.RLock(), {}, {}
    for case in cases:
        pipe, other_end = context.Pipe()
        process = context.Process(target=serve, args=(case, options, lock, other_end))
        process.start()
        other_end.close()
        started[case] = process, pipe
    for case, (process, pipe) in started.items():
        try:
            if not pipe.poll(max(deadline - time.monotonic(), 0)):
                raise EOFError
            ready[case] = pipe, pipe.recv()
        except EOFError:
            print(f"{case} failed, or did not compile within {options.patience} s")
            if process.is_alive():
                os.kill(process.pid, signal.SIGABRT)  # so that it prints where it was
    return ready


def ask(pipe, job):
    pipe.send(job)
    return pipe.recv()


def parse():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, peers = parser.add_argument, list(MODES)[1:]
    add("--cases", nargs="+", default=[""], help="parts of names such as bert:inference:small")
    add("--peers", nargs="+", choices=peers, default=peers)
    add("--layers", type=int, help="keep only so many layers of each model")
    add("--graphs", action="store_true", help="run every contender as CUDA graphs")
    add("--rounds", type=int, default=6)
    add("--turn", type=float, default=50, help="how long a contender runs in each round, in ms")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--jobs", type=int, default=4, help="the cases that are in memory at once")
    add("--patience", type=float, default=3600, help="the seconds that they may take to compile")
    add("--wait-for", type=Path, metavar="FILE", help="time nothing until this file exists")
    add("--profile", nargs="+", default=[], metavar="CASE", help="print these cases' kernels")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU; give --device cpu, with --layers 1")
    kinds = itertools.product(MODELS, ("inference", "training"), ("small", "large"))
    cases = [x for x in map(":".join, kinds) if any(part in x for part in options.cases)]
    if not cases:
        parser.error(
            f"--cases is {options.cases}; give parts of names, as in llama or vit:training"
        )
    return options, cases


def main():
    options, cases = parse()
    sys.stdout.reconfigure(line_buffering=True)
    names, scores = ["epigemm", *options.peers], []
    print(f"PyTorch {torch.__version__}, {options.layers or 'all'} layers, {options.graphs=}")
    for first in range(0, len(cases), options.jobs):
        ready = compiled_side_by_side(cases[first : first + options.jobs], options)
        heads = (f"{name + ': ms, host, first s':>34}" for name in names)
        print(f"{'compiled':<22}", *heads, " score")
        while options.wait_for and not options.wait_for.exists():
            time.sleep(0.1)
        for case, (pipe, first_calls) in ready.items():
            times, host = ask(pipe, timed)
            scores.append(min(times[name] for name in options.peers) / times["epigemm"])
            cells = (f"{times[x]:18.3f}{host[x] * 1e3:8.2f}{first_calls[x]:8.1f}" for x in names)
            print(f"{case:<22}", *cells, f"{scores[-1]:6.3f}")
        for case, (pipe, _) in ready.items():
            if any(part in case for part in options.profile):
                print(f"\n{case}")
                ask(pipe, report_kernels)
            pipe.send(None)
    if scores:
        print(f"geometric mean {statistics.geometric_mean(scores):.3f}, least {min(scores):.3f}")
    sys.exit(len(scores) < len(cases))


if __name__ == "__main__":
    main()
