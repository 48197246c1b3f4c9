"""What a quantised operand is: codes in blocks, with a scale and maybe a zero point for each.

It stands for the matrix `(code - zero) * scale * tensor_scale`. Its *parts* are the scales, the
zero points and the tensor's scale, in that order. The scales and the zero points are contiguous
along the same axis as the codes, and share their other strides, which a kernel reads at launch.
"""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from epigemm.spec import dtypes
from epigemm.spec.dtypes import BF16, E2M1, E4M3, E8M0, F16, F32, I8, U4, U8, DType, dtype_of
from epigemm.spec.errors import UsageError, brief
from epigemm.spec.limits import ceil_div, whole_number

T = TypeVar("T")

Block = tuple[int, int]  # rows and columns

WHOLE = -1  # in a block, the whole of an axis
PARTS = ("scales", "zeros", "tensor_scale")


class Scaling(NamedTuple, Generic[T]):
    """The block and the parts of a quantised matrix."""

    block: Block
    layout: str  # of the codes, the scales and the zero points
    scales: T
    zeros: T | None = None
    tensor_scale: T | None = None

    @property
    def parts(self) -> tuple[T, ...]:
        return tuple([x for x in (self.scales, self.zeros, self.tensor_scale) if x is not None])

    def map(self, function: Callable[[T], Any]) -> "Scaling[Any]":
        parts = (self.scales, self.zeros, self.tensor_scale)
        mapped = [None if x is None else function(x) for x in parts]
        return Scaling(self.block, self.layout, *mapped)

    def transposed(self, transpose: Callable[[T], Any]) -> "Scaling[Any]":
        block, layout = (self.block[1], self.block[0]), "C" if self.layout == "R" else "R"
        return self.map(transpose)._replace(block=block, layout=layout)


def read_block(block: Any, name: str = "block") -> Block:
    if not isinstance(block, tuple | list) or len(block) != 2:
        raise UsageError(
            f"{name} is {brief(block)}; give its rows and columns, as (1, 128), with -1 for a "
            "whole axis"
        )
    rows, columns = (whole_number(f"each of {name}", x, WHOLE) for x in block)
    if not (rows and columns):
        raise UsageError(f"{name} is {brief(block)}; each is at least 1, or -1 for a whole axis")
    return rows, columns


def block_count(extent: Any, length: int) -> Any:
    """The blocks of this length along an axis, of which the last may be short."""
    return 1 if length == WHOLE else extent if length == 1 else ceil_div(extent, length)


def usual_scale_type(codes: DType) -> DType:
    return E8M0 if codes is E2M1 else F32


def zero_type(codes: DType) -> DType:
    """A zero point is a byte, which is signed if the codes are."""
    return U8 if codes is U4 else I8


def in_bytes(dtype: DType, layout: str, shape: Any, strides: Any) -> tuple[DType, Any, Any]:
    """The type, shape and strides of the array that holds a matrix, or a batch of them.

    They differ from the matrix's own only for 4-bit codes and for e8m0, which are held as u8.
    """
    if dtype.bits >= 8:
        return U8 if dtype is E8M0 else dtype, shape, strides
    inner = len(shape) - (1 if layout == "R" else 2)
    shape = tuple([ceil_div(n, 2) if axis == inner else n for axis, n in enumerate(shape)])
    return U8, shape, tuple([x if axis == inner else x // 2 for axis, x in enumerate(strides)])


class ProductTypes(NamedTuple):
    product: DType  # that `linalg` converts A and B to
    accumulator: DType
    output: DType  # by default


def product_types(a: Any, b: Any) -> ProductTypes:
    """Takes the Operands or the Views of A and B.

    Beside a float of 16 bits or more, a quantised factor is multiplied in that float's type.
    """
    x, y = dtype_of(a.dtype), dtype_of(b.dtype)
    if not (a.block or b.block):
        accumulator, output = dtypes.accumulator_type(x, y), dtypes.default_output_type(x, y)
        return ProductTypes(dtypes.product_type(x, y), accumulator, output)
    x, y = E4M3 if a.block else x, E4M3 if b.block else y  # a float that widens to any other
    product, other = dtypes.product_type(x, y), y if a.block else x
    if other.bits == 8:
        return ProductTypes(F32, F32, BF16)
    output = BF16 if other.is_integer else other
    return ProductTypes(product, F32 if product in (F16, BF16) else product, output)
