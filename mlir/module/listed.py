"""Turns a plan into one whose launches each run a whole list of calls, as CK's grouped GEMM does.

Each call has a range of the workgroups. A workgroup finds its call in a table, and its frame then
gives that call's addresses and sizes. So a main loop does not know that it is listed.
"""

from dataclasses import replace

from epigemm.mlir.dsl.control import when, while_loop
from epigemm.mlir.dsl.memory import GLOBAL, Pointer
from epigemm.mlir.dsl.values import Index, Value, as_value, constant, where
from epigemm.mlir.module.bindings import extents_of
from epigemm.mlir.module.frame import Frame
from epigemm.mlir.module.plan import Dispatch, Plan
from epigemm.spec.bindings import list_sizes
from epigemm.spec.limits import MAX_GROUPS
from epigemm.spec.signature import Extents


def plan(single: Plan) -> Plan:
    _, *totals = names = list_sizes(len(single.dispatches))
    dispatches = list(map(_listed, single.dispatches, totals))
    return replace(
        single, dispatches=dispatches, choices={**single.choices, **dict.fromkeys(names, 0)}
    )


def _listed(single: Dispatch, total: str) -> Dispatch:
    def grid(extents: Extents) -> list[Index]:
        """With no calls it is the grid of one, which is how the host learns each call's own."""
        assert single.grid
        [own] = single.grid(extents)
        return [where(extents.named("calls") > 0, extents.named(total), own)]

    return replace(single, body=lambda frame: single.body(_ListedFrame(frame, total)), grid=grid)


class _ListedFrame(Frame):
    def __init__(self, launch: Frame, total: str) -> None:
        vars(self).update(vars(launch))
        bindings, number = launch.bindings, launch.workgroup()
        words = bindings.workspace_binding + 1
        self._columns = {name: words + index for index, name in enumerate(bindings.constants)}
        table = Pointer.at(launch._address_of(0), "i64", GLOBAL)
        width = words + len(self._columns)

        bounds = [constant(0), as_value(launch.extents.named("calls"))]
        for _ in while_loop(MAX_GROUPS.bit_length(), carry=bounds):
            low, high = bounds
            with when(high - low > 1, carry=bounds):
                middle = (low + high) // 2
                is_reached = (table + middle * width + self._columns[total]).load() <= number
                bounds[:] = where(is_reached, middle, low), where(is_reached, high, middle)
        # The row is loaded here, once. Under a branch or in a loop, its loads would be repeated.
        self._row = [(table + bounds[0] * width + column).load() for column in range(width)]
        self._number = number - self._load_extent(total)
        self.extents = extents_of(bindings, lambda name: self._load_extent(name).to("i64"))
        self.matrices = self.matrices_at(self.extents)

    def _load_extent(self, name: str) -> Value:
        return self._row[self._columns[name]].to("i32")

    def _address_of(self, binding: int) -> Value:
        return self._row[binding]

    def workgroup(self) -> Value:  # type: ignore[override]
        return self._number
