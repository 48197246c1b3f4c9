"""How many CPUs this process may use, given its affinity mask, its cgroup and OpenMP's limits."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def usable_cpus() -> int:
    """The number of CPUs in the affinity mask, capped by any cgroup's CPU quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *cgroup_quotas()])


def openmp_limits() -> Iterator[int]:
    """The thread limits that OpenMP's variables set. Of a list such as "4,2", the first counts."""
    for name in ("OMP_NUM_THREADS", "OMP_THREAD_LIMIT"):
        if number := re.match(r"\s*\+?0*([1-9][0-9]{0,8})\s*(,|$)", os.environ.get(name, "")):
            yield int(number[1])


def cgroup_quotas() -> Iterator[int]:
    """The quota of this process's cgroup and of each one above it, rounded up to whole CPUs."""
    for folder in _cgroup_folders():
        # Version 2 has one file, and version 1 has two. With no quota they say "max" or -1.
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / x).read_text() for x in names).split())
                if quota > 0 and period > 0:
                    yield math.ceil(quota / period)


def _cgroup_folders() -> Iterator[Path]:
    try:
        groups, mounts = (os.fsdecode((_PROCESS / x).read_bytes()) for x in ("cgroup", "mountinfo"))
    except OSError:
        return
    for controllers, group in re.findall(r"^\d+:(|(?:\w+,)*cpu(?:,\w+)*):(.*)", groups, re.M):
        kind = r"cgroup \S+ (?:\S+,)?cpu(?:,|$)" if controllers else "cgroup2 "
        for root, mount in re.findall(rf"^\S+ \S+ \S+ (\S+) (\S+) .* - {kind}", mounts, re.M):
            # A container mounts its own cgroup, so the folders begin below the mount's root.
            path = PurePosixPath(group)
            parts = path.relative_to(root).parts if path.is_relative_to(root) else ()
            yield from (Path(mount, *parts[:depth]) for depth in range(len(parts) + 1))
