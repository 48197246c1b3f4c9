"""Works out a backward pass once for each signature, and from then on only launches its kernels.

The pass is written with the operator and PyTorch's views, so that it can be traced and derived.
That costs the host far more than its launches do. So it runs once on meta tensors, which shows
what it launches and on which views, and each later pass of that signature repeats the launches.
"""

import threading
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from epigemm import _gemm
from epigemm.spec.arrays.arguments import as_sequence
from epigemm.spec.arrays.views import View, locate
from epigemm.spec.dtypes import dtype_of
from epigemm.spec.pairs import factor_count, flattened, regrouped
from epigemm.torch._guards import GuardedMemo
from epigemm.torch._operator import Factors, call_options, operator

Tensors = Sequence[Any]  # each is a tensor or None
Pass = Callable[[Any, Tensors], Tensors]

_recordings = GuardedMemo()
_recording_lock = threading.Lock()  # entering a dispatch mode sets flags that all threads share


def replayed(function: Pass, options: Any, inputs: Tensors) -> Tensors:
    """`function(options, inputs)`, which must depend on no tensor's values or address."""
    try:
        addresses = [-1 if x is None else x.data_ptr() for x in inputs]
    except RuntimeError:  # one is sparse, or is batched by vmap
        addresses = [0]
    if 0 in addresses:
        return function(options, inputs)
    if (recording := _recordings.get(key := (function, options), inputs)) is None:
        recording = _recordings.keep(key, inputs, _record(function, options, inputs))
    steps, results = recording
    bases = [*inputs]
    for step in steps:
        for output in step.run(bases, addresses):
            bases.append(output)
            addresses.append(output.data_ptr())
    return [x and x.of(bases) for x in results]


class _Alias(NamedTuple):
    """A view that starts where its base does. Bases are the inputs, then each step's outputs."""

    base: int
    view: View
    is_whole: bool  # whether it has its base's own shape and strides

    def of(self, bases: Tensors) -> Any:
        base = bases[self.base]
        return base if self.is_whole else base.as_strided(self.view.shape, self.view.strides)


class _Launch:
    """A call of the operator. It needs its operands' addresses, and seldom the views themselves."""

    def __init__(self, inputs: Sequence[Any], options: _gemm.Options) -> None:
        """`inputs` are aliases, grouped as `eg.gemm` takes its operands."""
        self._operands = operands = flattened(inputs)
        self._own_addresses, self.options = itemgetter(*(x.base for x in operands)), options
        self.views = regrouped([x.view for x in operands], factor_count(*inputs[:2]))

    def bind(self) -> None:
        self._call = _gemm.bound(self.views, self.options)

    def run(self, bases: Tensors, addresses: Sequence[int]) -> Tensors:
        own = self._own_addresses(addresses)
        return self._call.launch(own) or as_sequence(
            self._call.run([x.of(bases) for x in self._operands], own)
        )


class _TorchStep(NamedTuple):
    """A call of PyTorch's that makes one new tensor from another: a cast, a copy or a fill."""

    function: Any
    source: _Alias
    arguments: Sequence[Any]
    keywords: dict[str, Any]

    def run(self, bases: Tensors, addresses: Sequence[int]) -> Tensors:
        return [self.function(self.source.of(bases), *self.arguments, **self.keywords)]


def _record(function: Pass, options: Any, inputs: Tensors) -> tuple[Sequence[Any], Sequence[Any]]:
    """The steps of a pass, with their kernels compiled side by side, and where its results lie."""
    recorder = _Recorder(inputs)
    with _recording_lock, recorder:
        results = function(options, tuple(recorder.bases))
    launches = [step for step in recorder.steps if isinstance(step, _Launch)]
    _gemm.prepare([(launch.views, None, launch.options) for launch in launches])
    for launch in launches:
        launch.bind()
    return recorder.steps, [None if x is None else recorder.alias(x) for x in results]


def _on_meta(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Notes each call that makes new memory. Views are told from their bases by their storage."""

    def __init__(self, inputs: Tensors) -> None:
        super().__init__()
        self.steps: list[_Launch | _TorchStep] = []
        self.bases = [None if x is None else _on_meta(x) for x in inputs]
        self._given = {i: locate(x, "an operand")[0] for i, x in enumerate(inputs) if x is not None}

    def alias(self, x: Tensor) -> _Alias:
        index = self._base_of(x)
        assert index is not None and not x.storage_offset()
        base: Any = self.bases[index]
        real = self._given.get(index) or self._given[0]._replace(plain=True)
        view = real._replace(dtype=dtype_of(x.dtype), shape=tuple(x.shape), strides=x.stride())
        return _Alias(index, view, (x.shape, x.stride()) == (base.shape, base.stride()))

    def _base_of(self, x: Tensor) -> int | None:
        shared = (y is not None and torch._C._is_alias_of(x, y) for y in self.bases)
        return next((index for index, is_base in enumerate(shared) if is_base), None)

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        results = function(*arguments, **keywords or {})
        if function is operator:
            a, b, ds, *texts = arguments[:6]
            factors = Factors.of(*map(self.alias, (a, b, *arguments[6:])))
            inputs = [*factors.as_given(), *map(self.alias, ds)]
            self.steps.append(_Launch(inputs, call_options(*texts)))
        elif isinstance(results, Tensor) and self._base_of(results) is None:
            rest = {name: x for name, x in (keywords or {}).items() if name != "device"}
            self.steps.append(_TorchStep(function, self.alias(arguments[0]), arguments[1:], rest))
        else:
            return results
        self.bases += as_sequence(results)
        return results
