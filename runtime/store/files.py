"""Reads files up to a limit, and writes them so that no reader ever sees a partial one."""

import errno
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_MOST_ATTEMPTS = 100


def user_path(text: str) -> Path:
    """The path with `~` expanded. `Path.expanduser` would raise for an account with no home."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def read_at_most(path: Path, limit: int) -> bytes | None:
    """The file's content, or None if it has more than `limit` bytes.

    It reads in chunks, because `read(n)` reserves n bytes however short the file is.
    """
    with path.open("rb") as file:
        content, size = bytearray(), os.fstat(file.fileno()).st_size  # a pipe's size is 0
        while max(size, len(content)) <= limit:
            if not (chunk := file.read(2**20)):
                return bytes(content)
            content += chunk
    return None


def write_atomically(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():
        path.write_bytes(content)  # a pipe or a device, such as /dev/stdout
        return
    path = Path(os.path.realpath(path))  # write through a link, not over it
    _replace(path, path.with_name(f".epigemm-{secrets.token_hex(8)}.partial"), lambda: content)


def update_atomically(path: Path, updated: Callable[[], bytes]) -> None:
    """Writes `updated()`, which reads the file. No update is lost, even without a lock.

    Each writer makes its partial file, removes the others' and only then reads. A writer whose
    reading could be out of date therefore has nothing left to rename, and starts again.
    """
    path = Path(os.path.realpath(path))
    partial_name = re.compile(rf"\.{re.escape(path.name)}\.[0-9a-f]{{16}}\.partial")

    def content() -> bytes:
        for other in path.parent.iterdir():
            if other != partial and partial_name.fullmatch(other.name):
                other.unlink(missing_ok=True)
        return updated()

    for attempts_left in reversed(range(_MOST_ATTEMPTS)):
        partial = path.with_name(f".{path.name}.{secrets.token_hex(8)}.partial")
        try:
            _replace(path, partial, content)
            return
        except OSError as error:  # NFS calls a file stale if another host has removed it
            if error.errno not in (errno.ENOENT, errno.ESTALE) or not attempts_left:
                raise
        time.sleep(secrets.randbelow(200) / 1000)  # or two writers could keep undoing each other


def _replace(path: Path, partial: Path, content: Callable[[], bytes]) -> None:
    try:
        with partial.open("xb") as file:
            with suppress(OSError):
                shutil.copymode(path, partial)
            file.write(content())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            partial.unlink()
