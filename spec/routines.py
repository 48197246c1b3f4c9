"""Routines: the kernels that are no products, such as those around a layer of experts.

A routine's fields are compiled in, and its three sizes are open. As a `RoutineProblem` it goes
wherever a product's problem does: in the cache, in libraries and in logs.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from math import gcd
from typing import Any, ClassVar, NamedTuple

from epigemm.spec.dtypes import (
    CODE_TYPES,
    E8M0,
    F32,
    F64,
    I32,
    I64,
    SCALE_TYPES,
    U4,
    U8,
    DType,
    dtype_of,
    plain_type,
)
from epigemm.spec.errors import UsageError, brief, flaw_in_json, not_one_of
from epigemm.spec.limits import MAX_GROUPS, round_up, whole_number
from epigemm.spec.operand import Operand
from epigemm.spec.problem import Problem
from epigemm.spec.quantization import WHOLE, Block, block_count, read_block, zero_type
from epigemm.spec.signature import Extents, Matrix, Parameter, Role, Signature
from epigemm.spec.sizes import Size, multiples
from epigemm.spec.targets.hardware import Target

JSON_VERSION = 2


class Array(NamedTuple):
    """A routine's operand, which is packed and row-major."""

    name: str
    dtype: DType
    rows: Any  # None for a vector
    columns: Any


@dataclass(frozen=True)
class Routine(ABC):
    """A subclass's name and fields are stored, so they must not change. Fields are JSON scalars."""

    @property
    def sizes(self) -> tuple[Size, Size, Size]:
        """The values that M, N and K may have. Each routine says what they count."""
        return None, None, None

    @abstractmethod
    def inputs(self, x: Extents) -> list[Array]: ...

    @abstractmethod
    def outputs(self, x: Extents) -> list[Array]: ...


@dataclass(frozen=True)
class Route(Routine):
    """Sorts the K choices of each of M tokens by which of N experts they name.

    A *slot* is one choice, numbered `token * K + choice`, and a *row* is its place in the sorted
    order. The sort is stable. Slots that name no expert follow all the others.

    `ends` are the offsets of a grouped product. `tokens` and `slots` give each row's own. `rows`
    gives each slot's row, or -1 if it names no expert.
    """

    dtype: str  # of the ids

    def __post_init__(self) -> None:
        if self.dtype not in (I32.name, I64.name):
            raise not_one_of("the type of ids", self.dtype, (I32.name, I64.name))

    def inputs(self, x: Extents) -> list[Array]:
        return [Array("ids", dtype_of(self.dtype), x.m, x.k)]

    def outputs(self, x: Extents) -> list[Array]:
        by_row = [Array(name, I32, None, x.m * x.k) for name in ("tokens", "slots")]
        return [Array("ends", I32, None, x.n), *by_row, Array("rows", I32, x.m, x.k)]


@dataclass(frozen=True)
class Combine(Routine):
    """For each of M tokens, adds `count` of the K rows of `terms` in order. They have N columns.

    `rows` says which, and a negative one adds nothing. Each is multiplied by its weight, if there
    is a `weight_dtype`.
    """

    dtype: str
    out_dtype: str
    weight_dtype: str | None
    count: int
    granule: int  # N is a multiple of it

    def __post_init__(self) -> None:
        whole_number("count", self.count, 1, MAX_GROUPS)
        if self.granule not in (1, 2, 4, 8):
            raise not_one_of("granule", self.granule, "1248")

    @property
    def sizes(self) -> tuple[Size, Size, Size]:
        return None, multiples(self.granule, 0), None

    @property
    def sum_type(self) -> DType:
        return F64 if F64.name in (self.dtype, self.out_dtype, self.weight_dtype) else F32

    def inputs(self, x: Extents) -> list[Array]:
        found = [
            Array("terms", dtype_of(self.dtype), x.k, x.n),
            Array("rows", I32, x.m, self.count),
        ]
        if self.weight_dtype:
            found.append(Array("weights", dtype_of(self.weight_dtype), x.m, self.count))
        return found

    def outputs(self, x: Extents) -> list[Array]:
        return [Array("sums", dtype_of(self.out_dtype), x.m, x.n)]


@dataclass(frozen=True)
class Quantize(Routine):
    """Rounds K matrices of M x N to codes, with a scale for each block. See `eg.quantize`.

    The matrices are stacked along their rows, and each row of codes is padded to 16 bytes.
    """

    MOST_LANES: ClassVar[int] = 16

    dtype: str
    code_dtype: str
    scale_dtype: str
    block_rows: int
    block_columns: int
    zeros: bool  # whether the codes span a block's own range; if not, u4's zero points are 8
    has_whole_runs: bool  # whether N is a multiple of `lanes`

    def __post_init__(self) -> None:
        read_block(self.block)
        codes = dtype_of(self.code_dtype, "code_dtype", CODE_TYPES)
        dtype_of(self.scale_dtype, "scale_dtype", SCALE_TYPES)
        if plain_type(self.dtype).is_integer or codes.bits * self.lanes < 8:
            raise UsageError(
                f"{self.dtype} cannot be quantised to {codes} in blocks of {self.block}"
            )

    @property
    def block(self) -> Block:
        return self.block_rows, self.block_columns

    @property
    def lanes(self) -> int:
        """The length of a run, which is the part of a block that a thread takes at once."""
        return gcd(0 if self.block_columns == WHOLE else self.block_columns, self.MOST_LANES)

    @property
    def has_zero_points(self) -> bool:
        return self.zeros or self.code_dtype == U4.name

    @property
    def tensor_scale(self) -> bool:
        """fp8 scales have little range, so they come with an f32 scale for each matrix."""
        return dtype_of(self.scale_dtype).is_fp8

    @property
    def is_one_block(self) -> bool:
        return self.block == (WHOLE, WHOLE)

    @property
    def needs_whole_matrix(self) -> bool:
        """Whether a first kernel must find each matrix's extremes."""
        return self.is_one_block or self.tensor_scale

    @property
    def sizes(self) -> tuple[Size, Size, Size]:
        return None, multiples(self.lanes if self.has_whole_runs else 1, 0), None

    def inputs(self, x: Extents) -> list[Array]:
        return [Array("x", dtype_of(self.dtype), x.k * x.m, x.n)]

    def outputs(self, x: Extents) -> list[Array]:
        codes, scales = dtype_of(self.code_dtype), dtype_of(self.scale_dtype)
        row, blocks = round_up(codes.bytes_for(x.n), 16), x.k * block_count(x.m, self.block_rows)
        across = block_count(x.n, self.block_columns)
        return [
            Array("codes", U8 if codes.bits < 8 else codes, x.k * x.m, row),
            Array("scales", U8 if scales is E8M0 else scales, blocks, across),
            *[Array("zeros", zero_type(codes), blocks, across)] * self.has_zero_points,
            *[Array("tensor_scale", F32, x.k, 1)] * self.tensor_scale,
        ]


@dataclass(frozen=True, init=False)
class RoutineProblem(Problem):
    """Of a product's fields only the sizes mean anything here. Its inputs stand where Ds would."""

    routine: Routine = Route(I32.name)

    def __init__(self, routine: Routine) -> None:
        vars(self).update({x.name: getattr(_BLANK, x.name) for x in fields(Problem)})
        vars(self).update(zip("mnk", routine.sizes, strict=True), routine=routine)

    def __str__(self) -> str:
        settings = " ".join(f"{name}={x}" for name, x in asdict(self.routine).items())
        return f"{type(self.routine).__name__.lower()} {settings}"

    def to_json(self) -> str:
        name, settings = type(self.routine).__name__, asdict(self.routine)
        return json.dumps({"version": JSON_VERSION, "routine": name, "settings": settings})

    def covers(self, other: Problem) -> bool:
        return self == other

    def on(self, target: Target) -> Problem:
        return self

    @cached_property
    def signature(self) -> Signature[Parameter]:
        routine, blank = self.routine, Extents(1, 1, 1, 1, {})

        def arrays(x: Extents) -> list[Array]:
            return [*routine.inputs(x), *routine.outputs(x)]

        count = len(routine.inputs(blank))
        parameters = [
            _Packed(x.name, Role.D if i < count else Role.OUTPUT, i, Operand(x.dtype)).among(arrays)
            for i, x in enumerate(arrays(blank))
        ]
        return _Arrays.split(parameters, count)


class _Packed(Parameter):
    def among(self, arrays: Callable[[Extents], list[Array]]) -> Parameter:
        self._arrays = arrays
        return self

    def matrix(self, extents: Extents) -> Matrix:
        name, dtype, rows, columns = self._arrays(extents)[self.binding]
        shape, strides = (1, 1 if rows is None else rows, columns), (0, columns, 1)
        return Matrix(name, self.role, self.binding, "mn", dtype, "R", shape, strides)


class _Arrays(Signature[Any]):
    """A signature with no A and no B."""

    @staticmethod
    def split(items: Iterable[Any], inputs: int) -> Signature[Any]:
        listed = tuple(items)
        return _Arrays(None, None, listed[:inputs], None, listed[inputs:])

    def of(self, items: Iterable[Any]) -> Signature[Any]:
        return self.split(items, len(self.ds))


_BLANK = Problem(None, None, None)


def read_problem(text: str | bytes) -> Problem:
    """`Problem.from_json`, for a text that may also be a routine's."""
    try:
        stored = json.loads(text)
        name = stored["routine"]
    except (ValueError, TypeError, KeyError, RecursionError):
        return Problem.from_json(text)
    kind = next((x for x in Routine.__subclasses__() if x.__name__ == name), None)
    if not kind or stored.get("version") != JSON_VERSION:
        raise UsageError(f"this epigemm has no routine {brief(name)} of that version; upgrade it")
    try:
        problem = RoutineProblem(kind(**stored["settings"]))
        hash((problem, problem.signature))  # which checks the types
    except (TypeError, KeyError) as error:
        raise UsageError(f"not the JSON of the routine {name}: {flaw_in_json(error)}") from None
    return problem
