"""Checks a problem's operands, and normalises them so that equal ones compare equal."""

import math
from dataclasses import fields, replace
from typing import Any, NamedTuple

from epigemm.spec.dtypes import dtype_of, refuse_i64, type_name
from epigemm.spec.epilogue.reductions import Reduction
from epigemm.spec.errors import UsageError, UsageTypeError
from epigemm.spec.limits import round_up
from epigemm.spec.operand import STRIDES, Operand, Pair
from epigemm.spec.signature import Role, may_be_per_group, of_output
from epigemm.spec.sizes import Size, granule_of, multiples, spelled, values_of


class OperandChecks(NamedTuple):
    """The checks for a problem of these sizes. Each takes an Operand, or the name of a type."""

    m: Size
    n: Size
    k: Size
    batch: Size
    groups: int | None

    def factor(self, name: str, role: Role, given: Any) -> Operand | Pair:
        if not isinstance(given, tuple | list):
            return self.operand(name, role, given)
        if len(given) != 2:
            raise UsageError(f"{name} has {len(given)} operands; give one, or a tuple of two")
        pair = Pair(*(self.operand(name, role, x) for x in given))
        for field in fields(pair.first):
            first, second = (getattr(x, field.name) for x in pair)
            if first != second:
                raise UsageError(
                    f"{name}[0] has {field.name}={first!r} and {name}[1] has {second!r}; the two "
                    "of a pair must be alike"
                )
        return pair

    def operand(self, name: str, role: Role, given: Any) -> Operand:
        operand = given if isinstance(given, Operand) else Operand(type_name(given, name))
        if operand.axes != "mn" and role is not Role.D:
            raise UsageError(f"{name} has axes={operand.axes!r}; only a D can be broadcast")
        if operand.block and role not in (Role.A, Role.B):
            raise UsageError(f"{name} has a block; only A and B can be quantised")
        if operand.shared and role is Role.OUTPUT:
            raise UsageError("e is shared; each batch index needs its own output")
        if role is Role.OUTPUT:
            refuse_i64(dtype_of(operand.dtype), "the type of an output")
        along = role.axes[operand.layout == "R"]
        extent = getattr(self, along)
        operand = _in_whole_bytes(name, operand, extent)
        stride = operand.stride
        sizes = values_of(0 if extent is None else extent)
        least = max(sizes[-1], sizes[0] * operand.step)
        if stride != 0 and values_of(stride)[-1] < least:
            span = f"{operand.step} * " * (operand.step > 1) + along.upper()
            raise UsageError(
                f"the stride of {name} is {spelled(stride)}; with layout {operand.layout} it must "
                f"be at least {span} = {sizes[-1] * operand.step}, or 0 for packed"
            )
        is_packed = isinstance(extent, int) and stride == extent * operand.step
        is_per_group = bool(self.groups) and may_be_per_group(role, operand)
        is_repeated = self.batch is not None or is_per_group
        return replace(
            operand,
            stride=0 if is_packed else stride,
            shared=operand.shared and is_repeated,
            batch_stride=operand.batch_stride if is_repeated and not operand.shared else 0,
        )

    def output(self, operand: Any, reduction: Reduction | None) -> Operand:
        """A reduced output is laid out like a D along the axes that it keeps."""
        if not reduction:
            return self.operand("e", Role.OUTPUT, operand)
        dtype = operand.dtype if isinstance(operand, Operand) else type_name(operand, "e")
        if dtype not in (names := [x.name for x in reduction.output_types]):
            choices = " or ".join(names)
            raise UsageTypeError(f"the output for {reduction.op} is {dtype}; give {choices}")
        kept = "".join(of_output("mn", "mn", reduction))
        return Operand(dtype, axes=kept, shared="b" in reduction.letters and self.batch is not None)


def check_pairing(a: Operand | Pair, b: Operand | Pair) -> None:
    if isinstance(a, Pair) and not isinstance(b, Pair):
        raise UsageTypeError("a is a tuple; give one Operand")
    may_interleave = isinstance(b, Pair) and isinstance(a, Operand) and b.layout == "R"
    if a.step > 1 or (b.step > 1 and not may_interleave):
        raise UsageError(
            f"{'a' if a.step > 1 else 'b'} has step=2, which is for Ds, outputs and a pair of "
            "row-major Bs; for every other column of a column-major B, double its stride"
        )


def _in_whole_bytes(name: str, operand: Operand, extent: Size) -> Operand:
    """Each line of 4-bit codes starts on a byte, so their strides are even."""
    if dtype_of(operand.dtype).bits >= 8:
        return operand
    strides = {field: getattr(operand, field) for field in STRIDES}
    if strides["stride"] == 0 and granule_of(values_of(extent)) % 2:
        strides["stride"] = round_up(extent, 2) if isinstance(extent, int) else None
    for field, stride in strides.items():
        values = values_of(stride)
        even = multiples(math.lcm(values.step, 2), values[0], values[-1])
        if not even:
            raise UsageError(
                f"the {field} of {name} is {spelled(stride)}; {operand.dtype} codes lie two to a "
                "byte, so it must be even"
            )
        strides[field] = stride if isinstance(stride, int) else even
    return replace(operand, **strides)
