"""Libraries: folders of artifacts that a user built. They are searched, and never written."""

import logging
import os
from functools import lru_cache
from pathlib import Path

from epigemm.runtime.store.artifact import Description
from epigemm.runtime.store.files import user_path
from epigemm.runtime.store.requests import Request
from epigemm.spec.config import satisfies
from epigemm.spec.errors import ArtifactError

_warn_once = lru_cache(maxsize=2**14)(logging.getLogger("epigemm").warning)


def library_folders() -> list[Path]:
    listed = os.environ.get("EPIGEMM_LIBRARY_PATH", "").split(os.pathsep)
    return [user_path(folder) for folder in listed if folder]


def serves(description: Description, request: Request) -> bool:
    return (
        description.target.runs_on(request.target)
        and satisfies(description.config, request.config)
        and description.problem.covers(request.problem)
    )


def matches(request: Request) -> list[tuple[Path, Description]]:
    """Every library artifact that serves `request`, in the order of the search path."""
    found = []
    for folder in library_folders():
        for path, stamp in _listing(folder):
            try:
                description = _describe(path, stamp)
            except (ArtifactError, OSError) as error:
                _warn_once(f"ignoring a library file: {error}")
                continue
            if serves(description, request):
                found.append((path, description))
    return found


def file_name(request: Request) -> str:
    """A readable file name that is unique to the request. Searches never depend on it."""
    shape = str(request.problem).split()[1].replace("*", "M").replace("..", "to")
    target = request.target.name.partition("+")[0].replace(":", "-")
    return f"{target}_{request.problem.a.dtype}_{shape}_{request.digest()[:12]}.vmfb"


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
