"""A memo that recognises tensors by the checks that `torch.compile` guards its graphs with.

Such a check compares a tensor's class, type, device, shape, strides, pending negation and need for
a gradient, several times faster than Python can read them.
"""

import operator
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch

from epigemm import _gemm

_MOST_WITH_ONE_KEY = 8  # they are tried in turn
_is_none = partial(operator.is_, None)


class GuardedMemo:
    """Values under a key and a list of tensors, which starts with A and B and may have Nones."""

    def __init__(self) -> None:
        self._entries = _gemm.new_memo()

    def clear(self) -> None:
        self._entries.clear()

    def get(self, key: Hashable, tensors: Sequence[Any]) -> Any:
        for checks, value in self._entries.get(
            (key, len(tensors), tensors[0].shape, tensors[1].shape), ()
        ):
            if all(map(operator.call, checks, tensors)):
                return value
        return None

    def keep(self, key: Hashable, tensors: Sequence[Any], value: Any) -> Any:
        full = key, len(tensors), tensors[0].shape, tensors[1].shape
        entry = [_is_none if x is None else _check_of(x) for x in tensors], value
        self._entries.keep(full, [entry, *self._entries.get(full, ())][:_MOST_WITH_ONE_KEY])
        return value


def _check_of(x: Any) -> Any:
    guards = torch._C._dynamo.guards.TensorGuards
    return guards(x, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
