"""Records the calls of `eg.gemm`, and lists what a library needs for them on any target."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from epigemm.compiler.choice import candidates
from epigemm.compiler.search.size_classes import opened
from epigemm.runtime.devices import Device
from epigemm.runtime.store.recording import at_any_length, is_recording, record
from epigemm.runtime.store.requests import Request
from epigemm.spec.arrays.arguments import Arguments
from epigemm.spec.config import Config
from epigemm.spec.dtypes import E4M3, E4M3_FNUZ, F32
from epigemm.spec.epilogue.graph import Epilogue
from epigemm.spec.errors import UsageError, UsageTypeError
from epigemm.spec.fp8 import native_flavours
from epigemm.spec.operand import Operand
from epigemm.spec.problem import Problem
from epigemm.spec.routines import Quantize, RoutineProblem
from epigemm.spec.signature import Parameter, Role
from epigemm.spec.targets.hardware import Target

_MOST_UNSURE_DS = 3


def record_call(
    ds: Sequence[Any], arguments: Arguments, graph: Epilogue, out_dtype: Any, given: Config,
    device: Device,
) -> None:  # fmt: skip
    """`ds` are the Ds as the caller gave them. A call that will be refused is left out."""
    if not is_recording() or 0 in arguments.result_shape:
        return
    call, target = arguments.without_batch().problem(graph, out_dtype), device.target
    has_rows = [call.m == 1 and arguments.has_rows and len(getattr(d, "shape", ())) > 1 for d in ds]
    # A config that was given may need the call's own sizes.
    for problems in ([*map(at_any_length, _readings(call, has_rows))], [call]):
        requests = [Request(problem, given, target) for problem in problems]
        if requests := [*filter(_can_be_built, requests)]:
            record(requests)
            return


def _readings(call: Problem, has_rows: Sequence[bool]) -> Iterator[Problem]:
    """With one row, a D of [1, N] may be a bias or a residual, which more rows would tell apart."""
    unsure = [x.name for x, y in zip(call.signature.ds, has_rows, strict=True) if y]
    counts = range(len(unsure) + 1) if len(unsure) <= _MOST_UNSURE_DS else (0, len(unsure))
    for varying in (x for count in counts for x in itertools.combinations(unsure, count)):

        def operand(x: Parameter, varying: Sequence[str] = varying) -> Operand:
            is_changed = x.name in varying and "m" not in x.operand.axes
            return replace(x.operand, axes=f"m{x.operand.axes}") if is_changed else x.operand

        yield call.with_operands(operand)


def _can_be_built(request: Request) -> bool:
    try:
        problem = request.problem.on(request.target)
        return request.config == Config() or bool(
            candidates(problem, request.target, request.config)
        )
    except (UsageError, UsageTypeError):
        return False


def with_fp8_of(target: Target, problem: Problem) -> list[Problem]:
    """A model that ran with one flavour of fp8 uses the other on a target that has only that."""
    has_only_fnuz = E4M3_FNUZ in target.fp8 and E4M3 not in target.fp8
    if isinstance(problem, RoutineProblem):
        routine = problem.routine
        if has_only_fnuz and isinstance(routine, Quantize) and routine.code_dtype == E4M3.name:
            routine = replace(routine, code_dtype=E4M3_FNUZ.name)
        return [RoutineProblem(routine)]

    def operand(x: Parameter, moved: Sequence[Role] | None) -> Operand:
        own = x.operand
        if own.block and has_only_fnuz and x.dtype is E4M3 and moved is not None:
            scales = F32 if x.role in moved else own.scale_dtype
            return replace(own, dtype=E4M3_FNUZ, scale_dtype=scales)
        native = native_flavours(x.dtype, target)
        is_kept = own.block or not native or x.dtype in native  # any codes can be decoded anywhere
        return own if is_kept else replace(own, dtype=native[0])

    # Codes that are made on an MI300 keep their type of scale, and those moved there get f32.
    # Those that stay on the host, and are copied by each call, stay as they are.
    histories = [(), (Role.B,), (Role.A, Role.B), None]
    return [*dict.fromkeys(problem.with_operands(partial(operand, moved=x)) for x in histories)]


def general_kernels(recorded: Iterable[Request]) -> list[Request]:
    """One kernel for each kind of problem, with every size and stride open and no alignment.

    A call does not say which of its sizes follow the number of tokens. In attention, or in a
    gradient's sum over rows, N and K do too, and a slice's stride may. These kernels serve those.
    """
    products = (x for x in recorded if not isinstance(x.problem, RoutineProblem))
    kinds = (replace(x, problem=opened(x.problem.fixed(x.problem.typical), 1)) for x in products)
    return [*filter(_can_be_built, dict.fromkeys(kinds))]
