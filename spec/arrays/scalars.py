"""The Ds that are not read as they are given: Python's numbers, and arrays of int64."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from epigemm.spec.dtypes import F32, F64, I32, I64, DType
from epigemm.spec.epilogue.flags import FlagArray
from epigemm.spec.epilogue.tracer import python_number
from epigemm.spec.errors import UsageError, brief


def scalar_type(number: Any, accumulator: DType) -> DType:
    """The type of a Python number that is passed as a D.

    It is the accumulator's, except that a float stays f32 beside an integer accumulator. A whole
    number that fits in i32 but that f32 would round becomes f64.
    """
    value = python_number(number)
    dtype = F32 if accumulator.is_integer and isinstance(value, float) else accumulator
    is_large_integer = 2**24 < abs(value) < 2**31 and value % 1 == 0
    return F64 if dtype is F32 and is_large_integer and float(np.float32(value)) != value else dtype


def scalar_array(number: Any, dtype: DType, name: str) -> NDArray[Any]:
    value = python_number(number)
    if dtype.is_integer and not (dtype.info.min <= value <= dtype.info.max and value % 1 == 0):
        is_too_large = dtype is I32 and isinstance(value, int)
        hint = f"; give it as a float, in np.array({name}, np.float64)" * is_too_large
        raise UsageError(f"{name} is {brief(number)}, which {dtype} cannot hold{hint}")
    if isinstance(value, bool):
        return np.array(value).astype(dtype.numpy).view(FlagArray)
    if dtype.bits >= 32 and abs(value) < 1e38:
        return np.array(value, dtype.numpy)
    return dtype.round(np.array(float(value)))


def check_fits_i32(values: NDArray[Any], name: str) -> None:
    """Refuses an int64 D that the epilogue, which reads it as i32, would see otherwise."""
    for end in (values.min(initial=0), values.max(initial=0)):
        if not I32.info.min <= end <= I32.info.max:
            raise UsageError(
                f"{name} holds {end}, but an {I64.numpy.name} D is read as i32; clip it, or give "
                "it as float64"
            )
