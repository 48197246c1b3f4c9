"""The stated limits, and the check on whole numbers that enforces most of them."""

import operator
from typing import Any, TypeVar

from epigemm.spec.errors import UsageError, UsageTypeError, brief

_Number = TypeVar("_Number", bound=Any)

MAX_DIMENSION = 2**31 - 2**16  # a dimension, rounded up to any tile, still fits in an i32
MAX_OPERAND_BYTES = 2**40
MAX_OPERANDS = 31  # IREE has 32 bindings, and the workspace takes one
MAX_GPU_BINDINGS = 16  # IREE's HIP and CUDA drivers refuse a kernel with more
MAX_DS = 24
MAX_OUTPUTS = 4
MAX_GROUPS = 4096  # also the most problems of a list that one launch takes
MAX_GATHERED_BYTES = 2**31 - 1  # so that a loader can keep each line's offset in 32 bits
MAX_SPLIT_K = 4096
# A product that is only reduced is not split if its partial sums would take more bytes than this.
# So many fill any device without a split.
MAX_PARTIAL_SUMS_OF_A_REDUCTION = 2**26
MAX_TAIL_SPLIT = 32  # each lane of a warp waits for one slice
MAX_EPILOGUE_NODES = 1000
MAX_EPILOGUE_CHARACTERS = 50_000


def whole_number(name: str, value: Any, low: int = 0, high: int = MAX_DIMENSION) -> int:
    """Returns `value` as an int, and refuses all but whole numbers from `low` to `high`."""
    try:
        number = operator.index(None if isinstance(value, bool) else value)  # type: ignore[arg-type]
    except TypeError:
        raise UsageTypeError(f"{name} is {brief(value)}; it must be a whole number") from None
    if not low <= number <= high:
        raise UsageError(f"{name} is {brief(number)}; it must be from {low} to {high}")
    return number


def ceil_div(dividend: _Number, divisor: Any) -> _Number:
    """These two take a kernel's values as well as numbers, so neither side may be negative."""
    return (dividend + (divisor - 1)) // divisor  # type: ignore[no-any-return]


def round_up(value: _Number, multiple: Any) -> _Number:
    return ceil_div(value, multiple) * multiple  # type: ignore[no-any-return]
