"""`eg.gemm`: from arrays to a problem, a kernel and a result."""

from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from types import NoneType
from typing import Any

from epigemm import _selection
from epigemm.runtime.call import MOST_REMEMBERED_CALLS, Call
from epigemm.runtime.caller import warn_of_dropped_gradients
from epigemm.runtime.devices import open_device
from epigemm.runtime.kernel import with_outs
from epigemm.runtime.memo import Memo
from epigemm.spec.arrays.arguments import Arguments, scalar_array, scalar_type
from epigemm.spec.arrays.grouped_arguments import GroupedArguments
from epigemm.spec.arrays.views import element_type, fingerprints, locate
from epigemm.spec.config import Config, as_config
from epigemm.spec.dtypes import accumulator_type
from epigemm.spec.epilogue.expressions import EpilogueLike, as_epilogue
from epigemm.spec.epilogue.graph import Epilogue
from epigemm.spec.epilogue.tracer import is_number
from epigemm.spec.errors import UsageError, UsageTypeError, brief
from epigemm.spec.limits import MAX_DS

# A call's epilogue, out_dtype, split_k, config and device.
Options = tuple[EpilogueLike, Any, int | None, Config | None, Any]

_NO_CONFIG = Config()

_calls: Memo[Call] = Memo(MOST_REMEMBERED_CALLS)
_memos: list[Memo[Any]] = [_calls]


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
    inputs = [a, b, *ds]
    warn_of_dropped_gradients("eg.gemm", inputs, out)
    return run(inputs, out, (epilogue, out_dtype, split_k, config, device))


def run(inputs: list[Any], out: Any, options: Options, offsets: Any = None) -> Any:
    """The warm path of every public call. `inputs` are A, B and the Ds, as the caller gave them."""
    key, arrays, addresses, options = _identified(inputs, out, options, offsets)
    if (call := _calls.get(key)) is None:
        call = _calls.keep(key, _planned(arrays[: len(inputs)], out, options, offsets).bound())
    return call.run(arrays, addresses)


def bound(inputs: list[Any], options: Options) -> Call:
    """The call that `run` would make. It serves any arrays with the same `View`s as these.

    A caller that keeps it must do so in a memo from `new_memo`.
    """
    key, arrays, _, options = _identified(inputs, None, options, None)
    return _calls.get(key) or _calls.keep(key, _planned(arrays, None, options, None).bound())


def prepare(calls: Iterable[tuple[list[Any], Any, Options]]) -> None:
    """Compiles side by side the kernels that `run` will need for these inputs, outs and options.

    A call with bad arguments is passed over, since `run` will refuse it.
    """
    plans = {}
    for inputs, out, options in calls:
        with suppress(UsageError, UsageTypeError):
            key, arrays, _, options = _identified(inputs, out, options, None)
            if key not in _calls and key not in plans:
                plans[key] = _planned(arrays[: len(inputs)], out, options, None)
    with suppress(UsageError, UsageTypeError):
        _selection.obtain_all(plans.values())
        for key, plan in plans.items():
            _calls.keep(key, plan.bound())


def new_memo() -> Memo[Any]:
    """A memo for calls under a key of the caller's own, which `forget` clears too."""
    _memos.append(memo := Memo[Any](MOST_REMEMBERED_CALLS))
    return memo


def forget() -> None:
    """Drops what this process remembers, so that the next call looks for its kernel afresh."""
    for memo in _memos:
        memo.clear()
    _selection.forget()


def _identified(
    inputs: list[Any], out: Any, options: Options, offsets: Any
) -> tuple[Hashable, Sequence[Any], list[int], Options]:
    """A call's key, arrays and addresses. In its options, a function has become its graph."""
    epilogue, out_dtype, split_k, config, device = options
    d_count = len(inputs) - 2
    if epilogue is None:
        if d_count and (callable(last := inputs[-1]) or isinstance(last, str)):
            raise UsageTypeError(f"d{d_count - 1} is {brief(last)}; give it as epilogue=...")
    elif type(epilogue) is not str:  # text is parsed only if the call is new
        epilogue = as_epilogue(epilogue, d_count)
        options = epilogue, out_dtype, split_k, config, device
    if d_count > MAX_DS:
        as_epilogue(epilogue, d_count)  # which refuses so many
    for d in inputs[2:]:
        if not hasattr(d, "__dlpack__"):
            inputs = _with_numbers_as_arrays(inputs)
            break
    key: list[Hashable] = [epilogue, d_count, offsets is None]
    if not (out_dtype is None and split_k is None and config is None and device is None):
        is_plain = type(split_k) in (int, NoneType) and type(config) in (Config, NoneType)
        given = (config, split_k) if is_plain else as_config(config, split_k)
        key.append((repr(out_dtype), given, device if device is None else str(device)))
    arrays, names = with_outs(inputs if offsets is None else [*inputs, offsets], out)
    frozen, addresses = fingerprints(key, arrays, names)
    return frozen, arrays, addresses, options


def _with_numbers_as_arrays(inputs: list[Any]) -> list[Any]:
    a, b, *ds = inputs
    for index, d in enumerate(ds):
        if not hasattr(d, "__dlpack__") and is_number(d):
            acc = accumulator_type(element_type(a, "a"), element_type(b, "b"))
            ds[index] = scalar_array(d, scalar_type(d, acc), f"d{index}")
    return [a, b, *ds]


def _planned(inputs: Sequence[Any], out: Any, options: Options, offsets: Any) -> _selection.Plan:
    (a, b, *ds), (epilogue, out_dtype, split_k, config, device) = inputs, options
    given = _NO_CONFIG if config is None and split_k is None else as_config(config, split_k)
    graph = epilogue if isinstance(epilogue, Epilogue) else as_epilogue(epilogue, len(ds))
    if offsets is None:
        arguments = Arguments(a, b, ds, out, graph.reductions)
    else:
        arguments = GroupedArguments(a, b, ds, offsets, out, graph.reductions)
    place = open_device(_device_of(arguments, ds) if device is None else device)
    return _selection.plan(arguments, graph, out_dtype, given, place)


def _device_of(arguments: Arguments, ds: Sequence[Any]) -> str:
    """The one device that the arrays are on. Numbers and offsets may also be on the host."""
    named = [("b", arguments.b), *(("out", view) for view in arguments.outs)]
    for index, (d, view) in enumerate(zip(ds, arguments.ds, strict=True)):
        if view.device != arguments.a.device and locate(d, f"d{index}")[0].shape:
            named.append((f"d{index}", view))
    for name, view in named:
        if view.device != arguments.a.device:
            raise UsageError(
                f"a is on {arguments.a.device} but {name} is on {view.device}; move it, or give "
                "device= to have it copied"
            )
    return arguments.a.device
