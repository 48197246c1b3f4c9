"""The kernels that are no products. `spec.routines` says what each computes."""

from collections.abc import Callable
from typing import Any

from epigemm.mlir.module.plan import Plan
from epigemm.mlir.routines import combine, route
from epigemm.spec.routines import Combine, Route, Routine
from epigemm.spec.targets.hardware import Target

_PLANNERS: dict[type[Routine], Callable[[Any, Target], Plan]] = {
    Route: route.plan,
    Combine: combine.plan,
}


def plan(routine: Routine, target: Target) -> Plan:
    return _PLANNERS[type(routine)](routine, target)
