"""The kernels that are no products. `spec.routines` says what each computes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from epigemm.mlir.module.plan import Plan
from epigemm.mlir.numerics.conversions import narrow
from epigemm.mlir.routines import combine, quantize, route
from epigemm.spec.routines import Combine, Quantize, Route, Routine
from epigemm.spec.targets.hardware import Target

_PLANNERS: dict[type[Routine], Callable[[Any, Target], Plan]] = {
    Route: route.plan,
    Combine: combine.plan,
}
# Without this ptxas saves registers, by making each load wait until the one before is used.
_FREE_REGISTERS = {"nvvm.minctasm": "1 : i32"}


def plan(routine: Routine, target: Target, rounding: quantize.Rounding = narrow) -> Plan:
    """`rounding` is the target's own way to narrow a float, if it has one."""
    if isinstance(routine, Quantize):
        return quantize.plan(routine, target, rounding)
    planned = _PLANNERS[type(routine)](routine, target)
    if target.driver != "cuda":
        return planned
    kernels = [replace(x, attributes=_FREE_REGISTERS) for x in planned.dispatches]
    return replace(planned, dispatches=kernels)
