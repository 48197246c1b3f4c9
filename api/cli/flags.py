"""Flags as CK spells them (-m=3840), and as everyone else does (-m 3840, --m=3840)."""

import argparse
import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from epigemm._cases import read_number
from epigemm.cli.cases import FIELDS
from epigemm.runtime.store.files import user_path
from epigemm.spec.errors import UsageError, brief

# The names that CK's plain GEMM example has for some fields.
_ALIASES = {"dtype": "prec", "kbatch": "split_k", "e_layout": "c_layout", "stride_e": "stride_c"}


class Flags(argparse.ArgumentParser):
    """Every flag takes one value, and the last one given wins."""

    def __init__(self, program: str, description: str) -> None:
        super().__init__(prog=program, description=description, add_help=False, allow_abbrev=False,
                         usage="%(prog)s [-flag=value ...]")  # fmt: skip
        self._spellings: dict[str, str] = {}

    def flag(self, name: str, meaning: str, *aliases: str, **options: Any) -> None:
        self._spellings |= dict.fromkeys([name, *aliases], name)
        spellings = [f"-{word}" for word in (name, *aliases)]
        self.add_argument(*spellings, help=meaning, metavar="X", dest=name, **options)

    def number(
        self, name: str, meaning: str, low: int, high: int, default: int | None = None
    ) -> None:
        class Read(argparse.Action):
            def __call__(self, parser: Any, namespace: Any, text: Any, option: Any = None) -> None:
                setattr(namespace, name, read_number(name, text, low, high))

        self.flag(name, meaning, action=Read, default=default)

    def device_flag(self) -> None:
        meaning = "hip, cuda or cpu, with an optional :index (EPIGEMM_DEVICE, else the best)"
        self.flag("device", meaning)

    def problem_flags(self, names: Sequence[str] = tuple(FIELDS)) -> None:
        for name in names:
            self.flag(name, FIELDS[name], *_ALIASES.get(name, "").split())

    def read(self, arguments: Sequence[str]) -> argparse.Namespace:
        joined, words = [], iter(arguments)
        for word in words:
            spelling, has_value, value = word.lstrip("-").partition("=")
            if word.startswith("-") and spelling in ("?", "h", "help"):
                self.print_help()
                self.exit()
            name = self._spellings.get(spelling.replace("-", "_"))
            if not name or not word.startswith("-"):
                close = difflib.get_close_matches(spelling, self._spellings, 1)
                hint = f"did you mean -{close[0]}=...?" if close else "-? lists the flags"
                self.error(f"{brief(word)} is not a flag; {hint}")
            given = value if has_value else next(words, None)
            if given is None:
                self.error(f"{word} needs a value, as in {word}=...")
            # An empty list of Ds means something. argparse would swallow the two dashes.
            if given == "--" or not (given.strip() or name == "ds"):
                self.error(f"-{name} has no value")
            joined.append(f"-{name}={given}")
        return self.parse_args(joined)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def writable_file(name: str, text: str) -> Path:
    """Checks an output's path, before the long work whose result it will hold."""
    path = user_path(text)
    if path.is_dir() or not path.parent.is_dir():
        reason = "is a folder" if path.is_dir() else "is in a folder that does not exist"
        raise UsageError(f"-{name}={text} {reason}; give the path of a file")
    return path
