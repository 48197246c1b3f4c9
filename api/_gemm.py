"""`eg.gemm`: from arrays to a problem, a kernel and a result."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from epigemm import _supply
from epigemm.runtime.call import Call
from epigemm.runtime.caller import warn_caller, warn_of_dropped_gradients
from epigemm.runtime.devices import Device, open_device
from epigemm.runtime.kernel import INPUT_NAMES, CallMemo
from epigemm.runtime.store.artifact import Artifact
from epigemm.runtime.store.library import matches, serves
from epigemm.runtime.store.requests import Request
from epigemm.spec.arrays.arguments import Arguments, scalar_array, scalar_type
from epigemm.spec.arrays.grouped_arguments import GroupedArguments
from epigemm.spec.arrays.views import element_type, locate
from epigemm.spec.config import Config, as_config
from epigemm.spec.dtypes import accumulator_type
from epigemm.spec.epilogue.expressions import EpilogueLike, as_epilogue
from epigemm.spec.epilogue.graph import Epilogue
from epigemm.spec.epilogue.tracer import is_number
from epigemm.spec.errors import UsageError, UsageTypeError, brief
from epigemm.spec.problem import Problem

# A problem is compiled for its exact M the first few times. After that, M is left to run time.
EXACT_M_KERNELS = 2
M_RANGE_ENDS = (16, 128, 1024)

_RECOMPILES_BEFORE_WARNING = 4
_MOST_FAMILIES = 256

# A call's epilogue, out_dtype, split_k, config and device.
Options = tuple[EpilogueLike, Any, int | None, Config | None, Any]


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


def run(
    inputs: list[Any], out: Any, options: Options, offsets: Any = None, for_any_m: bool = False
) -> Any:
    """`inputs` are A, B and the Ds."""
    epilogue, out_dtype, split_k, config, device = options
    d_count, last = len(inputs) - 2, inputs[-1]
    if epilogue is None and d_count and (callable(last) or isinstance(last, str)):
        raise UsageTypeError(f"d{d_count - 1} is {brief(last)}; give it as epilogue=...")
    if type(epilogue) is not str:  # text is parsed only if the call is new
        epilogue = as_epilogue(epilogue, d_count)
    arrays = [*inputs] if offsets is None else [*inputs, offsets]
    for index, d in enumerate(inputs[2:]):
        if not hasattr(d, "__dlpack__") and is_number(d):
            accumulator = accumulator_type(
                element_type(inputs[0], "a"), element_type(inputs[1], "b")
            )
            arrays[2 + index] = scalar_array(d, scalar_type(d, accumulator), f"d{index}")
    given = None if config is None and split_k is None else as_config(config, split_k)
    types, place = (
        None if out_dtype is None else repr(out_dtype),
        None if device is None else str(device),
    )
    bind = partial(_bind, arrays, d_count, out, epilogue, out_dtype, given, device, for_any_m)
    return _memo.run(arrays, out, (epilogue, types, given, place, d_count, for_any_m), bind)


def _bind(
    arrays: Sequence[Any], d_count: int, out: Any, epilogue: Any, out_dtype: Any,
    given: Config | None, device: Any, for_any_m: bool,
) -> Call:  # fmt: skip
    graph = epilogue if isinstance(epilogue, Epilogue) else as_epilogue(epilogue, d_count)
    (a, b, *ds), offsets, given = arrays[: 2 + d_count], arrays[2 + d_count :], given or Config()
    arguments = (
        GroupedArguments(a, b, ds, offsets[0], out, graph.reductions)
        if offsets
        else Arguments(a, b, ds, out, graph.reductions)
    )
    place = open_device(_device_of(arguments, ds) if device is None else device)
    problem = arguments.problem(graph, out_dtype).on(place.target)
    stacked = arguments.stacked()  # unless a library or a tuning is for the batch as it is
    batched = Request(problem, given, place.target)
    if stacked.is_stacked and not (matches(batched) or _supply.tuned_kernel(batched, place)):
        arguments, problem = stacked, stacked.problem(graph, out_dtype).on(place.target)
    return Call(_artifact_for(problem, given, place, for_any_m), place, arguments)


def forget() -> None:
    """Drops what this process remembers, so that the next call looks for its kernel afresh."""
    _memo.clear()
    _families.clear()


def _device_of(arguments: Arguments, ds: Sequence[Any]) -> str:
    """Numbers and offsets may be on the host, whatever the others are on."""
    named = [("b", arguments.b), *(("out", view) for view in arguments.outs)]
    for name, d, view in zip(INPUT_NAMES[2:], ds, arguments.ds, strict=False):
        named += [(name, view)] if locate(d, name)[0].shape else []
    for name, view in named:
        if view.device != arguments.a.device:
            raise UsageError(
                f"a is on {arguments.a.device} but {name} is on {view.device}; move it, or give "
                "device= to have it copied"
            )
    return arguments.a.device


@dataclass
class _Family:
    """The kernels in use for problems that differ at most in M, and in the epilogue's numbers."""

    artifacts: list[Artifact] = field(default_factory=list)
    exact_ms: set[Any] = field(default_factory=set)
    epilogues: set[Epilogue] = field(default_factory=set)


_memo = CallMemo()
_families: OrderedDict[Hashable, _Family] = OrderedDict()


def _artifact_for(problem: Problem, given: Config, device: Device, for_any_m: bool) -> Artifact:
    tuned = _supply.tuned_kernel(Request(problem, given, device.target), device)
    request = Request(problem, tuned.config if tuned else given, device.target)
    family = _family_of(request)
    for known in family.artifacts:
        if known.problem == problem:
            return known
    if artifact := _supply.stored(request):  # a library may have one tuned for just this M
        twins = (known for known in family.artifacts if bytes(known) == bytes(artifact))
        return next(twins, None) or _adopt(family, artifact)
    for known in family.artifacts:
        if serves(known.description, request):
            return known
    if tuned:
        return _adopt(family, _supply.obtain_all([tuned])[0])
    general = replace(problem, m=None) if for_any_m else _with_m_range(problem)
    ranged = replace(request, problem=general)
    if artifact := _supply.stored(ranged):  # an earlier process met many values of M
        return _adopt(family, artifact)
    family.exact_ms.add(problem.m)
    if for_any_m or len(family.exact_ms) > EXACT_M_KERNELS:
        request = ranged
    return _adopt(family, _supply.obtain_all([request])[0])


def _family_of(request: Request) -> _Family:
    problem = request.problem
    structure = tuple(
        node[:2] if node.op == "constant" else node for node in problem.epilogue.nodes
    )
    types = tuple(x.dtype for x in (problem.a, problem.b, *problem.ds, *problem.outputs))
    extents = (problem.n, problem.k, problem.batch, problem.groups)
    key = (extents, types, structure, problem.epilogue.reductions, request.config, request.target)
    family = _families[key] = _families.pop(key, _Family())
    if len(_families) > _MOST_FAMILIES:
        _families.popitem(last=False)
    return family


def _adopt(family: _Family, artifact: Artifact) -> Artifact:
    family.artifacts = [*family.artifacts[-31:], artifact]
    if len(family.epilogues) < _RECOMPILES_BEFORE_WARNING:
        family.epilogues.add(artifact.problem.epilogue)
        if len(family.epilogues) == _RECOMPILES_BEFORE_WARNING:
            warn_caller(
                "a number in the epilogue keeps changing, and each value needs its own kernel; "
                "pass it among the Ds, as in eg.gemm(a, b, s, epilogue=lambda acc, s: s * acc)",
                RuntimeWarning,
            )
    return artifact


def _with_m_range(problem: Problem) -> Problem:
    assert isinstance(problem.m, int)
    most = replace(problem, m=None).m_range[-1]  # column-major strides bound it
    low = max((end + 1 for end in M_RANGE_ENDS if end < problem.m), default=0)
    high = min((end for end in M_RANGE_ENDS if end >= problem.m), default=most)
    return replace(problem, m=range(low, min(high, most) + 1))
