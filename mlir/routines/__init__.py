"""The kernels that are no products. `spec.routines` says what each computes."""

from collections.abc import Callable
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


def plan(routine: Routine, target: Target, rounding: quantize.Rounding = narrow) -> Plan:
    """`rounding` is the target's own way to narrow a float, if it has one."""
    if isinstance(routine, Quantize):
        return quantize.plan(routine, target, rounding)
    return _PLANNERS[type(routine)](routine, target)
