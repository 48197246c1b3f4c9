"""`epigemm compile`."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import asdict

from epigemm import _supply
from epigemm._artifacts import menu_requests, request_for, write_library
from epigemm._progress import progress
from epigemm._records import general_kernels, with_fp8_of
from epigemm._shapes.fields import located
from epigemm._validation import checker_request
from epigemm.cli.cases import case_of, given_problem_fields
from epigemm.cli.flags import Flags, writable_file
from epigemm.cli.shapes_file import read_problems, shapes_flags, shapes_of, usable_on
from epigemm.cli.shell import chosen_device
from epigemm.runtime.store.files import user_path, write_atomically
from epigemm.runtime.store.requests import Recorded, Request
from epigemm.spec.errors import UsageError
from epigemm.spec.targets import target_named
from epigemm.spec.targets.hardware import Target


def main(arguments: Sequence[str]) -> int:
    flags = Flags("epigemm compile", "Builds a kernel, or a library of them. It needs no device.")
    flags.flag("target", "gfx942, sm_90, cpu, ...; repeatable (the best device's)", action="append")
    flags.flag("o", "FILE.vmfb, or a library's folder", "output")
    meaning = "vmfb, or mlir or asm, which go to stdout without -o"
    flags.flag("emit", meaning, choices=["vmfb", "mlir", "asm"], default="vmfb")
    shapes_flags(flags)
    flags.flag("problems", "a record, a log of misses, problems as JSON, or a library to rebuild")
    flags.number("menu", "1 builds every kernel that eg.gemm would choose from (0)", 0, 1, 0)
    flags.number("v", "0 omits from a GPU library the kernel that run validates with (1)", 0, 2, 1)
    flags.problem_flags()
    options = flags.read(arguments)
    if options.emit == "vmfb" and not options.o:
        raise UsageError("say where to put it: -o kernel.vmfb, or -o FOLDER for a library")
    requests, general = _requests(options)
    is_library = options.emit == "vmfb" and not options.o.lower().endswith(".vmfb")
    if options.menu and not is_library:
        raise UsageError("a menu is several kernels; with -menu=1 give -o FOLDER, and no -emit")
    if is_library:
        has_checkers = options.v == 1 and not (options.shapes or options.problems)
        checkers = [
            checker_request(x) for x in requests if has_checkers and x.target.driver != "cpu"
        ]
        if options.menu:
            requests = _menus(requests)
        requests = list(dict.fromkeys([*requests, *general, *checkers]))
        with progress("Compiling", len(requests)) as advance:
            paths = write_library(requests, user_path(options.o), progress=advance)
        print(f"{len(paths)} kernel(s) in {options.o}; list that folder in EPIGEMM_LIBRARY_PATH")
    elif len(requests) > 1:
        raise UsageError(f"that is {len(requests)} kernels; give -o FOLDER, and no -emit")
    else:
        _write_one(requests[0], options.emit, options.o)
    return 0


def _requests(options: argparse.Namespace) -> tuple[list[Request], list[Request]]:
    """The problems that were asked for, and the general kernels that a record needs too."""
    sources = [f"-{name}" for name in ("shapes", "problems") if getattr(options, name)]
    given = [x for x in given_problem_fields(options) if not options.shapes or x in ("m", "n", "k")]
    if len(sources := sources + [f"-{name}" for name in given[:1]]) > 1:
        raise UsageError(f"{' and '.join(sources)} each describe the problems; give one")
    targets: list[Target] = [target_named(name) for name in options.target or []]
    shapes = shapes_of(options)
    if shapes and "record" not in shapes.formats:
        targets = list(dict.fromkeys(targets)) or [chosen_device(None).target]
        usable = zip(targets, usable_on(targets, shapes, options.top), strict=True)
        requests = [request_for(x.problem, y, x.config) for y, cases in usable for x in cases]
        return list(dict.fromkeys(requests)), []
    if shapes and (unused := ["top"] * bool(options.top) + [*shapes.flags]):
        raise UsageError(f"a record is built whole, as it was run; leave -{unused[0]} out")
    if path := options.problems or options.shapes:
        wanted = read_problems(user_path(path))
    else:
        case = case_of(options)
        wanted = [(case.problem, case.config, None)]
    default = [] if targets or all(x for *_, x in wanted) else [chosen_device(None).target]
    requests, recorded = [], []
    for line in wanted:
        problem, config, logged = line
        with located(str(problem)):
            for target in targets or ([logged] if logged else default):
                if isinstance(line, Recorded):
                    recorded += [
                        request_for(x, target, config) for x in with_fp8_of(target, problem)
                    ]
                else:
                    requests.append(request_for(problem, target, config))
    return list(dict.fromkeys(requests + recorded)), general_kernels(recorded)


def _menus(requests: Sequence[Request]) -> list[Request]:
    kernels = []
    with progress("Listing the menus", len(requests)) as advance:  # seconds each, if all is open
        for request in requests:
            kernels += menu_requests(request)
            advance(1)
    return kernels


def _write_one(request: Request, emit: str, output: str | None) -> None:
    path = writable_file("o", output) if output else None
    artifact = _supply.compiled(request)
    text = artifact.mlir if emit == "mlir" else artifact.assembly
    if not path:
        sys.stdout.write(text)
        return
    write_atomically(path, bytes(artifact) if emit == "vmfb" else text.encode())
    used = (f"{name}={x}" for name, x in asdict(artifact.resources).items() if x is not None)
    print(f"{path}: {artifact.problem} for {artifact.target}")
    print(f"  {artifact.config}\n  {' '.join(used)}")
