"""`epigemm bench`."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from epigemm import _supply
from epigemm._artifacts import request_for
from epigemm._bench import SUITE, report
from epigemm._cases import Case
from epigemm._progress import progress
from epigemm.cli.flags import Flags, writable_file
from epigemm.cli.shapes_file import read_shapes
from epigemm.cli.shell import chosen_device
from epigemm.runtime.store.files import user_path, write_atomically
from epigemm.spec.errors import UnavailableError, UsageError, not_one_of


def main(arguments: Sequence[str]) -> int:
    flags = Flags("epigemm bench", "Checks and times our kernels and the installed peers.")
    flags.device_flag()
    flags.flag("shapes", "a CSV file of problems (the built-in suite)")
    flags.flag("cases", "only the cases with these names, separated by commas")
    flags.flag("peers", "only these peers, separated by commas, or none")
    flags.flag("json", "a file for the full results")
    flags.flag("plot", "a .png, .svg or .pdf file for a plot of the scores")
    options = flags.read(arguments)
    json_path = options.json and writable_file("json", options.json)
    plot_path = options.plot and _plot_file(options.plot)
    cases = _cases(user_path(options.shapes) if options.shapes else SUITE)

    device = chosen_device(options.device)
    if device.name != "cpu" and not find_spec("torch"):
        raise UnavailableError("the GPU benchmark needs PyTorch, for its profiler and its peers")
    platform = import_module(f"epigemm._bench.{'cpu' if device.name == 'cpu' else 'gpu'}")
    peers = _chosen("-peers", options.peers, [*platform.PEERS, "none"])
    cases = platform.Bench.cases(cases) if not options.shapes else cases
    wanted = _chosen("-cases", options.cases, [case.name for case in cases])
    cases = [case for case in cases if case.name in wanted]
    _supply.obtain_all([request_for(case.problem, device.target, case.config) for case in cases])
    bench = platform.Bench(device, peers)
    with progress("Benchmarking", len(cases)) as advance:
        for case in cases:
            bench.run.cases.append(bench.measure(case))
            if json_path:  # after each case, so that an interruption loses little
                write_atomically(json_path, report.to_json(bench.run).encode())
            advance(1)
    print(report.table(bench.run))
    if plot_path:
        write_atomically(plot_path, report.plot(bench.run, plot_path.suffix[1:].lower()))
    return 0


def _plot_file(name: str) -> Path:
    path = writable_file("plot", name)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"-plot={name} must end in .png, .svg or .pdf")
    if not find_spec("matplotlib"):
        raise UnavailableError("-plot needs matplotlib; install it, or the plot extra")
    return path


def _cases(path: Path) -> list[Case]:
    cases = [replace(x, name=x.name or str(x.problem).split()[1]) for x in read_shapes(path)]
    for case in cases:
        problem = case.problem
        if bool(problem.open_ranges) or 0 in (problem.m, problem.n, problem.k, problem.batch):
            raise UsageError(f"{case.name} cannot be timed; give M, N and K as positive numbers")
        if any(problem.epilogue.reductions) or problem.groups:
            raise UsageError(f"{case.name} has groups or a reduction; time it with epigemm run")
    return cases


def _chosen(flag: str, text: str | None, choices: Sequence[str]) -> Sequence[str]:
    names = choices if text is None else [name.strip() for name in text.split(",")]
    for name in names:
        if name not in choices:
            raise not_one_of(f"a name in {flag}", name, choices)
    return names
