"""Paths as users write them, and writing a file so that no reader ever sees part of it."""

import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path


def user_path(text: str) -> Path:
    """With `~` expanded. `Path.expanduser` would raise for an account that has no home."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def write_atomically(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():
        path.write_bytes(content)  # a pipe or a device, such as /dev/stdout
        return
    path = Path(os.path.realpath(path))  # write through a link, not over it
    partial = path.with_name(f".epigemm-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            with suppress(OSError):
                shutil.copymode(path, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        with suppress(OSError):
            partial.unlink()
