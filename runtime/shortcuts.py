"""Finds the call for PyTorch's tensors with the check that `torch.compile` guards its graphs by.

Reading a tensor's type, shape, strides and device from Python takes a microsecond. PyTorch's guard
compares all of those, and the bits for a pending negation, in a seventh of that time.
"""

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from epigemm.runtime.call import MOST_REMEMBERED_CALLS, Call
from epigemm.runtime.memo import Memo

_MOST_WITH_ONE_KEY = 4  # they are tried in turn


class Shortcuts:
    """Calls that have been repeated. Any that is not here is found by its full key."""

    def __init__(self) -> None:
        self._guarded: Memo[list[tuple[Callable[..., bool], Call]]] = Memo(MOST_REMEMBERED_CALLS)
        self._address: Any = None

    def clear(self) -> None:
        self._guarded.clear()

    def run(self, options: Hashable, arrays: Sequence[Any]) -> Any:
        """The result of the call on `arrays`, which start with A and B, or None if it has none."""
        try:
            guarded = self._guarded.get(
                (options, len(arrays), arrays[0].shape, arrays[1].shape), ()
            )
        except (AttributeError, RuntimeError, TypeError):  # the full key will say what is wrong
            return None
        for check, call in guarded:
            if check(*arrays):
                addresses = [*map(self._address, arrays)]
                return None if 0 in addresses else call.run(arrays, addresses)  # 0: it was freed
        return None

    def add(self, options: Hashable, arrays: Sequence[Any], call: Call) -> None:
        """Adds a call, if a guard can recognise its arrays: distinct tensors, none empty."""
        if not (torch := sys.modules.get("torch")):
            return
        plain = torch.Tensor, torch.nn.Parameter
        for x in arrays:
            if type(x) not in plain or not x.numel():
                return
        key = options, len(arrays), arrays[0].shape, arrays[1].shape
        guarded = self._guarded.get(key) or []
        if len(guarded) < _MOST_WITH_ONE_KEY and len({*map(id, arrays)}) == len(arrays):
            guard = torch._C._dynamo.guards.TensorGuards(
                *arrays, dynamic_dims_sizes=None, dynamic_dims_strides=None
            )
            self._address = torch.Tensor.data_ptr
            self._guarded.keep(key, [*guarded, (guard.check, call)])
