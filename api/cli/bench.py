"""`epigemm bench`."""

import argparse
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from epigemm._bench import SUITES, report, sweeps
from epigemm._bench.contenders import check_quantized
from epigemm._bench.ours import Ours
from epigemm._bench.results import BARE
from epigemm._bench.sweeps import Point
from epigemm._cases import Case, read_number
from epigemm._progress import note, progress
from epigemm._shapes import Shapes
from epigemm._shapes.fields import FIELDS
from epigemm.cli.flags import Flags, writable_file
from epigemm.cli.shapes_file import defaults_of, read_shapes, shapes_flags, shapes_of, usable_on
from epigemm.cli.shell import chosen_device
from epigemm.runtime.store.files import write_atomically
from epigemm.spec.errors import Error, UnavailableError, UsageError, brief, not_one_of


def main(arguments: Sequence[str]) -> int:
    flags = Flags("epigemm bench", "Checks and times eg.gemm and the installed peers.")
    flags.device_flag()
    flags.flag("suite", f"{', '.join(SUITES)}, or several with commas (fixed)")
    shapes_flags(flags)
    flags.flag("cases", "only the rows with these names, separated by commas")
    for axis in "mnk":
        flags.flag(axis, f"the values to time where {axis.upper()} is open, separated by commas")
    flags.flag("widths", "other values for the two sizes that are not open, as 6144x4096,2304x768")
    flags.number("fixed", "1 times eg.compile's kernel, which has its sizes compiled in", 0, 1, 0)
    flags.flag("peers", "only these peers, separated by commas, or none")
    flags.flag("json", "a file for the full results")
    flags.flag("plot", "a .png, .svg or .pdf file for a plot of the scores")
    flags.problem_flags([name for name in FIELDS if name not in ("m", "n", "k")])
    options = flags.read(arguments)
    json_path = options.json and writable_file("json", options.json)
    plot_path = options.plot and _plot_file(options.plot)
    if options.shapes and options.suite:
        raise UsageError("-shapes takes the place of -suite; give one of them")
    shapes = shapes_of(options)
    rows = [] if shapes else _suites(options)

    if options.device != "cpu" and find_spec("torch"):
        # ROCm reports kernels only to a profiler that was loaded before HIP started.
        import_module("torch")
    device = chosen_device(options.device)
    if device.name != "cpu" and not find_spec("torch"):
        raise UnavailableError("the GPU benchmark needs PyTorch, for its profiler and its peers")
    calls: dict[Case, int] = {}
    if shapes:
        [rows] = usable_on([device.target], shapes, options.top, partial(_check, options, shapes))
        named = _with_names(rows) if shapes.is_log else rows
        calls = {
            replace(x, name=_name(x)): shapes.calls[y] for x, y in zip(named, rows, strict=True)
        }
        rows = named
    platform = import_module(f"epigemm._bench.{'cpu' if device.name == 'cpu' else 'gpu'}")
    cases = _cases(platform.Bench.cases(rows) if _is_fixed_suite(options) else rows, options)
    usual = platform.SWEEP_PEERS if any(case.sweep for case in cases) else platform.USUAL_PEERS
    if shapes and shapes.is_log:  # it may be long, and the other peers compile for each case
        usual = [x for x in platform.USUAL_PEERS if x in platform.SWEEP_PEERS]
    usual = (*usual, BARE) if any(case.problem.accumulators > 1 for case in cases) else usual
    peers = _chosen("-peers", options.peers, [*platform.PEERS, "none"]) if options.peers else usual
    ours = Ours(device, bool(options.fixed))
    ours.compile_all(cases)
    bench = platform.Bench(ours, peers)
    try:
        _measure_all(bench, cases, calls, json_path)
    finally:  # what was measured before a failure or an interruption is still worth having
        if bench.run.cases:
            print(report.table(bench.run))
    if plot_path:
        write_atomically(plot_path, report.plot(bench.run, plot_path.suffix[1:].lower()))
    return 0


def _measure_all(
    bench: Any, cases: Sequence[Point], calls: Mapping[Case, int], json_path: Path | None
) -> None:
    """Goes on past a wrong result, and raises the first at the end."""
    failures: list[Error] = []
    with progress("Benchmarking", len(cases)) as advance:
        for case in cases:
            try:
                bench.run.cases.append(result := bench.measure(case))
                result.calls = calls.get(Case(case.problem, case.config, case.name))
            except Error as failure:
                if failures:
                    note(f"{case.name} failed too: {failure}")
                failures.append(failure)
            if json_path:  # after each case, so that an interruption loses little
                write_atomically(json_path, report.to_json(bench.run).encode())
            advance(1)
    if failures:
        raise failures[0]


def _plot_file(name: str) -> Path:
    path = writable_file("plot", name)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"-plot={name} must end in .png, .svg or .pdf")
    if not find_spec("matplotlib"):
        raise UnavailableError("-plot needs matplotlib; install it, or the plot extra")
    return path


def _is_fixed_suite(options: argparse.Namespace) -> bool:
    return not options.shapes and {*(options.suite or "fixed").split(",")} <= {"fixed", "gated"}


def _suites(options: argparse.Namespace) -> list[Case]:
    names = _chosen("-suite", options.suite or "fixed", list(SUITES))
    rows = [row for name in names for row in read_shapes(SUITES[name], defaults_of(options))]
    for row in rows:
        _check(options, None, row)
    return rows


def _check(options: argparse.Namespace, shapes: Shapes | None, row: Case) -> None:
    """Refuses a row that cannot be timed. A log's go unnamed, so that they share one report."""
    problem, name = row.problem, "it" if shapes and shapes.is_log else _name(row)
    if 0 in problem.typical[:4]:
        raise UsageError(f"{name} cannot be timed; give M, N and K as positive numbers")
    if any(problem.epilogue.reductions) or problem.groups or problem.k_groups:
        raise UsageError(f"{name} has groups or a reduction; time it with epigemm run")
    if problem.is_summed:
        raise UsageError(f"{name} sums two products, which the peers cannot express")
    check_quantized(problem, name)
    lies_as_halves = problem.is_interleaved or (problem.b.layout == "C" and not problem.batch)
    if options.fixed and problem.accumulators > 1 and not lies_as_halves:
        raise UsageError(f"{name} would have its Bs copied by -fixed=1; time it with epigemm run")


def _with_names(rows: Sequence[Case]) -> list[Case]:
    """Names a log's rows by their types, sizes, layouts and Ds, and numbers those still alike."""
    named, seen = [], Counter[str]()
    for row in rows:
        problem = row.problem
        sides = "".join(f"+{d.axes or 'scalar'}" for d in problem.ds)
        seen[name := f"{problem.a.dtype} {_name(row)} {problem.layouts[:2]}{sides}"] += 1
        named.append(replace(row, name=name if seen[name] == 1 else f"{name} #{seen[name]}"))
    return named


def _name(row: Case) -> str:
    return row.name or str(row.problem).split()[1]


def _cases(rows: Sequence[Case], options: argparse.Namespace) -> list[Point]:
    wanted = _chosen("-cases", options.cases, list(dict.fromkeys(map(_name, rows))))
    rows = [row for row in rows if _name(row) in wanted]
    if options.widths:
        rows = sweeps.with_widths(rows, [*map(_width, options.widths.split(","))])
    lists = {axis: text.split(",") for axis in "mnk" if (text := getattr(options, axis))}
    values = {x: [read_number(f"a value of -{x}", word, 1) for word in lists[x]] for x in lists}
    return sweeps.points(rows, values)


def _width(text: str) -> list[int]:
    if len(words := text.lower().split("x")) != 2:
        raise UsageError(f"-widths has {brief(text)}; give each as two sizes, such as 6144x4096")
    return [read_number("a size in -widths", word, 1) for word in words]


def _chosen(flag: str, text: str | None, choices: Sequence[str]) -> Sequence[str]:
    names = choices if text is None else [name.strip() for name in text.split(",")]
    for name in names:
        if name not in choices:
            raise not_one_of(f"a name in {flag}", name, choices)
    return names
