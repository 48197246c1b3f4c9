"""CPU targets: a named level plus optional extensions, as in `cpu:x86-64-v4+avx512bf16`."""

import os
import platform
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from epigemm.spec.dtypes import DTYPES, DType
from epigemm.spec.errors import UnavailableError
from epigemm.spec.targets.cpu_limits import usable_cpus
from epigemm.spec.targets.hardware import Target
from epigemm.spec.targets.rates import Rates

MAX_LOCAL_BYTES = 2**22  # the scratch memory that our runtime gives each worker thread
# Kernels fit their blocks to an L2 of any size between these.
LEAST_L2_BYTES, MOST_L2_BYTES = 2**18, 2**21
_CACHES = Path("/sys/devices/system/cpu")


@dataclass(frozen=True)
class Level:
    """A baseline instruction set, with the sizes that tiling depends on."""

    architecture: str
    llvm_cpu: str
    features: tuple[str, ...]  # as LLVM and iree-cpuinfo both name them
    vector_bytes: int
    vector_registers: int
    l2_bytes: int  # of one core, on most such CPUs
    extensions: tuple[str, ...] = ()  # further features that our kernels can use

    @property
    def elf_name(self) -> str:
        """The architecture as IREE's loader names it."""
        return self.architecture.replace("aarch64", "arm_64")


_V2 = ("sse3", "ssse3", "sse4.1", "sse4.2")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c")
_V4 = (*_V3, "avx512f", "avx512cd", "avx512vl", "avx512dq", "avx512bw")

# The x86 levels are those of the x86-64 psABI, "Micro-Architecture Levels", and AArch64's registers
# are those of the Arm Architecture Reference Manual. The L2 sizes are typical, not guaranteed.
CPU_LEVELS = {  # best first
    "x86-64-v4": Level("x86_64", "x86-64-v4", _V4, 64, 32, 2**20, ("avx512bf16", "avx512vnni")),
    "x86-64-v3": Level("x86_64", "x86-64-v3", _V3, 32, 16, 2**19),
    "x86-64-v2": Level("x86_64", "x86-64-v2", _V2, 16, 16, 2**19),
    "aarch64": Level("aarch64", "generic", (), 16, 32, 2**19),
}
_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}


@dataclass(frozen=True, kw_only=True)
class Cpu(Target):
    driver: str = "cpu"
    alignment: int = 1
    fp8: tuple[DType, ...] = tuple(dtype for dtype in DTYPES if dtype.is_fp8)
    level: Level
    features: tuple[str, ...]
    vector_rate: float = 6.5e9  # multiply-add instructions a second, on one core

    @property
    def is_x86(self) -> bool:
        return self.level.architecture == "x86_64"

    def runs_on(self, device: Target) -> bool:
        return (
            isinstance(device, Cpu)
            and self.level.architecture == device.level.architecture
            and set(self.features) <= set(device.features)
        )


def cpu_named(name: str) -> Cpu | None:
    if name == "cpu":
        return host_cpu()
    level_name, *extensions = name.removeprefix("cpu:").split("+")
    level = CPU_LEVELS.get(level_name)
    if not name.startswith("cpu:") or not level or not set(extensions) <= set(level.extensions):
        return None
    return _cpu(level_name, set(extensions))


@cache
def host_cpu() -> Cpu:
    """The best level that this machine runs.

    We avoid LLVM's `host`, which enables features that no other machine could check before loading.
    """
    machine, features = platform.machine().lower(), _host_features()
    architecture = _ARCHITECTURES.get(machine, machine)
    for name, level in CPU_LEVELS.items():
        if level.architecture == architecture and features >= set(level.features):
            return _cpu(name, features)
    raise UnavailableError(f"this {machine} CPU is none of {', '.join(CPU_LEVELS)}")


@cache
def host_l2_bytes() -> int:
    """The L2 that a core has to itself, or its level's usual size where Linux does not say.

    Of two kinds of core, the first that this process may use is taken. It changes no result.
    """
    size = host_cpu().level.l2_bytes
    with suppress(OSError, ValueError, AttributeError):
        cpu = _CACHES / f"cpu{min(os.sched_getaffinity(0))}"
        for folder in cpu.glob("cache/index*"):
            if int((folder / "level").read_text()) == 2:
                threads = _count(cpu / "topology/thread_siblings")
                cores = max(_count(folder / "shared_cpu_map") // max(threads, 1), 1)
                size = 1024 * int((folder / "size").read_text().strip().removesuffix("K")) // cores
    return min(max(size, LEAST_L2_BYTES), MOST_L2_BYTES)


def _count(mask: Path) -> int:
    return int(mask.read_text().replace(",", ""), 16).bit_count()


def _cpu(level_name: str, available: set[str]) -> Cpu:
    level = CPU_LEVELS[level_name]
    extensions = [extension for extension in level.extensions if extension in available]
    name = "+".join([f"cpu:{level_name}", *extensions])
    # The rates are estimates for Zen 5. Work is divided among the cores that this process may use.
    cores = usable_cpus()
    rates = Rates(
        units=cores, bandwidth=min(cores, 8) * 25e9, cache_bandwidth=cores * 60e9,
        unit_bandwidth=30e9, unit_operations=level.vector_bytes * 0.5e9, latency=0, launch=20e-6,
    )  # fmt: skip
    return Cpu(name=name, level=level, features=(*level.features, *extensions), rates=rates)


def _host_features() -> set[str]:
    package = find_spec("iree._runtime_libs")
    assert package and package.origin
    program = Path(package.origin).with_name("iree-cpuinfo")
    try:
        report = subprocess.run([program], capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError) as error:
        raise UnavailableError(f"cannot read this CPU's features: {error}") from error
    return {line.split()[0] for line in report.stdout.splitlines() if line.endswith(" 1")}
