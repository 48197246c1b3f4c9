"""A size or stride of a problem. It is fixed, or else *open*: a kernel then reads it at launch.

A fixed size is a number. An open one is None for any value, or a range. A range starts on a
multiple of its step, so it also promises an alignment.
"""

import math
from typing import Any

from epigemm.spec.errors import UsageError
from epigemm.spec.limits import MAX_DIMENSION, round_up, whole_number

Size = int | range | None


def read_size(name: str, size: Any) -> Size:
    """Checks a size, and normalises it so that equal ones compare equal."""
    if not isinstance(size, range):
        return None if size is None else whole_number(name, size)
    if not size or size.step < 1 or size.start % size.step:
        raise UsageError(
            f"{name} is {size}; a range must not be empty, and must rise from a multiple of its "
            "step, as range(1, 65) and range(8, 4097, 8) do"
        )
    least = whole_number(f"the least {name}", size[0])
    return range(least, whole_number(f"the greatest {name}", size[-1]) + 1, size.step)


def multiples(step: int, least: int = 1, most: int = MAX_DIMENSION) -> range:
    """The open size that may be any multiple of `step` from `least` to `most`."""
    return range(round_up(least, step), most // step * step + 1, step)


def values_of(size: Size) -> range:
    """The values that a size may have."""
    if isinstance(size, int):
        return range(size, size + 1)
    return range(MAX_DIMENSION + 1) if size is None else size


def granule_of(values: range) -> int:
    """The greatest number that every one of the values is a multiple of."""
    return math.gcd(*values[:2])


def nearest(values: range, number: int) -> int:
    """The least of the values that is at least `number`, or else the greatest."""
    return min(max(round_up(number, values.step), values[0]), values[-1])


def contains(outer: range, inner: range) -> bool:
    return all(value in outer for value in (*inner[:2], inner[-1]))


def spelled(size: Size) -> str:
    """As flags and shapes files have it: 64, *, 1..64 or 8..4096/8."""
    if not isinstance(size, range):
        return "*" if size is None else str(size)
    return f"{size[0]}..{size[-1]}" + f"/{size.step}" * (size.step > 1)


def to_json(size: range) -> dict[str, int]:
    return {"min": size[0], "max": size[-1]} | ({"step": size.step} if size.step > 1 else {})


def from_json(value: Any) -> Any:
    is_range = isinstance(value, dict) and "min" in value
    return range(value["min"], value["max"] + 1, value.get("step", 1)) if is_range else value
