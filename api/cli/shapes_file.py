"""Reads lists of problems: CSV as people and spreadsheets save it, and JSON Lines."""

import codecs
import csv
import difflib
import io
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

from epigemm.cli.cases import FIELDS, Case, located
from epigemm.runtime.requests import parse_request
from epigemm.spec.config import Config
from epigemm.spec.errors import UsageError, brief
from epigemm.spec.hardware import Target
from epigemm.spec.problem import Problem

MAX_BYTES = 2**24

_COLUMNS = ("name", *FIELDS)
_REQUIRED = ("m", "n", "k")
_NUMERIC = {*_REQUIRED, "batch", "kbatch", "stages", *(x for x in FIELDS if x.startswith("stride"))}
_SYNONYMS = {"prec": "dtype", "a_dtype": "dtype", "split_k": "kbatch"}
_DELIMITERS = ",;\t|"
_MOST_LINES_ABOVE_HEADER = 100
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16",
}  # fmt: skip

Row = tuple[int, list[str]]  # its line number and cells


def read_shapes(path: Path) -> list[Case]:
    with located(str(path)):
        return parse_shapes(_read_text(path))


def read_problems(path: Path) -> list[tuple[Problem, Config, Target | None]]:
    """A log of misses, or problems as `Problem.to_json` writes them, one on each line."""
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
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise UsageError(f"it is larger than the limit of {MAX_BYTES // 2**20} MiB")
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError("it is a workbook; save it as CSV")
    marked = (name for mark, name in _BYTE_ORDER_MARKS.items() if content.startswith(mark))
    unmarked = {0: "utf-16-be", 1: "utf-16-le"}.get(content.find(b"\0"), "utf-8-sig")
    try:
        text = content.decode(next(marked, unmarked))
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
    return re.sub(r"\r+\n|\r", "\n", text).rstrip("\x1a\0")


def parse_shapes(text: str) -> list[Case]:
    columns, rows = _table(text)
    cases = []
    for line, cells in rows:
        if not any(cells) or cells[0].startswith("#") or [*map(_column_name, cells)] == columns:
            continue
        with located(f"line {line}"):
            cases.append(Case.read(_fields(columns, cells)))
    if not cases:
        raise UsageError("it has a header but no rows")
    return cases


def _table(text: str) -> tuple[list[str], Iterator[Row]]:
    """The header is the first row that names m, n and k, under any of the delimiters."""
    for delimiter in _DELIMITERS:
        rows = _rows(text, delimiter)
        for line, cells in rows:
            columns = [*map(_column_name, cells)]
            if set(_REQUIRED) <= set(columns):
                with located(f"line {line}"):
                    _check_header(columns, cells)
                return columns, rows
            if line > _MOST_LINES_ABOVE_HEADER:
                break
    raise UsageError("it has no header with the columns m, n and k")


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [_plain(cell) for cell in cells]
    except csv.Error as error:
        raise UsageError(f"line {reader.line_num}: {error}") from None


def _plain(cell: str) -> str:
    """Without invisible characters, and with each kind of space as a plain one."""
    return " ".join("".join(c for c in cell if unicodedata.category(c) != "Cf").split())


def _column_name(cell: str) -> str:
    name = re.sub(r"[ -]", "_", cell.lower().lstrip("# "))
    return _SYNONYMS.get(name, name)


def _check_header(columns: list[str], cells: list[str]) -> None:
    for name, cell in zip(columns, cells, strict=True):
        if name and name not in _COLUMNS:
            close = difflib.get_close_matches(name, _COLUMNS, 1)
            hint = (
                f"did you mean {close[0]}?" if close else f"the columns are {', '.join(_COLUMNS)}"
            )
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
    if grouped := re.fullmatch(
        r"([1-9]\d{0,2}([,. _'\u2019])\d{3}(?:\2\d{3})*)([.,]0{1,2})?", text
    ):
        return grouped[1].replace(grouped[2], "")
    if whole := re.fullmatch(r"(\d+)[.,]0*", text):
        return whole[1]
    if re.fullmatch(r"\d(?:[.,]\d{1,15})?[eE]\+?\d{1,2}", text):
        number = Decimal(text.replace(",", "."))
        if number.as_tuple().exponent == 0:  # every digit is shown, so none was rounded away
            return str(int(number))
    return text
