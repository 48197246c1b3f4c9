"""The arrays of a grouped product: stacked weights, and the row at which each group ends."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from epigemm.spec.arrays import dlpack
from epigemm.spec.arrays.arguments import Arguments, factor_views, plain_view
from epigemm.spec.arrays.strides import broadcast
from epigemm.spec.arrays.views import View, byte_bounds, locate, to_numpy
from epigemm.spec.dtypes import I32
from epigemm.spec.epilogue.reductions import Reduction
from epigemm.spec.epilogue.tracer import is_number
from epigemm.spec.errors import UsageError, UsageTypeError, brief
from epigemm.spec.limits import MAX_DIMENSION, MAX_GATHERED_BYTES, MAX_GROUPS
from epigemm.spec.operand import Operand
from epigemm.spec.pairs import Addends
from epigemm.spec.signature import Signature


class Groups(NamedTuple):
    """Takes the place of a call's offsets for the internal forms. Its arrays are vectors of i32.

    With `along_k`, A is [M, K] and B is [K, N]. Each group has its own range of K, and its own
    matrix in the result. With `indices`, grouped line i of the `gathered` factor is line
    `indices[i]` of its array. Kernels trust them: each must be valid, even past the last group.
    """

    ends: Any
    indices: Any = None
    gathered: str = ""  # "a" or "b"
    along_k: bool = False


def arrays_of(offsets: Any) -> Sequence[Any]:
    """The arrays of a call's offsets or `Groups`, in the order of their bindings."""
    return offsets[: 2 if offsets.gathered else 1] if type(offsets) is Groups else [offsets]


def arguments_for(
    a: Any, b: Any, ds: Sequence[Any], offsets: Any, out: Any = None,
    reductions: Sequence[Reduction | None] = (),
) -> Arguments:  # fmt: skip
    """The arguments of any call. `offsets` is None, an array or `Groups`."""
    if offsets is None:
        return Arguments(a, b, ds, out, reductions)
    if type(offsets) is Groups:
        kind = _GroupedAlongK if offsets.along_k else _GatheredRows
        return kind(a, b, ds, offsets, out, reductions)
    return GroupedArguments(a, b, ds, offsets, out, reductions)


class GroupedArguments(Arguments):
    """The arrays of a grouped product, with the groups as the batch axis.

    B has a matrix for each group. A, the outputs and each D that has rows are broadcast along that
    axis, because the groups divide their rows between them.
    """

    def __init__(
        self, a: Any, b: Any, ds: Sequence[Any], offsets: Any, out: Any = None,
        reductions: Sequence[Reduction | None] = (),
    ) -> None:  # fmt: skip
        a_view, b_view, *_ = factor_views(a, b)
        a_shape, b_shape = a_view.shape, b_view.shape
        if (len(a_shape), len(b_shape)) != (2, 3) or not 1 <= b_shape[0] <= MAX_GROUPS:
            raise UsageError(
                f"a has shape {a_shape} and b has shape {b_shape}; with offsets, a must be "
                f"[rows, K] and b [groups, K, N], with 1 to {MAX_GROUPS} groups"
            )
        self.groups = b_shape[0]
        super().__init__(a, b, ds, out, reductions)
        self.batch_count = 1
        ends, _ = locate(offsets, "offsets")
        if ends.shape != (self.groups,):
            raise UsageError(
                f"offsets has shape {ends.shape}; give the end of each of b's {self.groups} "
                "groups, with no 0 before them"
            )
        self.offsets = _for_each_group(ends, self._shape)

    def like(self, inputs: Sequence[Any]) -> "GroupedArguments":
        a, b, *ds, offsets = self._regrouped(inputs)
        return GroupedArguments(a, b, ds, offsets)

    def _axis_letters(self) -> str:
        return "_mn"

    def _d(self, name: str, d: Any) -> View:
        view = None if is_number(d) else plain_view(d, name)
        if view and view.shape in ((self.groups, 1, self.n), (self.groups, 1, 1)):
            return broadcast(view, self._shape)
        try:
            return super()._d(name, d)
        except UsageError as refusal:
            raise UsageError(f"{refusal}; a D for each group is [groups, 1, N or 1]") from None


class _GatheredRows(GroupedArguments):
    def __init__(self, a: Any, b: Any, ds: Sequence[Any], groups: Groups, *rest: Any) -> None:
        own, indices = plain_view(a, "a"), locate(groups.indices, "indices")[0]
        super().__init__(
            own._replace(shape=(*indices.shape, own.shape[1])), b, ds, groups.ends, *rest
        )
        _gather(self, "a", own, indices)

    def operands(self) -> Signature[Operand]:
        found = super().operands()
        return replace(found, a=_in_layout(found.a, "R"))


class _GroupedAlongK(Arguments):
    """The groups are a batch that shares A and B."""

    k_groups = True

    def __init__(self, a: Any, b: Any, ds: Sequence[Any], groups: Groups, *rest: Any) -> None:
        own = {"a": plain_view(a, "a"), "b": plain_view(b, "b")}
        ends, _ = locate(groups.ends, "offsets")
        shapes = {name: view.shape for name, view in own.items()}
        if name := groups.gathered:
            indices = locate(groups.indices, "indices")[0]
            k = indices.shape[0]
            shapes[name] = (shapes["a"][0], k) if name == "a" else (k, shapes["b"][1])
        a, b = (broadcast(own[x]._replace(shape=y), (*ends.shape, *y)) for x, y in shapes.items())
        super().__init__(a, b, ds, *rest)
        self.offsets = _for_each_group(ends, self._shape)
        if name:
            _gather(self, name, own[name], indices)

    def without_batch(self) -> Arguments:
        return self

    def operands(self) -> Signature[Operand]:
        found = super().operands()
        return replace(found, a=_in_layout(found.a, "C"), b=_in_layout(found.b, "R"))


def _gather(arguments: Arguments, name: str, own: View, indices: View) -> None:
    """Puts a gathered factor's own array in place of the matrix that it stands for."""
    low, high = byte_bounds(own, 0)
    size = max(high - low, own.dtype.bytes_for(own.shape[0] * own.shape[1]))  # or its copy's
    if size > MAX_GATHERED_BYTES:
        raise UsageError(f"{name} spans {size} bytes, and a gathered one must span under 2 GiB")
    batch = arguments.batch_shape
    setattr(arguments, name, broadcast(own, (*batch, *own.shape)))
    column = indices._replace(shape=(*indices.shape, 1), strides=(*indices.strides, 0))
    arguments.gathered, arguments.indices = name, broadcast(column, (*batch, *column.shape))


def _in_layout(operand: Operand, layout: str) -> Operand:
    """An array that lies otherwise is copied."""
    return operand if operand.layout == layout else Operand(operand.dtype, layout, shared=True)


def _for_each_group(ends: View, shape: tuple[int, ...]) -> View:
    return broadcast(ends._replace(shape=(*ends.shape, 1, 1), strides=(*ends.strides, 0, 0)), shape)


def as_offsets(offsets: Any, a: Any) -> Any:
    """Converts the offsets to an i32 array.

    Offsets on the host are checked. Reading those on a GPU would stall it, so they only saturate.
    """
    if isinstance(offsets, list | tuple | range):
        offsets = np.array(offsets)
    dtype = getattr(offsets, "dtype", "int32")
    name = str(getattr(dtype, "name", dtype)).removeprefix("torch.")  # whatever its byte order
    if not name.startswith(("int", "uint")):
        raise UsageTypeError(f"offsets holds {name}; give integers")
    if name != "int32":
        offsets = _narrowed(offsets, name, a)
    view, _ = locate(offsets, "offsets")
    if view.dtype is not I32:
        raise UsageTypeError(f"offsets holds {view.dtype}; give integers")
    if view.device == "cpu":
        _check(to_numpy(offsets, "offsets").ravel().tolist(), a)
    return offsets


def _narrowed(offsets: Any, name: str, a: Any) -> Any:
    """Converts other integers to i32 without letting any wrap round into a valid offset."""
    if (torch := sys.modules.get("torch")) and isinstance(offsets, torch.Tensor):
        if offsets.is_cpu:
            _check(offsets.reshape(-1).tolist(), a)
        wide = offsets.long()  # PyTorch can neither compare nor clamp its wider unsigned types
        if name == "uint64":
            wide = wide.masked_fill(wide < 0, MAX_DIMENSION)
        return wide.clamp(0, MAX_DIMENSION).int()
    if hasattr(offsets, "__dlpack__") and not isinstance(offsets, np.ndarray):
        if dlpack.DRIVERS.get(offsets.__dlpack_device__()[0]) != "cpu":
            may_wrap = name in ("uint32", "int64", "uint64")
            return (offsets.clip(0, MAX_DIMENSION) if may_wrap else offsets).astype("int32")
        offsets = np.from_dlpack(offsets)
    _check(np.ravel(offsets).tolist(), a)
    return np.asarray(offsets, np.int32)


def _check(ends: list[int], a: Any) -> None:
    rows = (*locate(a.first if type(a) is Addends else a, "a")[0].shape, 0)[0]
    if [0, *ends, rows] != sorted([0, *ends, rows]):
        raise UsageError(
            f"offsets is {brief(ends)}; give each group's end, as cumsum(sizes) does: they "
            f"never fall, and go from 0 to a's {rows} rows"
        )
