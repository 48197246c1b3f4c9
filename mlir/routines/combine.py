"""Adds up each token's rows. A thread has all its loads in flight at once, and adds in order."""

from epigemm.mlir.dsl.control import loop
from epigemm.mlir.dsl.values import Index, Value, constant, fma, maximum, where
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.module.plan import Plan
from epigemm.mlir.numerics.conversions import narrow, widen
from epigemm.mlir.parts.elementwise import Run, over_outputs
from epigemm.spec.dtypes import dtype_of
from epigemm.spec.routines import Combine
from epigemm.spec.targets.hardware import Target

_LOADS_IN_FLIGHT, _LOAD_BYTES = 8, 16


def plan(routine: Combine, target: Target) -> Plan:
    lanes = min(routine.granule, dtype_of(routine.dtype).count_in(_LOAD_BYTES))

    def body(frame: Frame, run: Run) -> None:
        terms, rows, *weights, sums = map(frame.bind, frame.matrices)
        (_, token, column), real = run.position, routine.sum_type.mlir
        total = [constant(0, real, run.lanes)]

        def add(choices: list[Index]) -> None:
            places = [rows.load(0, token, x) for x in choices]
            loaded = [
                terms.load(0, maximum(x, 0), column, lanes=run.lanes, mask=run.mask) for x in places
            ]
            for choice, row, stored in zip(choices, places, loaded, strict=True):
                weight: Value | float = 1.0
                if weights:
                    weight = widen(weights[0].load(0, token, choice), weights[0].matrix.dtype, real)
                added = fma(widen(stored, terms.matrix.dtype, real), weight, total[0])
                total[0] = where(row >= 0, added, total[0])  # a weight of 0 would let a NaN through

        whole = routine.count - routine.count % _LOADS_IN_FLIGHT
        for first in loop(0, whole, _LOADS_IN_FLIGHT, carry=total):
            add([first + x for x in range(_LOADS_IN_FLIGHT)])
        add([*range(whole, routine.count)])
        sums.store(narrow(total[0], sums.matrix.dtype), *run.position, mask=run.mask)

    return Plan([over_outputs("combine", target, body, gpu_lanes=lanes)])
