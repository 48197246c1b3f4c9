"""What the runtime makes of each state that ROCm and the GPU can be in."""

import ctypes
from dataclasses import replace

import pytest

import epigemm as eg
from epigemm.runtime.arrays import LIBRARIES
from epigemm.runtime.devices import best_device, open_device
from epigemm.spec.targets import target_named
from tests.emulator import CHIPS, build_library
from tests.emulator.attach import emulating, hip_from
from tests.helpers import python

PROBLEM = eg.Problem(32, 32, 64)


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
        with pytest.raises(eg.UnavailableError, match="hip:5 is unavailable: ROCm sees 5 GPU"):
            open_device("hip:5")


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


def test_a_gpu_that_we_have_no_target_for_is_an_error_even_by_default(stand_in):
    message = "the GPU is gfx1030, and epigemm runs on gfx90a, gfx942, gfx950, gfx1100, gfx1201"
    unknown = replace(CHIPS["gfx1100"], name="gfx1030")
    with emulating(stand_in, [unknown]), pytest.raises(eg.UnavailableError, match=message):
        best_device()


def test_waiting_uses_irees_library_and_keeps_the_callers_device(stand_in):
    hip, current = ctypes.CDLL(str(stand_in)), ctypes.c_int()
    with emulating(stand_in, CHIPS.values()):
        device = open_device("hip:0")
        hip.hipSetDevice(1)
        LIBRARIES["dlpack"].wait(device.name)
        hip.hipGetDevice(ctypes.byref(current))
        hip.hipSetDevice(0)
    assert current.value == 1


def test_no_rocm(tmp_path, monkeypatch):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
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


def test_rocm_is_found_where_the_loader_does_not_look(old_rocm, monkeypatch):
    monkeypatch.delenv("IREE_HIP_DYLIB_PATH", raising=False)
    monkeypatch.setenv("ROCM_PATH", str(old_rocm))
    if python("-c", "import ctypes; ctypes.CDLL('libamdhip64.so')").returncode == 0:
        pytest.skip("the loader finds this machine's own ROCm")
    assert "ROCm is too old" in python("-m", "epigemm", "devices").stdout
