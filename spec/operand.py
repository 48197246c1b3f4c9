"""`eg.Operand`: the type of one operand, and how it lies in memory."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from epigemm.spec.dtypes import CODE_TYPES, SCALE_TYPES, dtype_of, type_name
from epigemm.spec.errors import UsageError, brief, not_one_of
from epigemm.spec.limits import whole_number
from epigemm.spec.quantization import WHOLE, Block, read_block, usual_scale_type
from epigemm.spec.sizes import Size, read_size

AXES = ("mn", "m", "n", "")
STRIDES = ("stride", "batch_stride")
QUANTIZATION = ("block", "scale_dtype", "zeros", "tensor_scale")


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

    With a `block`, A or B is quantised, and `dtype` is the type of its codes. Each block of that
    many rows and columns has a scale of `scale_dtype`, and with `zeros` a zero point. -1 is a whole
    axis. `tensor_scale` adds an f32 scale for each matrix.
    """

    dtype: Any
    layout: str = "R"
    stride: Size = 0
    axes: str = "mn"
    shared: bool = False
    batch_stride: Size = 0
    step: int = 1
    block: Block | None = None
    scale_dtype: Any = None
    zeros: bool = False
    tensor_scale: bool = False

    def __post_init__(self) -> None:
        name = type_name(self.dtype, choices=None if self.block is None else CODE_TYPES)
        layout = str(self.layout).strip().upper()
        if layout not in ("R", "C"):
            raise not_one_of("layout", self.layout, "RC")
        if self.axes not in AXES:
            raise not_one_of("axes", self.axes, map(repr, AXES))
        strides = {x: read_size(x, getattr(self, x)) for x in STRIDES}
        for field, stride in strides.items():
            if stride != 0 and self.axes != "mn":
                raise UsageError(f"{field} is {stride}, but a D with axes={self.axes!r} is packed")
        flags = {x: getattr(self, x) for x in ("shared", "zeros", "tensor_scale")}
        for field, flag in flags.items():
            if flag not in (True, False):
                raise UsageError(f"{field} is {brief(flag)}; give True or False")
        layout = layout if self.axes == "mn" else "R"
        step = whole_number("step", self.step, 1, 2)
        step = step if self.axes else 1
        vars(self).update(dtype=name, layout=layout, step=step, **strides)
        vars(self).update({field: bool(flag) for field, flag in flags.items()})
        self._check_quantization()

    def _check_quantization(self) -> None:
        if self.block is None:
            for field in QUANTIZATION:
                if (value := getattr(self, field)) is not None and value is not False:
                    raise UsageError(f"{field} is {brief(value)}, but there is no block; give one")
            return
        codes = dtype_of(self.dtype)
        if self.zeros and not codes.is_integer:
            raise UsageError(f"{codes} codes have no zero points; leave zeros out, or use u4")
        if self.step > 1:
            raise UsageError("a quantised operand has step=1; for every other line, double stride")
        scales = usual_scale_type(codes) if self.scale_dtype is None else self.scale_dtype
        scales = dtype_of(scales, "scale_dtype", SCALE_TYPES).name
        vars(self).update(block=read_block(self.block), scale_dtype=scales)

    @property
    def spelled_type(self) -> str:
        """Its type for a message, such as "u4[128x1,f16,zeros]". It is one word."""
        if not self.block:
            return str(self.dtype)
        extras = ",zeros" * self.zeros + ",tensor_scale" * self.tensor_scale
        block = "x".join("*" if x == WHOLE else str(x) for x in self.block)
        return f"{self.dtype}[{block},{self.scale_dtype}{extras}]"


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

    @property
    def block(self) -> Block | None:
        return self.first.block
