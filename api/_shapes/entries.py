"""What the readers share: the entry that a line stands for, and other programs' spellings."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import NamedTuple

from epigemm._cases import Case
from epigemm.spec.config import Config
from epigemm.spec.dtypes import type_name
from epigemm.spec.errors import UsageError, UsageTypeError, brief
from epigemm.spec.operand import Operand
from epigemm.spec.signature import Parameter

Fields = Mapping[str, str]  # text by name, as in the columns of a shapes file

_CONFIG_FIELDS = ("kbatch", *(x.name for x in dataclasses.fields(Config)))
_TYPES = {
    "h": "f16", "s": "f32", "d": "f64", "float": "f32", "tf32": "f32", "xf32": "f32", "f8": "fp8",
    "f8_fnuz": "f8e4m3fnuz", "bf8_fnuz": "f8e5m2fnuz",
}  # fmt: skip
_TRUTHS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False, "": False}


class Entry(NamedTuple):
    case: Case
    defaults: Fields  # the values that it got for what its line leaves out
    calls: int = 1


class Blocks(NamedTuple):
    """How a factor is quantised. Each of its scales covers so much of K, and of its other axis."""

    codes: str
    depth: int
    width: int
    scales: str

    @staticmethod
    def mx(codes: str) -> "Blocks":
        return Blocks(codes, 32, 1, "e8m0")


def logged(
    fields: Fields, flags: Fields, assumed: Fields | None = None, shared: Collection[str] = (),
    blocks: Mapping[str, Blocks] | None = None,
) -> Entry:  # fmt: skip
    """The entry for a line of another program, which leaves the config to the user's `flags`.

    `assumed` are more fields, which the line did not give. The `shared` operands have no batch, and
    the factors in `blocks` get their types from there.
    """
    config = {x: flags[x] for x in _CONFIG_FIELDS if x in flags and x not in fields}
    defaults = {**(assumed or {}), **config}
    case = Case.read({**fields, **defaults})
    if 0 in (problem := case.problem).typical[:4]:
        raise UsageError("the product is empty")

    def operand(x: Parameter) -> Operand:
        own = dataclasses.replace(x.operand, shared=x.name in shared)
        if not (given := (blocks or {}).get(x.name)):
            return own
        block = (given.width, given.depth) if x.name == "a" else (given.depth, given.width)
        return dataclasses.replace(own, dtype=given.codes, block=block, scale_dtype=given.scales)

    if blocks or (shared and problem.batch is not None):
        case = dataclasses.replace(case, problem=problem.with_operands(operand))
    return Entry(case, defaults)


def element_type(text: str) -> str:
    """Our name for a type as BLAS, PyTorch or MLIR spells it."""
    word = text.lower().removeprefix("torch.").removesuffix("_r")
    try:
        return type_name(_TYPES.get(word, word))
    except UsageTypeError:
        raise UsageError(f"epigemm lacks the type {brief(text)}") from None


def is_set(fields: Fields, name: str) -> bool:
    if (truth := _TRUTHS.get(fields.get(name, "").lower())) is None:
        raise UsageError(f"{name} is {brief(fields[name])}; it must be true or false")
    return truth


def layout_of(name: str, transpose: str) -> str:
    if transpose.upper() not in ("N", "T", "C"):
        raise UsageError(f"{name} is {brief(transpose)}; it must be N, T or C")
    return "R" if transpose.upper() == "N" else "C"
