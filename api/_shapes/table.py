"""Reads epigemm's own shapes files: CSV, as people and spreadsheets save it."""

import csv
import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from itertools import islice
from typing import NamedTuple

from epigemm._cases import Case
from epigemm._shapes.entries import Entry, Fields
from epigemm._shapes.fields import FIELDS, located
from epigemm.spec.errors import UsageError, brief

MAX_BYTES = 2**24
NO_HEADER = "it has no header with the columns m, n and k"

_COLUMNS = ("name", *FIELDS, "notes")  # any other may be a misspelling, so it is refused
_REQUIRED = ("m", "n", "k")
_STRIDES = [name for name in FIELDS if "stride" in name or name.startswith("step_")]
_COUNTS = ("b_count", "batch", "groups", "kbatch", "stages", "tail_split", "tf32")
_FLAGS = [name for name in FIELDS if name.endswith(("_zeros", "_tensor_scale"))]
_NUMERIC = {*_REQUIRED, *_STRIDES, *_COUNTS, *_FLAGS}
_SYNONYMS = {"prec": "dtype", "a_dtype": "dtype", "split_k": "kbatch"} | dict.fromkeys(
    ["note", "comment", "comments", "remark", "remarks", "description"], "notes"
)
_THOUSANDS = re.compile(r"([1-9]\d{0,2}([,. _'\u2019])\d{3}(?:\2\d{3})*)([.,]0{1,2})?")
COLOUR = re.compile(r"\x1b\[[\d;]*m")
DELIMITERS = ",;\t|"
_MOST_LINES_ABOVE_HEADER = 100

Row = tuple[int, list[str]]  # its line number and cells


class Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]

    @property
    def columns(self) -> list[str]:
        return [*map(_column_name, self.cells)]


def text_of(content: bytes) -> str:
    from bs4 import UnicodeDammit  # slow to import, and most commands read no file

    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""
    # Without the look-behind, a long run of carriage returns takes quadratic time.
    return re.sub(r"(?<!\r)\r+\n|\r", "\n", text.replace("\0", "")).rstrip("\x1a")


def entries(text: str, defaults: Fields) -> Iterator[Entry]:
    """An entry for each distinct row. `defaults` stand for the cells that are empty or absent."""
    if not (header := header_of(text)):
        raise UsageError(NO_HEADER)
    columns = header.columns
    with located(f"line {header.line}"):
        check_header(header)
    found: dict[tuple[str, ...], Entry] = {}
    repeats = Counter[tuple[str, ...]]()
    for line, raw in _rows(text, header.delimiter):
        if line <= header.line:
            continue
        if (key := tuple(raw)) not in found:
            cells = [*map(plain, raw)]
            if not any(cells) or is_comment(columns, cells) or is_header(cells, columns):
                continue
            with located(f"line {line}"):
                found[key] = _entry(_fields(columns, cells), defaults)
        repeats[key] += 1
    if not found:
        raise UsageError("it has a header but no rows")
    return (entry._replace(calls=repeats[key]) for key, entry in found.items())


def _entry(fields: Fields, defaults: Fields) -> Entry:
    case = Case.read({**defaults, **fields})
    a, b = case.problem.a, case.problem.b
    usual = {"dtype": a.dtype, "a_layout": a.layout, "b_layout": b.layout}
    usual["epilogue"] = str(case.problem.epilogue)
    return Entry(case, {x: y for x, y in {**usual, **defaults}.items() if x not in fields})


def is_comment(columns: list[str], cells: list[str]) -> bool:
    """Whether the row is a comment. A spreadsheet's #REF! is not, nor is a row named #1."""
    is_error = re.fullmatch(r"#(N/A|[A-Z/0]+[!?]|#+)", cells[0]) and any(cells[1:])
    is_numbered = columns[0] == "name" and re.fullmatch(r"#\d+", cells[0])
    return cells[0].startswith(("#", "```")) and not (is_error or is_numbered)


def is_header(cells: list[str], columns: list[str] | None = None) -> bool:
    """Whether the cells name these columns, or by default at least m, n and k."""
    names = [*map(_column_name, cells)]
    return names == columns if columns else set(_REQUIRED) <= set(names)


def header_of(text: str) -> Header | None:
    """The first row with m, n and k, by any delimiter."""
    for delimiter in DELIMITERS:
        with suppress(UsageError):  # under the wrong delimiter, quotes may seem to be unbalanced
            for line, raw in islice(_rows(text, delimiter), _MOST_LINES_ABOVE_HEADER):
                if is_header(cells := [*map(plain, raw)]):
                    return Header(line, delimiter, cells)
    return None


def cells_of(line: str, delimiter: str) -> list[str]:
    """The cells of a row that is one line long."""
    try:
        return [*map(plain, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))]
    except csv.Error as error:
        raise UsageError(str(error)) from None


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    # One empty line is added. Only a quote that is never closed takes it into a row.
    lines, last = (x[0] for x in re.finditer(".*\n", f"{text}\n\n")), text.count("\n") + 2
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    first = 1
    try:
        for cells in reader:
            if cells and reader.line_num == last:
                raise csv.Error("a quote is opened and never closed")
            yield first, cells
            first = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"line {first}: {error}") from None


def plain(cell: str) -> str:
    """The cell without invisible characters, and with each kind of space as a plain one."""
    if cell.isascii() and cell.isprintable():
        return " ".join(cell.split())
    words = COLOUR.sub("", cell).split()
    shown = (
        "".join(c for c in word if unicodedata.category(c) not in ("Cc", "Cf")) for word in words
    )
    return " ".join(filter(None, shown))


def _column_name(cell: str) -> str:
    name = re.sub(r"[ -]", "_", cell.lower().lstrip("# "))
    return _SYNONYMS.get(name, name)


def check_header(header: Header) -> None:
    columns = header.columns
    for name, cell in zip(columns, header.cells, strict=True):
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
            fields[name] = digits(name, cell) if name in _NUMERIC else cell
    if re.fullmatch(r"(grand |sub)?totals?:?|sum:?", fields.get("name", "").lower()):
        raise UsageError(f"{fields['name']} looks like a row of sums; remove it, or rename it")
    for name in _REQUIRED:
        if name not in fields:
            raise UsageError(f"column {name} is empty")
    return fields


def digits(name: str, cell: str) -> str:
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
