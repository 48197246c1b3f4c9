"""The flags that take a command's problems from a file."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

from epigemm import _shapes
from epigemm._artifacts import request_for
from epigemm._cases import Case
from epigemm._progress import note
from epigemm._shapes import FORMATS, Shapes, table
from epigemm._shapes.entries import Fields
from epigemm._shapes.fields import located
from epigemm.cli.cases import given_problem_fields
from epigemm.cli.flags import Flags
from epigemm.compiler.choice import candidates
from epigemm.runtime.store.artifact import Description
from epigemm.runtime.store.files import read_at_most, user_path
from epigemm.runtime.store.requests import parse_request
from epigemm.spec.config import Config
from epigemm.spec.errors import UsageError
from epigemm.spec.problem import Problem
from epigemm.spec.targets.hardware import Target


def shapes_flags(flags: Flags) -> None:
    flags.flag("shapes", "a CSV file of problems, or a log; other flags give what it leaves out")
    flags.flag("format", f"the file's format: {', '.join(FORMATS)} (told from its content)")
    flags.number("top", "only this many of its problems, those with the most work (all)", 1, 10**9)


def shapes_of(options: argparse.Namespace) -> Shapes | None:
    """The file that -shapes names."""
    if not options.shapes:
        for name in ("format", "top"):
            if getattr(options, name):
                raise UsageError(f"-{name} describes a file; give it with -shapes=FILE")
        return None
    return _shapes.read(user_path(options.shapes), options.format, defaults_of(options))


def defaults_of(options: argparse.Namespace) -> Fields:
    """The problem flags but for the sizes, which every row has."""
    return {x: y for x, y in given_problem_fields(options).items() if x not in ("m", "n", "k")}


def usable_on(
    targets: Sequence[Target], shapes: Shapes, top: int | None,
    check: Callable[[Case], None] = lambda _: None,
) -> list[list[Case]]:  # fmt: skip
    """For each target, the file's cases that it can run. What was left out is told on stderr."""

    def usable(target: Target) -> list[Case]:
        def check_all(case: Case) -> None:
            check(case)
            request = request_for(case.problem, target, case.config)
            if case.config != Config():
                candidates(request.problem, target, case.config)

        cases = shapes.usable(check_all)
        if top or shapes.is_log:  # so that a run which is cut short has done what matters most
            cases.sort(key=lambda x: shapes.calls[x] * x.problem.typical.work, reverse=True)
        return cases[:top]

    found = [*map(usable, targets)]
    for message in (*shapes.remarks(), *shapes.warnings()):
        note(message)
    return found


def read_shapes(path: Path, defaults: Fields | None = None) -> list[Case]:
    return list(_shapes.read(path, None, defaults).calls)


def read_problems(path: Path) -> list[tuple[Problem, Config, Target | None]]:
    """Reads a log of misses, lines of `Problem.to_json`, or artifacts that are to be rebuilt."""
    if path.is_dir() or path.suffix == ".vmfb":
        built = [*map(Description.read, sorted(path.glob("*.vmfb")) if path.is_dir() else [path])]
        if not built:
            raise UsageError(f"{path} has no .vmfb files")
        return [(x.problem, x.config, x.target) for x in built]
    with located(str(path)):
        if (content := read_at_most(path, table.MAX_BYTES)) is None:
            raise UsageError(f"it is larger than the limit of {table.MAX_BYTES // 2**20} MiB")
        lines = [line.strip().lstrip("\ufeff") for line in table.text_of(content).split("\n")]
        problems = []
        for number, line in enumerate(lines, 1):
            if line:
                with located(f"line {number}"):
                    problems.append(parse_request(line))
        if not problems:
            raise UsageError("it has no problems")
        return problems
