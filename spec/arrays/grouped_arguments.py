"""The arrays of a grouped product: stacked weights, and the row at which each group ends."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from epigemm.spec.arrays import dlpack
from epigemm.spec.arrays.arguments import Arguments, broadcast, factor_views, plain_view
from epigemm.spec.arrays.views import View, locate, to_numpy
from epigemm.spec.dtypes import I32
from epigemm.spec.epilogue.reductions import Reduction
from epigemm.spec.errors import UsageError, UsageTypeError, brief
from epigemm.spec.limits import MAX_DIMENSION, MAX_GROUPS
from epigemm.spec.pairs import Addends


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
        per_group = ends._replace(shape=(self.groups, 1, 1), strides=(*ends.strides, 0, 0))
        self.offsets = broadcast(per_group, self._shape)

    def like(self, inputs: Sequence[Any]) -> "GroupedArguments":
        a, b, *ds, offsets = self._regrouped(inputs)
        return GroupedArguments(a, b, ds, offsets)

    def _axis_letters(self) -> str:
        return "_mn"

    def _d(self, name: str, d: Any) -> View:
        view = plain_view(d, name)
        if view.shape in ((self.groups, 1, self.n), (self.groups, 1, 1)):
            return broadcast(view, self._shape)
        try:
            return super()._d(name, d)
        except UsageError as refusal:
            raise UsageError(f"{refusal}; a D for each group is [groups, 1, N or 1]") from None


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
