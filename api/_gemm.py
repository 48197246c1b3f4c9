"""`eg.gemm`: from arrays to a problem, a kernel and a result."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from types import NoneType
from typing import Any

from epigemm import _selection
from epigemm._records import record_call
from epigemm.runtime.call import MOST_REMEMBERED_CALLS, Call
from epigemm.runtime.caller import warn_of_dropped_gradients
from epigemm.runtime.devices import Device, open_device
from epigemm.runtime.kernel import INPUT_NAMES, with_outs
from epigemm.runtime.memo import Memo
from epigemm.runtime.resizing import Chooser, Resizer
from epigemm.runtime.shortcuts import Shortcuts
from epigemm.spec.arrays.arguments import Arguments, as_sequence
from epigemm.spec.arrays.grouped_arguments import Groups, arguments_for, arrays_of
from epigemm.spec.arrays.quantized import in_one_order, taken_apart
from epigemm.spec.arrays.scalars import scalar_array, scalar_type
from epigemm.spec.arrays.views import Encoded, element_type, fingerprints, locate
from epigemm.spec.config import Config, as_config
from epigemm.spec.dtypes import F32, DType, accumulator_type
from epigemm.spec.epilogue.expressions import EpilogueLike, as_epilogue
from epigemm.spec.epilogue.graph import Epilogue
from epigemm.spec.epilogue.tracer import is_number
from epigemm.spec.errors import UsageError, UsageTypeError, brief
from epigemm.spec.limits import MAX_DS
from epigemm.spec.pairs import Addends, accumulator_count, factor_count, flattened

# A call's epilogue, out_dtype, split_k, config and device.
Options = tuple[EpilogueLike, Any, int | None, Config | None, Any]
Wanted = tuple[list[Any], Any, Options]  # a call's inputs, its out and its options
Described = tuple[Arguments, Epilogue, Any, Config, Device]  # what `_selection.plan` takes
Key = tuple[Hashable, ...]  # the options, and then the arrays' layouts

_NO_CONFIG = Config()

_calls: Memo[Call] = Memo(MOST_REMEMBERED_CALLS)
_memos: list[Memo[Any]] = [_calls]
_resizer, _shortcuts = Resizer(), Shortcuts()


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

    `b` may be a tuple of two matrices of one shape and type. The epilogue then takes both
    products, as `(acc0, acc1, d0, ...)`. `a` and `b` may each be an `eg.Quantized`.
    """
    inputs = [a, b, *ds]
    warn_of_dropped_gradients("eg.gemm", inputs, out)
    return run(inputs, out, (epilogue, out_dtype, split_k, config, device))


def summed(
    a: Sequence[Any], b: Sequence[Any], *ds: Any, epilogue: EpilogueLike = None, **options: Any
) -> Any:
    """`epilogue(a[0] @ b[0] + a[1] @ b[1], *ds)` in one kernel, as a pair's backward pass needs."""
    return gemm(Addends(*a), tuple(b), *ds, epilogue=epilogue, **options)


def run(
    inputs: list[Any], out: Any, options: Options, offsets: Any = None, later: Iterable[Wanted] = ()
) -> Any:
    """The warm path of every public call. `inputs` are A, B and the Ds, as the caller gave them.

    If this call has to compile, the kernels of the `later` ones are compiled beside its own.
    """
    how, options = _options_key(inputs, options, offsets)
    arrays = flattened(inputs) if type(inputs[1]) is tuple else inputs
    arrays, short = arrays if offsets is None else [*arrays, *arrays_of(offsets)], how
    if isinstance(arrays[1], Encoded) or isinstance(arrays[0], Encoded):
        count = factor_count(inputs[0], inputs[1])
        formats, arrays, is_reordered = taken_apart(arrays, count)
        if is_reordered:
            return run([*in_one_order(inputs[0], inputs[1]), *inputs[2:]], out, options, offsets)
        short = how, formats
    result = _shortcuts.run(short, arrays if out is None else [*arrays, *as_sequence(out)])
    if result is not None:
        return result
    key, placed, addresses = _identified(how, inputs, out, offsets)
    if (call := _calls.get(key)) is None:
        call = _new_call(key, _like(inputs, placed), out, options, offsets, later)
    else:
        _shortcuts.add(short, placed, call)
    return call.run(placed, addresses)


def bound(
    inputs: list[Any], options: Options, later: Iterable[Wanted] = (), offsets: Any = None
) -> Call:
    """The call that `run` would make. It serves any arrays with the same `View`s as these.

    A caller that keeps it must do so in a memo from `new_memo`.
    """
    how, options = _options_key(inputs, options, offsets)
    key, arrays, _ = _identified(how, inputs, None, offsets)
    return _calls.get(key) or _new_call(key, _like(inputs, arrays), None, options, offsets, later)


def prepare(calls: Iterable[Wanted]) -> None:
    """Compiles side by side the kernels that `run` will need for these calls.

    A call with bad arguments is passed over, since `run` will refuse it.
    """
    plans = {}
    for inputs, out, options in calls:
        with suppress(UsageError, UsageTypeError):
            how, options = _options_key(inputs, options, None)
            key, arrays, _ = _identified(how, inputs, out, None)
            if key not in _calls and key not in plans:
                plans[key] = _planned(_like(inputs, arrays), out, options, None)
    with suppress(UsageError, UsageTypeError):
        _selection.obtain_all(plans.values())
        for key, plan in plans.items():
            _calls.keep(key, plan.bound())


def identify(
    inputs: list[Any], out: Any, options: Options
) -> tuple[Key, Sequence[Any], list[int], Callable[[], Described]]:
    """A call's key, its flat arrays and their addresses, and a function that reads it in full."""
    how, options = _options_key(inputs, options, None)
    key, arrays, addresses = _identified(how, inputs, out, None)
    return key, arrays, addresses, lambda: _described(_like(inputs, arrays), out, options, None)


def new_memo() -> Memo[Any]:
    """A memo for calls under a key of the caller's own, which `forget` clears too."""
    _memos.append(memo := Memo[Any](MOST_REMEMBERED_CALLS))
    return memo


def forget() -> None:
    """Drops what this process remembers, so that the next call looks for its kernel afresh."""
    for memo in _memos:
        memo.clear()
    _resizer.clear()
    _shortcuts.clear()
    _selection.forget()


def _options_key(inputs: list[Any], options: Options, offsets: Any) -> tuple[Hashable, Options]:
    """A key for all but a call's arrays, and its options with a function turned into its graph."""
    epilogue, out_dtype, split_k, config, device = options
    d_count, form = len(inputs) - 2, offsets[2:] if type(offsets) is Groups else offsets is None
    factors = factor_count(inputs[0], inputs[1]) if type(inputs[1]) is tuple else 2
    if epilogue is None:
        if d_count and (callable(last := inputs[-1]) or isinstance(last, str)):
            raise UsageTypeError(f"d{d_count - 1} is {brief(last)}; give it as epilogue=...")
    elif type(epilogue) is not str:  # text is parsed only if the call is new
        epilogue = as_epilogue(epilogue, d_count, 2 if factors == 3 else 1)
        options = epilogue, out_dtype, split_k, config, device
    if out_dtype is None and split_k is None and config is None and device is None:
        return (epilogue, d_count, factors, form), options
    is_plain = type(split_k) in (int, NoneType) and type(config) in (Config, NoneType)
    given = (config, split_k) if is_plain else as_config(config, split_k)
    place = device if device is None else str(device)
    return (epilogue, d_count, factors, form, repr(out_dtype), given, place), options


def _identified(
    how: Hashable, inputs: list[Any], out: Any, offsets: Any
) -> tuple[Key, Sequence[Any], list[int]]:
    """A call's full key, its flat arrays and their addresses. Numbers become arrays."""
    count, flat = 2, [*inputs]
    if type(inputs[1]) is tuple:
        count, flat = factor_count(inputs[0], inputs[1]), flattened(inputs)
    if len(inputs) - 2 > MAX_DS:
        as_epilogue(None, len(inputs) - 2)  # which refuses so many
    for index, d in enumerate(inputs[2:]):
        if not hasattr(d, "__dlpack__") and is_number(d):
            acc = accumulator_type(_value_type(flat[0], "a"), _value_type(flat[1], "b"))
            flat[count + index] = scalar_array(d, scalar_type(d, acc), f"d{index}")
    arrays: Sequence[Any] = flat if offsets is None else [*flat, *arrays_of(offsets)]
    if isinstance(flat[1], Encoded) or isinstance(flat[0], Encoded):
        formats, arrays, _ = taken_apart(arrays, count)
        how = how, formats
    arrays, names = (arrays, INPUT_NAMES[count]) if out is None else with_outs(arrays, out, count)
    key, addresses = fingerprints([how], arrays, names)
    return key, arrays, addresses


def _value_type(factor: Any, name: str) -> DType:
    return F32 if isinstance(factor, Encoded) else element_type(factor, name)


def _like(inputs: Sequence[Any], arrays: Sequence[Any]) -> list[Any]:
    """A and B as `inputs` has them, and the Ds out of the call's flat arrays."""
    return [*inputs[:2], *arrays[factor_count(inputs[0], inputs[1]) :]][: len(inputs)]


def _new_call(
    key: Key, inputs: Sequence[Any], out: Any, options: Options, offsets: Any,
    later: Iterable[Wanted] = (),
) -> Call:  # fmt: skip
    def bind() -> tuple[Call, Chooser | None]:
        plan = _planned(inputs, out, options, offsets)
        if later and not plan.is_ready:
            prepare([([*inputs], out, options), *later])
        return plan.bound(), plan.for_rows

    if out is not None or type(offsets) is Groups:
        return _calls.keep(key, bind()[0])
    arrays = flattened(inputs if offsets is None else [*inputs, offsets])
    names = INPUT_NAMES[factor_count(inputs[0], inputs[1])]
    return _calls.keep(key, _resizer.call_for(key[0], arrays, names, bind))


def _planned(inputs: Sequence[Any], out: Any, options: Options, offsets: Any) -> _selection.Plan:
    return _selection.plan(*_described(inputs, out, options, offsets))


def _described(inputs: Sequence[Any], out: Any, options: Options, offsets: Any) -> Described:
    (a, b, *ds), (epilogue, out_dtype, split_k, config, device) = inputs, options
    given = _NO_CONFIG if config is None and split_k is None else as_config(config, split_k)
    graph = epilogue
    if not isinstance(graph, Epilogue):
        graph = as_epilogue(graph, len(ds), accumulator_count(a, b))
    arguments = arguments_for(a, b, ds, offsets, out, graph.reductions)
    place = open_device(_device_of(arguments, ds) if device is None else device)
    record_call(ds, arguments, graph, out_dtype, given, place)
    return arguments, graph, out_dtype, given, place


def _device_of(arguments: Arguments, ds: Sequence[Any]) -> str:
    """The one device that the arrays are on. Numbers and offsets may also be on the host."""
    factors = ("b", arguments.b), ("a[1]", arguments.a1), ("b[1]", arguments.b1)
    named = [(name, x) for name, x in factors if x] + [("out", x) for x in arguments.outs]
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
