"""EPIGEMM_RECORD: a file of the problems that a process runs, from which a library is built.

Only a call with new shapes gets here, so a repeated one pays nothing. The sizes that follow the
number of tokens are left open, which makes a layer one line however many lengths it has met.
"""

import logging
import os
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from epigemm.runtime.store.files import user_path
from epigemm.runtime.store.requests import Request, append_new
from epigemm.spec.config import Config
from epigemm.spec.operand import Operand
from epigemm.spec.problem import Problem
from epigemm.spec.routines import RoutineProblem
from epigemm.spec.signature import Parameter, Role
from epigemm.spec.sizes import Size, granule_of, multiples, values_of
from epigemm.spec.targets.hardware import Target

_ALIGNMENT = 16  # bytes; wide loads and TMA need this promise

_warn_once = lru_cache(maxsize=16)(logging.getLogger("epigemm").warning)
_written: set[tuple[str, Request]] = set()
_lock = threading.Lock()  # a file's lock does not keep out the threads of its own process


def is_recording() -> bool:
    return bool(os.environ.get("EPIGEMM_RECORD"))


def record_kernel(problem: Problem, given: Config, target: Target) -> None:
    """Records a problem that has a kernel of its own."""
    if is_recording():
        record([Request(at_any_length(problem), given, target)])


def record(readings: Sequence[Request]) -> None:
    """Appends what a call may stand for, unless one of those is there. It never fails the call."""
    name = os.environ["EPIGEMM_RECORD"]
    if any((name, request) in _written for request in readings):
        return
    with _lock:
        try:
            append_new(user_path(name), [request.to_json(recorded=True) for request in readings])
        except OSError as error:
            _warn_once(f"EPIGEMM_RECORD is {name}, which cannot be written: {error.strerror}")
        else:
            _written.update((name, request) for request in readings)


def at_any_length(call: Problem) -> Problem:
    """Opens M and the batch, and K if the layouts are a weight gradient's.

    What sets a stride keeps the alignment that it has. Any other call is left to the kernel that
    `epigemm compile` adds for each kind of problem, in which every size is open.
    """
    if isinstance(call, RoutineProblem):
        return call
    sizes: dict[str, Any] = {"m": None, "batch": call.batch and multiples(1)}
    if call.layouts[:2] == "CR" and call.largest.k:
        sizes["k"] = None

    def aligned(value: Size, x: Parameter) -> Size:
        step = max(x.dtype.count_in(_ALIGNMENT), 1)
        return None if granule_of(values_of(value)) % step else multiples(step)

    along_m = [x for x in call.signature if x.operand.axes == "mn" and x.inner_axis == "m"]
    if along_m:
        sizes["m"] = aligned(call.m, min(along_m, key=lambda x: x.dtype.bits))

    def operand(x: Parameter) -> Operand:
        own = x.operand
        stride = own.stride and aligned(own.stride, x) if x in along_m else own.stride
        is_per_group = x.role is Role.B and call.groups
        step = (
            own.batch_stride if is_per_group else own.batch_stride and aligned(own.batch_stride, x)
        )
        return replace(own, stride=stride, batch_stride=step)

    return call.with_operands(operand, **sizes)
