"""The cache of compiled kernels. It is disposable: no call fails because it is missing or full.

The folder may hold other files too, so only files with epigemm's own names are ever removed.
"""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from epigemm.runtime.store.artifact import Artifact
from epigemm.runtime.store.files import user_path
from epigemm.runtime.store.locks import best_effort_lock
from epigemm.spec.errors import ArtifactError, UsageError, brief

log = logging.getLogger("epigemm")

DEFAULT_SIZE_LIMIT = 2**30

_ENTRY_NAME = re.compile(r"epigemm-[0-9a-f]{32}\.vmfb")
_LEFTOVER_NAME = re.compile(r"epigemm-[0-9a-f]{32}\.lock|\.epigemm-[0-9a-f]{16}\.partial")
_LEFTOVER_SECONDS = 3600  # after this long, its writer has died


class Entry(NamedTuple):
    path: Path
    size: int
    last_used: float


def cache_folder() -> Path:
    return user_path(os.environ.get("EPIGEMM_CACHE_DIR") or platformdirs.user_cache_dir("epigemm"))


def size_limit() -> int:
    chosen = os.environ.get("EPIGEMM_CACHE_SIZE")
    return read_size("EPIGEMM_CACHE_SIZE", chosen) if chosen else DEFAULT_SIZE_LIMIT


def read_size(name: str, text: str) -> int:
    """Reads a number of bytes from text such as 500M or 1.5 GiB. The units are powers of 1024."""
    parsed = re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?) ?(?:([kmgt])i?)?b?", text.strip().lower())
    if not parsed:
        raise UsageError(f"{name} is {brief(text)}; give a size such as 500M or 2G")
    return int(float(parsed[1]) * 1024 ** " kmgt".index(parsed[2] or " "))


def cached(key: str) -> Artifact | None:
    path = _path_of(key)
    try:
        artifact = Artifact.read(path)
    except ArtifactError as error:
        if not isinstance(error.__cause__, FileNotFoundError | NotADirectoryError):
            log.warning("ignoring a cache entry: %s", error)
        if not error.__cause__:  # it could be read, and is damaged
            _remove(path)
        return None
    with suppress(OSError):
        os.utime(path)
    return artifact


def cached_or_built(key: str, build: Callable[[], Artifact]) -> Artifact:
    """Builds and stores the kernel if it is missing. Other processes that want it wait."""
    path, limit = _path_of(key), size_limit()
    with best_effort_lock(path.with_suffix(".lock")):  # at the worst, both build the same kernel
        if artifact := cached(key):
            return artifact
        artifact = build()
        try:
            artifact.save(path)
        except OSError as error:
            log.warning("cannot keep the kernel (%s); set EPIGEMM_CACHE_DIR", error)
    prune(limit)
    return artifact


def entries() -> list[Entry]:
    """The cached kernels, with the most recently used first."""
    return sorted(_files(_ENTRY_NAME), key=lambda entry: -entry.last_used)


def prune(limit: int) -> list[Entry]:
    """Removes the least recently used entries until the rest fit in `limit` bytes. Returns them."""
    for leftover in _files(_LEFTOVER_NAME):
        if time.time() - leftover.last_used > _LEFTOVER_SECONDS:
            _remove(leftover.path)
    removed, total = [], 0
    for entry in entries():
        total += entry.size
        if (total > limit or not limit) and _remove(entry.path):
            removed.append(entry)
    return removed


def _path_of(key: str) -> Path:
    return cache_folder() / f"epigemm-{key}.vmfb"


def _files(name: re.Pattern[str]) -> Iterator[Entry]:
    with suppress(OSError), os.scandir(cache_folder()) as listing:
        for file in listing:
            with suppress(OSError):  # another process may have just removed it
                if name.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                    status = file.stat()
                    yield Entry(Path(file), status.st_size, status.st_mtime)


def _remove(path: Path) -> bool:
    try:
        path.unlink()
    except OSError:
        return False
    return True
