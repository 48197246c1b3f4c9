"""`epigemm tune`."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

from epigemm._artifacts import request_for, write_library
from epigemm._cases import Case
from epigemm._progress import progress
from epigemm._tuning import MOST_CANDIDATES, Search
from epigemm.cli.cases import case_of, given_problem_fields
from epigemm.cli.flags import Flags
from epigemm.cli.shapes_file import shapes_flags, shapes_of, usable_on
from epigemm.cli.shell import chosen_device
from epigemm.compiler.choice import candidates
from epigemm.runtime.devices import Device
from epigemm.runtime.store import tunings
from epigemm.runtime.store.files import user_path
from epigemm.spec.errors import UsageError
from epigemm.spec.targets import target_named


def main(arguments: Sequence[str]) -> int:
    flags = Flags("epigemm tune", "Verifies and times the best candidates, and stores the results.")
    flags.device_flag()
    flags.number("seconds", "the time to spend on each problem (60)", 1, 10**7, 60)
    flags.number("candidates", f"the most to try ({MOST_CANDIDATES})", 1, 10**4, MOST_CANDIDATES)
    flags.number("again", "1 forgets what was measured for these problems before (0)", 0, 1, 0)
    flags.flag("target", "with -o: only build the candidates, for this target")
    flags.flag("o", "a library folder for them, to tune where there is no compiler", "output")
    flags.flag("merge", "only add another machine's tunings file; may be repeated", action="append")
    shapes_flags(flags)
    flags.problem_flags()
    options = flags.read(arguments)
    given = given_problem_fields(options)
    described = [name for name in given if not options.shapes or name in ("m", "n", "k")][:1]
    described += [name for name in ("shapes", "merge") if getattr(options, name)]
    if len(described) > 1:
        raise UsageError(f"-{described[0]} and -{described[1]} do not go together; give one")
    if bool(options.target) != bool(options.o):
        raise UsageError("-target and -o go together; without them, tuning runs on -device")
    if options.merge:
        for others in [tunings.read(user_path(name)) for name in options.merge]:
            tunings.merge(others)
    else:
        shapes = shapes_of(options)
        cases = [] if shapes else [case_of(options)]
        device = None if options.o else chosen_device(options.device)
        if shapes:
            target = device.target if device else target_named(options.target)
            [cases] = usable_on([target], shapes, options.top)
        if not device:
            return _build_candidates(cases, options)
        for case in cases:
            _tune(case, device, options)
    print(f"The tunings are in {tunings.tunings_file()}")
    return 0


def _build_candidates(cases: Sequence[Case], options: argparse.Namespace) -> int:
    requests = []
    for case in cases:
        request = request_for(case.problem, options.target, case.config)
        configs = candidates(request.problem, request.target, request.config)[: options.candidates]
        requests += [replace(request, config=config) for config in configs]
    with progress("Compiling", len(requests)) as advance:
        paths = write_library(requests, user_path(options.o), progress=advance)
    print(f"{len(paths)} candidate(s) in {options.o}; tune with that in EPIGEMM_LIBRARY_PATH")
    return 0


def _tune(case: Case, device: Device, options: argparse.Namespace) -> None:
    request = request_for(case.problem, device.target, case.config)
    if options.again:
        tunings.merge({}, forget=[(device.identity, request.problem)])
    search = Search(request, device, options.candidates)
    with progress("Tuning", len(search.pending)) as advance:
        best = search.run(options.seconds, None, lambda _: advance(1))
    failed = sum(bool(trial.failure) for trial in search.trials.values())
    left = len(search.pending)
    print(f"{request.problem}: {len(search.trials)} tried, {failed} failed, {left} left to try")
    print(f"  {best.microseconds:g} us with {best.config}", flush=True)
