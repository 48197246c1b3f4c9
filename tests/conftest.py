"""Options and fixtures for all the tests."""

import gc
import math
import os
import zlib
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import epigemm as eg
from epigemm import _gemm
from epigemm.compiler import toolchain
from epigemm.compiler.amd import scheduled, scheduled_classes
from epigemm.compiler.build import generator_identity
from epigemm.runtime.devices import discovery, open_device
from epigemm.runtime.stand_ins import StandIns
from epigemm.spec.targets import target_named
from tests import emulated_device, prebuild
from tests.emulator import build_library, c_compiler

pytest_plugins = ["tests.emulator.fixtures"]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--rocm", action="store_true", help="run the hip tests on a real AMD GPU")
    parser.addoption(
        "--cuda-target",
        metavar="TARGET",
        help="run the cuda tests as if the GPU were this earlier one, such as sm_89 on an H100",
    )
    parser.addoption(
        "--scheduled",
        action="store_true",
        help="run the hip tests on CDNA, with its scheduled pipelines as the default at any size",
    )
    parser.addoption(
        "--prebuild",
        metavar="TARGET",
        help="build every kernel that the device tests need on TARGET into --library",
    )
    parser.addoption("--library", metavar="FOLDER", help="where --prebuild puts the kernels")


def pytest_configure(config):
    if bool(config.getoption("prebuild")) != bool(config.getoption("library")):
        raise pytest.UsageError("--prebuild and --library go together")
    # The workers and their children share the cores, so an idle thread must sleep and not spin.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported and collected lasts to the end, so no garbage collection need scan it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or IREE's bindings report their objects as leaked


@pytest.hookimpl(tryfirst=True)  # before -m looks at the markers
def pytest_collection_modifyitems(config, items):
    on_host = [x for x in items if _device_of(x) in (None, "cpu")]
    emulated = [x for x in items if _device_of(x) == "hip" and _emulates_hip(config)]
    for item in on_host:
        if item.get_closest_marker("slow_on_cpu"):
            item.add_marker(pytest.mark.slow)
    emulated_device.leave_only_a_sample_quick(emulated)
    _leave_only_samples_quick(on_host)
    _leave_only_samples_quick(emulated)
    if target := config.getoption("prebuild"):
        driver = target_named(target).driver
        wanted = [item for item in items if _device_of(item) == driver]
        config.hook.pytest_deselected(items=[item for item in items if item not in wanted])
        items[:] = wanted


def _leave_only_samples_quick(items):
    """Each case costs a compile. Those on a real GPU are prebuilt, so they all stay."""
    sweeps = defaultdict(list)
    for item in items:
        sampled, is_slow = (item.get_closest_marker(name) for name in ("one_in", "slow"))
        if sampled and not is_slow:
            sweeps[item.function, *sampled.args].append(item)
    for (_, step), cases in sweeps.items():
        cases.sort(key=lambda item: zlib.crc32(item.name.encode()))
        for item in cases[math.ceil(len(cases) / step) :]:
            item.add_marker(pytest.mark.slow)


def _emulates_hip(config):
    return not (config.getoption("rocm") or config.getoption("prebuild"))


def _device_of(item):
    return getattr(getattr(item, "callspec", None), "params", {}).get("device")


@pytest.fixture(scope="session", autouse=True)
def shared_cache(request, tmp_path_factory):
    """One cache for the whole run and all its workers, and never the user's own."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EPIGEMM_CACHE_DIR", os.environ.get("EPIGEMM_TEST_CACHE", str(root / "cache")))
        patch.setenv("EPIGEMM_TUNINGS", str(root / "tunings"))
        for name in ("EPIGEMM_DEVICE", "EPIGEMM_MISSES", "EPIGEMM_LOG", "EPIGEMM_CACHE_SIZE"):
            patch.delenv(name, raising=False)
        if name := request.config.getoption("cuda_target"):
            patch.setattr(discovery, "gpu_for", lambda *_: target_named(name))
        for module in (scheduled, scheduled_classes) * request.config.getoption("scheduled"):
            patch.setattr(module, "least_side", lambda _: 1)
        if target := request.config.getoption("prebuild"):
            prebuild.install(patch, target_named(target), Path(request.config.getoption("library")))
        yield


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    """An empty cache and no library, in a process that remembers no kernel."""
    monkeypatch.setenv("EPIGEMM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("EPIGEMM_LIBRARY_PATH", raising=False)
    _gemm.forget()
    yield tmp_path / "cache"
    _gemm.forget()


@pytest.fixture
def compiles(monkeypatch):
    """The MLIR of each module that this process compiles during the test."""
    sources, compile_mlir = [], toolchain.compile_mlir

    def recording(mlir, *arguments, **options):
        sources.append(mlir)
        return compile_mlir(mlir, *arguments, **options)

    monkeypatch.setattr(toolchain, "compile_mlir", recording)
    return sources


@pytest.fixture
def no_copies(monkeypatch):
    """Fails a call that gives any operand a stand-in."""
    monkeypatch.delattr(StandIns, "run")


@pytest.fixture
def remove_compiler(monkeypatch):
    """Call it, and from then on this process behaves as if the compiler were not installed."""
    generator_identity()  # it is computed once, and must not remember the pretence
    return lambda: monkeypatch.setattr(toolchain, "version", lambda: None)


@pytest.fixture(scope="session")
def needs():
    """Call it with what a test cannot do without. CI must have everything."""

    def check(is_present, what):
        if not is_present:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")

    return check


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory, needs):
    needs(c_compiler(), "a C compiler, to build the emulator's libamdhip64.so")
    return build_library(tmp_path_factory.mktemp("hip"))


@pytest.fixture
def emulated_hip(request, stand_in):
    with emulated_device.attached(stand_in, request.node):
        yield


@pytest.fixture(params=["cpu", "cuda", "hip"])
def device(request):
    """The name of each device in turn. `-k cuda` selects one. Without --rocm, `hip` is emulated."""
    name = request.param
    if name == "hip" and _emulates_hip(request.config):
        request.getfixturevalue("emulated_hip")
    try:
        open_device(name)
    except eg.UnavailableError as error:
        if name == "hip":
            raise
        pytest.skip(str(error))
    _gemm.forget()  # or the kernel that a call gets would depend on the tests before it
    return name


@pytest.fixture(params=["default", "linalg"])
def config(request):
    """The heuristic's choice, then the form that must be right for every problem."""
    return eg.Config(pipeline="linalg") if request.param == "linalg" else None
