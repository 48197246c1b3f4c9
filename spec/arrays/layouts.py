"""Finds the Operand that says how an array lies, or if none does, how its copy will."""

from functools import lru_cache

from epigemm.spec.arrays.strides import are_shared, batch_step_of
from epigemm.spec.arrays.views import View
from epigemm.spec.limits import MAX_DIMENSION
from epigemm.spec.operand import QUANTIZATION, Operand

cached_operand = lru_cache(maxsize=1024)(Operand)  # checking its fields anew would cost each new M


def operand_of(view: View, may_step: bool = False) -> Operand:
    """With `may_step`, an array that is every other element of another needs no copy."""
    if view.scaling:
        return _quantized_operand(view)
    shared, step = not any(view.strides[:-2]), 1
    (rows, columns), (row_step, column_step) = view.shape[-2:], view.strides[-2:]
    if not view.plain:
        return cached_operand(view.dtype, shared=shared)  # it will be copied
    if may_step and column_step == 2 and (rows == 1 or row_step >= 2 * columns) and columns > 1:
        layout, step, stride, extent, count = "R", 2, row_step, 2 * columns, rows
    elif column_step == 1 or columns == 1:
        layout, stride, extent, count = "R", row_step, columns, rows
    elif row_step == 1 or rows == 1:
        layout, stride, extent, count = "C", column_step, rows, columns
    elif may_step and row_step == 2 and column_step >= 2 * rows:
        layout, step, stride, extent, count = "C", 2, column_step, 2 * rows, columns
    else:
        return cached_operand(view.dtype, shared=shared)  # it will be copied
    if count <= 1 or not extent <= stride <= MAX_DIMENSION:
        stride = extent
    batch_step = batch_step_of(view)
    is_packed = batch_step == count * stride
    if batch_step is None or not (is_packed or 0 <= batch_step <= MAX_DIMENSION):
        return cached_operand(view.dtype, layout, shared=shared)  # it will be copied
    batch_stride = 0 if is_packed else batch_step
    return cached_operand(view.dtype, layout, stride, "mn", shared, batch_stride, step)


def d_operand_of(view: View, may_step: bool) -> Operand:
    """A D's view has a stride of 0 along each axis that it does not vary along."""
    axes = "".join(axis for axis, step in zip("mn", view.strides[-2:], strict=True) if step)
    if axes == "mn":
        return operand_of(view, may_step)
    # A lone column's step is only its stride, and one value of that deserves no other kernel.
    step = 2 if may_step and view.plain and 2 in view.strides[-2:] and view.shape[-1] > 1 else 1
    return cached_operand(view.dtype, axes=axes, shared=not any(view.strides[:-2]), step=step)


def _quantized_operand(view: View) -> Operand:
    """The layout of a quantised factor is its own. A copy can only change its strides."""
    assert view.scaling
    layout = view.scaling.layout
    outer, inner = (-2, -1) if layout == "R" else (-1, -2)
    extent, count, stride = view.shape[inner], view.shape[outer], view.strides[outer]
    is_contiguous = view.plain and (view.strides[inner] == 1 or extent == 1)
    if count <= 1 or not (is_contiguous and extent <= stride <= MAX_DIMENSION):
        stride = extent + extent % 2 * (view.dtype.bits < 8)
    batch_step = batch_step_of(view) or 0
    has_gaps = is_contiguous and 0 < batch_step <= MAX_DIMENSION and batch_step != count * stride
    quantization = [getattr(view, name) for name in QUANTIZATION]
    shared, batch_stride = are_shared(view), batch_step if has_gaps else 0
    return cached_operand(view.dtype, layout, stride, "mn", shared, batch_stride, 1, *quantization)


def spelled_type(view: View) -> str:
    return _quantized_operand(view).spelled_type if view.scaling else view.dtype.name
