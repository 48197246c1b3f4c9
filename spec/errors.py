"""Every exception that epigemm raises on purpose."""

from collections.abc import Iterable


class Error(Exception):
    """The base of all epigemm errors."""


class UsageError(Error, ValueError):
    """An argument has a value that cannot work."""


class UsageTypeError(Error, TypeError):
    """An argument has a type that cannot work."""


class CompileError(Error):
    """The compiler failed, hung, or built something other than what was asked for."""


class ArtifactError(Error):
    """A file is not a sound epigemm artifact."""


class UnavailableError(Error):
    """A device, or a kernel for it, cannot be had on this machine."""


class OutOfMemoryError(UnavailableError, MemoryError):
    """An array does not fit in the host's or the device's memory."""


def brief(value: object) -> str:
    """`repr(value)`, cut to a length that suits a one-line message."""
    text = " ".join(repr(value).split())
    return text if len(text) <= 80 else f"{text[:77]}..."


def flaw_in_json(error: Exception) -> str:
    """Why reading a document raised `error`. Python quotes an unknown key raw, so it is escaped."""
    text = f"{error} is missing" if isinstance(error, KeyError) else str(error)
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def not_one_of(argument: str, value: object, choices: Iterable[str]) -> UsageError:
    return UsageError(f"{argument} is {brief(value)}; use one of {', '.join(choices)}")
