"""`eg.grouped_gemm`: products of different sizes under one epilogue."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from epigemm import _gemm, _lists
from epigemm.runtime.arrays import LIBRARIES
from epigemm.runtime.caller import warn_of_dropped_gradients
from epigemm.spec.arrays.arguments import as_sequence
from epigemm.spec.arrays.grouped_arguments import as_offsets
from epigemm.spec.arrays.views import byte_bounds, locate, packed_strides, to_numpy
from epigemm.spec.config import Config
from epigemm.spec.epilogue.expressions import EpilogueLike
from epigemm.spec.epilogue.tracer import is_number
from epigemm.spec.errors import UsageError, UsageTypeError, brief
from epigemm.spec.pairs import flattened


def grouped_gemm(
    a: Any,
    b: Any,
    *ds: Any,
    offsets: Any = None,
    epilogue: EpilogueLike = None,
    out: Any = None,
    out_dtype: Any = None,
    split_k: int | None = None,
    config: Config | None = None,
    device: Any = None,
) -> Any:
    """`eg.gemm` for each of several groups. The groups' numbers of rows are never compiled in.

    With `offsets`, `a` is [rows, K] and `b` is [groups, K, N], and group g has the rows from
    `offsets[g - 1]` up to `offsets[g]`. The result is [rows, N], with zeros past the last group. A
    D broadcasts to that, or is [groups, 1, N or 1]. `b` may be a pair, as in `eg.gemm`.

    Without, `a` is a list, and so is the result. `b`, each D and `out` are lists of the same
    length; an input that is not a list serves every group. On a GPU they share one launch.
    """
    warn_of_dropped_gradients("eg.grouped_gemm", (a, b, *ds), out)
    options = (epilogue, out_dtype, split_k, config, device)
    if offsets is not None:
        if isinstance(a, list | tuple) or isinstance(b, list):
            raise UsageTypeError("with offsets, a and b are arrays; for lists, leave offsets out")
        return _gemm.run([a, b, *ds], out, options, as_offsets(offsets, a))
    if not isinstance(a, list | tuple):
        raise UsageTypeError(f"a is {brief(a)}; give a list of arrays, or give offsets=")
    if not isinstance(out, list | tuple | None):
        raise UsageTypeError(f"out is {brief(out)}; give a list, with an entry for each group")
    named = {"a": a, "b": b, **{f"d{index}": d for index, d in enumerate(ds)}}
    columns = [_for_each_group(name, value, len(a)) for name, value in named.items()]
    inputs = [list(group) for group in zip(*columns, strict=True)]
    return _run_each(inputs, _for_each_group("out", out, len(a)), options)


def _for_each_group(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise UsageError(f"a has {count} group(s), but {name} has {len(value)}; give one for each")
    return value


def _run_each(
    inputs: Sequence[list[Any]], outs: Sequence[Any], options: _gemm.Options
) -> list[Any]:
    is_deferred = _would_overwrite_inputs(inputs, outs)
    targets = map(_blanks_like, outs) if is_deferred else outs
    calls = [(group, out, options) for group, out in zip(inputs, targets, strict=True)]
    found = _lists.run_together(calls)
    rest = {index: call for index, call in enumerate(calls) if index not in found}
    for index, call in rest.items():
        try:
            found[index] = _gemm.run(*call, later=rest.values())
        except (UsageError, UsageTypeError) as error:
            raise type(error)(f"in group {index}, {error}") from None
    results = [found[index] for index in range(len(calls))]
    if not is_deferred:
        return results
    for out, result in zip(outs, results, strict=True):
        for destination, values in zip(as_sequence(out), as_sequence(result), strict=False):
            library = LIBRARIES[locate(destination, "out")[0].library]
            library.claim(destination)
            library.copy(destination, values if library.copies_on_device else to_numpy(values, "e"))
    return [result if out is None else out for out, result in zip(outs, results, strict=True)]


def _blanks_like(out: Any) -> Any:
    if out is None:
        return None
    views = [locate(array, "out")[0] for array in as_sequence(out)]
    views = [view._replace(strides=packed_strides(view.shape)) for view in views]
    blanks = [LIBRARIES[view.library].empty(view) for view in views]
    return blanks if isinstance(out, list | tuple) else blanks[0]


def _would_overwrite_inputs(inputs: Sequence[Sequence[Any]], outs: Sequence[Any]) -> bool:
    """Whether one group's output may overlap an input that another group has yet to read."""

    def spans(groups: Sequence[Sequence[Any]]) -> Any:
        """Three rows: each array's group, its lowest address, and the address past its end."""
        arrays = [(i, x) for i, group in enumerate(groups) for x in group if not is_number(x)]
        return np.array([(i, *byte_bounds(*locate(x, "an operand"))) for i, x in arrays]).T

    if all(out is None for out in outs):
        return False
    readers, lows, highs = spans([*map(flattened, inputs)])
    written = spans([as_sequence(out) for out in outs]).T
    return any(((readers != i) & (lows < high) & (low < highs)).any() for i, low, high in written)
