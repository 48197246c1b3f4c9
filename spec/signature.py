"""A kernel's signature: which operands it takes, what each is for, and where its elements lie.

This is the only module that knows the order of the operands. Other code asks a `Signature` for
`.a`, `.ds` or `.outputs`, and asks an operand for its role or its binding.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Generic, NamedTuple, TypeVar

from epigemm.spec.dtypes import F32, I32, U8, DType, dtype_of
from epigemm.spec.epilogue.reductions import Reduction
from epigemm.spec.operand import Operand, Pair
from epigemm.spec.quantization import PARTS, WHOLE, Scaling, block_count, in_bytes, zero_type

T = TypeVar("T")
U = TypeVar("U")


class Role(Enum):
    """What an operand is for."""

    A = auto()
    B = auto()
    D = auto()
    OFFSETS = auto()  # the row, or the element of K, at which each group ends
    M_INDICES = auto()  # for each of the M rows of a gathered A, where it lies in A's array
    K_INDICES = auto()  # the same for each of the K lines of a gathered A or B
    SCALES = auto()  # any part of a quantised A or B: its zero points and tensor's scale too
    OUTPUT = auto()

    @property
    def axes(self) -> str:
        """The loops that run over the rows and the columns of such an operand."""
        return {Role.A: "mk", Role.B: "kn", Role.K_INDICES: "kn"}.get(self, "mn")


DIMENSIONS = ("m", "n", "k", "batch")


class Extents(NamedTuple):
    """The sizes of one call, and the choices that can be made at launch.

    Each is a number on the host. Inside a kernel it is an MLIR value, unless it is compiled in.
    """

    m: Any
    n: Any
    k: Any
    batch: Any
    strides: Mapping[str, Any]  # the open ones, by names such as "stride_a" and "batch_stride_d0"
    split: Any = 1  # the most slices that K is cut into
    units: Any = 1  # the device's SMs, CUs or cores
    swapped: Any = 0  # 1 if the first of an interleaved pair is the odd columns
    cache: Any = 0  # the bytes of L2 that a CPU's thread has, or 0 for what its level usually has

    @property
    def work(self) -> int:
        """The FLOPs of the call, with the epilogue counted as 16 more steps of K."""
        return int(2 * self.batch * self.m * self.n * (self.k + 16))

    def named(self, name: str) -> Any:
        return self.strides[name] if name in self.strides else getattr(self, name)

    def with_values(self, values: Mapping[str, Any]) -> "Extents":
        strides = {name: value for name, value in values.items() if name not in self._fields}
        others = {name: value for name, value in values.items() if name not in strides}
        return self._replace(strides={**self.strides, **strides}, **others)


@dataclass(frozen=True)
class Signature(Generic[T]):
    """One item for each operand of a kernel. Iterating gives them in the order of their bindings.

    The items may be parameters, matrices, a caller's arrays or anything else that `map` makes.
    A pair of Bs has `b1`. The summed form, `a @ b + a1 @ b1`, has `a1` too. `scales` has the
    parts of each quantised factor in turn.
    """

    a: T
    b: T
    ds: tuple[T, ...]
    offsets: T | None
    outputs: tuple[T, ...]
    a1: T | None = None
    b1: T | None = None
    scales: tuple[T, ...] = ()
    indices: T | None = None

    @property
    def factors(self) -> tuple[T, ...]:
        return tuple([x for x in (self.a, self.b, self.a1, self.b1) if x is not None])

    @property
    def products(self) -> list[tuple[T, T]]:
        """The A and the B of each product."""
        if self.a1 is None and self.b1 is None:
            return [(self.a, self.b)]
        a, b = (x if y is None else y for x, y in ((self.a, self.a1), (self.b, self.b1)))
        return [(self.a, self.b), (a, b)]

    @property
    def inputs(self) -> tuple[T, ...]:
        of_groups = [x for x in (self.offsets, self.indices) if x is not None]
        return *self.factors, *self.ds, *of_groups, *self.scales

    def __iter__(self) -> Iterator[T]:
        return iter((*self.inputs, *self.outputs))

    def __len__(self) -> int:
        return len(self.inputs) + len(self.outputs)

    def of(self, items: Iterable[U]) -> "Signature[U]":
        """Names `items`, which come in the order of the bindings."""
        rest = iter(items)
        a, b = next(rest), next(rest)
        a1, b1 = (None if x is None else next(rest) for x in (self.a1, self.b1))
        ds = tuple(next(rest) for _ in self.ds)
        offsets, indices = (None if x is None else next(rest) for x in (self.offsets, self.indices))
        scales = tuple(next(rest) for _ in self.scales)
        return Signature(a, b, ds, offsets, tuple(rest), a1, b1, scales, indices)

    def map(self, function: Callable[[T], U]) -> "Signature[U]":
        return self.of(map(function, self))


class Matrix(NamedTuple):
    """An operand with its extents and strides, both in elements.

    Inside a kernel, those that depend on a size passed at launch are MLIR values.
    """

    name: str
    role: Role
    binding: int
    axes: str  # the loops over its rows and its columns, such as "mk"
    dtype: DType
    layout: str
    shape: tuple[Any, Any, Any]  # batch, rows, columns
    strides: tuple[Any, Any, Any]  # 0 where it is broadcast
    region: str | None = None  # of the workspace, if a kernel finds it there
    step: int = 1  # as in its Operand; the strides allow for it already
    scaling: "Scaling[Matrix] | None" = None  # if it is quantised; `dtype` is then its codes'

    @property
    def span(self) -> Any:
        """The number of elements from its first to its last. The last row has no gap after it."""
        if any(isinstance(extent, int) and extent == 0 for extent in self.shape):
            return 0
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def own_shape(self) -> tuple[int, ...]:
        """Its shape, with extent 1 wherever it is broadcast."""
        if 0 in self.shape:  # its strides may be 0 without any broadcast
            return self.shape
        return tuple(n if step else 1 for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def byte_span(self) -> Any:
        return self.dtype.bytes_for(self.span)

    @property
    def leading_stride(self) -> Any:
        """From one contiguous row or column to the next."""
        return self.strides[1 if self.layout == "R" else 2]

    @property
    def is_k_major(self) -> bool:
        """Whether consecutive elements of K are next to each other in memory."""
        return self.axes[self.layout == "R"] == "k"

    def in_bytes(self) -> "Matrix":
        """The array that holds it. That is the matrix itself, but for 4-bit codes and e8m0."""
        dtype, shape, strides = in_bytes(self.dtype, self.layout, self.shape, self.strides)
        return self._replace(dtype=dtype, shape=shape, strides=strides)

    def interleaved(self) -> "Matrix":
        """For the first B of an interleaved pair: the matrix of 2N columns that holds both."""
        (batch, rows, columns), (batch_step, row_step, _) = self.shape, self.strides
        shape, strides = (batch, rows, 2 * columns), (batch_step, row_step, 1)
        return self._replace(shape=shape, strides=strides, step=1)

    def transposed(self) -> "Matrix":
        (batch, rows, columns), (batch_step, row_step, column_step) = self.shape, self.strides
        return self._replace(
            axes=self.axes[::-1],
            layout="C" if self.layout == "R" else "R",
            shape=(batch, columns, rows),
            strides=(batch_step, column_step, row_step),
            scaling=self.scaling and self.scaling.transposed(Matrix.transposed),
        )


class Parameter(NamedTuple):
    """An operand in its place in a problem, before the sizes of a call are known."""

    name: str  # "a", "d0", "offsets", "e1" and so on, for messages
    role: Role
    binding: int
    operand: Operand
    groups: int | None = None  # how many there are of it, if each group has its own
    reduction: Reduction | None = None
    scaling: "Scaling[Parameter] | None" = None  # of a quantised factor
    factor: "Parameter | None" = None  # that it is a part of; its own `operand` then says nothing

    @property
    def dtype(self) -> DType:
        if not self.factor:
            return dtype_of(self.operand.dtype)
        scales = dtype_of(self.factor.operand.scale_dtype)
        return {"scales": scales, "zeros": zero_type(self.factor.dtype)}.get(self._part, F32)

    @property
    def _part(self) -> str:
        return self.name.partition("_")[2]

    @property
    def inner_axis(self) -> str:
        """The axis along which its elements are next to each other."""
        return self.role.axes[self.operand.layout == "R"]

    @property
    def block_depth(self) -> int:
        """How much of K shares a scale of A or B. It is `WHOLE` for a plain one too."""
        return self.operand.block[self.role.axes.index("k")] if self.operand.block else WHOLE

    def reduces(self, axis: str) -> bool:
        return bool(self.reduction and axis in self.reduction.letters)

    def matrix(self, extents: Extents) -> Matrix:
        if self.factor:
            return self._part_of(self.factor, extents)
        operand, axes, batch = self.operand, self.role.axes, self.groups or extents.batch
        rows, columns = getattr(extents, axes[0]), getattr(extents, axes[1])

        def stride(field: str, packed: Any) -> Any:
            given = getattr(operand, field)
            return given or packed if isinstance(given, int) else extents.named(self.named(field))

        step = operand.step

        def spread(count: Any) -> Any:
            return count if step == 1 else count * step

        if operand.axes != "mn":
            row_step, column_step = step * (operand.axes == "m"), step * (operand.axes == "n")
            batch_step = spread({"m": rows, "n": columns, "": 1}[operand.axes])
        elif operand.layout == "R":
            row_step, column_step = stride("stride", spread(columns)), step
            batch_step = stride("batch_stride", rows * row_step)
        else:
            row_step, column_step = step, stride("stride", spread(rows))
            batch_step = stride("batch_stride", columns * column_step)
        is_one = operand.shared or (isinstance(batch, int) and batch == 1)
        shape = batch, rows, columns
        strides = 0 if is_one else batch_step, row_step, column_step
        return Matrix(
            self.name, self.role, self.binding, axes, self.dtype, operand.layout, shape, strides,
            step=step, scaling=self.scaling and self.scaling.map(lambda x: x.matrix(extents)),
        )  # fmt: skip

    def _part_of(self, factor: "Parameter", extents: Extents) -> Matrix:
        """A part has an element for each block. It is packed unless `extents` has its strides."""
        operand, axes, batch = factor.operand, factor.role.axes, factor.groups or extents.batch
        assert operand.block
        shape, steps, packed = [1, 1], [0, 0], 1
        if self._part != "tensor_scale":
            shape = list(map(block_count, map(extents.named, axes), operand.block))
            outer = operand.layout == "C"
            steps[not outer] = 1
            steps[outer] = extents.strides.get(self.named("stride"), shape[not outer])
            packed = shape[outer] * steps[outer]
        is_one = operand.shared or (isinstance(batch, int) and batch == 1)
        batch_step = 0 if is_one else extents.strides.get(self.named("batch_stride"), packed)
        return Matrix(
            self.name, self.role, self.binding, axes, self.dtype, operand.layout,
            (batch, shape[0], shape[1]), (batch_step, steps[0], steps[1]),
        )  # fmt: skip

    def named(self, field: str) -> str:
        """The name that one of its strides has among the `Extents`. A pair shares its strides."""
        if self.factor:  # and zero points share those of their scales
            return f"{field}_{self.name[0]}_{self._part.replace('zeros', 'scales')}"
        return f"{field}_{self.name[0] if self.role in (Role.A, Role.B) else self.name}"


def signature_of(
    a: Operand | Pair, b: Operand | Pair, ds: Sequence[Operand],
    outputs: Sequence[tuple[Operand, Reduction | None]], groups: int | None, k_groups: bool,
    has_indices: bool,
) -> Signature[Parameter]:  # fmt: skip
    """Gives a problem's operands their bindings, and adds those that its groups and codes need."""
    bindings = itertools.count()

    def parameter(name: str, role: Role, operand: Operand, reduction: Any = None) -> Parameter:
        count = groups if may_be_per_group(role, operand) else None
        return Parameter(name, role, next(bindings), operand, count, reduction)

    def with_parts(factor: Parameter) -> Parameter:
        operand, blank = factor.operand, Operand(U8, axes="")
        if not operand.block:
            return factor
        parts: list[Any] = [
            Parameter(f"{factor.name}_{x}", Role.SCALES, next(bindings), blank, factor=factor)
            if x == "scales" or getattr(operand, x)
            else None
            for x in PARTS
        ]
        return factor._replace(scaling=Scaling(operand.block, operand.layout, *parts))

    given = ("a", Role.A, a), ("b", Role.B, b)
    a0, b0 = (parameter(name, role, x[0] if isinstance(x, Pair) else x) for name, role, x in given)
    a1, b1 = (
        parameter(f"{name}1", role, x[1]) if isinstance(x, Pair) else None
        for name, role, x in given
    )
    sides = tuple(parameter(f"d{i}", Role.D, d) for i, d in enumerate(ds))
    offsets = indices = None
    if groups or k_groups:
        offsets = parameter("offsets", Role.OFFSETS, Operand(I32, axes=""))
    if has_indices:
        role = Role.K_INDICES if k_groups else Role.M_INDICES
        indices = parameter("indices", role, Operand(I32, axes="m", shared=True))
    a0, b0, a1, b1 = with_parts(a0), with_parts(b0), a1 and with_parts(a1), b1 and with_parts(b1)
    scales = tuple(x for y in (a0, b0, a1, b1) if y and y.scaling for x in y.scaling.parts)
    es = tuple(parameter(f"e{i or ''}", Role.OUTPUT, *e) for i, e in enumerate(outputs))
    return Signature(a0, b0, sides, offsets, es, a1, b1, scales, indices)


def may_be_per_group(role: Role, operand: Operand) -> bool:
    """Whether each group may have its own. The groups share out the rows of one with an M axis."""
    return role is Role.B or (role is not Role.OUTPUT and "m" not in operand.axes)


def of_output(per_axis: Sequence[T], axes: str, reduction: Reduction | None) -> tuple[T, ...]:
    """Takes the product's extents or strides, and keeps those of the axes that an output has.

    `axes` has a letter for each entry, as "bbmn" does.
    """
    reduced = reduction.letters if reduction else ""
    return tuple(x for x, axis in zip(per_axis, axes, strict=True) if axis not in reduced)
