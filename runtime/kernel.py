"""`eg.Kernel`, and the memo that finds the `Call` for a set of arrays."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from epigemm.runtime.call import Call
from epigemm.runtime.caller import warn_of_dropped_gradients
from epigemm.runtime.devices import Device
from epigemm.runtime.store.artifact import Artifact
from epigemm.spec.arrays.arguments import Arguments, as_sequence, scalar_array
from epigemm.spec.arrays.grouped_arguments import GroupedArguments, as_offsets
from epigemm.spec.arrays.views import View, fingerprint
from epigemm.spec.dtypes import dtype_of
from epigemm.spec.epilogue.tracer import is_number
from epigemm.spec.errors import UnavailableError, UsageError, UsageTypeError
from epigemm.spec.limits import MAX_DS
from epigemm.spec.matching import fits
from epigemm.spec.signature import Role

_MOST_REMEMBERED_CALLS = 1024
_D_NAMES = tuple(f"d{index}" for index in range(MAX_DS))
_INPUT_NAMES = ("a", "b", *_D_NAMES, "offsets")


class CallMemo:
    """Calls on arrays that differ only in their addresses share one `Call`."""

    def __init__(self) -> None:
        self._calls: dict[Hashable, Call] = {}

    def run(self, inputs: list[Any], out: Any, options: Hashable, bind: Callable[[], Call]) -> Any:
        arrays, names, key, addresses = [*inputs], _INPUT_NAMES, [options, len(inputs)], []
        if out is not None:
            arrays += (outs := as_sequence(out))
            names = (*names[: len(inputs)], *["out"] * len(outs))
        for layout, address in map(fingerprint, arrays, names):
            key.append(layout)
            addresses.append(address)
        if (call := self._calls.get(frozen := tuple(key))) is None:
            call = bind()
            if len(self._calls) >= _MOST_REMEMBERED_CALLS:
                self._calls.clear()
            self._calls[frozen] = call
        return call.run(arrays, addresses)

    def clear(self) -> None:
        self._calls.clear()


class Kernel:
    """An artifact on a device. `eg.load` makes one; call it as `kernel(a, b, *ds, out=None)`."""

    def __init__(self, artifact: Artifact, device: Device) -> None:
        if not artifact.description.target.runs_on(device.target):
            raise UnavailableError(
                f"the artifact is for {artifact.target}, but {device.name} is {device.target}; "
                f"compile it with target={device.target.name!r}"
            )
        self.artifact, self._device, self._memo = artifact, device, CallMemo()
        device.queue().load(artifact)

    @property
    def device(self) -> str:
        return self._device.name

    def __repr__(self) -> str:
        return f"<Kernel {self.artifact.problem} on {self.device}>"

    def __call__(self, a: Any, b: Any, *ds: Any, out: Any = None, offsets: Any = None) -> Any:
        """Runs the kernel. Shapes and types must match, and arrays in other layouts are copied."""
        warn_of_dropped_gradients("a loaded kernel", (a, b, *ds, out))
        declared, groups = self.artifact.problem.ds, self.artifact.problem.groups
        if (offsets is None) != (groups is None):
            raise UsageTypeError(f"this kernel takes {'offsets=' if groups else 'no offsets'}")
        if len(ds) != len(declared):
            raise UsageTypeError(f"this kernel takes a, b and {len(declared)} D(s), not {len(ds)}")
        inputs = [a, b]
        for d, operand, name in zip(ds, declared, _D_NAMES, strict=False):
            if not hasattr(d, "__dlpack__") and is_number(d):
                d = scalar_array(d, dtype_of(operand.dtype), name)
            elif operand.axes == "m" and _rank(d) == 1 and _rank(a) > 1 and _rank(b) > 1:
                d = d[:, None]  # the problem says that it runs along M
            inputs.append(d)
        if groups:
            inputs.append(as_offsets(offsets, a))
        return self._memo.run(inputs, out, None, lambda: self._bind(inputs, out))

    def _bind(self, inputs: Sequence[Any], out: Any) -> Call:
        problem = self.artifact.problem
        x, reductions = problem.signature.of(inputs), problem.epilogue.reductions
        if problem.groups:
            arguments: Arguments = GroupedArguments(x.a, x.b, x.ds, x.offsets, out, reductions)
        else:
            arguments = Arguments(x.a, x.b, x.ds, out, reductions)
            arguments = arguments.stacked() if problem.batch is None else arguments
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
        return Call(self.artifact, self._device, arguments)


def _rank(array: Any) -> int:
    return int(getattr(array, "ndim", 2))


def _varies_where_broadcast(view: View, strides: Sequence[int]) -> bool:
    axes = zip(view.shape, view.strides, strides, strict=True)
    return any(extent > 1 and given and not wanted for extent, given, wanted in axes)
