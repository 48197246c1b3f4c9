"""`eg.Kernel`: an artifact on a device, with a `Call` for each set of shapes that it has met."""

import operator
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from epigemm.runtime.call import MOST_REMEMBERED_CALLS, Call
from epigemm.runtime.caller import warn_of_dropped_gradients
from epigemm.runtime.devices import Device
from epigemm.runtime.memo import Memo
from epigemm.runtime.resizing import Resizer
from epigemm.runtime.shortcuts import Shortcuts
from epigemm.runtime.store.artifact import Artifact
from epigemm.runtime.store.recording import record_kernel
from epigemm.spec.arrays.arguments import Arguments, as_sequence
from epigemm.spec.arrays.grouped_arguments import GroupedArguments, as_offsets
from epigemm.spec.arrays.layouts import spelled_type
from epigemm.spec.arrays.quantized import in_one_order, taken_apart
from epigemm.spec.arrays.scalars import scalar_array
from epigemm.spec.arrays.views import View, fingerprints
from epigemm.spec.config import Config
from epigemm.spec.epilogue.tracer import is_number
from epigemm.spec.errors import UnavailableError, UsageError, UsageTypeError
from epigemm.spec.limits import MAX_DS
from epigemm.spec.matching import fits
from epigemm.spec.pairs import factor_count, flattened, regrouped
from epigemm.spec.quantization import PARTS
from epigemm.spec.signature import Parameter, Role

_D_NAMES = tuple(f"d{index}" for index in range(MAX_DS))
_FACTOR_NAMES = ("a", "b"), ("a", "b[0]", "b[1]"), ("a[0]", "b[0]", "a[1]", "b[1]")
_LAST_NAMES = ("offsets", "indices", *["the scales"] * 4 * len(PARTS))
INPUT_NAMES = {len(x): (*x, *_D_NAMES, *_LAST_NAMES) for x in _FACTOR_NAMES}  # by `factor_count`
_FORMS = {2: "one matrix as b", 3: "a tuple of two matrices as b", 4: "two As and two Bs"}


def with_outs(
    inputs: Sequence[Any], out: Any, factors: int = 2
) -> tuple[Sequence[Any], Sequence[str]]:
    """A call's flat arrays in the order that `Call.run` takes them, and their names for errors."""
    outs = as_sequence(out)
    return [*inputs, *outs], INPUT_NAMES[factors][: len(inputs)] + ("out",) * len(outs)


class Kernel:
    """An artifact on a device. `eg.load` makes one; call it as `kernel(a, b, *ds, out=None)`."""

    def __init__(self, artifact: Artifact, device: Device) -> None:
        if not artifact.description.target.runs_on(device.target):
            raise UnavailableError(
                f"the artifact is for {artifact.target}, but {device.name} is {device.target}; "
                f"compile it with target={device.target.name!r}"
            )
        self.artifact, self._device, self._groups = artifact, device, artifact.problem.groups
        self._ds = [
            (d.binding, d.name, d.dtype, d.operand.axes == "m")
            for d in artifact.problem.signature.ds
        ]
        self._factors = len(artifact.problem.signature.factors)
        self._is_quantized = artifact.problem.is_quantized
        self._calls: Memo[Call] = Memo(MOST_REMEMBERED_CALLS)
        self._resizer, self._shortcuts = Resizer(), Shortcuts()
        device.load(artifact)

    @property
    def device(self) -> str:
        return self._device.name

    def __repr__(self) -> str:
        return f"<Kernel {self.artifact.problem} on {self.device}>"

    def __call__(self, a: Any, b: Any, *ds: Any, out: Any = None, offsets: Any = None) -> Any:
        """Runs the kernel. Shapes and types must match, and arrays in other layouts are copied."""
        inputs = [a, b, *ds]
        warn_of_dropped_gradients("a loaded kernel", inputs, out)
        if type(b) is tuple or self._factors > 2:
            if factor_count(a, b) != self._factors:
                raise UsageTypeError(f"this kernel takes {_FORMS[self._factors]}")
            inputs = flattened(inputs)
        how: Hashable = len(ds)
        given = inputs
        if self._is_quantized:
            formats, given, is_reordered = taken_apart(inputs, self._factors)
            if is_reordered:
                return self(*in_one_order(a, b), *ds, out=out, offsets=offsets)
            how = how, formats
        given = given if out is None else [*given, *as_sequence(out)]
        if offsets is None and (result := self._shortcuts.run(how, given)) is not None:
            return result
        return self._run(how, [*inputs], out, offsets, given)

    def _run(
        self, how: Hashable, inputs: list[Any], out: Any, offsets: Any, given: Sequence[Any]
    ) -> Any:
        a, b, ds = inputs[0], inputs[1], inputs[self._factors :]
        if len(ds) != len(self._ds):
            raise UsageTypeError(f"this kernel takes a, b and {len(self._ds)} D(s), not {len(ds)}")
        for index, name, dtype, is_per_row in self._ds:
            d = inputs[index]
            if not hasattr(d, "__dlpack__") and is_number(d):
                inputs[index] = scalar_array(d, dtype, name)
            elif is_per_row and _rank(d) == 1 and _rank(a) > 1 and _rank(b) > 1:
                inputs[index] = d[:, None]  # the problem says that it runs along M
        if self._groups or offsets is not None:
            if offsets is None or not self._groups:
                taken = "offsets=" if self._groups else "no offsets"
                raise UsageTypeError(f"this kernel takes {taken}")
            inputs.append(as_offsets(offsets, a))
        arrays: Sequence[Any] = (
            taken_apart(inputs, self._factors)[1] if self._is_quantized else inputs
        )
        names: Sequence[str] = INPUT_NAMES[self._factors]
        if out is not None:
            arrays, names = with_outs(arrays, out, self._factors)
        key, addresses = fingerprints([how], arrays, names)
        if (call := self._calls.get(key)) is None:
            call = self._calls.keep(key, self._new_call(inputs, out))
        elif offsets is None and all(map(operator.is_, arrays, given)):
            self._shortcuts.add(how, arrays, call)
        return call.run(arrays, addresses)

    def _new_call(self, inputs: Sequence[Any], out: Any) -> Call:
        if out is not None:
            return self._bind(inputs, out)
        return self._resizer.call_for(
            None,
            inputs,
            INPUT_NAMES[self._factors],
            lambda: (self._bind(inputs, None), self._for_rows),
        )

    def _for_rows(self, m: int) -> tuple[Artifact, None] | None:
        return (self.artifact, None) if m in self.artifact.problem.ranges["m"] else None

    def _bind(self, inputs: Sequence[Any], out: Any) -> Call:
        problem = self.artifact.problem
        x, reductions = (
            replace(problem.signature, scales=()).of(inputs),
            problem.epilogue.reductions,
        )
        a, b = regrouped(x.factors, self._factors)
        if problem.groups:
            arguments: Arguments = GroupedArguments(a, b, x.ds, x.offsets, out, reductions)
        else:
            arguments = Arguments(a, b, x.ds, out, reductions)
            arguments = arguments.without_batch() if problem.batch is None else arguments
        for own, view in (problem.signature.a, arguments.a), (problem.signature.b, arguments.b):
            _check_quantization(own, view)
        if not fits(problem, arguments):
            raise UsageError(
                f"a and b make a product of {arguments.m}x{arguments.n}x{arguments.k} in a batch "
                f"of {arguments.groups or arguments.batch_count}, but this kernel is for {problem}"
            )
        if arguments.outs and len(arguments.outs) != len(problem.outputs):
            raise UsageError(f"out has {len(arguments.outs)} array(s), not {len(problem.outputs)}")
        for matrix, view in zip(
            problem.matrices(arguments.extents(problem)), arguments.views, strict=False
        ):
            name = "out" if matrix.role is Role.OUTPUT else matrix.name
            if view.dtype is not matrix.dtype:
                raise UsageTypeError(
                    f"{name} is {view.dtype}, but this kernel takes {matrix.dtype}"
                )
            if 0 not in view.shape and _varies_where_broadcast(view, arguments.strides_of(matrix)):
                raise UsageError(
                    f"{name} varies along an axis on which this kernel broadcasts it; compile for "
                    "eg.Problem.like(a, b, ...) of these arrays"
                )
        record_kernel(problem, Config(), self._device.target)
        return Call(self.artifact, self._device, arguments)


def _check_quantization(own: Parameter, view: View) -> None:
    """No copy can change how a factor is quantised, nor the axis that its codes lie along."""
    if not (own.scaling or view.scaling):
        return
    if (given := spelled_type(view)) != (taken := own.operand.spelled_type):
        raise UsageTypeError(f"{own.name} is {given}, but this kernel takes {taken}")
    if view.scaling and view.scaling.layout != own.operand.layout:
        raise UsageError(
            f"{own.name} is quantised in layout {view.scaling.layout}, but this kernel takes "
            f"{own.operand.layout}; compile for eg.Problem.like(a, b, ...) of these arrays"
        )


def _rank(array: Any) -> int:
    return int(getattr(array, "ndim", 2))


def _varies_where_broadcast(view: View, strides: Sequence[int]) -> bool:
    axes = zip(view.shape, view.strides, strides, strict=True)
    return any(extent > 1 and given and not wanted for extent, given, wanted in axes)
