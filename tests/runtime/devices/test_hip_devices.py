"""What the runtime makes of each state that ROCm and the GPU can be in."""

import ctypes
import gc
from dataclasses import replace

import numpy as np
import pytest

import epigemm as eg
from epigemm import _gemm, cli
from epigemm.runtime import devices
from epigemm.runtime.arrays import LIBRARIES
from epigemm.runtime.devices import best_device, open_device
from epigemm.runtime.devices import discovery as gpu_discovery
from epigemm.runtime.devices.launches import check_grids
from epigemm.runtime.timing import ResidentProblem
from epigemm.spec.signature import Extents
from epigemm.spec.targets import target_named
from tests.emulator import CHIPS, build_library
from tests.emulator.attach import emulating, hip_from

PROBLEM = eg.Problem(32, 32, 64)
INTEGRATED = replace(CHIPS["gfx1100"], name="gfx1036")


@pytest.fixture(scope="module")
def old_rocm(stand_in, tmp_path_factory):
    root = tmp_path_factory.mktemp("rocm")
    (root / "lib").mkdir()
    build_library(root / "lib", old=True)
    return root


def test_each_gpu_gets_the_target_of_its_architecture(stand_in):
    with emulating(stand_in, CHIPS.values()):
        found = [open_device(f"hip:{index}").target.name for index in range(len(CHIPS))]
        assert found == list(CHIPS)
        assert best_device().name == "hip:0"
        with pytest.raises(eg.UnavailableError, match="hip:10 is unavailable: ROCm sees 10 GPU"):
            open_device("hip:10")


@pytest.mark.parametrize("target", CHIPS)
def test_the_hardware_table_agrees_with_the_emulated_chips(target):
    ours, chip = target_named(target), CHIPS[target]
    assert (ours.wave_size, ours.shared_bytes) == (chip.wave_size, chip.lds_bytes)
    assert [dtype.numpy.type for dtype in ours.fp8] in ([], [chip.fp8, chip.bf8])


def test_compile_takes_the_target_from_the_gpu(stand_in):
    with emulating(stand_in, [CHIPS["gfx950"]]):
        assert eg.compile(PROBLEM).target == "gfx950"


def test_an_artifact_for_another_gpu_is_refused_by_name(stand_in):
    artifact = eg.compile(PROBLEM, target="gfx950")
    message = "the artifact is for gfx950, but hip:0 is gfx942; compile it with target='gfx942'"
    with emulating(stand_in, [CHIPS["gfx942"]]), pytest.raises(eg.UnavailableError, match=message):
        eg.load(artifact, device="hip")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Call it with the versions of the AMD GPUs that Linux lists. There is no NVIDIA GPU."""
    stack = replace(gpu_discovery._STACKS["hip"], device_file=str(tmp_path / "kfd"))
    monkeypatch.setitem(gpu_discovery._STACKS, "hip", stack)
    monkeypatch.setattr(gpu_discovery, "_KFD_NODES", tmp_path / "nodes")
    monkeypatch.setattr(devices, "DRIVERS", ("hip", "cpu"))

    def install(*versions):
        (tmp_path / "kfd").touch()
        for number, version in enumerate([0, *versions]):
            (node := tmp_path / "nodes" / str(number)).mkdir(parents=True)
            (node / "properties").write_text(f"simd_count 24\ngfx_target_version {version}\n")

    return install


def run(*flags):
    return cli.main(["run", "-m=8", "-n=8", "-k=8", "-warmup=0", "-repeat=1", *flags])


@pytest.mark.parametrize("rocm", ["absent", "too old", "blind to the GPU", "working"])
def test_a_laptop_runs_on_the_cpu_and_says_why(
    rocm, machine, stand_in, old_rocm, tmp_path, caplog, capsys
):
    machine(100306)
    with {
        "absent": hip_from(tmp_path),
        "too old": hip_from(old_rocm / "lib"),
        "blind to the GPU": emulating(stand_in, []),
        "working": emulating(stand_in, [INTEGRATED]),
    }[rocm]:
        assert (run(), run("-device=hip")) == (0, 3)
    [warning] = caplog.messages
    assert warning.startswith("running on the CPU, because hip")
    assert "the GPU is gfx1036, and epigemm runs on gfx90a, gfx942, gfx950" in warning
    assert "Using cpu" in capsys.readouterr().err


@pytest.mark.parametrize("versions", [[90010], [100306, 110000], [120001]], ids=str)
def test_a_supported_gpu_without_rocm_exits_3(versions, machine, tmp_path, capsys):
    machine(*versions)
    with hip_from(tmp_path):
        assert run() == 3
    assert "ROCm is not installed" in capsys.readouterr().err


def test_a_supported_gpu_may_be_hidden_but_not_forbidden(machine, stand_in, monkeypatch):
    machine(90402)
    with emulating(stand_in, []):
        assert best_device().name == "cpu"
        monkeypatch.setattr(gpu_discovery.os, "access", lambda *_: False)
        with pytest.raises(eg.UnavailableError, match="this user may not open"):
            best_device()


def test_a_discrete_gpu_is_found_behind_an_integrated_one(stand_in):
    with emulating(stand_in, [INTEGRATED, CHIPS["gfx1100"]]):
        assert best_device().name == "hip:1"
        with pytest.raises(eg.UnavailableError, match="hip:0 is unavailable: the GPU is gfx1036"):
            open_device("hip")


def test_no_step_of_a_call_changes_the_callers_device(stand_in):
    hip, current = ctypes.CDLL(str(stand_in)), ctypes.c_int()
    artifact = eg.compile(PROBLEM, target="gfx942")
    a, kept = np.ones((32, 64), np.float16), []
    with emulating(stand_in, [CHIPS["gfx942"]] * 2):
        for step in (
            lambda: open_device("hip:1"),
            lambda: eg.load(artifact, device="hip:1"),
            lambda: eg.gemm(a, a.T, device="hip:1"),
            lambda: ResidentProblem(artifact, open_device("hip:1"), [a[None], a.T[None]]),
            lambda: kept[-1].launch(2),
            lambda: kept[-2].outputs(),
            lambda: (kept.clear(), _gemm.forget(), gc.collect()),
        ):
            kept.append(step())
            hip.hipGetDevice(ctypes.byref(current))
            assert current.value == 0, f"step {len(kept)} changed it"


def test_a_launch_of_2_to_the_32_threads_is_refused_before_anything_is_allocated(stand_in):
    a = np.broadcast_to(np.float16(1), (2**20, 16))
    problem = eg.Problem(None, 2**17, 16)
    config = eg.Config(pipeline="linalg", tile=(16, 16, 16), waves=(1, 1), split_k=1)
    artifact = eg.compile(problem, target="gfx942", config=config)
    message = "needs 536870912 workgroups along x, and gfx942 allows it 67108863"
    with emulating(stand_in, [CHIPS["gfx942"]]):
        with pytest.raises(ValueError, match=message):
            eg.load(artifact)(a, a[: 2**17].T)
        with pytest.raises(ValueError, match=message):
            ResidentProblem(artifact, open_device("hip"), [a[None], a[: 2**17].T[None]])
        open_device("hip").check_launch(artifact, Extents(2**17 - 16, 2**17, 16, 1, {}))
        with pytest.raises(ValueError, match="needs 67108864 workgroups"):
            open_device("hip").check_launch(artifact, Extents(2**17, 2**17, 16, 1, {}))
        with pytest.raises(ValueError, match="needs 4294967295 or more workgroups"):
            open_device("hip").check_launch(artifact, Extents(2**23 + 16, 2**17, 16, 1, {}))


@pytest.mark.parametrize("grid", [(2**31, 1, 1), (1, 2**16, 1), (1, 1, 2**16)], ids=str)
def test_so_is_a_grid_past_cudas_limits(grid):
    artifact = eg.compile(PROBLEM, target="sm_80")
    check_grids(artifact, Extents(32, 2**17, 16, 1, {}), [(2**31 - 1, 2**16 - 1, 2**16 - 1)])
    with pytest.raises(ValueError, match=f"needs {max(grid)} workgroups"):
        check_grids(artifact, Extents(32, 2**17, 16, 1, {}), [grid])


def test_waiting_uses_irees_library_and_keeps_the_callers_device(stand_in):
    hip, current = ctypes.CDLL(str(stand_in)), ctypes.c_int()
    with emulating(stand_in, CHIPS.values()):
        device = open_device("hip:0")
        hip.hipSetDevice(1)
        LIBRARIES["dlpack"].wait(device.name)
        hip.hipGetDevice(ctypes.byref(current))
        hip.hipSetDevice(0)
    assert current.value == 1


def test_no_rocm(tmp_path):
    with hip_from(tmp_path), pytest.raises(eg.UnavailableError, match="ROCm is not installed"):
        open_device("hip")


def test_an_old_rocm_is_an_error_even_by_default(old_rocm):
    message = r"ROCm is too old \(libamdhip64.so lacks hipMemPoolGetAttribute\)"
    with hip_from(old_rocm / "lib"), pytest.raises(eg.UnavailableError, match=message):
        best_device()


def test_no_gpu(stand_in):
    with emulating(stand_in, []):
        with pytest.raises(eg.UnavailableError, match="ROCm finds no AMD GPU"):
            open_device("hip")
        assert not best_device().name.startswith("hip")
