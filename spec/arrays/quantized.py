"""A quantised array as a call sees it: a format, and the plain arrays that a kernel takes."""

import hashlib
import re
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from epigemm.spec.arrays.views import Encoded, View, locate, to_numpy
from epigemm.spec.dtypes import CODE_TYPES, SCALE_TYPES, DType, dtype_of
from epigemm.spec.errors import UsageError, UsageTypeError, brief
from epigemm.spec.pairs import Addends
from epigemm.spec.quantization import WHOLE, Block, Scaling, block_count, read_block
from epigemm.spec.signature import Matrix

_SPELLING = r"v1 (\w+) (\w+) (-?\d{1,10}) (-?\d{1,10}) ([RC])( zeros)?( tensor_scale)?( odd)?"


class Format(NamedTuple):
    """All that the views of a quantised array's codes and parts do not tell."""

    dtype: DType
    scale_dtype: DType
    block: Block
    layout: str  # "R" if the codes are contiguous along the last axis, and otherwise "C"
    zeros: bool = False
    tensor_scale: bool = False
    is_odd: bool = False  # whether the last byte of each line has only one 4-bit code

    @staticmethod
    def of(view: View) -> "Format":
        assert view.scaling
        block, layout, scales, *_ = view.scaling
        is_odd = view.dtype.bits < 8 and view.shape[-1 if layout == "R" else -2] % 2 == 1
        return Format(
            view.dtype, scales.dtype, block, layout, view.zeros, view.tensor_scale, is_odd
        )

    @staticmethod
    def for_matrix(matrix: Matrix) -> "Format | None":
        return Format.of(view_of(matrix)) if matrix.scaling else None

    @property
    def inner(self) -> int:
        """The axis along which the codes are contiguous."""
        return -1 if self.layout == "R" else -2

    @property
    def part_count(self) -> int:
        return 1 + self.zeros + self.tensor_scale

    def shapes(self, shape: Sequence[Any]) -> list[tuple[Any, ...]]:
        """The shapes of the stored codes and of the parts, for a matrix or a stack of `shape`."""
        stored, blocks = [*shape], (*shape[:-2], *map(block_count, shape[-2:], self.block))
        stored[self.inner] = self.dtype.bytes_for(stored[self.inner])
        return [
            (*stored,),
            *[blocks] * (1 + self.zeros),
            *[(*shape[:-2], 1, 1)] * self.tensor_scale,
        ]

    def shape_of(self, stored: Sequence[Any]) -> tuple[Any, ...]:
        """The shape of the matrix whose codes are stored in an array of this shape."""
        shape = [*stored]
        if self.dtype.bits < 8:
            shape[self.inner] = 2 * shape[self.inner] - (1 if self.is_odd else 0)  # for Dynamo
        return (*shape,)

    def __str__(self) -> str:
        """Text that `Format.read` takes back. Saved layers hold it, so it must not change."""
        rows, columns = self.block
        flags = " zeros" * self.zeros + " tensor_scale" * self.tensor_scale + " odd" * self.is_odd
        return f"v1 {self.dtype.name} {self.scale_dtype.name} {rows} {columns} {self.layout}{flags}"

    @staticmethod
    def read(text: str) -> "Format":
        if not (found := re.fullmatch(_SPELLING, text)):
            raise UsageError(f"{brief(text)} is no format of codes that this epigemm knows")
        codes, scales, rows, columns, layout, *flags = found.groups()
        types = (
            dtype_of(codes, "the codes", CODE_TYPES),
            dtype_of(scales, "the scales", SCALE_TYPES),
        )
        return Format(*types, read_block((int(rows), int(columns))), layout, *map(bool, flags))

    def transposed(self) -> "Format":
        block, layout = (self.block[1], self.block[0]), "C" if self.layout == "R" else "R"
        return Format(self.dtype, self.scale_dtype, block, layout, *self[4:])

    def scaling(self, parts: Sequence[Any]) -> Scaling[Any]:
        zeros, tensor_scale = parts[1] if self.zeros else None, parts[-1]
        return Scaling(
            self.block, self.layout, parts[0], zeros, tensor_scale if self.tensor_scale else None
        )


class Order(NamedTuple):
    """Says that an axis is stored sorted: its element i is element `indices[i]` of the true one."""

    axis: int  # -1 or -2
    indices: Any
    digest: bytes  # tells two orders apart without reading a GPU's memory

    @staticmethod
    def of(axis: int, indices: Any) -> "Order":
        values = to_numpy(indices, "the order").astype(np.int64)
        return Order(axis, indices, hashlib.sha256(values.tobytes()).digest())


class QuantizedArray(Encoded):
    """`stored` has the codes, as u8 if they have 4 bits. Each part has the same number of axes."""

    def __init__(
        self, form: Format, stored: Any, parts: tuple[Any, ...], order: Order | None = None
    ) -> None:
        self._format, self._stored, self._parts, self._order = form, stored, parts, order

    def view(self) -> View:
        form, codes = self._format, locate(self._stored, "the codes")[0]
        scales, *others = (locate(x, "the scales")[0] for x in self._parts)
        shape, strides = form.shape_of(codes.shape), codes.strides
        if form.dtype.bits < 8:
            inner = len(shape) + form.inner
            strides = tuple([x if axis == inner else 2 * x for axis, x in enumerate(strides)])
        scaling = form.scaling([scales._replace(dtype=form.scale_dtype), *others])
        return codes._replace(dtype=form.dtype, shape=shape, strides=strides, scaling=scaling)

    def values(self) -> NDArray[np.float64]:
        stored, *parts = (to_numpy(x, "the codes") for x in (self._stored, *self._parts))
        order = self._order and self._order._replace(indices=to_numpy(self._order.indices, "order"))
        return np.asarray(
            QuantizedArray(self._format, stored, (*parts,), order).decoded(np.asarray)
        )

    def decoded(self, placed: Callable[[NDArray[Any]], Any]) -> Any:
        """The values in float64, for NumPy or PyTorch. `placed` puts an array beside the codes."""
        form, shape = self._format, self._format.shape_of(self._stored.shape)
        zero = placed(np.zeros((1, 1), np.int32))  # adding it widens a byte to an index
        byte = placed(np.zeros(0, np.uint8)).dtype

        def picked(array: Any, axis: int, indices: Any) -> Any:
            return array[..., indices] if axis == -1 else array[..., indices, :]

        def looked_up(bits: Any, dtype: DType) -> Any:
            table = np.arange(2**dtype.bits, dtype=np.uint8).view(dtype.numpy)
            return placed(table.astype(np.float64))[bits]

        def for_each_code(part: Any) -> Any:
            for axis, length in zip((-2, -1), form.block, strict=True):
                if length not in (1, WHOLE):
                    part = picked(part, axis, placed(np.arange(shape[axis]) // length))
            return part

        codes = self._stored.view(byte) + zero
        if form.dtype.bits < 8:
            along = np.arange(shape[form.inner], dtype=np.int32)
            shifts = (along % 2 * 4).reshape(-1, *[1] * (form.inner == -2))
            codes = picked(codes, form.inner, placed(along // 2)) >> placed(shifts) & 15
        _, _, scales, zeros, tensor_scale = form.scaling(self._parts)
        with np.errstate(all="ignore"):
            if form.scale_dtype.bits == 8:
                scales = looked_up(scales.view(byte) + zero, form.scale_dtype)
            scales = scales * placed(np.ones((1, 1)))
            values = looked_up(codes, form.dtype)
            values -= 0 if zeros is None else for_each_code(zeros)
            values *= for_each_code(scales if tensor_scale is None else scales * tensor_scale)
        if order := self._order:
            values = picked(values, order.axis, order.indices.argsort())
        return values


def view_of(matrix: Matrix, skipped: int = 0) -> View:
    """The view of a host array that lies as `matrix` does, without the first `skipped` axes."""
    scaling = matrix.scaling and matrix.scaling.map(lambda x: view_of(x, skipped))
    shape, strides = matrix.shape[skipped:], matrix.strides[skipped:]
    return View("numpy", "cpu", matrix.dtype, shape, strides, scaling=scaling)


def assembled(formats: Sequence[Format | None], arrays: Sequence[Any]) -> list[Any]:
    """The inverse of `taken_apart`."""
    start = end = len(arrays) - sum(x.part_count for x in formats if x)
    inputs = [*arrays[:end]]
    for index, form in enumerate(formats):
        if form:
            parts = tuple(arrays[start : (start := start + form.part_count)])
            inputs[index] = QuantizedArray(form, arrays[index], parts)
    return inputs


def taken_apart(inputs: Sequence[Any], factors: int) -> tuple[Hashable, list[Any], bool]:
    """A key for the factors' formats, and a call's flat inputs as its kernel takes them.

    Each quantised factor gives way to its codes, and its parts go to the end. The last item says
    whether the factors must go through `in_one_order` first.
    """
    arrays, is_reordered = [*inputs], False
    formats: list[Format | None] = [None] * factors
    for index in range(factors):
        if isinstance(x := inputs[index], QuantizedArray):
            formats[index] = x._format
            arrays[index] = x._stored
            arrays += x._parts
            is_reordered = is_reordered or x._order is not None
    return tuple(formats), arrays, is_reordered


def in_one_order(a: Any, b: Any) -> tuple[Any, Any]:
    """Takes factors of which one has its K stored sorted, and gathers the other's K to match."""
    orders = [[getattr(x, "_order", None) for x in _each(y)] for y in (a, b)]
    is_in_b = any(orders[1])
    name, own, other = ("b", b, a) if is_in_b else ("a", a, b)
    order = next(filter(None, orders[is_in_b]))
    if any(not x or x.digest != order.digest for x in orders[is_in_b]):
        raise UsageError(f"{name}[0] and {name}[1] have K in different orders; make two calls")
    if order.axis != (-2 if is_in_b else -1):
        raise UsageError(
            f"{name} comes from a checkpoint with desc_act, so the axis that its groups run along "
            "must be K; transpose it, or use its dequantize()"
        )

    def gathered(x: Any) -> Any:
        view = locate(x, "a" if is_in_b else "b")[0]
        if view.scaling:
            raise UsageTypeError(
                f"{name} comes from a checkpoint with desc_act, so the other factor cannot be "
                "quantised; give it as floats"
            )
        axis = -1 if is_in_b or len(view.shape) < 2 else -2
        if view.shape[axis:][:1] != (len(order.indices),):
            return x  # the call refuses it
        if view.library == "torch":
            indices = sys.modules["torch"].as_tensor(order.indices, device=x.device)
            return x.index_select(axis, indices)
        return x.take(to_numpy(order.indices, "the order"), axis)

    own = _for_each(lambda x: QuantizedArray(x._format, x._stored, x._parts), own)
    other = _for_each(gathered, other)
    return (other, own) if is_in_b else (own, other)


def _each(factor: Any) -> Sequence[Any]:
    return factor if type(factor) in (tuple, Addends) else [factor]


def _for_each(function: Callable[[Any], Any], factor: Any) -> Any:
    first, *second = map(function, _each(factor))
    if type(factor) is Addends:
        return Addends(first, *second)
    return (first, *second) if second else first
