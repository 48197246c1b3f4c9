"""Launches an artifact's CPU kernels by one call of the launcher that they carry."""

import ctypes
import math
import struct
import sys
from collections.abc import Sequence

from epigemm.runtime.devices.cpu import CpuDevice, has_chosen_threads
from epigemm.runtime.devices.cpu_code import cpu_kernels
from epigemm.runtime.devices.team import Team, pytorchs_openmp, routine, teams
from epigemm.runtime.store.artifact import Artifact
from epigemm.spec.routines import RoutineProblem
from epigemm.spec.signature import Extents
from epigemm.spec.targets.cpu_launch import LAUNCH, Field

# Rough rates of one core, which say only how many threads a call is worth.
_FLOP_RATE, _BYTE_RATE = 80e9, 20e9
_LEAST_SHARE = 8e-6  # of a thread, in seconds
_WAKING = 1e-6  # what each helper costs the caller

_ROUTINE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
_THREADS, _PARALLEL, _THREAD_NUMBER = map(int, (Field.THREADS, Field.PARALLEL, Field.THREAD_NUMBER))


def threads_worth(artifact: Artifact, call: Extents) -> int:
    problem = artifact.problem
    if isinstance(problem, RoutineProblem):
        flop, moved = 0, sum(x.byte_span for x in problem.matrices(call))
    else:
        a, b = (x.dtype.bits / 8 for x in problem.signature.factors[:2])
        groups, products = min(problem.groups or 1, call.m), len(problem.signature.products)
        flop = products * call.work
        moved = products * call.batch * call.k * (call.m * a + call.n * b * groups)
    seconds = flop / _FLOP_RATE + moved / _BYTE_RATE
    return max(int(min(seconds / _LEAST_SHARE, math.sqrt(seconds / _WAKING))), 1)


class CpuLauncher:
    """Takes the place of a `Queue`, for fixed extents. Its buffers are addresses."""

    def __init__(
        self, artifact: Artifact, device: CpuDevice, extents: Extents, is_for_torch: bool
    ) -> None:
        self._artifact, self._device, self._is_for_torch = artifact, device, is_for_torch
        self._images, bindings = cpu_kernels(artifact), artifact.description.bindings
        self._launch = _ROUTINE(routine(self._images[0], LAUNCH))
        constants = [*map(extents.named, bindings.constants)]
        self._constants = (ctypes.c_uint32 * len(constants))(*constants)
        plan = [ctypes.addressof(self._constants), len(self._images)]
        for image, grid in zip(self._images, device.grids(artifact, extents), strict=True):
            plan += image.exports[0], grid[0]
        self._plan = struct.pack(f"{len(plan)}Q", *plan)
        self._pack = struct.Struct(f"{bindings.workspace_binding + 1}Q").pack
        self._workspace_bytes = bindings.workspace_bytes(extents)
        self._threads = threads_worth(artifact, extents)
        self._is_shared = self._threads > 1

    def for_extents(self, extents: Extents) -> "CpuLauncher":
        return CpuLauncher(self._artifact, self._device, extents, self._is_for_torch)

    def borrow(self, address: int, size: int) -> int:
        return address

    def enqueue(self, addresses: Sequence[int]) -> None:
        """Runs the kernels to their end, without Python's lock."""
        team = teams.get(self._is_shared) or self._device.team(self._is_shared)
        with team.lock:
            if team.workspace_bytes < self._workspace_bytes:
                team.reserve(self._workspace_bytes)
            if team.size > 1:
                self._choose_helpers(team)
            self._launch(team.address, self._plan, self._pack(*addresses, team.workspace))

    def _choose_helpers(self, team: Team) -> None:
        words, threads = team.words, min(self._threads, team.size)
        words[_THREADS] = threads
        if self._is_for_torch and (openmp := pytorchs_openmp()):
            torchs = sys.modules["torch"].get_num_threads()
            if torchs >= threads or (torchs > 1 and not has_chosen_threads()):
                words[_PARALLEL], words[_THREAD_NUMBER] = openmp
                return
        words[_PARALLEL] = 0
        if team.lacks_workers:
            team.start_workers(self._images[0])
