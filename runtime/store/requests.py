"""A request for a kernel, and the log of those that a machine without the compiler missed."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from epigemm.runtime.store.cache import cache_folder
from epigemm.runtime.store.files import user_path
from epigemm.spec.config import Config, given_fields
from epigemm.spec.errors import Error, UsageError, brief, flaw_in_json
from epigemm.spec.problem import Problem
from epigemm.spec.routines import read_problem
from epigemm.spec.targets import target_named
from epigemm.spec.targets.hardware import Target

FORMAT_VERSION = 1  # the problem in a request has a version of its own


@dataclass(frozen=True)
class Request:
    problem: Problem
    config: Config  # only the fields that the caller gave
    target: Target
    # For a kernel of the menu, `config` is complete, and this has what the caller gave. If the
    # kernel fails to compile, another may stand in that has only these fields.
    binding: Config | None = None

    def served_by(self, problem: Problem, config: Config) -> "Request":
        """The request for a kernel of the menu that is to serve this one."""
        return Request(problem, config, self.target, None if config == self.config else self.config)

    def to_json(self, **more: object) -> str:
        document = {
            "version": FORMAT_VERSION,
            "target": self.target.name,
            "config": given_fields(self.config),
            "problem": json.loads(self.problem.to_json()),
        }
        return json.dumps(document | more)

    def digest(self, salt: str = "") -> str:
        salt += "" if self.binding is None else json.dumps(given_fields(self.binding))
        return hashlib.sha256((salt + self.to_json()).encode()).hexdigest()[:32]


class Recorded(NamedTuple):
    """A line that EPIGEMM_RECORD wrote. It stands for the same call at any length, anywhere."""

    problem: Problem
    config: Config
    target: Target | None


def parse_request(line: str) -> tuple[Problem, Config, Target | None]:
    """Parses a line from a log of misses or a record, or the bare JSON of a problem."""
    try:
        document = json.loads(line)
        if "problem" not in document:
            return read_problem(line), Config(), None
        if (version := document.get("version")) != FORMAT_VERSION:
            raise UsageError(f"its format version is {brief(version)}, not {FORMAT_VERSION}")
        target = target_named(document["target"]) if document.get("target") else None
        problem = read_problem(json.dumps(document["problem"]))
        parts = problem, Config(**document.get("config", {})), target
        return Recorded(*parts) if document.get("recorded") else parts
    except Error:
        raise
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"not the JSON of a problem: {flaw_in_json(error)}") from None


def log_misses(requests: Sequence[Request]) -> Path | None:
    """Appends new requests to the log. Returns its path, or None if no place is writable."""
    chosen = os.environ.get("EPIGEMM_MISSES")
    usual = user_path(chosen) if chosen else cache_folder() / "misses.jsonl"
    for path in _with_fallback(usual):
        with suppress(OSError):
            append_new(path, [request.to_json() for request in requests])
            return path
    return None


def append_new(path: Path, lines: Iterable[str]) -> None:
    """Appends the lines that the file lacks. The ranks of one job may all do so at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+", encoding="utf-8", errors="replace") as file:
        file.seek(0)
        with suppress(OSError):  # without the lock a line may come twice, which does no harm
            os.lockf(file.fileno(), os.F_LOCK, 0)
        text = file.read() if path.is_file() else ""
        new = "".join(f"{line}\n" for line in dict.fromkeys(lines) if line not in text)
        file.write("\n" * bool(text and not text.endswith("\n")) + new)


def _with_fallback(path: Path) -> Iterator[Path]:
    yield path
    with suppress(OSError):
        yield _temporary_log()


@cache
def _temporary_log() -> Path:
    """A log in a new temporary folder, whose name another user cannot guess and claim first."""
    return Path(tempfile.mkdtemp(prefix="epigemm-")) / "misses.jsonl"
