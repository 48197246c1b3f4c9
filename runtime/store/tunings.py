"""What the tuner measured. This is the user's data: never pruned, never overwritten unread.

    {"version": 1, "devices": {DEVICE: [{"problem": ..., "trials": [
        {"config": ..., "microseconds": 12.5}, {"config": ..., "failure": "..."}]}]}}

A problem's tuned config is that of its fastest trial, and it serves every call within the problem.

Each problem carries a version of its own. An older release refuses a file with a problem or a field
of a config that it does not know, and leaves it as it is, so those need no new version here.
"""

import json
import logging
import math
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import platformdirs

from epigemm.runtime.store.files import update_atomically, user_path
from epigemm.runtime.store.locks import best_effort_lock
from epigemm.spec.config import Config, given_fields, satisfies
from epigemm.spec.errors import UsageError, brief, flaw_in_json
from epigemm.spec.problem import Problem

_warn_once = lru_cache(maxsize=1)(logging.getLogger("epigemm").warning)

FORMAT_VERSION = 1

# These words begin the failure of a wrong result. Stored files contain them, so they are fixed.
IS_WRONG, LEFT_UNWRITTEN = "is wrong", "left part of the output unwritten"


@dataclass(frozen=True)
class Trial:
    config: Config
    microseconds: float | None = None
    failure: str | None = None

    @property
    def is_wrong(self) -> bool:
        """Whether the result was wrong. Other failures may be the machine's, and are retried."""
        return (self.failure or "").removeprefix("it ").startswith((IS_WRONG, LEFT_UNWRITTEN))


Tunings = dict[str, dict[Problem, dict[Config, Trial]]]  # by device first


def tunings_file() -> Path:
    """The path of the tunings. EPIGEMM_TUNINGS may name the file, or a folder for it."""
    chosen = user_path(os.environ.get("EPIGEMM_TUNINGS") or platformdirs.user_data_dir("epigemm"))
    # Path.is_file and Path.exists raise behind a folder that may not be entered.
    is_file = chosen.suffix == ".json" or os.path.isfile(chosen)  # noqa: PTH113
    return chosen if is_file else chosen / "tunings.json"


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    """The trials that worked, with the fastest first."""
    return sorted((x for x in trials if x.microseconds), key=lambda x: x.microseconds or 0)


def tuning_for(
    device: str, problem: Problem, given: Config, accepts: Callable[..., bool] = lambda *_: True
) -> tuple[Problem, Config] | None:
    """The narrowest tuned problem that covers this one, and its fastest suitable config.

    The config has every given field, and `accepts(tuned problem, config)` holds for it. A file
    that cannot be read causes a warning and is ignored.
    """
    try:
        status = (path := tunings_file()).stat()
        known = _read_once(path, status.st_mtime_ns, status.st_size, status.st_ino).get(device, {})
    except OSError:
        return None
    except UsageError as error:
        _warn_once(f"ignoring the tunings: {error}")
        return None
    covering = [x for x in known if x.covers(problem)]
    for tuned in sorted(covering, key=lambda x: (x != problem, x.breadth)):
        for trial in ranked(known[tuned].values()):
            if satisfies(trial.config, given) and accepts(tuned, trial.config):
                return tuned, trial.config
    return None


@lru_cache(maxsize=1)
def _read_once(path: Path, *stamp: int) -> Tunings:
    """Reads the file once for each `stamp`, which changes when the file does."""
    return read(path)


def stored() -> Tunings:
    path = tunings_file()
    return read(path) if os.path.exists(path) else {}  # noqa: PTH110


def read(path: Path) -> Tunings:
    try:
        document = json.loads(path.read_bytes())
        if (version := document["version"]) != FORMAT_VERSION:
            raise ValueError(f"its format version is {brief(version)}, so it needs a newer epigemm")
        tunings: Tunings = {}
        for device, entries in document["devices"].items():
            for entry in entries:
                problem = Problem.from_json(json.dumps(entry["problem"]))
                _add(tunings, device, problem, map(_trial, entry["trials"]))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} is not a sound tunings file: {flaw_in_json(error)}") from None
    return tunings


def _trial(entry: Any) -> Trial:
    if "failure" in entry:
        return Trial(Config(**entry["config"]), failure=str(entry["failure"]) or "it failed")
    if not 0 < (microseconds := entry["microseconds"]) <= sys.float_info.max:
        raise ValueError(f"a time is {brief(microseconds)}")
    return Trial(Config(**entry["config"]), float(microseconds))


def _add(tunings: Tunings, device: str, problem: Problem, trials: Iterable[Trial]) -> None:
    """Adds trials. For one config, a wrong result wins, then the shorter time, then the newer."""
    known = tunings.setdefault(device, {}).setdefault(problem, {})
    for trial in trials:
        both = trial, known.get(trial.config, trial)
        known[trial.config] = min(both, key=lambda x: (not x.is_wrong, x.microseconds or math.inf))


def merge(new: Tunings, forget: Sequence[tuple[str, Problem]] = ()) -> None:
    """Adds trials to the file, which several processes may be doing at once."""

    def merged() -> bytes:
        tunings = stored()
        for device, problem in forget:
            tunings.get(device, {}).pop(problem, None)
        for device, problems in new.items():
            for problem, trials in problems.items():
                _add(tunings, device, problem, trials.values())
        return _to_json(tunings).encode()

    path = tunings_file()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with best_effort_lock(path.with_name(f".{path.name}.lock")):
            update_atomically(path, merged)
    except OSError as error:
        raise UsageError(f"cannot store the tunings ({error}); set EPIGEMM_TUNINGS") from None


def _to_json(tunings: Tunings) -> str:
    """The file's text, with one trial on each line so that people can read and diff it."""

    def line(trial: Trial) -> str:
        field = "failure" if trial.failure else "microseconds"
        return "    " + json.dumps(
            {field: getattr(trial, field), "config": given_fields(trial.config)}
        )

    def entry(problem: Problem, trials: Iterable[Trial]) -> str:
        lines = ",\n".join(map(line, sorted(trials, key=lambda x: x.microseconds or math.inf)))
        return f'  {{"problem": {problem.to_json()},\n   "trials": [\n{lines}]}}'

    devices = ",\n".join(
        f" {json.dumps(device)}: [\n"
        + ",\n".join(entry(x, y.values()) for x, y in problems.items())
        + "]"
        for device, problems in sorted(tunings.items())
    )
    return f'{{"version": {FORMAT_VERSION}, "devices": {{\n{devices}}}}}\n'
