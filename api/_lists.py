"""Chooses the kernels with which a GPU runs a list of calls in one launch.

The largest call chooses the kernel, for its share of the device, and every call that the kernel can
take in place joins it. Those that are left choose in the same way. A call that needs a copy, or is
alone, runs by itself.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from epigemm import _gemm, _selection
from epigemm.compiler.families import family_of
from epigemm.runtime.devices import GpuDevice
from epigemm.runtime.list_call import Entry, Member, run_list
from epigemm.runtime.store.artifact import Artifact
from epigemm.runtime.store.recording import record_kernel
from epigemm.runtime.store.requests import Request
from epigemm.spec.arrays.views import locate
from epigemm.spec.config import most_slices
from epigemm.spec.errors import UnavailableError, UsageError, UsageTypeError
from epigemm.spec.limits import MAX_GROUPS
from epigemm.spec.matching import fits

_candidates = _gemm.new_memo()


class _Candidate:
    """What is known of the calls that have one key."""

    def __init__(self, call: _gemm.Described) -> None:
        self._call, (arguments, _, _, given, device) = call, call
        self.device, self.library = device, arguments.a.library
        self.depth, self.work = arguments.k, arguments.m * arguments.n * arguments.k
        is_plain = arguments.batch is None and not arguments.scales
        has_own_order = most_slices(given) > 1 or given.batch_invariant
        is_there = isinstance(device, GpuDevice) and arguments.a.device == device.name
        self.may_join = bool(is_there and is_plain and self.work and not has_own_order)
        self._kernels: dict[int, Artifact | None] = {}
        self._members: dict[Artifact, Member | None] = {}

    def kernel(self, share: float) -> Artifact | None:
        """None if no pipeline takes lists of such calls, or no library has the kernel."""
        if (units := math.ceil(share * self.device.units)) not in self._kernels:
            self._kernels[units] = None
            with suppress(UsageError, UnavailableError):
                self._kernels[units] = self._kernel((units - 0.5) / self.device.units)
        return self._kernels[units]

    def _kernel(self, share: float) -> Artifact | None:
        arguments, graph, out_dtype, given, device = self._call
        arguments, target = arguments.in_a_list(share), device.target
        problem = arguments.problem(graph, out_dtype).on(target)
        takers = [
            x for x in family_of(target).defaults(target, given) if not x.refusal(problem, target)
        ]
        if not (takers and problem.multiplies):
            return None
        record_kernel(problem, given, target)
        if not _selection.matches(Request(problem, given, target)):
            given = replace(given, pipeline=given.pipeline or takers[0].pipeline)
        kernel = _selection.plan(arguments, graph, out_dtype, given, device).obtained()
        return kernel if isinstance(kernel, Artifact) else None

    def member(self, kernel: Artifact) -> Member | None:
        if kernel not in self._members:
            (arguments, graph, out_dtype, _, device), member = self._call, None
            arguments, listed = arguments.in_a_list(1.0), kernel.problem
            own = arguments.problem(graph, out_dtype).on(device.target)
            types = [[x.dtype for x in y.signature] for y in (own, listed)]
            if own.epilogue == listed.epilogue and types[0] == types[1] and fits(listed, arguments):
                member = Member(kernel, device, arguments)
            self._members[kernel] = member if member and member.is_in_place else None
        return self._members[kernel]


class _Waiting(NamedTuple):
    candidate: _Candidate
    arrays: Sequence[Any]
    addresses: list[int]

    def joined(self, leader: _Candidate, kernel: Artifact) -> Entry | None:
        own, arrays, addresses = self
        if (own.device, own.library) != (leader.device, leader.library):
            return None
        member = own.member(kernel)
        return Entry(member, arrays, addresses) if member and member.takes(addresses) else None


def run_together(calls: Sequence[_gemm.Wanted]) -> dict[int, Any]:
    """Runs the calls that can share a launch, and returns their results by their indices."""
    waiting, results = _read(calls), dict[int, Any]()
    while len(waiting) > 1:
        largest = max(waiting, key=lambda index: waiting[index].candidate.work)
        leader, total = waiting[largest].candidate, sum(x.candidate.work for x in waiting.values())
        if not (kernel := leader.kernel(leader.work / total)):
            break
        entries = {index: y for index, x in waiting.items() if (y := x.joined(leader, kernel))}
        # The longest tiles start first, so that the last wave has short ones.
        order = sorted(entries, key=lambda index: -waiting[index].candidate.depth)[:MAX_GROUPS]
        if len(order) > 1:
            assert isinstance(leader.device, GpuDevice)
            found = run_list([entries[index] for index in order], leader.device, leader.library)
            results.update(zip(order, found, strict=True))
        for index in {largest, *order}:
            del waiting[index]
    return results


def _read(calls: Sequence[_gemm.Wanted]) -> dict[int, _Waiting]:
    """A call with bad arguments is passed over, since it will be refused when it runs alone."""
    found = {}
    for index, call in enumerate(calls):
        with suppress(UsageError, UsageTypeError):
            if not index and locate(call[0][0], "a")[0].device == "cpu":
                break
            key, arrays, addresses, describe = _gemm.identify(*call)
            candidate = _candidates.get(key) or _candidates.keep(key, _Candidate(describe()))
            if candidate.may_join:
                found[index] = _Waiting(candidate, arrays, addresses)
    return found
