"""Libraries: folders of artifacts that a user built. They are searched, and never written."""

import logging
import os
from functools import cache, lru_cache
from pathlib import Path

from epigemm.runtime.store.artifact import Description
from epigemm.runtime.store.files import user_path
from epigemm.runtime.store.requests import Request
from epigemm.spec.config import satisfies
from epigemm.spec.errors import ArtifactError
from epigemm.spec.limits import MAX_DIMENSION
from epigemm.spec.sizes import Size, spelled, values_of

Item = tuple[Path, Description]

_warn_once = lru_cache(maxsize=2**14)(logging.getLogger("epigemm").warning)


def library_folders() -> list[Path]:
    listed = os.environ.get("EPIGEMM_LIBRARY_PATH", "").split(os.pathsep)
    return [user_path(folder) for folder in listed if folder]


def contents() -> list[Item]:
    """Every artifact of every library, in the order of the search path."""
    found = []
    for folder in library_folders():
        for path, stamp in _listing(folder):
            try:
                found.append((path, _describe(path, stamp)))
            except (ArtifactError, OSError) as error:
                _warn_once(f"ignoring a library file: {error}")
    return found


def matches(request: Request) -> list[Item]:
    """Every library artifact that serves `request`, in the order of the search path."""
    covers = cache(lambda problem: problem.covers(request.problem))  # a menu repeats its problems
    return [
        (path, built)
        for path, built in contents()
        if built.target.runs_on(request.target)
        and satisfies(built.config, request.config)
        and covers(built.problem)
    ]


def file_name(request: Request) -> str:
    """A readable file name that is unique to the request. Searches never depend on it."""
    problem = request.problem
    sizes: dict[str, Size] = {"B": problem.batch} if problem.batch is not None else {}
    sizes |= {"M": problem.m, "N": problem.n, "K": problem.k}
    shape = "x".join(_spelled(letter, size) for letter, size in sizes.items())
    target = request.target.name.partition("+")[0].replace(":", "-")
    return f"{target}_{request.problem.a.dtype}_{shape}_{request.digest()[:12]}.vmfb"


def _spelled(letter: str, size: Size) -> str:
    """A size in a file's name. One that has no upper bound of its own is just its letter."""
    values = values_of(size)
    is_unbounded = values[-1] + values.step > MAX_DIMENSION
    return letter if is_unbounded else spelled(size).replace("..", "to").replace("/", "by")


def _listing(folder: Path) -> list[tuple[Path, tuple[int, int]]]:
    try:
        paths = sorted(path for path in folder.iterdir() if path.suffix.lower() == ".vmfb")
        files = [(path, path.stat()) for path in paths if path.is_file()]
    except OSError as error:
        _warn_once(f"EPIGEMM_LIBRARY_PATH lists {folder}, which cannot be read: {error.strerror}")
        return []
    return [(path, (status.st_mtime_ns, status.st_size)) for path, status in files]


@lru_cache(maxsize=2**14)
def _describe(path: Path, stamp: tuple[int, int]) -> Description:
    """Reads a description once for each `stamp`, which changes when the file does."""
    return Description.read(path)
