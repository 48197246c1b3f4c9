"""Works out a backward pass once for each signature, and from then on only launches its kernels.

The pass is written with the operator and PyTorch's views, so that it can be traced and derived.
That costs the host far more than its launches do. So it runs once on meta tensors, which shows
what it launches and on which views, and each later pass of that signature repeats the launches.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from epigemm import _gemm
from epigemm.spec.arrays.arguments import as_sequence
from epigemm.torch._operator import call_options, operator

Tensors = Sequence[Tensor | None]

_MOST_REMEMBERED = 1024

_recordings: dict[Hashable, "_Recording"] = {}
_recording_lock = threading.Lock()  # entering a dispatch mode sets flags that all threads share


def replayed(function: Callable[[Any, Tensors], Tensors], options: Any, inputs: Tensors) -> Tensors:
    """`function(options, inputs)`, which must depend on no tensor's values or address."""
    try:
        layouts = [
            None if x is None else (x.dtype, x.shape, x.stride(), x.is_neg()) for x in inputs
        ]
        is_dense = all([x.data_ptr() for x in inputs if x is not None])  # noqa: C419 (it is faster)
    except RuntimeError:  # a tensor is sparse, or is batched by vmap
        is_dense = False
    if not is_dense:
        return function(options, inputs)
    key = (function, options, inputs[0].device, *layouts)  # type: ignore[union-attr]
    if (recording := _recordings.get(key)) is None:
        if len(_recordings) >= _MOST_REMEMBERED:
            forget()
        with _recording_lock:
            recording = _recordings[key] = _Recording(function, options, inputs)
    return recording.run(inputs)


def forget() -> None:
    _recordings.clear()


class _View:
    """A view that starts where its base does. Bases are the inputs, then each step's outputs."""

    def __init__(self, base: int, of: Tensor, view: Tensor) -> None:
        assert not view.storage_offset() and view.dtype == of.dtype
        self.base, layout = base, (view.shape, view.stride())
        self._layout = None if layout == (of.shape, of.stride()) else layout

    def of(self, bases: Sequence[Any]) -> Any:
        return bases[self.base].as_strided(*self._layout) if self._layout else bases[self.base]


class _Launch(NamedTuple):
    """A call of the operator."""

    operands: Sequence[_View]
    options: _gemm.Options

    def run(self, bases: list[Any]) -> None:
        results = _gemm.run([x.of(bases) for x in self.operands], None, self.options)
        bases += results if type(results) is tuple else (results,)


class _TorchStep(NamedTuple):
    """A call of PyTorch's that makes one new tensor from another: a cast, a copy or a fill."""

    function: Any
    source: _View
    arguments: Sequence[Any]
    keywords: dict[str, Any]

    def run(self, bases: list[Any]) -> None:
        bases.append(self.function(self.source.of(bases), *self.arguments, **self.keywords))


class _Recording:
    def __init__(
        self, function: Callable[[Any, Tensors], Tensors], options: Any, inputs: Tensors
    ) -> None:
        twins = [None if x is None else _on_meta(x) for x in inputs]
        with _Recorder(twins) as recorder:
            results = function(options, twins)
        self._steps = recorder.steps
        self._results = [None if x is None else recorder.view(x) for x in results]

    def run(self, inputs: Tensors) -> Tensors:
        bases = [*inputs]
        for step in self._steps:
            step.run(bases)
        return [x and x.of(bases) for x in self._results]


def _on_meta(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Notes each call that makes new memory. Views are told from their bases by their storage."""

    def __init__(self, inputs: Tensors) -> None:
        super().__init__()
        self.steps: list[_Launch | _TorchStep] = []
        self._bases = list(inputs)

    def view(self, x: Tensor) -> _View:
        base = self._base_of(x)
        assert base is not None
        return _View(base, self._bases[base], x)

    def _base_of(self, x: Tensor) -> int | None:
        shared = (y is not None and torch._C._is_alias_of(x, y) for y in self._bases)
        return next((index for index, is_base in enumerate(shared) if is_base), None)

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        results = function(*arguments, **keywords or {})
        if function is operator:
            a, b, ds, *texts = arguments
            self.steps.append(_Launch([*map(self.view, (a, b, *ds))], call_options(*texts)))
        elif isinstance(results, Tensor) and self._base_of(results) is None:
            rest = {name: x for name, x in (keywords or {}).items() if name != "device"}
            self.steps.append(_TorchStep(function, self.view(arguments[0]), arguments[1:], rest))
        else:
            return results
        self._bases += as_sequence(results)
        return results
