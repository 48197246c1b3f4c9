"""Makes the call for a new M out of an earlier call, which is several times quicker than binding.

In serving, a layer's calls differ only in their number of rows. If every array that has those rows
holds them one after another, then no stride depends on their number, and neither does the plan.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from epigemm.runtime.call import Call, ResizedCall
from epigemm.runtime.memo import Memo
from epigemm.runtime.store.artifact import Artifact
from epigemm.spec.arrays.views import View, locate

# Gives the kernel and the split for another number of rows, or None if that takes a full search.
Chooser = Callable[[int], tuple[Artifact, int | None] | None]

_MOST_LAYERS = 1024


class _Layer(NamedTuple):
    choose: Chooser
    calls: dict[Artifact, Call]


class Resizer:
    def __init__(self) -> None:
        self._layers: Memo[_Layer] = Memo(_MOST_LAYERS)

    def clear(self) -> None:
        self._layers.clear()

    def call_for(
        self, options: Hashable, inputs: Sequence[Any], names: Sequence[str],
        bind: Callable[[], tuple[Call, Chooser | None]],
    ) -> Call:  # fmt: skip
        """The call on these inputs, with new outputs. `bind` makes it the long way."""
        if not (found := _without_rows(inputs, names)):
            return bind()[0]
        key, rows = (options, found[0]), found[1]
        layer = self._layers.get(key)
        choice = layer and layer.choose(math.prod(rows))
        if layer and choice and (earlier := layer.calls.get(choice[0])):
            return ResizedCall(earlier, rows, choice[1])
        call, choose = bind()
        if choose and call.is_resizable:
            calls = (layer.calls if layer else {}) | {call.artifact: call}
            self._layers.keep(key, _Layer(choose, calls))
        return call


def _without_rows(
    inputs: Sequence[Any], names: Sequence[str]
) -> tuple[Hashable, tuple[int, ...]] | None:
    """A key for all that the inputs are apart from their rows, and the extents of those rows.

    The rows of A are all its axes but the last. There is no key unless there are several, and each
    other input either has the same rows, evenly spaced, or serves any number of them.
    """
    views = [locate(x, name)[0] for x, name in zip(inputs, names, strict=False)]
    rows = views[0].shape[:-1]
    if math.prod(rows) < 2:
        return None
    key: list[Hashable] = [*map(type, inputs)]
    for name, view in zip(names, views, strict=False):
        shape = view.shape
        is_b = name.startswith("b")
        is_per_group = len(shape) == 3 and len(rows) == 1 and (is_b or shape[1] == 1)
        if is_per_group or (len(shape) == 2 if is_b else math.prod(shape[:-1]) == 1):
            key.append(view)
        elif not is_b and (by_rows := _key_for_any_rows(view, rows)):
            key.append(by_rows)
        else:
            return None
    return tuple(key), rows


def _key_for_any_rows(view: View, rows: tuple[int, ...]) -> Hashable:
    """None unless the array has these rows, evenly spaced. So must a quantised one's scales."""
    library, device, dtype, shape, strides, plain, scaling = view
    if shape[:-1] != rows or (step := _row_step(rows, strides)) is None:
        return None
    if scaling:
        keys = scaling.map(lambda x: _key_for_any_rows(x, rows) or False)
        if False in (keys.scales, keys.zeros) or (scaling.tensor_scale and len(shape) > 2):
            return None
        scaling = keys._replace(tensor_scale=scaling.tensor_scale)
    return library, device, dtype, len(shape), shape[-1], step, strides[-1], plain, scaling


def _row_step(rows: Sequence[int], strides: Sequence[int]) -> int | None:
    """The distance from each row to the next, or None if that varies."""
    step, count = None, 1
    for axis in reversed(range(len(rows))):
        if rows[axis] > 1:
            step = strides[axis] if step is None else step
            if strides[axis] != step * count:
                return None
            count *= rows[axis]
    return step
