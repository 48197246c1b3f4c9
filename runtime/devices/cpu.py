"""The CPU as a device, and the number of threads that its kernels use."""

import os
import platform
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from pathlib import Path

import iree.runtime as rt

from epigemm.runtime.devices.base import Device, lock, open_queues
from epigemm.runtime.devices.cpu_code import cpu_kernels
from epigemm.runtime.devices.scheduling import inheriting_affinity, without_preempting
from epigemm.runtime.devices.team import Team, teams
from epigemm.runtime.store.artifact import Artifact
from epigemm.spec.limits import whole_number
from epigemm.spec.signature import Extents
from epigemm.spec.targets.cpu import MAX_LOCAL_BYTES, host_cpu
from epigemm.spec.targets.cpu_limits import cgroup_quotas, openmp_limits, usable_cpus

_MOST_THREADS = 64  # IREE's limit for one executor
_INLINE_FLOP = 8e6  # below this, waking IREE's workers costs more than they save

_chosen_threads: int | None = None


class CpuDevice(Device):
    """The host. Kernels that carry a launcher run on a `Team`, and others on IREE's queues."""

    def __init__(self) -> None:
        self.name, self.target = "cpu", host_cpu()
        self.units = self.target.rates.units  # not its threads, whose number must change no bits

    @property
    def product(self) -> str:  # type: ignore[override]
        return f"{_processor_name()}, {thread_count()} thread(s)"

    def load(self, artifact: Artifact, flop: float = float("inf")) -> None:
        """For a kernel with a launcher IREE only computes the grids, which needs no workers."""
        super().load(artifact, 0 if cpu_kernels(artifact) else flop)

    def grids(self, artifact: Artifact, extents: Extents) -> list[list[int]]:
        return self.queue(0).grids(artifact, extents)

    def team(self, is_shared: bool) -> Team:
        with lock:
            if is_shared not in teams:
                teams[is_shared] = Team(thread_count() if is_shared else 1)
            return teams[is_shared]

    def reserve_workspace(self, size: int) -> None:
        for team in map(self.team, (False, True)):
            with team.lock:
                team.reserve(size)

    def _queue_name(self, flop: float) -> str:
        is_inline = flop < _INLINE_FLOP or thread_count() == 1
        return "local-sync" if is_inline else "local-task"

    def _around(self, queue_name: str) -> Callable[[], AbstractContextManager[None]]:
        return without_preempting if queue_name == "local-task" else nullcontext

    def _create(self, queue_name: str) -> object:
        # IREE reads these flags when it creates a driver, so its cached driver will not do.
        rt.flags.parse_flags(
            f"--task_topology_group_count={thread_count()}",
            f"--task_worker_local_memory={MAX_LOCAL_BYTES}",
        )
        with inheriting_affinity():
            return rt._binding.create_hal_driver(queue_name).create_default_device()


@cache
def _processor_name() -> str:
    with suppress(OSError):
        if named := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return named[1].strip()
    return platform.processor() or platform.machine()


@cache
def thread_limit() -> int:
    """The limit set by OpenMP's variables and the cgroup. It is cached, as calls need it."""
    return min([_MOST_THREADS, *openmp_limits(), *cgroup_quotas()])


def thread_count() -> int:
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else usable_cpus()
    return _chosen_threads or min(affinity, thread_limit())


def has_chosen_threads() -> bool:
    return _chosen_threads is not None


def set_num_threads(n: int) -> None:
    """Sets how many threads CPU kernels use.

    The default is one for each CPU that the process may use, or OMP_NUM_THREADS if that is fewer.
    """
    global _chosen_threads
    with lock:
        _chosen_threads = whole_number("n", n, 1, _MOST_THREADS)
        open_queues.pop("local-task", None)
        if team := teams.pop(True, None):
            team.close()
