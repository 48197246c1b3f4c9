"""Reads the tables of AITER and of iree-kernel-benchmark. Both describe row-major products."""

import re
from collections.abc import Iterable, Iterator
from functools import partial

from epigemm._shapes import table
from epigemm._shapes.entries import Blocks, Entry, Fields, element_type, is_set, layout_of, logged
from epigemm._shapes.logs import Reader
from epigemm._shapes.table import Header
from epigemm.spec.dtypes import dtype_of
from epigemm.spec.errors import UsageError

AITER_NAME = re.compile(r"tuned_(batched_)?gemm|a\d+w\d|aiter|fmoe", re.IGNORECASE)

# No shapes file has these columns, and none is a likely misspelling of one that it has.
_AITER_COLUMNS = {
    "qdtypew", "scaleab", "bpreshuffle", "cunum", "libtype", "kernelid", "solidx", "kernelname",
}  # fmt: skip
_OTHER_KINDS = re.compile(r"a(?!8w8|16w16)\d+w\d+|mxfp\d|mxscale|group\d+")
_MAY_BE_A_HEADER = re.compile(r"[Kk]\b")

Row = tuple[str, tuple[str, ...], str]  # its delimiter, its columns and its line


def format_of(header: Header) -> str | None:
    columns = set(_columns(header))
    if columns & _AITER_COLUMNS or {"bias", "outdtype"} <= columns:
        return "aiter"
    return "iree" if "vmfbhash" in columns or {"tag", "ta", "tb"} <= columns else None


def _columns(header: Header) -> tuple[str, ...]:
    return tuple(name.replace("_", "") for name in header.columns)


def rows(lines: Iterable[str], header: Header) -> Iterator[tuple[int, Row]]:
    """The lines below the header. Files that were joined may each bring a header of their own."""
    delimiter, columns = header.delimiter, _columns(header)
    for number, line in enumerate(lines, 1):
        if number <= header.line or delimiter not in line:
            continue
        if _MAY_BE_A_HEADER.search(line) and (other := table.header_of(line)):
            columns = _columns(other)
        else:
            yield number, (delimiter, columns, line)


def readers(format: str, file_name: str, row: Row) -> Iterator[tuple[str, Reader]]:
    delimiter, columns, line = row
    starts = [table.plain(x).strip('"') for x in line.split(delimiter, 1)]
    if re.search(r"\d", line) and not table.is_comment([*columns], starts):
        read = _iree if format == "iree" else partial(_aiter, file_name.lower())
        yield format, lambda flags: read(_named(columns, table.cells_of(line, delimiter)), flags)


def _named(columns: tuple[str, ...], cells: list[str]) -> Fields:
    if any(cells[len(columns) :]) or any(columns[len(cells) :]):
        raise UsageError("it does not have one cell for each column")
    row = {name: cell for name, cell in zip(columns, cells, strict=False) if cell}
    if missing := [name for name in "mnk" if name not in row]:
        raise UsageError(f"it has no {' or '.join(missing).upper()}")
    return row | {x: table.digits(x, row[x]) for x in "bmnk" if x in row}


def _iree(row: Fields, flags: Fields) -> Entry:
    fields = {x: row[x] for x in "mnk"} | {"epilogue": "acc"}
    fields |= {f"{x}_layout": layout_of(f"t{x.upper()}", row.get(f"t{x}", "")) for x in "ab"}
    if "dtype" not in row:
        return logged(fields, flags, {"dtype": flags.get("dtype", "f16")})
    return logged(fields | {"dtype": element_type(row["dtype"])}, flags)


def _aiter(file_name: str, row: Fields, flags: Fields) -> Entry:
    """Where the columns give no type, the name of the file or of the tuned kernel does."""
    fields = {x: row[x] for x in "mnk"} | {"a_layout": "R", "b_layout": "C"}
    fields |= {"batch": row["b"]} if row.get("b", "1") != "1" else {}
    fields |= {"e_dtype": element_type(row["outdtype"])} if "outdtype" in row else {}
    names = (file_name, row.get("kernelname", "").lower())
    kind = next((x for x in names if re.search(r"a\d+w\d|bf16|blockscale", x)), "")
    stated = row.get("dtype") or row.get("qdtypew")
    assumed = {} if stated else {x: flags[x] for x in ("dtype", "ds", "epilogue") if x in flags}
    assumed |= {x: flags[x] for x in ["e_dtype"] if x in flags and x not in fields}
    blocks = {} if "dtype" in assumed else _blocks(kind, stated, "b" in row)
    if stated or blocks:
        fields["dtype"] = "fp8" if blocks else element_type(stated or "")
    else:
        assumed.setdefault("dtype", "i8" if "a8w8" in kind else "bf16")

    is_narrow = dtype_of({**fields, **assumed}["dtype"]).bits == 8
    if is_narrow and "e_dtype" not in assumed:
        fields.setdefault("e_dtype", "bf16")
    if assumed.keys() & {"ds", "epilogue"}:
        return logged(fields, flags, assumed, blocks=blocks)
    is_scaled = not blocks and (is_set(row, "scaleab") if "scaleab" in row else is_narrow)
    ds, epilogue = (["m:f32", "n:f32"], "acc * d0 * d1") if is_scaled else ([], "acc")
    if is_set(row, "bias"):
        ds, epilogue = [*ds, "n"], f"{epilogue} + d{len(ds)}"
    fields |= {"ds": " ".join(ds), "epilogue": epilogue}
    return logged(fields, flags, assumed, blocks=blocks)


def _blocks(kind: str, stated: str | None, has_batch: bool) -> dict[str, Blocks]:
    """A file that has only M, N and K, and whose name says nothing, is a8w8_blockscale's."""
    if "a4w4" in kind:
        return dict.fromkeys("ab", Blocks.mx("f4e2m1"))
    if other := _OTHER_KINDS.search(kind):
        raise UsageError(f"AITER's {other[0]} files are not read")
    if "blockscale" not in kind and (stated or kind or has_batch):
        return {}
    codes = element_type(stated or "fp8")
    return {"a": Blocks(codes, 128, 1, "f32"), "b": Blocks(codes, 128, 128, "f32")}
