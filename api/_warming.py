"""Lists every kernel that the calls within an open problem may get, and readies them ahead."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from epigemm import _selection, _supply
from epigemm.compiler.menu import menu
from epigemm.runtime.devices import Device, GpuDevice
from epigemm.runtime.devices.cpu import CpuDevice
from epigemm.runtime.devices.launches import gpu_kernels
from epigemm.runtime.devices.streams import reserve_workspace
from epigemm.runtime.store.artifact import Artifact
from epigemm.runtime.store.requests import Request
from epigemm.spec.arrays.arguments import Arguments
from epigemm.spec.arrays.grouped_arguments import Groups, arguments_for
from epigemm.spec.arrays.quantized import view_of
from epigemm.spec.arrays.views import View
from epigemm.spec.config import Config
from epigemm.spec.limits import MAX_DIMENSION
from epigemm.spec.operand import Operand
from epigemm.spec.pairs import regrouped
from epigemm.spec.problem import Problem
from epigemm.spec.routines import RoutineProblem
from epigemm.spec.signature import DIMENSIONS, Extents, Matrix, Parameter, Role, of_output
from epigemm.spec.sizes import nearest

_LARGEST_SIZED_M = 2**13  # the workspace is sized up to this M, if the problem gives no bound
_LARGEST_BOUND = 2**16


def menu_requests(request: Request) -> list[Request]:
    """Every kernel that a library needs to serve the request as the compiler's menu would.

    A call whose N or K is 1 may look like one of another layout, which the menu serves well enough.
    """
    if isinstance(request.problem, RoutineProblem) or request.problem.listed:
        return [request]
    kernels: list[Request] = []
    for problem in _as_calls_see_it(request.problem, ("m", "batch")):
        kernels += _menu(replace(request, problem=problem), request.target.rates.units)
    return list(dict.fromkeys(kernels))


def warm(problem: Problem, device: Device) -> None:
    artifacts, requests = kernels_within(problem, device)
    artifacts += _selection.compiled(requests)
    _prepare(dict.fromkeys(artifacts), _workspace_bytes(problem, device), device)


def kernels_within(problem: Problem, device: Device) -> tuple[list[Artifact], list[Request]]:
    """The kernels that calls within `problem` may get: those of libraries, and those to compile."""
    shelf, artifacts, requests = _selection.shelf_of(device), list[Artifact](), []
    for seen in _as_calls_see_it(problem, DIMENSIONS):
        for piece in _pieces(seen, shelf.problems):
            request = Request(piece, Config(), device.target)
            tuning = _supply.tuned_kernel(request, device)
            for wanted in _wanted(request, tuning, device):
                own = [*filter(None, (shelf.artifact(x) for x, _ in _selection.matches(wanted)))]
                artifacts += own
                requests += [] if own else [tuning or wanted]
    return artifacts, requests


def _wanted(request: Request, tuning: Request | None, device: Device) -> list[Request]:
    """What must be at hand for the calls within `request`. Each may come from a library."""
    if tuning or _selection.matches(request):
        return [replace(request, config=(tuning or request).config)]
    kernels = _menu(request, device.units)
    any_config = [replace(kernel, config=request.config) for kernel in kernels]
    return [x if _selection.matches(x) else y for x, y in zip(any_config, kernels, strict=True)]


def _menu(request: Request, units: int) -> list[Request]:
    entries = menu(request.problem, request.target, request.config, units)
    return [request.served_by(x.problem, x.config) for x in entries]


def _pieces(problem: Problem, users_own: Iterable[Problem]) -> Iterator[Problem]:
    """Cuts `problem` so that each of the user's tunings and library kernels covers a whole piece.

    The cuts are along M. One that covers less of another size is an extra piece of its own.
    """
    others = [x for x in users_own if x.epilogue == problem.epilogue]
    rows = problem.ranges["m"]
    cuts = {rows[0], rows[-1] + 1}
    for other in others:
        common, own = _within(rows, other.ranges["m"]), _within(other.ranges["m"], rows)
        if common and other.covers(replace(problem, m=common)):
            cuts |= {common[0], common[-1] + 1}
        elif own and problem.covers(inner := replace(other, m=own)):
            yield inner
    if len(cuts) == 2:
        yield problem
        return
    for low, high in itertools.pairwise(sorted(cuts)):
        if piece := rows[_place(rows, low) : _place(rows, high)]:
            yield replace(problem, m=piece)


def _within(values: range, bounds: range) -> range:
    return values[_place(values, bounds[0]) : _place(values, bounds[-1] + 1)]


def _place(values: range, number: int) -> int:
    """How many of the values are less than `number`."""
    return len(range(values.start, number, values.step))


def _as_calls_see_it(problem: Problem, axes: Iterable[str]) -> list[Problem]:
    """The problems that `eg.gemm` makes of the calls within `problem`, with open sizes kept open.

    They differ from it because a batch may be stacked, and because an array does not show its
    layout along an extent of 1. Of the `axes`, each such extent is taken by itself.
    """
    parts = []
    for name in DIMENSIONS:
        values = problem.ranges[name]
        ends = [values[_place(values, 1) :]]
        if name in axes:
            ends = [values[_place(values, 1) : _place(values, 2)], values[_place(values, 2) :]]
        if name == "k" and (name in axes or not values[-1]):
            ends.append(values[: _place(values, 1)])  # any other empty size launches nothing
        parts.append([x for x in ends if x])
    found = []
    for ranges in itertools.product(*parts):
        sizes = dict(zip(DIMENSIONS, ranges, strict=True))
        sample = problem.packed(**{name: nearest(x, 2) for name, x in sizes.items()})
        arguments = arguments_of(problem, sample)
        flat = arguments.without_batch()
        found.append(_reopened(problem, flat, sizes))
        has_open_strides = problem.open_ranges.keys() - set(DIMENSIONS)
        if has_open_strides and flat.m != arguments.m:  # other strides may not let it be stacked
            found.append(_reopened(problem, arguments, sizes))
    return list(dict.fromkeys(found))


def _reopened(problem: Problem, arguments: Arguments, sizes: dict[str, range]) -> Problem:
    """The problem of one call within `problem`, for all the calls that have these sizes."""
    seen = arguments.problem(problem.epilogue, [e.dtype for e in problem.outputs])
    own = {x.name: x.operand for x in problem.signature}
    rows, batch = sizes["m"], sizes["batch"]
    if arguments.is_stacked and batch[-1] > 1:
        most = min(rows[-1] * batch[-1], MAX_DIMENSION)
        rows = range(rows[0] * batch[0], most + 1, rows.step * batch.step)

    def operand(x: Parameter) -> Operand:
        given, outer = own[x.name], x.role.axes[x.operand.layout != "R"]
        if x.operand.axes != "mn" or (given.layout, given.axes) != (x.operand.layout, "mn"):
            return x.operand
        if sizes[outer][-1] > 1 and arguments.k:
            return replace(x.operand, stride=given.stride, batch_stride=given.batch_stride)
        is_across_batch = outer == "m" and rows[-1] > 1 and not isinstance(given.batch_stride, int)
        return replace(x.operand, stride=given.batch_stride) if is_across_batch else x.operand

    def size(values: range) -> int | range:
        return values if len(values) > 1 else values[0]

    return seen.with_operands(
        operand, m=size(rows), n=size(sizes["n"]), k=size(sizes["k"]),
        batch=None if seen.batch is None else size(batch),
    )  # fmt: skip


def arguments_of(problem: Problem, call: Extents) -> Arguments:
    """The arguments of one call within `problem`, which has views in place of arrays."""
    skipped = int(problem.batch is None)

    def view(parameter: Parameter, x: Matrix) -> View:
        if x.scaling:
            return view_of(x, 0 if parameter.groups else skipped)
        shape, strides = x.shape[skipped:], x.strides[skipped:]
        if parameter.role is Role.OFFSETS:
            shape, strides = x.shape[:1], (1,)
        elif parameter.role in (Role.M_INDICES, Role.K_INDICES):
            shape, strides = x.shape[1:2], (1,)
        elif problem.k_groups and parameter.role in (Role.A, Role.B):
            shape, strides = x.shape[1:], x.strides[1:]
        elif parameter.role is Role.OUTPUT:
            axes, reduction = "bmn"[skipped:], parameter.reduction
            shape, strides = of_output(shape, axes, reduction), of_output(strides, axes, reduction)
        elif parameter.groups and (parameter.role is Role.B or not parameter.operand.shared):
            shape, strides = x.shape if parameter.role is Role.B else x.own_shape, x.strides
        return View("numpy", "cpu", x.dtype, shape, strides)

    x = problem.signature.of(map(view, problem.signature, problem.matrices(call)))
    reductions, (a, b) = problem.epilogue.reductions, regrouped(x.factors, len(x.factors))
    offsets: Any = x.offsets
    if problem.k_groups or problem.gathered:
        offsets = Groups(x.offsets, x.indices, problem.gathered, problem.k_groups)
    return arguments_for(a, b, x.ds, offsets, x.outputs, reductions)


def _workspace_bytes(problem: Problem, device: Device) -> int:
    """The most that a sweep of M needs, with each other open size at its typical value."""
    rows, typical, most = problem.ranges["m"], problem.typical, 0
    last = rows[-1] if rows[-1] <= _LARGEST_BOUND else _LARGEST_SIZED_M
    sweep = (min(x << power >> 3, last) for power in range(last.bit_length()) for x in range(8, 16))
    types = [e.dtype for e in problem.outputs]
    for m in dict.fromkeys(nearest(rows, x) for x in (*sweep, last)):
        call = problem.packed(m=m, n=typical.n, k=typical.k, batch=typical.batch)
        plan = _selection.plan(
            arguments_of(problem, call), problem.epilogue, types, Config(), device
        )
        kernel = plan.kernel
        kernel = _selection.compiled([kernel])[0] if isinstance(kernel, Request) else kernel
        if isinstance(kernel, Artifact):
            built, sizes = kernel.description, plan.arguments.extents(kernel.problem)
            extents = built.launched(sizes, device.units, plan.split)
            most = max(most, built.bindings.workspace_bytes(extents))
    return most


def _prepare(artifacts: Iterable[Artifact], workspace_bytes: int, device: Device) -> None:
    """Loads the kernels for calls of every size, and reserves their workspace."""
    torch = sys.modules.get("torch")
    torchs_driver = torch and torch.cuda.is_available() and ("hip" if torch.version.hip else "cuda")
    if torch and isinstance(device, GpuDevice) and torchs_driver == device.target.driver:
        torch.cuda.init()
        device.driver.check_shared_with(torch)
        for artifact in artifacts:
            device.load(artifact)
            for kernel in gpu_kernels(artifact):
                device.driver.function(kernel)
        reserve_workspace(device.driver, workspace_bytes)
        return
    for artifact in artifacts:
        device.load(artifact)
        device.load(artifact, flop=0)  # the CPU has another queue for small calls
    if isinstance(device, CpuDevice):
        device.reserve_workspace(workspace_bytes)
    else:
        device.queue().workspace(workspace_bytes)
