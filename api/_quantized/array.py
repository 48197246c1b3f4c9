"""`eg.Quantized`: a matrix of codes and scales, its views, and its moves between devices."""

import operator
from collections.abc import Mapping, Sequence
from functools import partial
from math import gcd, prod
from typing import Any

import numpy as np

from epigemm._quantized import parts as _parts
from epigemm._quantized.checkpoints import read_weight
from epigemm.spec.arrays.quantized import Format, Order, QuantizedArray
from epigemm.spec.arrays.views import locate
from epigemm.spec.dtypes import (
    BF16,
    CODE_TYPES,
    E4M3,
    E4M3_FNUZ,
    E8M0,
    F16,
    F32,
    F64,
    SCALE_TYPES,
    U8,
    DType,
    dtype_of,
)
from epigemm.spec.errors import UsageError, UsageTypeError, brief
from epigemm.spec.limits import ceil_div
from epigemm.spec.quantization import WHOLE, Block, block_count, read_block, zero_type

_ELEMENTS_AT_ONCE = 2**23  # that `dequantize` holds in float64


class Quantized(QuantizedArray):
    """The matrix `(code - zero) * scale * tensor_scale`, or a stack of them, as an A or a B.

    `block` has the rows and columns that share a scale, with -1 for a whole axis. The last block of
    an axis may be short. `scales` and `zeros` have one value for each block, and `tensor_scale` is
    a number, or has one for each matrix of a stack.

    4-bit codes are uint8, two to a byte along the last axis, the low nibble first, and `dtype` says
    which they are. uint8 scales are e8m0, unless `scale_dtype` names an fp8 type.
    """

    _turned: "Quantized | None" = None

    def __init__(
        self, codes: Any, scales: Any, *, block: Sequence[int], dtype: Any = None,
        scale_dtype: Any = None, zeros: Any = None, tensor_scale: Any = None,
    ) -> None:  # fmt: skip
        stored, dtype = _read_codes(codes, dtype)
        strides = locate(stored, "codes")[0].strides
        is_column_major = dtype.bits == 8 and strides[-2] == 1 and strides[-1] != 1
        scales, scale_dtype = _read_scales(_parts.beside(stored, scales, "scales"), scale_dtype)
        flags = zeros is not None, tensor_scale is not None
        form = Format(dtype, scale_dtype, read_block(block), "RC"[is_column_major], *flags)
        shape = (*stored.shape[:-1], stored.shape[-1] * 8 // dtype.bits)
        parts = [_for_each_block("scales", scales, shape, form)]
        if zeros is not None:
            zeros = _read_zeros(_parts.beside(stored, zeros, "zeros"), dtype)
            parts.append(_for_each_block("zeros", zeros, shape, form))
        parts = _parts.laid_alike(parts, form.layout)
        if tensor_scale is not None:
            parts.append(_read_tensor_scale(tensor_scale, stored))
        own = in_native_fp8(of_parts(form, stored, parts))
        super().__init__(own._format, own._stored, own._parts)

    @staticmethod
    def from_checkpoint(
        tensors: Mapping[str, Any], quantization_config: Mapping[str, Any]
    ) -> "Quantized":
        """The [N, K] weight of one layer, or [E, N, K] of a stack of experts.

        `tensors` has the layer's arrays by their last names, such as "qweight" and "scales".
        `quantization_config` is that entry of the model's config.json.
        """
        x, home = read_weight(tensors, quantization_config)
        w = Quantized(
            x.codes,
            x.scales,
            block=x.block,
            dtype=x.dtype,
            zeros=x.zeros,
            tensor_scale=x.tensor_scale,
        )[..., : x.columns]
        w._order = None if x.order is None else Order.of(-1, x.order)
        return beside(home, w)

    @staticmethod
    def stack(ws: Sequence["Quantized"]) -> "Quantized":
        """Copies matrices of one shape and format into a stack, as of experts."""
        if not isinstance(ws, Sequence) or not ws or not all(isinstance(x, Quantized) for x in ws):
            raise UsageTypeError(f"ws is {brief(ws)}; give a list of one eg.Quantized or more")
        first, form = ws[0], ws[0]._format
        for index, x in enumerate(ws):
            if (repr(x), x._format, x._place) != (repr(first), form, first._place):
                raise UsageError(
                    f"ws[0] is {first!r} and ws[{index}] is {x!r}; all of a stack have one shape, "
                    "format, layout, device and array library"
                )
            if (x._order and x._order.digest) != (first._order and first._order.digest):
                raise UsageError(
                    f"ws[0] and ws[{index}] come from a checkpoint with desc_act and have K in "
                    "different orders, so they cannot be one stack; multiply them one by one"
                )
        stored = _parts.stacked([x._stored for x in ws], form.layout, _parts.LINE_ALIGNMENT)
        each = zip(*(x._parts_of_each_matrix() for x in ws), strict=True)
        return of_parts(form, stored, [_parts.stacked(x, form.layout) for x in each], first._order)

    # What it is

    @property
    def shape(self) -> tuple[int, ...]:
        return self._format.shape_of(self._stored.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> str:
        """The name of its codes' type."""
        return self._format.dtype.name

    @property
    def block(self) -> Block:
        return self._format.block

    @property
    def device(self) -> str:
        return self._place[1]

    @property
    def nbytes(self) -> int:
        """The bytes of its codes, its scales and any other parts."""
        arrays = (self._stored, *self._parts, *([self._order.indices] if self._order else []))
        return sum(prod(x.shape) * x.itemsize for x in arrays)

    @property
    def _place(self) -> tuple[str, str]:
        view = locate(self._stored, "codes")[0]
        return view.library, view.device

    def __repr__(self) -> str:
        form = self._format
        extras = ", zeros" * form.zeros + ", a tensor scale" * form.tensor_scale
        return (
            f"<Quantized {form.dtype} {self.shape} in blocks of {form.block}, with "
            f"{form.scale_dtype} scales{extras}, on {self.device}>"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return of_parts, (self._format, self._stored, self._parts, self._order)

    def dequantize(self, dtype: Any = "f32") -> Any:
        """The matrix as a plain array of its own library and device."""
        wanted, rows, result = dtype_of(dtype, "dtype", (F32, F16, BF16, F64)), self.shape[-2], []
        if self._order and self._order.axis == -2:
            return self.mT.dequantize(dtype).swapaxes(-1, -2)
        granule = 2 * max(self.block[0], 1)
        height = max(_ELEMENTS_AT_ONCE * rows // max(prod(self.shape), 1) // granule, 1) * granule
        for top in range(0, max(rows, 1), height):
            part = self[..., top : top + height, :]
            values = part.decoded(partial(_parts.beside, self._stored, name="a table"))
            result.append(_parts.converted(values, wanted))
        return _parts.joined(result, -2)

    # Views

    @property
    def mT(self) -> "Quantized":
        """The view with the last two axes swapped. It is kept, since each call asks for it."""
        if _parts.is_traced():
            return self._transposed()
        if self._turned is None:
            self._turned = self._transposed()
        return self._turned

    def _transposed(self) -> "Quantized":
        stored, *parts = [x.swapaxes(-1, -2) for x in (self._stored, *self._parts)]
        order = self._order and self._order._replace(axis=-3 - self._order.axis)
        return of_parts(self._format.transposed(), stored, parts, order)

    @property
    def T(self) -> "Quantized":
        return self.mT

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> "Quantized":
        """A view. A stack takes numbers and slices, and a matrix's own two axes take slices."""
        *of_stack, rows, columns = _for_each_axis(index, self.shape)
        own = self
        if any(x != slice(None) for x in of_stack):
            parts = [x[(*of_stack, ...)] for x in self._parts_of_each_matrix()]
            own = of_parts(self._format, self._stored[(*of_stack, ...)], parts, self._order)
        own = own if rows == slice(None) else own._rows(rows)
        return own if columns == slice(None) else own.mT._rows(columns).mT

    def _rows(self, index: slice) -> "Quantized":
        form, stored, rows = self._format, self._stored, range(self.shape[-2])[index]
        if self._order and self._order.axis == -2:
            raise UsageError("a checkpoint with desc_act has its K sorted, so K cannot be sliced")
        first, stop, step = (rows[0], rows[-1] + 1, rows.step) if rows else (0, 0, 1)
        own = slice(first, stop, step)
        if form.dtype.bits < 8 and form.layout == "C":
            if first % 2 or (step > 1 and len(rows) > 1):
                raise UsageError(
                    f"the index is {brief(index)}, but 4-bit codes lie two to a byte along that "
                    "axis; start at an even number, with a step of 1"
                )
            own, form = slice(first // 2, ceil_div(stop, 2)), form._replace(is_odd=bool(stop % 2))
        (length, width), parts = form.block, [*self._parts]
        for_blocks = slice(1 + form.zeros)
        # A first half gets the blocks that the second does, so that the two are a pair.
        is_half = (first, 2 * stop, step) == (0, self.shape[-2], 1)
        cut = stop if is_half and not (form.layout == "C" and form.is_odd) else first
        if length == WHOLE:
            pass
        elif step % length == 0:  # each row has a block to itself
            blocks = slice(first // length, ceil_div(stop, length), step // length)
            parts[for_blocks], length = [x[..., blocks, :] for x in parts[for_blocks]], 1
        elif length % step == 0 and cut % length < step:
            blocks = slice(first // length, ceil_div(stop, length))
            parts[for_blocks] = [x[..., blocks, :] for x in parts[for_blocks]]
            length //= step
        else:  # it is cut inside a block, so it gets smaller blocks, and a copy of their scales
            finer = gcd(cut, length) if step == 1 else 1
            chosen = np.array(rows[::finer], np.int64) // length
            copies = [_parts.rows_of(x, chosen) for x in parts[for_blocks]]
            parts[for_blocks], length = _parts.laid_alike(copies, form.layout), finer
        form = form._replace(block=(length, width))
        return of_parts(form, stored[..., own, :], parts, self._order)

    def _parts_of_each_matrix(self) -> list[Any]:
        """The parts, with one tensor scale for each matrix even if they share it."""
        batch = self._stored.shape[:-2]
        return [_parts.broadcast(x, (*batch, *x.shape[-2:])) for x in self._parts]

    # Devices

    def to(self, device: Any) -> "Quantized":
        """The same matrix on a device, such as "cpu" or "hip:0". On a GPU, PyTorch holds it."""
        if (place := _parts.place_named(device)) == _parts.place_of(self._stored):
            return self
        own = portable(self)
        return _with_codes(_parts.moved(own._stored, place, own._format.layout), own)


def beside(array: Any, w: Quantized) -> Quantized:
    """Takes a Quantized of NumPy's arrays, and puts it in the library and device of `array`."""
    if (place := _parts.place_of(array)) != "cpu":
        return w.to(place)
    return _with_codes(_parts.beside(array, w._stored, "codes"), w)


def _with_codes(stored: Any, w: Quantized) -> Quantized:
    """`w` with a copy of its codes, to which its other arrays follow."""
    follow = partial(_parts.beside, stored, name="the scales", may_move=True)
    parts, count = [*map(follow, w._parts)], 1 + w._format.zeros
    parts[:count] = _parts.laid_alike(parts[:count], w._format.layout)
    order = w._order and w._order._replace(indices=follow(w._order.indices))
    return in_native_fp8(of_parts(w._format, stored, parts, order))


def of_parts(
    form: Format, stored: Any, parts: Sequence[Any], order: Order | None = None
) -> Quantized:
    """Makes a Quantized of arrays that are known to fit its format."""
    own = object.__new__(Quantized)
    own._format, own._stored, own._parts, own._order = form, stored, tuple(parts), order
    return own


def in_native_fp8(w: Quantized) -> Quantized:
    """On the MI300 this copies OCP e4m3 codes to FNUZ, where the same bits have half the value.

    FNUZ has no -0, and those bits are its one NaN.
    """
    if w._format.dtype is not E4M3 or not _parts.wants_fnuz(w.device):
        return w
    codes = _parts.viewed(_parts.aligned(w._stored, w._format.layout), U8)
    codes[codes == 0x80] = 0
    codes[codes & 0x7F == 0x7F] = 0x80
    return _rescaled(w, codes, E4M3_FNUZ, 2.0)


def portable(w: Quantized) -> Quantized:
    """Undoes `in_native_fp8`, unless a code is FNUZ's 240, whose bits are NaN in OCP."""
    if w._format.dtype is not E4M3_FNUZ or not _parts.wants_fnuz(w.device):
        return w
    codes = _parts.viewed(_parts.aligned(w._stored, w._format.layout), U8)
    if (codes & 0x7F == 0x7F).any():
        return w
    codes[codes == 0x80] = 0x7F
    return _rescaled(w, codes, E4M3, 0.5)


def _rescaled(w: Quantized, codes: Any, dtype: DType, factor: float) -> Quantized:
    form, (scales, *others) = w._format, w._parts
    scales = _parts.laid_alike([factor * _parts.as_f32(scales, form.scale_dtype)], form.layout)
    form = form._replace(dtype=dtype, scale_dtype=F32)
    return of_parts(form, _parts.viewed(codes, dtype), [*scales, *others], w._order)


def _read_codes(codes: Any, dtype: Any) -> tuple[Any, DType]:
    codes = _parts.adopted(codes, "codes")
    own = _parts.type_of(codes, "codes")
    if codes.ndim < 2:
        raise UsageError(f"codes has shape {tuple(codes.shape)}; give a matrix, or a stack of them")
    if own is U8 and dtype is None:
        raise UsageTypeError("codes is uint8, so give its dtype: i4, u4, f4e2m1, i8 or an fp8 type")
    wanted = dtype_of(own if dtype is None else dtype, "the type of codes", CODE_TYPES)
    if own is not U8 and (wanted is not own or own.bits < 8):
        packing = ", two to a byte with the low nibble first" * (wanted.bits < 8)
        raise UsageTypeError(f"codes is {own}; give {wanted} codes as uint8{packing}")
    return codes if wanted.bits < 8 else _parts.viewed(codes, wanted), wanted


def _read_scales(scales: Any, scale_dtype: Any) -> tuple[Any, DType]:
    own = _parts.type_of(scales, "scales")
    usual = E8M0 if own is U8 else F32 if own is F64 else own
    wanted = dtype_of(
        usual if scale_dtype is None else scale_dtype, "the scales' type", SCALE_TYPES
    )
    if own is F64 and wanted is F32:  # as NumPy makes by default
        return _parts.converted(scales, F32), F32
    if own is not wanted and not (own is U8 and wanted.bits == 8):
        raise UsageTypeError(
            f"scales is {own}, but scale_dtype is {wanted}; convert them, or leave it out"
        )
    return _parts.viewed(scales, U8 if wanted is E8M0 else wanted), wanted


def _read_zeros(zeros: Any, codes: DType) -> Any:
    wanted = zero_type(codes)
    if not codes.is_integer:
        raise UsageError(f"{codes} codes have no zero points; leave zeros out")
    if _parts.is_of_type(zeros, wanted):
        return zeros
    values = _parts.as_f32(zeros, None)
    if not bool(
        ((values % 1 == 0) & (values >= wanted.info.min) & (values <= wanted.info.max)).all()
    ):
        raise UsageError(
            f"zeros holds {brief(zeros)}; the zero points of {codes} codes are whole numbers from "
            f"{wanted.info.min} to {wanted.info.max}, one for each block"
        )
    return _parts.converted(values, wanted)


def _read_tensor_scale(given: Any, codes: Any) -> Any:
    """As f32 of shape [*batch, 1, 1], with extents of 1 if a stack shares it."""
    batch = tuple(codes.shape[:-2])
    values = _parts.as_f32(_parts.beside(codes, given, "tensor_scale", may_move=True), None)
    if (count := prod(values.shape)) != 1 and (count, tuple(values.shape[: len(batch)])) != (
        prod(batch),
        batch,
    ):
        raise UsageError(
            f"tensor_scale has shape {tuple(values.shape)}; give one number"
            + f", or one for each matrix, in shape {batch}" * bool(batch)
        )
    return values.reshape(*(batch if count != 1 else [1] * len(batch)), 1, 1)


def _for_each_block(name: str, part: Any, shape: tuple[int, ...], form: Format) -> Any:
    """Checks a part's shape. It may lack the axes along which there is only one block."""
    blocks, given = tuple(map(block_count, shape[-2:], form.block)), tuple(part.shape)
    wanted = (*shape[:-2], *blocks)
    kept = [n for n, length in zip(blocks, form.block, strict=True) if length != WHOLE]
    if given not in (wanted, (*shape[:-2], *kept)) and not prod(given) == prod(wanted) == 1:
        raise UsageError(
            f"{name} has shape {given}; {form.dtype} codes of shape {shape} in blocks of "
            f"{form.block} need {wanted}"
        )
    return part if given == wanted else part.reshape(wanted)


def _for_each_axis(index: Any, shape: tuple[int, ...]) -> list[Any]:
    """An index with one number or slice for each axis."""
    items = [*index] if isinstance(index, tuple) else [index]
    at = next((i for i, x in enumerate(items) if x is ...), len(items))
    rest = items[at + 1 :]
    items = [*items[:at], *[slice(None)] * (len(shape) - at - len(rest)), *rest]
    if len(items) > len(shape):
        raise UsageError(f"the index is {brief(index)}, but the shape is only {shape}")
    for axis, (x, extent) in enumerate(zip(items, shape, strict=True)):
        if isinstance(x, slice) and (x.step is None or x.step > 0):
            continue
        is_number = (
            hasattr(x, "__index__") and not isinstance(x, bool) and not getattr(x, "ndim", 0)
        )
        if not is_number or axis >= len(shape) - 2:
            raise UsageTypeError(
                f"the index is {brief(index)}; a Quantized takes rising slices, and a number for "
                "an axis of a stack, as in w[e, 0::2]"
            )
        items[axis] = number = operator.index(x)
        if not -extent <= number < extent:
            raise IndexError(f"the index is {number}, but that axis has {extent} matrices")
    return items
