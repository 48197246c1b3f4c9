"""A dictionary of bounded size, for what a process remembers between calls."""

from collections.abc import Hashable
from typing import TypeVar

T = TypeVar("T")

_THINNING = 8


class Memo(dict[Hashable, T]):
    """Look a value up with `get`, which costs what a dictionary's does, and add one with `keep`.

    A full memo drops every eighth entry. If it dropped the oldest, a program that cycles through
    slightly more keys than fit would miss every time.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def keep(self, key: Hashable, value: T) -> T:
        if len(self) >= self.limit:
            for old in list(self)[::_THINNING]:
                self.pop(old, None)  # another thread may have dropped it
        self[key] = value
        return value
