"""`eg.gemm`: from arrays to a problem, a kernel and a result."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from epigemm import _supply
from epigemm.runtime.call import Call
from epigemm.runtime.caller import warn_of_dropped_gradients
from epigemm.runtime.devices import open_device
from epigemm.runtime.kernel import CallMemo
from epigemm.spec.arrays.arguments import Arguments, scalar_array, scalar_type
from epigemm.spec.arrays.grouped_arguments import GroupedArguments
from epigemm.spec.arrays.views import element_type, locate
from epigemm.spec.config import Config, as_config
from epigemm.spec.dtypes import accumulator_type
from epigemm.spec.epilogue.expressions import EpilogueLike, as_epilogue
from epigemm.spec.epilogue.graph import Epilogue
from epigemm.spec.epilogue.tracer import is_number
from epigemm.spec.errors import UsageError, UsageTypeError, brief

# A call's epilogue, out_dtype, split_k, config and device.
Options = tuple[EpilogueLike, Any, int | None, Config | None, Any]

_memo = CallMemo()


def gemm(
    a: Any,
    b: Any,
    *ds: Any,
    epilogue: EpilogueLike = None,
    out: Any = None,
    out_dtype: Any = None,
    split_k: int | None = None,
    config: Config | None = None,
    device: Any = None,
) -> Any:
    """`epilogue(a @ b, *ds)` in one kernel.

    `a` is [..., M, K] and `b` is [..., K, N]. The Ds broadcast to the result, and a number among
    them is read at run time. `epilogue` is a function of `(acc, d0, ...)`, or the same as text;
    if it returns a tuple, so does this. The result is `out`, or a new array of `a`'s kind.
    It runs where the arrays are, unless `device` says otherwise.
    """
    warn_of_dropped_gradients("eg.gemm", (a, b, *ds, out))
    return run([a, b, *ds], out, (epilogue, out_dtype, split_k, config, device))


def run(inputs: list[Any], out: Any, options: Options, offsets: Any = None) -> Any:
    """The warm path of every public call. `inputs` are A, B and the Ds, as the caller gave them."""
    epilogue, out_dtype, split_k, config, device = options
    d_count, last = len(inputs) - 2, inputs[-1]
    if epilogue is None and d_count and (callable(last) or isinstance(last, str)):
        raise UsageTypeError(f"d{d_count - 1} is {brief(last)}; give it as epilogue=...")
    if type(epilogue) is not str:  # text is parsed only if the call is new
        epilogue = as_epilogue(epilogue, d_count)
    arrays = [*inputs] if offsets is None else [*inputs, offsets]
    for index, d in enumerate(inputs[2:]):
        if not hasattr(d, "__dlpack__") and is_number(d):
            acc = accumulator_type(element_type(inputs[0], "a"), element_type(inputs[1], "b"))
            arrays[2 + index] = scalar_array(d, scalar_type(d, acc), f"d{index}")
    given = None if config is None and split_k is None else as_config(config, split_k)
    types = None if out_dtype is None else repr(out_dtype)
    place = None if device is None else str(device)
    bind = partial(_bind, arrays, d_count, out, epilogue, out_dtype, given, device)
    return _memo.run(arrays, out, (epilogue, types, given, place, d_count), bind)


def _bind(
    arrays: Sequence[Any], d_count: int, out: Any, epilogue: Any, out_dtype: Any,
    given: Config | None, device: Any,
) -> Call:  # fmt: skip
    graph = epilogue if isinstance(epilogue, Epilogue) else as_epilogue(epilogue, d_count)
    (a, b, *ds), offsets, given = arrays[: 2 + d_count], arrays[2 + d_count :], given or Config()
    arguments = (
        GroupedArguments(a, b, ds, offsets[0], out, graph.reductions)
        if offsets
        else Arguments(a, b, ds, out, graph.reductions)
    )
    place = open_device(_device_of(arguments, ds) if device is None else device)
    artifact, arguments, split = _supply.choose(arguments, graph, out_dtype, given, place)
    return Call(artifact, place, arguments, split)


def forget() -> None:
    """Drops what this process remembers, so that the next call looks for its kernel afresh."""
    _memo.clear()
    _supply.forget()


def _device_of(arguments: Arguments, ds: Sequence[Any]) -> str:
    """The one device that the arrays are on. Numbers and offsets may also be on the host."""
    named = [("b", arguments.b), *(("out", view) for view in arguments.outs)]
    for index, (d, view) in enumerate(zip(ds, arguments.ds, strict=True)):
        named += [(f"d{index}", view)] if locate(d, f"d{index}")[0].shape else []
    for name, view in named:
        if view.device != arguments.a.device:
            raise UsageError(
                f"a is on {arguments.a.device} but {name} is on {view.device}; move it, or give "
                "device= to have it copied"
            )
    return arguments.a.device
