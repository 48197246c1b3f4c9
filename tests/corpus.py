"""Shows that a change to the generator left every kernel as it was.

    python -m tests.corpus record FOLDER [-k TEXT]     before the change
    python -m tests.corpus compare FOLDER [-k TEXT]    after it

For each case it records the ranked configs, the MLIR of the best, its workspace and compiler flags,
and the problem's JSON; or else the text of the refusal. Nothing is compiled to record a case. When
the MLIR differs, `compare` tries it again after CSE and canonicalisation, then as a graph of
values, and at last compiles both and compares their instructions. `-k` keeps the cases whose
names contain TEXT, such as a target, and `--one-in N` keeps a fixed sample of them.
"""

import argparse
import json
import random
import re
import sys
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from iree.compiler import ir
from iree.compiler.passmanager import PassManager

import epigemm as eg
from epigemm.cli.shapes_file import read_shapes
from epigemm.compiler import toolchain
from epigemm.compiler.build import flags_for
from epigemm.compiler.choice import best_tiling, candidates
from epigemm.compiler.families import family_of
from epigemm.compiler.menu import entry_for
from epigemm.mlir.planning import build_module
from epigemm.spec.epilogue.op_table import OPS
from epigemm.spec.targets import target_named

ROOT = Path(__file__).parents[1]

AMD_PIPELINES = ["compute_v3", "memory", "linalg", "unfused"]
PIPELINES = {
    "gfx90a": [*AMD_PIPELINES, "scheduled", "decode", "pingpong"],
    "gfx942": [*AMD_PIPELINES, "scheduled", "decode", "pingpong"],
    "gfx950": [*AMD_PIPELINES, "scheduled", "decode", "pingpong", "compute_v4"],
    "gfx1100": AMD_PIPELINES,
    "gfx1201": AMD_PIPELINES,
    "sm_80": ["mma", "linalg", "unfused"],
    "sm_90": ["wgmma", "wgmma_pingpong", "mma", "linalg", "unfused"],
    "cpu:x86-64-v2": ["data_tiled", "linalg"],
    "cpu:x86-64-v3": ["data_tiled", "linalg", "unfused"],
    "cpu:x86-64-v4+avx512bf16+avx512vnni": ["data_tiled", "linalg"],
    "cpu:aarch64": ["data_tiled", "linalg"],
}
MAIN_TARGETS = ["gfx942", "sm_90", "cpu:x86-64-v4+avx512bf16+avx512vnni"]
CORES = 8
PURE = re.compile(
    r"arith\.|math\.|vector\.(broadcast|extract|from_elements|shuffle|bitcast)|hal\.interface\."
    r"|llvm\.(getelementptr|inttoptr|ptrtoint)|memref\.(extract_|reinterpret_cast|subview|view)"
)

TYPES = [("f16", "f16")] * 4 + [("bf16", "bf16")] * 3 + [
    ("f32", "f32"), ("f64", "f64"), ("i8", "i8"), ("fp8", "fp8"), ("fp8", "bf8"), ("bf16", "i8"),
    ("f16", "fp8"), ("i32", "i32"), ("f16", "f32"),
]  # fmt: skip
EPILOGUES = [  # with the axes of each D
    ("acc", []),
    ("acc", []),
    ("gelu(acc + d0)", ["n"]),
    ("acc * d0 * d1", ["mn", "mn"]),
    ("silu(acc * d0 + d1) * d2", ["m", "n", "mn"]),
    ("cast(acc, 'bf16') * d0 + d1", ["", "mn"]),
    ("acc + d0, relu(acc + d0)", ["n"]),
    ("d0 + 1", ["mn"]),
    ("acc + d0, sum(acc, axis='n')", ["mn"]),
    ("acc, max(acc, axis='m'), sum(acc * acc)", []),
    ("max(acc, axis='n'), sum(acc, axis='bm'), max(acc, axis='mn')", []),
]
STATEFUL_EPILOGUES = [("logsumexp(acc, axis='n'), argmax(acc, axis='n')", []),
                      ("acc + d0, argmin(acc, axis='m')", ["n"])]  # fmt: skip
FORMS = ["pair", "interleaved", "summed", "steps", "quantized", "gathered", "k_groups", "listed"]
FORMATS = [  # of A, if it is quantised, and of B
    (None, eg.Operand("u4", "C", block=(128, 1), scale_dtype="f16", zeros=True)),
    (None, eg.Operand("i4", "R", block=(32, 1))),
    (None, eg.Operand("i8", "C", block=(-1, 1))),
    (None, eg.Operand("f4e2m1", "C", block=(32, 1))),
    (None, eg.Operand("f4e2m1", "C", block=(16, 1), scale_dtype="f8e4m3fn", tensor_scale=True)),
    (None, eg.Operand("fp8", "C", block=(128, 128))),
    (eg.Operand("fp8", block=(1, 128)), eg.Operand("fp8", "C", block=(128, 128))),
    (eg.Operand("i8", block=(1, -1)), eg.Operand("i8", "C", block=(-1, 1))),
    (eg.Operand("f4e2m1", block=(1, 32)), eg.Operand("f4e2m1", "C", block=(32, 1))),
]


class Case(NamedTuple):
    name: str
    target: str
    problem: dict  # the arguments of a Problem, since making it may be refused
    config: eg.Config


def cases():
    yield from _from_files()
    yield from _random()
    yield from _forms()
    yield from _corners()
    yield from _menus()


def _from_files():
    files = [*sorted(ROOT.glob("benchmarks/*.csv")), ROOT / "api" / "_bench" / "suite.csv"]
    for path, step in [*((path, 1) for path in files), (ROOT / "tests/data/ck_cases.csv", 5)]:
        for row, case in list(enumerate(read_shapes(path)))[::step]:
            targets = MAIN_TARGETS if path.stem == "suite" else [MAIN_TARGETS[row // step % 3]]
            for target in targets:
                yield Case(f"{path.stem}{row}", target, _arguments(case.problem), case.config)


def _arguments(problem):
    names = "m n k a b ds e epilogue batch groups k_groups gathered listed".split()  # noqa: SIM905
    return {name: getattr(problem, name) for name in names}


def _random():
    for target, pipelines in PIPELINES.items():
        for number in range(110 if target in MAIN_TARGETS else 32):
            draw = random.Random(f"{target} {number}")
            config = eg.Config(
                pipeline=draw.choice([None] * len(pipelines) + pipelines),
                split_k=draw.choice([None] * 5 + [1, 3, 48]),
                batch_invariant=draw.random() < 0.12,
            )
            yield Case(f"random{number}", target, _random_problem(draw), config)


def _random_problem(draw):
    def extent():
        return draw.choice([1, 3, 8, 24, 65, 250, 256, 512, 1000, 1024, 4096, 4104])

    def operand(dtype, axes="mn"):
        stride = draw.choice([0] * 6 + [4200, 4201]) if axes == "mn" else 0
        return eg.Operand(dtype, draw.choice("RRC"), stride, axes, shared=draw.random() < 0.2)

    (a, b), (epilogue, axes) = draw.choice(TYPES), draw.choice(EPILOGUES)
    side = draw.choice(["f16", "f16", "bf16", "f32", "f32", "fp8", "i8", "f64"])
    return {
        "m": draw.choice([extent()] * 4 + [None, range(1, 65)]),
        "n": extent(),
        "k": draw.choice([extent(), 4096]),
        "a": operand(a),
        "b": replace(operand(b), layout=draw.choice("RCC")),
        "ds": [operand(draw.choice([side, "f32"]), x) for x in axes],
        "e": replace(operand(side), shared=False) if "axis" not in epilogue[:14] else None,
        "epilogue": epilogue,
    } | draw.choice([{}] * 4 + [{"batch": 3}, {"groups": 5}])


def _forms():
    for target, pipelines in PIPELINES.items():
        for number in range(64 if target in MAIN_TARGETS else 24):
            draw, form = random.Random(f"{target} form {number}"), FORMS[number % len(FORMS)]
            config = eg.Config(
                pipeline=draw.choice([None] * 2 * len(pipelines) + pipelines),
                split_k=draw.choice([None] * 7 + [3]),
                batch_invariant=draw.random() < 0.1,
                tf32=draw.random() < 0.2,
            )
            yield Case(f"{form}{number}", target, problem_in(form, draw), config)


def problem_in(form, draw):
    """A problem of this form. Those with two products or with groups are often quantised too."""
    dtype = draw.choice(["bf16", "bf16", "f16", "f16", "f32"])
    a, b = eg.Operand(dtype), eg.Operand(dtype, draw.choice("RCC"))
    if form == "quantized" or (form in ("pair", "summed", "gathered") and draw.random() < 0.5):
        codes, b = draw.choice(FORMATS)
        a = codes if codes and form != "gathered" else a
    epilogue, axes = draw.choice(EPILOGUES[:5] + EPILOGUES[8:9] + STATEFUL_EPILOGUES)
    rows, columns = (eg.Operand(dtype, x, shared=True) for x in "RC")
    as_pair = {"epilogue": epilogue.replace("acc", "(silu(acc0) * acc1)")}
    own = {
        "pair": {"b": (b, b), **as_pair},
        "interleaved": {"b": (eg.Operand(dtype, step=2),) * 2, **as_pair},
        "summed": {"a": (a, a), "b": (b, b)},
        "steps": {"ds": [eg.Operand(dtype, axes=x, step=2) for x in axes]},
        "gathered": {"groups": 5, "gathered": "a"},
        "k_groups": {"a": columns, "b": rows, "batch": 5, "k_groups": True,
                     "gathered": draw.choice(["", "a", "b"])},
        "listed": {"listed": True},
    }.get(form, {})  # fmt: skip
    may_repeat = form not in ("gathered", "k_groups", "listed")
    return {
        "m": draw.choice([1, 8, 24, 250, 4096, None]),
        "n": draw.choice([250, 256, 4096, 4096]),
        "k": draw.choice([1000, 1024, 4096, range(128, 2**16, 128)]),
        "a": a,
        "b": b,
        "ds": [eg.Operand(dtype, axes=x) for x in axes],
        "epilogue": epilogue,
        **draw.choice([{}, {}, {"batch": 3}, {"groups": 5}] if may_repeat else [{}]),
        **own,
    }


def _corners():
    many = {"ds": ["f16"] * 15, "epilogue": "MultiDAdd"}
    problems = {
        "many_ds": {"m": 100, "n": 96, "k": 64, **many},
        "many_ds_any_m": {"m": None, "n": 96, "k": 64, "groups": 2, **many},
        "no_m": {"m": 0, "n": 16, "k": 16},
        "no_n": {"m": 16, "n": 0, "k": 16},
        "no_k": {"m": 16, "n": 16, "k": 0, "ds": ["f32"], "epilogue": "acc + d0"},
        "no_batch": {"m": 16, "n": 16, "k": 16, "batch": 0},
        "huge": {"m": 2**16, "n": 2**16, "k": 2**16},
        "huge_ragged": {"m": 2**16 + 1, "n": 2**16 + 1, "k": 2**16 + 1},
        "fp8": {"m": 4096, "n": 4096, "k": 4096, "a": "fp8"},
        "weight_gradient": {"m": 4096, "n": 4096, "k": 4096, "a": eg.Operand("bf16", "C"),
                            "b": eg.Operand("bf16", "R")},
        "dots": {"m": 1, "n": 4096, "k": 4100, "a": "f32"},
        "strips": {"m": 4, "n": 4096, "k": 4096, "a": "f32", "b": eg.Operand("f32", "R")},
        "streamed": {"m": 16, "n": 4096, "k": 4096, "a": "f32"},
        "column": {"m": 64, "n": 1, "k": 64, "e": eg.Operand("f16", "R", 8)},
        "mask": {"m": 200, "n": 256, "k": 64, "ds": ["bool"], "e": ["f16", "bool"],
                 "epilogue": "where(~d0, acc, 0), acc > 0"},
    }  # fmt: skip
    for target in [*MAIN_TARGETS, "gfx950"]:
        for name, problem in problems.items():
            for pipeline in (None, "linalg", *{"pingpong"} & {*PIPELINES[target]}):
                yield Case(f"{name}_{pipeline}", target, problem, eg.Config(pipeline=pipeline))
    for number, (name, op) in enumerate(OPS.items()):
        text = f"{name}({', '.join(['acc', 'd0'][: op.arity])})"
        small = {"m": 8, "n": 8, "k": 8, "epilogue": text}
        kinds = [("f16", ["f16", "f32", "f64"][number % 3])] * bool(op.real)
        for a, e in kinds + [("i8", "i32")] * bool(op.integer):
            problem = small | {"a": a, "ds": [a], "e": e}
            yield Case(f"{name}_{e}", "cpu:x86-64-v3", problem, eg.Config())


def _menus():
    """The kernels with open sizes that `eg.gemm` picks for random calls."""
    for name in PIPELINES:
        target, entries = _target(name), {}
        for number in range(64 if name in MAIN_TARGETS else 16):
            draw, form = random.Random(f"{name} menu {number}"), FORMS[number // 2 % len(FORMS)]
            arguments = problem_in(form, draw) if number % 2 else _random_problem(draw)
            with suppress(eg.Error):
                call = eg.Problem(**arguments).on(target)
                entry = entry_for(call.fixed(call.typical), target, eg.Config(), target.rates.units)
                entries.setdefault((entry.problem, entry.config), number)
        for (problem, config), number in entries.items():
            yield Case(f"menu{number}", name, _arguments(problem), config)


def _target(name):
    """A CPU's configs depend on the number of cores, which is therefore fixed."""
    target = target_named(name)
    if target.driver != "cpu":
        return target
    rates = replace(target.rates, units=CORES, bandwidth=CORES * 25e9, cache_bandwidth=CORES * 60e9)
    return replace(target, rates=rates)


def outcome(case):
    """What is recorded of a case, and its MLIR."""
    target = _target(case.target)
    try:
        problem = eg.Problem(**case.problem).on(target)
        configs = candidates(problem, target, case.config)
    except eg.Error as refusal:
        return {"refusal": str(refusal)}, ""
    module = build_module(tiling := best_tiling(problem, target, case.config))
    facts = {
        "problem": problem.to_json(),
        "configs": list(map(str, configs)),
        "workspace": repr(module.bindings.scratch.formula),
        "constants": list(module.bindings.constants),
        "flags": flags_for(tiling),
        "listing": family_of(target).listing_suffix,
    }
    return facts, module.mlir


def _canonical(mlir):
    with ir.Context() as context:
        context.enable_multithreading(False)
        module = ir.Module.parse(mlir)
        PassManager.parse("builtin.module(canonicalize,cse,canonicalize,cse)").run(module.operation)
        return str(module)


def _dataflow(mlir):
    """Lists the ops that have effects, with each operand named after how it was computed."""
    names, effects = {}, []
    for line in mlir.splitlines():
        indent, results, op = re.fullmatch(r"( *)(?:(%[\w:-]+(?:, %\w+)*) = )?(.*)", line).groups()
        op = re.sub(r"%[\w-]+", lambda name: names.get(name[0], name[0]), op)
        if results and PURE.match(op):
            names[results] = f"%{hash((indent, op))}"
            continue
        for number, name in enumerate(re.findall(r"%\w+", results or "")):
            names[name] = f"%effect{len(effects)}_{number}"
        effects.append(indent + op)
    return effects


def _instructions(mlir, facts):
    listings = toolchain.compile_mlir(mlir, facts["flags"], facts["listing"]).listings
    lines = (line.strip() for listing in listings for line in listing.splitlines())
    return [line for line in lines if re.match(r"[a-z@{]", line)]


def verdict(before, after, may_compile):
    (old, old_mlir), (new, new_mlir) = before, after
    if "refusal" in old and "refusal" in new:
        return "same" if old == new else "refused in other words"
    if changed := [key for key in old | new if old.get(key) != new.get(key)]:
        return f"DIFFERENT {', '.join(changed)}"
    if old_mlir == new_mlir:
        return "same"
    before, after = _canonical(old_mlir), _canonical(new_mlir)
    if before == after:
        return "same once canonical"
    if _dataflow(before) == _dataflow(after):
        return "same but for the order of pure ops"
    if not may_compile:
        return "DIFFERENT MLIR"
    is_same = _instructions(old_mlir, old) == _instructions(new_mlir, new)
    return "same instructions" if is_same else "DIFFERENT instructions"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("-k", default="", help="only the cases whose names contain this")
    parser.add_argument("--one-in", type=int, default=1, help="only a fixed sample of the cases")
    parser.add_argument("--no-compile", action="store_true", help="stop at comparing the MLIR")
    options, tally = parser.parse_args(), Counter()
    options.folder.mkdir(parents=True, exist_ok=True)
    for case in cases():
        name = f"{case.target}-{case.name}"
        if options.k not in name or zlib.crc32(name.encode()) % options.one_in:
            continue
        facts, mlir = outcome(case)
        facts_file, mlir_file = (options.folder / f"{name}.{x}" for x in ("json", "mlir"))
        if options.action == "record":
            facts_file.write_text(json.dumps(facts, indent=1))
            mlir_file.write_text(mlir)
            tally["refused" if "refusal" in facts else "recorded"] += 1
            continue
        before = json.loads(facts_file.read_text()), mlir_file.read_text()
        tally[found := verdict(before, (facts, mlir), not options.no_compile)] += 1
        if found.startswith("DIFFERENT"):
            print(f"{name}: {found}", flush=True)
    print(", ".join(f"{count} {what}" for what, count in tally.items()))
    return any(what.startswith("DIFFERENT") for what in tally)


if __name__ == "__main__":
    sys.exit(main())
