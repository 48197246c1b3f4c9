"""The cache of compiled kernels. It is disposable: nothing fails for want of it."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import platformdirs

from epigemm.runtime.artifact import Artifact
from epigemm.spec.errors import ArtifactError

log = logging.getLogger("epigemm")


def cache_folder() -> Path:
    chosen = os.environ.get("EPIGEMM_CACHE_DIR")
    return Path(os.path.expanduser(chosen) if chosen else platformdirs.user_cache_dir("epigemm"))  # noqa: PTH111


def _entry(key: str) -> Path:
    return cache_folder() / f"{key}.vmfb"


def cached(key: str) -> Artifact | None:
    try:
        return Artifact.read(_entry(key))
    except ArtifactError as error:
        if not isinstance(error.__cause__, FileNotFoundError | NotADirectoryError):
            log.warning("ignoring a cache entry: %s", error)
        return None


def cached_or_built(key: str, build: Callable[[], Artifact]) -> Artifact:
    """Of several processes that want one key, one builds it while the others wait."""
    from filelock import FileLock  # slow to import, and a hit never needs it

    path = _entry(key)
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        except (OSError, NotImplementedError) as error:
            log.info("cannot lock %s: %s", path, error)
        if artifact := cached(key):
            return artifact
        artifact = build()
        try:
            artifact.save(path)
        except OSError as error:
            log.warning("cannot keep the kernel (%s); set EPIGEMM_CACHE_DIR", error)
        return artifact
