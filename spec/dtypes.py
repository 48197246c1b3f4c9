"""The element types, their names, and the rules that combine them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from epigemm.spec.errors import UsageTypeError, brief


class TypeKind(Enum):
    """What the bits of an element mean."""

    FLOAT = auto()
    INTEGER = auto()
    BOOL = auto()


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. Its width is counted in bits, so use `bytes_for` to size memory."""

    name: str
    kind: TypeKind
    bits: int
    numpy: np.dtype[Any]  # its name is also PyTorch's
    mlir: str
    dlpack_code: int
    aliases: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_of, (self.name,)  # types are compared by identity, in other processes too

    def bytes_for(self, count: Any) -> Any:
        """The bytes that hold `count` packed elements. `count` may be a kernel's value."""
        return count * (self.bits // 8) if self.bits % 8 == 0 else (count * self.bits + 7) // 8

    def count_in(self, byte_count: int) -> int:
        """How many whole elements fit in `byte_count` bytes."""
        return 8 * byte_count // self.bits

    @cached_property
    def is_integer(self) -> bool:
        """Whether it is an integer type. `bool` counts as one, with the values 0 and 1."""
        return self.kind is not TypeKind.FLOAT

    @cached_property
    def is_fp8(self) -> bool:
        return self.kind is TypeKind.FLOAT and self.bits == 8 and self is not E8M0

    @cached_property
    def info(self) -> Any:
        """The type's range and precision, as NumPy's `finfo` or `iinfo` gives them."""
        if self is BOOL:
            return SimpleNamespace(min=0, max=1, bits=8)
        describe: Any = ml_dtypes.iinfo if self.is_integer else ml_dtypes.finfo
        return describe(self.numpy)

    def round(self, values: NDArray[Any]) -> NDArray[Any]:
        """Rounds as a kernel's store does: once, to nearest even. Integers and fp8 saturate."""
        values = np.asarray(values, np.float64)
        if self is BOOL:
            return np.asarray(values != 0)
        if self.is_integer or self.is_fp8:
            values = np.clip(values, float(self.info.min), float(self.info.max))
        if self.is_integer:
            return np.asarray(np.rint(np.nan_to_num(values)), self.numpy)
        with np.errstate(all="ignore"):
            # ml_dtypes converts through f32, which rounds twice. Hand it exact values.
            step = self.spacing(values)
            return np.asarray(np.rint(values / step) * step).astype(self.numpy)

    def spacing(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """The distance between this type's neighbouring numbers, around each of `values`."""
        if self.is_integer:
            return np.ones_like(values)
        _, exponent = np.frexp(np.maximum(np.abs(values), float(self.info.smallest_normal)))
        return np.asarray(np.ldexp(1.0, exponent - 1 - self.info.nmant))


_FLOAT, _INTEGER = TypeKind.FLOAT, TypeKind.INTEGER

F16 = DType("f16", _FLOAT, 16, np.dtype(np.float16), "f16", 2, ("fp16", "half"))
BF16 = DType("bf16", _FLOAT, 16, np.dtype(ml_dtypes.bfloat16), "bf16", 4)
F32 = DType("f32", _FLOAT, 32, np.dtype(np.float32), "f32", 2, ("fp32",))
F64 = DType("f64", _FLOAT, 64, np.dtype(np.float64), "f64", 2, ("fp64", "double"))
E4M3 = DType("f8e4m3fn", _FLOAT, 8, np.dtype(ml_dtypes.float8_e4m3fn), "f8E4M3FN", 10)
E5M2 = DType("f8e5m2", _FLOAT, 8, np.dtype(ml_dtypes.float8_e5m2), "f8E5M2", 12)
E4M3_FNUZ = DType("f8e4m3fnuz", _FLOAT, 8, np.dtype(ml_dtypes.float8_e4m3fnuz), "f8E4M3FNUZ", 11)
E5M2_FNUZ = DType("f8e5m2fnuz", _FLOAT, 8, np.dtype(ml_dtypes.float8_e5m2fnuz), "f8E5M2FNUZ", 13)
I8 = DType("i8", _INTEGER, 8, np.dtype(np.int8), "i8", 0)
U8 = DType("u8", _INTEGER, 8, np.dtype(np.uint8), "i8", 1)
I32 = DType("i32", _INTEGER, 32, np.dtype(np.int32), "i32", 0)
# Only a D may be an i64. The epilogue reads it as an i32, which saturates.
I64 = DType("i64", _INTEGER, 64, np.dtype(np.int64), "i64", 0)
# A bool is stored as a byte, and any byte but 0 is true.
BOOL = DType("bool", TypeKind.BOOL, 8, np.dtype(np.bool_), "i8", 6, ("bool_",))
# Only a quantised operand has these. Its 4-bit codes lie two to a byte, the low nibble first.
I4 = DType("i4", _INTEGER, 4, np.dtype(ml_dtypes.int4), "i4", 0)
U4 = DType("u4", _INTEGER, 4, np.dtype(ml_dtypes.uint4), "i4", 1)
E2M1 = DType("f4e2m1", _FLOAT, 4, np.dtype(ml_dtypes.float4_e2m1fn), "i4", 17, ("fp4", "f4e2m1fn"))
# The byte e stands for 2 ** (e - 127), and 255 for NaN.
E8M0 = DType("e8m0", _FLOAT, 8, np.dtype(ml_dtypes.float8_e8m0fnu), "i8", 14, ("ue8m0",))

DTYPES = (F16, BF16, F32, F64, E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ, I8, U8, I32, BOOL)
D_TYPES = (*DTYPES, I64)
_FP8, _ONLY_QUANTIZED = (E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ), (I4, U4, E2M1, E8M0)
CODE_TYPES = (I4, U4, E2M1, I8, *_FP8)
SCALE_TYPES = (F32, F16, BF16, *_FP8, E8M0)

# Each fp8 format has two flavours: OCP, and FNUZ on the MI300. These names stand for whichever the
# target has, and mean OCP until a target is known.
FLAVOURED = {"fp8": (E4M3, E4M3_FNUZ), "bf8": (E5M2, E5M2_FNUZ)}

_BY_NAME = {
    name: t for t in (*D_TYPES, *_ONLY_QUANTIZED) for name in (t.name, t.numpy.name, *t.aliases)
} | {name: flavours[0] for name, flavours in FLAVOURED.items()}


def dtype_of(
    spelling: Any, argument: str = "dtype", choices: Sequence[DType] | None = None
) -> DType:
    """The type that a name, a NumPy dtype or a torch dtype stands for."""
    if isinstance(spelling, DType) and not choices:
        return spelling
    is_numpy = isinstance(spelling, np.dtype | type) or hasattr(spelling, "dtype")
    try:
        name = np.dtype(spelling).name if is_numpy else str(spelling)
    except (TypeError, ValueError):
        name = ""
    found = _BY_NAME.get(name.strip().lower().removeprefix("torch."))
    if found and (not choices or found in choices):
        return found
    raise _unusable(argument, name or spelling, choices or DTYPES)


def plain_type(spelling: Any, argument: str = "dtype") -> DType:
    """As `dtype_of`, for anything but the codes and the scales of a quantised operand."""
    if (dtype := dtype_of(spelling, argument)) in _ONLY_QUANTIZED:
        raise UsageTypeError(
            f"{argument} is {dtype}, which only a quantised A or B has; give an eg.Quantized or "
            f"an Operand with a block, or use one of {', '.join(map(str, DTYPES))}"
        )
    return dtype


def _unusable(argument: str, spelling: Any, choices: Sequence[DType] = DTYPES) -> UsageTypeError:
    names = ", ".join(t.name for t in choices)
    return UsageTypeError(f"{argument} is {brief(spelling)}; use one of {names}")


def refuse_i64(dtype: DType, argument: str) -> None:
    """For the type of anything but a D."""
    if dtype is I64:
        raise _unusable(argument, "int64")


def type_name(
    spelling: Any, argument: str = "dtype", choices: Sequence[DType] | None = None
) -> str:
    """The canonical name. `fp8` and `bf8` keep theirs, until a target gives them a flavour."""
    word = str(spelling).strip().lower()
    if word in FLAVOURED:
        return word
    dtype = dtype_of(spelling, argument, choices) if choices else plain_type(spelling, argument)
    return dtype.name


def product_type(a: DType, b: DType) -> DType:
    """The narrowest type that holds every value of both A and B."""
    if BOOL in (a, b):
        name = "a" if a is BOOL else "b"
        raise UsageTypeError(
            f"{name} is bool, which only Ds and outputs may be; convert it to a number, as "
            f"{name}.astype(np.int8) or {name}.to(torch.int8) does"
        )
    refuse_i64(a, "the type of a")
    refuse_i64(b, "the type of b")
    if a is b and a is not U8:  # the matrix instructions are used on signed bytes only
        return a
    if a.is_integer and b.is_integer:
        return I32
    if {a, b} & {F64, I32}:
        return F64
    wide = {t for t in (a, b) if t.bits > 8}
    return F16 if not wide else wide.pop() if len(wide) == 1 else F32


def accumulator_type(a: DType, b: DType) -> DType:
    common = product_type(a, b)
    return I32 if common.is_integer else F64 if common is F64 else F32


def default_output_type(a: DType, b: DType) -> DType:
    if a.is_integer:
        return I32 if b.is_integer else default_output_type(b, a)
    return BF16 if a.is_fp8 else a
