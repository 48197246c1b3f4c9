"""`eg.read_shapes`: the problems in a shapes file, or in another program's log.

| Module    | Its job                                                                    |
|-----------|----------------------------------------------------------------------------|
| `fields`  | Names the columns of a shapes file, which are also the problem flags       |
| `entries` | Turns a line's fields into a case                                          |
| `table`   | Reads our own shapes files, in which any fault is an error                 |
| `logs`    | Finds and reads the lines of TunableOp, hipBLASLt, rocBLAS and ckProfiler  |
| `blas`    | Undoes the column-major swap of the first three                            |
| `results` | Reads the tables of AITER and iree-kernel-benchmark                        |
| `tally`   | Counts the cases, and the lines that were skipped                          |

A log is read as a stream. Its lines are counted first, and only the distinct ones are parsed.
"""

import codecs
import io
import itertools
import logging
import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from epigemm._shapes import logs, results, table
from epigemm._shapes.entries import Fields
from epigemm._shapes.fields import located
from epigemm._shapes.tally import FORMATS as FORMATS
from epigemm._shapes.tally import KNOWN_FORMATS, Lines
from epigemm._shapes.tally import Shapes as Shapes
from epigemm.runtime.store.files import user_path
from epigemm.spec.errors import UsageError, UsageTypeError, brief, not_one_of
from epigemm.spec.problem import Problem

log = logging.getLogger("epigemm")

_Record = TypeVar("_Record", bound=Hashable)
_CHUNK_BYTES = 2**18
_LIMIT = f"the limit of {table.MAX_BYTES // 2**20} MiB"
_AITER_HINT = "if it is AITER's, give -format=aiter, or in Python format='aiter'"


def read_shapes(path: str | os.PathLike[str], *, format: str | None = None) -> list[Problem]:
    """The distinct problems in a shapes file or a log, in the order in which they first appear.

    `format` is told from the content by default. A log's lines that cannot be run are skipped, with
    one warning for each reason.
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageTypeError(f"path is {brief(path)}; give the path of a file")
    shapes = read(user_path(os.fsdecode(path)), format)
    for message in shapes.remarks():
        log.info("%s", message)
    for message in shapes.warnings():
        log.warning("%s", message)
    return list(dict.fromkeys(case.problem for case in shapes.calls))


def read(path: Path, format: str | None = None, flags: Fields | None = None) -> Shapes:
    """`flags` are the defaults for what the file leaves out. The file may be a pipe."""
    if format is not None and str(format).lower() not in FORMATS:
        raise not_one_of("format", format, FORMATS)
    shapes = Shapes(path, flags or {})
    with located(str(path)), path.open("rb") as file:
        _read(shapes, iter(partial(file.read, _CHUNK_BYTES), b""), format and format.lower())
    shapes.require_some(shapes.calls)
    return shapes


def _read(shapes: Shapes, chunks: Iterator[bytes], format: str | None) -> None:
    start, name = next(chunks, b""), shapes.path.name
    chunks = itertools.chain([start], chunks)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError("it is a workbook; save it as CSV")
    head = "\n".join(_lines(start, [start])).replace("\N{REPLACEMENT CHARACTER}", " ")
    header = table.header_of(head)
    told = format or (header and results.format_of(header))
    if told in ("aiter", "iree") and header:
        rows = results.rows(_lines(start, chunks), header)
        _add(shapes, rows, partial(results.readers, told, name))
    elif "model_dim" in head[:1000] and "topk" in head[:1000] and not header:
        raise UsageError(f"it lists AITER's whole MoE layers, not products. {KNOWN_FORMATS}")
    elif told in ("aiter", "iree"):
        raise UsageError(table.NO_HEADER)
    elif told == "shapes" or (header and not told and not _is_in_a_log(header, head)):
        is_aiters = header and "b" in header.columns
        hint = _AITER_HINT if not told and (is_aiters or results.AITER_NAME.search(name)) else ""
        _read_table(shapes, chunks, hint)
    else:
        _add(shapes, logs.records(_lines(start, chunks)), logs.readers, told)


def _is_in_a_log(header: table.Header, head: str) -> bool:
    """Whether a header is just some of a program's output, as rocblas-bench's own results are."""
    try:
        table.check_header(header)
    except UsageError:
        lines = head.split("\n")
        products = (lines[n - 1] for n, x in logs.records(lines) if any(logs.readers(x)))
        gaps = len(header.cells) - 1  # a row's notes may quote a command
        return "transb" in header.columns or any(
            x.count(header.delimiter) != gaps for x in products
        )
    return False


def _read_table(shapes: Shapes, chunks: Iterator[bytes], hint: str) -> None:
    content = b"".join(itertools.islice(chunks, table.MAX_BYTES // _CHUNK_BYTES))
    try:
        if next(chunks, None):
            raise UsageError(f"it is larger than {_LIMIT}")
        for entry in table.entries(table.text_of(content), shapes.flags):
            shapes.add("shapes", entry, Lines(0))
    except UsageError as error:
        raise UsageError(f"{error}; {hint}" if hint else str(error)) from None
    shapes.hint = hint and f"it was read as a shapes file; {hint}"


def _lines(start: bytes, chunks: Iterable[bytes]) -> Iterator[str]:
    """What is read from a log is ASCII, so only a byte-order mark can matter."""
    from bs4.dammit import EncodingDetector  # slow to import

    rest, encoding = EncodingDetector.strip_byte_order_mark(start)
    decoder = codecs.getincrementaldecoder(encoding or "utf-8")("replace")
    newlines, skipped = io.IncrementalNewlineDecoder(None, True), len(start) - len(rest)
    last, length = "", 0
    for chunk in chunks:
        text, skipped = decoder.decode(chunk[skipped:]), 0
        text = newlines.decode(text.replace("\0", "").replace("\r\r\n", "\n"))
        *lines, last = (last + text).split("\n")
        yield from lines
        if (length := 0 if lines else length + len(chunk)) > table.MAX_BYTES:
            raise UsageError(f"it has a line that is larger than {_LIMIT}")
    yield last.rstrip("\x1a")


def _add(
    shapes: Shapes, records: Iterable[tuple[int, _Record]],
    readers: Callable[[_Record], Iterable[tuple[str, logs.Reader]]], only: str | None = None,
) -> None:  # fmt: skip
    distinct: dict[_Record, Lines] = {}
    for number, record in records:
        if lines := distinct.get(record):
            lines.count += 1
        else:
            distinct[record] = Lines(number)
    for record, lines in distinct.items():
        for format, reader in readers(record):
            try:
                if only not in (None, format):
                    raise UsageError(f"its format is {format}, not {only}")
                shapes.add(format, reader(shapes.flags), lines)
            except (UsageError, UsageTypeError) as reason:
                shapes.skip(str(reason), lines)
