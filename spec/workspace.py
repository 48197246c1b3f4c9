"""The workspace: scratch memory in named regions, each sized by a formula over a call's extents."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from epigemm.spec.limits import round_up
from epigemm.spec.signature import Extents

# A formula is a number, the name of an extent, or an operator with two formulas.
Formula = int | str | tuple[Any, ...]
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv}


class Region(NamedTuple):
    name: str
    size: Callable[[Extents], Any]  # in bytes; it may use only +, -, * and //
    alignment: int = 1


def start_of(name: str | None, regions: Iterable[Region], extents: Extents) -> Any:
    """The offset of a region, or with None the end of the last. They lie one after another."""
    end = 0
    for region in regions:
        start = round_up(end, region.alignment) if region.alignment > 1 else end
        if region.name == name:
            return start
        end = start + region.size(extents)
    return end


@dataclass(frozen=True)
class Workspace:
    """The bytes of scratch that a module's kernels need, in the form that artifacts store.

    A kernel may find anything in its workspace, and may leave anything there.
    """

    formula: Formula = 0

    @staticmethod
    def holding(regions: Iterable[Region], fixed: Extents, constants: Iterable[str]) -> "Workspace":
        """`constants` names the extents that are passed at launch, and `fixed` has the others."""
        end = start_of(None, regions, fixed.with_values({x: _Symbol(x) for x in constants}))
        return Workspace(end.formula if isinstance(end, _Symbol) else end)

    @staticmethod
    def linear(fixed: int, per_row: int) -> "Workspace":
        """Version 1 of the artifact's format could only say this much."""
        return Workspace(("+", fixed, ("*", per_row, "m")) if per_row else fixed)

    @staticmethod
    def from_json(value: Any) -> "Workspace":
        def formula(x: Any) -> Formula:
            if isinstance(x, list) and len(x) == 3 and x[0] in _OPERATORS:
                return x[0], formula(x[1]), formula(x[2])
            if isinstance(x, str) or (isinstance(x, int) and abs(x) < 2**63):
                return x
            raise ValueError("the workspace's size is not a formula")

        return Workspace(formula(value))

    def bytes_for(self, extents: Extents) -> Any:
        def value(x: Formula) -> Any:
            if isinstance(x, tuple):
                return _OPERATORS[x[0]](value(x[1]), value(x[2]))
            return extents.named(x) if isinstance(x, str) else x

        return value(self.formula)


def _recorded(name: str) -> tuple[Any, Any]:
    def apply(x: Any, y: Any) -> "_Symbol":
        return _Symbol((name, *(z.formula if isinstance(z, _Symbol) else z for z in (x, y))))

    return apply, lambda y, x: apply(x, y)


@dataclass(frozen=True)
class _Symbol:
    """Stands for an extent, and records the arithmetic that is done with it."""

    formula: Formula

    __add__, __radd__ = _recorded("+")
    __sub__, __rsub__ = _recorded("-")
    __mul__, __rmul__ = _recorded("*")
    __floordiv__, __rfloordiv__ = _recorded("//")

    def __bool__(self) -> bool:
        raise TypeError("a region's size cannot depend on a test of an extent")
