"""`eg.Operand`: the type of one operand, and how it lies in memory."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from epigemm.spec.dtypes import type_name
from epigemm.spec.errors import UsageError, brief, not_one_of
from epigemm.spec.limits import whole_number
from epigemm.spec.sizes import Size, read_size

AXES = ("mn", "m", "n", "")
STRIDES = ("stride", "batch_stride")


@dataclass(frozen=True)
class Operand:
    """The element type and memory layout of A, B, a D or an output.

    `layout` is "R" (row-major) or "C", and `stride` the leading stride in elements, 0 for packed.
    `axes` names the axes along which a D varies: "n" is a bias with one value per column, and "" a
    scalar. A `shared` operand is the same for the whole batch, or for every group.

    `batch_stride` is the distance from one batch index or group to the next, again 0 for packed.
    Either stride may be None or a range, which leaves it to run time.

    With `step=2`, a D or an output is every other element along its contiguous axis. A pair of Bs
    with `step=2` is the even and the odd columns of one row-major matrix.
    """

    dtype: Any
    layout: str = "R"
    stride: Size = 0
    axes: str = "mn"
    shared: bool = False
    batch_stride: Size = 0
    step: int = 1

    def __post_init__(self) -> None:
        name = type_name(self.dtype)
        layout = str(self.layout).strip().upper()
        if layout not in ("R", "C"):
            raise not_one_of("layout", self.layout, "RC")
        if self.axes not in AXES:
            raise not_one_of("axes", self.axes, map(repr, AXES))
        strides = {x: read_size(x, getattr(self, x)) for x in STRIDES}
        for field, stride in strides.items():
            if stride != 0 and self.axes != "mn":
                raise UsageError(f"{field} is {stride}, but a D with axes={self.axes!r} is packed")
        if self.shared not in (True, False):
            raise UsageError(f"shared is {brief(self.shared)}; give True or False")
        layout = layout if self.axes == "mn" else "R"
        step = whole_number("step", self.step, 1, 2)
        step = step if self.axes else 1
        vars(self).update(dtype=name, layout=layout, shared=bool(self.shared), step=step, **strides)


class Pair(NamedTuple):
    """Two As or two Bs. They have one type and one layout, and differ only in their addresses."""

    first: Operand
    second: Operand

    @property
    def dtype(self) -> Any:
        return self.first.dtype

    @property
    def layout(self) -> str:
        return self.first.layout

    @property
    def step(self) -> int:
        return self.first.step
