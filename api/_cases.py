"""Builds a problem and its config from text: flags, or the cells of a shapes file."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from epigemm.spec.config import Config
from epigemm.spec.dtypes import BOOL, CODE_TYPES, SCALE_TYPES, dtype_of, type_name
from epigemm.spec.epilogue.expressions import as_epilogue, d_count_of
from epigemm.spec.errors import UsageError, brief, not_one_of
from epigemm.spec.limits import MAX_DIMENSION, MAX_SPLIT_K, MAX_TAIL_SPLIT, round_up, whole_number
from epigemm.spec.operand import STRIDES, Operand
from epigemm.spec.problem import Problem
from epigemm.spec.quantization import WHOLE, Block, product_types, read_block
from epigemm.spec.sizes import Size, multiples

_AXES = {"mn": "mn", "m": "m", "n": "n", "scalar": ""}
_LAYOUTS = {"r": "R", "row": "R", "c": "C", "col": "C", "column": "C"}


@dataclass(frozen=True)
class Case:
    """A problem with the config that was asked for, and the name of its row in a shapes file."""

    problem: Problem
    config: Config
    name: str = ""

    @staticmethod
    def read(fields: Mapping[str, str]) -> "Case":
        """Reads the fields. Those that are absent take the defaults of CK's program."""

        def field(name: str, read: Callable[[str, str], Any], default: Any = None) -> Any:
            return read(name, fields[name].strip()) if name in fields else default

        def placed(name: str, dtype: Any, layout: str) -> Operand:
            strides = {x: field(f"{x}_{name}", _size, 0) for x in STRIDES}
            step = field(f"step_{name}", _one_or_two, 1)
            options = {x: field(f"{name}_{x}", read, default) for x, read, default in _QUANTIZATION}
            for x, value in options.items():
                if value and not options["block"]:
                    raise UsageError(f"{name}_{x} is given, but {name}_block is not; give that too")
            layout = field(f"{name}_layout", _layout, layout)
            return Operand(dtype, layout, step=step, **strides, **options)

        def factor_type(name: str, block: str, default: str) -> str:
            choices = CODE_TYPES if block in fields else None
            return type_name(fields.get(name, default).strip(), name, choices)

        a = placed("a", factor_type("dtype", "a_block", "f16"), "R")
        b_type = factor_type("b_dtype", "b_block", a.dtype)
        default_e = product_types(a, Operand(b_type, block=field("b_block", _block))).output
        e_types = field("e_dtype", _dtypes, [default_e])
        outputs = [placed("e", dtype, "R") for dtype in e_types]
        d_type = default_e if e_types[0] == BOOL.name else e_types[0]
        is_interleaved = field("step_b", _one_or_two, 1) > 1
        names = set(re.findall(r"\bacc[01]?\b", fields.get("epilogue", "")))
        is_pair = is_interleaved or (names and "acc" not in names)
        b_count = field("b_count", _one_or_two, 2 if is_pair else 1)
        b = placed("b", b_type, "R" if is_interleaved else "C")
        epilogue = fields.get("epilogue", "silu(acc0) * acc1" if b_count > 1 else "MultiDMultiply")
        if (ds := fields.get("ds")) is None:
            ds = "mn " * (2 if (named := d_count_of(epilogue, b_count)) is None else named)
        sides = [_d(word, placed("ds", d_type, "R")) for word in _words(ds) if word != "none"]
        e: Any = outputs if len(outputs) > 1 else outputs[0]
        if "e_dtype" not in fields and as_epilogue(epilogue, len(sides), b_count).only_reduces:
            e = None  # each reduction has a type of its own
        problem = Problem(
            field("m", _size, 3840),
            field("n", _size, 4096),
            field("k", _size, 4096),
            a=a,
            b=(b, b) if b_count > 1 else b,
            ds=sides,
            e=e,
            epilogue=epilogue,
            batch=field("batch", _batch),
            groups=field("groups", read_number),
        )
        tiling: Any = {x: fields.get(x) for x in ("pipeline", "tile", "waves", "instruction")}
        config = Config(
            **tiling,
            stages=field("stages", read_number),
            split_k=field("kbatch", partial(read_number, low=1, high=MAX_SPLIT_K)),
            tail_split=field("tail_split", partial(read_number, low=1, high=MAX_TAIL_SPLIT)),
            tf32=bool(field("tf32", partial(read_number, high=1))),
        )
        return Case(problem, config, fields.get("name", ""))


def read_number(name: str, text: str, low: int = 0, high: int = MAX_DIMENSION) -> int:
    if not re.fullmatch(r"[+-]?[0-9]{1,30}", text.strip()):
        raise UsageError(f"{name} is {brief(text)}; it must be a whole number")
    return whole_number(name, int(text), low, high)


def _one_or_two(name: str, text: str) -> int:
    return read_number(name, text, 1, 2)


def _size(name: str, text: str) -> Size:
    """Reads 64, *, 1..64 or 8..4096/8. A range includes both of its ends."""
    if text == "*":
        return None
    if not (parts := re.fullmatch(r"([\d\s+-]+)(?:\.\.([\d\s+-]+)(?:/([\d\s+-]+))?)?", text)):
        raise UsageError(
            f"{name} is {brief(text)}; it must be a whole number, * for any, or a range such as "
            "1..64 or 8..4096/8"
        )
    low = read_number(name, parts[1])
    if not parts[2]:
        return low
    high = read_number(f"the end of {name}", parts[2], low)
    step = read_number(f"the step of {name}", parts[3] or "1", 1)
    if low % step:
        example = f"{round_up(low, step)}..{max(high, round_up(low, step))}/{step}"
        raise UsageError(
            f"{name} is {brief(text)}; a range starts on a multiple of its step, as {example} does"
        )
    return range(low, high + 1, step)


def _batch(name: str, text: str) -> Size:
    """To a Problem, a batch of None is no batch, so * becomes a range."""
    return multiples(1) if text == "*" else _size(name, text)


def _block(name: str, text: str) -> Block:
    if not (sides := re.fullmatch(r"(\*|-1|[0-9]{1,10}) *[xX] *(\*|-1|[0-9]{1,10})", text)):
        raise UsageError(f"{name} is {brief(text)}; give rows x columns, as 1x128 or *x1")
    return read_block([WHOLE if x == "*" else int(x) for x in sides.groups()], name)


def _flag(name: str, text: str) -> bool:
    return bool(read_number(name, text, high=1))


_QUANTIZATION: list[tuple[str, Callable[[str, str], Any], Any]] = [
    ("block", _block, None),
    ("scale_dtype", lambda name, text: dtype_of(text, name, SCALE_TYPES), None),
    ("zeros", _flag, False),
    ("tensor_scale", _flag, False),
]


def _layout(name: str, text: str) -> str:
    if layout := _LAYOUTS.get(re.sub(r"[-_ ]?major$", "", text.lower())):
        return layout
    raise not_one_of(name, text, "RC")


def _dtype(name: str, text: str) -> str:
    return type_name(text, name)


def _dtypes(name: str, text: str) -> list[str]:
    return [_dtype(name, word) for word in _words(text) or [text]]


def _words(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()


def _d(word: str, default: Operand) -> Operand:
    axes, *rest = word.split(":")
    if axes not in _AXES or len(rest) > 2:
        raise UsageError(
            f"ds has {brief(word)}; give each D as axes[:dtype[:layout]], "
            "with axes mn, m, n or scalar"
        )
    dtype, layout = [*rest, "", ""][:2]
    return Operand(
        _dtype("a type in ds", dtype) if dtype else default.dtype,
        _layout("a layout in ds", layout) if layout else default.layout,
        default.stride if axes == "mn" else 0,
        _AXES[axes],
        batch_stride=default.batch_stride if axes == "mn" else 0,
        step=default.step,
    )
