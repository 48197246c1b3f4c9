"""Reads lists of problems: CSV as people and spreadsheets save it, and JSON Lines."""

import csv
import difflib
import io
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from pathlib import Path

from epigemm._cases import Case
from epigemm.cli.cases import FIELDS, located
from epigemm.runtime.store.artifact import Description
from epigemm.runtime.store.files import read_at_most
from epigemm.runtime.store.requests import parse_request
from epigemm.spec.config import Config
from epigemm.spec.errors import UsageError, brief
from epigemm.spec.problem import Problem
from epigemm.spec.targets.hardware import Target

MAX_BYTES = 2**24

_COLUMNS = ("name", *FIELDS, "notes")  # any other may be a misspelling, so it is refused
_REQUIRED = ("m", "n", "k")
_STRIDES = [name for name in FIELDS if "stride" in name or name.startswith("step_")]
_NUMERIC = {*_REQUIRED, *_STRIDES, "b_count", "batch", "groups", "kbatch", "stages", "tail_split"}
_SYNONYMS = {"prec": "dtype", "a_dtype": "dtype", "split_k": "kbatch"} | dict.fromkeys(
    ["note", "comment", "comments", "remark", "remarks", "description"], "notes"
)
_THOUSANDS = re.compile(r"([1-9]\d{0,2}([,. _'\u2019])\d{3}(?:\2\d{3})*)([.,]0{1,2})?")
_DELIMITERS = ",;\t|"
_MOST_LINES_ABOVE_HEADER = 100

Row = tuple[int, list[str]]  # its line number and cells


def read_shapes(path: Path) -> list[Case]:
    with located(str(path)):
        return parse_shapes(_read_text(path))


def read_problems(path: Path) -> list[tuple[Problem, Config, Target | None]]:
    """Reads a log of misses, lines of `Problem.to_json`, or artifacts that are to be rebuilt."""
    if path.is_dir() or path.suffix == ".vmfb":
        built = [*map(Description.read, sorted(path.glob("*.vmfb")) if path.is_dir() else [path])]
        if not built:
            raise UsageError(f"{path} has no .vmfb files")
        return [(x.problem, x.config, x.target) for x in built]
    with located(str(path)):
        lines = [line.strip().lstrip("\ufeff") for line in _read_text(path).split("\n")]
        problems = []
        for number, line in enumerate(lines, 1):
            if line:
                with located(f"line {number}"):
                    problems.append(parse_request(line))
        if not problems:
            raise UsageError("it has no problems")
        return problems


def _read_text(path: Path) -> str:
    from bs4 import UnicodeDammit  # slow to import, and most commands read no file

    if (content := read_at_most(path, MAX_BYTES)) is None:
        raise UsageError(f"it is larger than the limit of {MAX_BYTES // 2**20} MiB")
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError("it is a workbook; save it as CSV")
    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    # Without the look-behind, a long run of carriage returns takes quadratic time.
    return re.sub(r"(?<!\r)\r+\n|\r", "\n", text.replace("\0", "")).rstrip("\x1a")


def parse_shapes(text: str) -> list[Case]:
    columns, rows = _table(text)
    cases = []
    for line, cells in rows:
        if not any(cells) or _is_comment(columns, cells) or [*map(_column_name, cells)] == columns:
            continue
        with located(f"line {line}"):
            cases.append(Case.read(_fields(columns, cells)))
    if not cases:
        raise UsageError("it has a header but no rows")
    return cases


def _is_comment(columns: list[str], cells: list[str]) -> bool:
    """Whether the row is a comment. A spreadsheet's #REF! is not, nor is a row named #1."""
    is_error = re.fullmatch(r"#(N/A|[A-Z/0]+[!?]|#+)", cells[0]) and any(cells[1:])
    is_numbered = columns[0] == "name" and re.fullmatch(r"#\d+", cells[0])
    return cells[0].startswith(("#", "```")) and not (is_error or is_numbered)


def _table(text: str) -> tuple[list[str], Iterator[Row]]:
    """The columns and the rows. The header is the first row with m, n and k, by any delimiter."""
    for delimiter in _DELIMITERS:
        rows = _rows(text, delimiter)
        if header := _header(rows):
            line, cells = header
            columns = [*map(_column_name, cells)]
            with located(f"line {line}"):
                _check_header(columns, cells)
            return columns, rows
    raise UsageError("it has no header with the columns m, n and k")


def _header(rows: Iterator[Row]) -> Row | None:
    with suppress(UsageError):  # under the wrong delimiter, quotes may seem to be unbalanced
        for line, cells in islice(rows, _MOST_LINES_ABOVE_HEADER):
            if set(_REQUIRED) <= set(map(_column_name, cells)):
                return line, cells
    return None


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    # One empty line is added. Only a quote that is never closed takes it into a row.
    lines = io.StringIO(f"{text}\n\n").readlines()
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    first = 1
    try:
        for cells in reader:
            if cells and reader.line_num == len(lines):
                raise csv.Error("a quote is opened and never closed")
            yield first, [_plain(cell) for cell in cells]
            first = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"line {first}: {error}") from None


def _plain(cell: str) -> str:
    """The cell without invisible characters, and with each kind of space as a plain one."""
    words = re.sub(r"\x1b\[[\d;]*m", "", cell).split()
    shown = (
        "".join(c for c in word if unicodedata.category(c) not in ("Cc", "Cf")) for word in words
    )
    return " ".join(filter(None, shown))


def _column_name(cell: str) -> str:
    name = re.sub(r"[ -]", "_", cell.lower().lstrip("# "))
    return _SYNONYMS.get(name, name)


def _check_header(columns: list[str], cells: list[str]) -> None:
    for name, cell in zip(columns, cells, strict=True):
        if name and name not in _COLUMNS:
            close = difflib.get_close_matches(name, _COLUMNS, 1)
            listed = f"the columns are {', '.join(_COLUMNS)}"
            hint = f"did you mean {close[0]}?" if close else listed
            raise UsageError(f"there is no column {brief(cell)}; {hint}")
        if name and columns.count(name) > 1:
            raise UsageError(f"the column {name} is there twice")


def _fields(columns: list[str], cells: list[str]) -> dict[str, str]:
    fields = {}
    for index, cell in enumerate(cells):
        name = columns[index] if index < len(columns) else ""
        if cell and not name:
            raise UsageError(
                f"{brief(cell)} is in column {index + 1}, which has no name; "
                "quote any cell that holds the delimiter"
            )
        if cell:
            fields[name] = _digits(name, cell) if name in _NUMERIC else cell
    if re.fullmatch(r"(grand |sub)?totals?:?|sum:?", fields.get("name", "").lower()):
        raise UsageError(f"{fields['name']} looks like a row of sums; remove it, or rename it")
    for name in _REQUIRED:
        if name not in fields:
            raise UsageError(f"column {name} is empty")
    return fields


def _digits(name: str, cell: str) -> str:
    """A whole number as a spreadsheet shows it, in plain digits. Other text is left as it is."""
    text = cell.lstrip("'")
    if re.fullmatch(r"[1-9]\d{0,2}\.000", text):
        raise UsageError(
            f"column {name} is {cell}, which is {text[:-4]} or {text[:-4]}000; write one"
        )
    if re.fullmatch(r"0\d\d", text):
        raise UsageError(
            f"column {name} is {cell}, which looks like the end of a number such as 4,096; "
            "quote any cell that holds the delimiter"
        )
    if thousands := _THOUSANDS.fullmatch(text):
        return thousands[1].replace(thousands[2], "")
    if whole := re.fullmatch(r"(\d+)[.,]0*", text):
        return whole[1]
    if re.fullmatch(r"\d(?:[.,]\d{1,15})?[eE]\+?\d{1,2}", text):
        number = Decimal(text.replace(",", "."))
        if number.as_tuple().exponent == 0:  # every digit is shown, so none was rounded away
            return str(int(number))
    return text
