"""What IREE says when a GPU's driver is installed but broken, and what the user is told."""

import re

import iree.runtime as rt
import pytest

import epigemm as eg
from epigemm.runtime.devices.discovery import NoSuchDeviceError, find_gpu
from tests.emulator.attach import hip_from


def test_a_driver_that_is_not_ready_is_not_called_absent(monkeypatch):
    def not_ready(name):
        raise RuntimeError("UNAVAILABLE; CUDA error 'CUDA_ERROR_SYSTEM_NOT_READY' (802)")

    monkeypatch.setattr(rt, "get_driver", not_ready)
    with pytest.raises(eg.UnavailableError, match="CUDA_ERROR_SYSTEM_NOT_READY") as caught:
        find_gpu("cuda", 0)
    assert not isinstance(caught.value, NoSuchDeviceError)


def test_a_library_that_cannot_be_loaded_is_not_called_absent(tmp_path):
    (library := tmp_path / "libamdhip64.so").write_text("not a library")
    message = re.escape(f"libamdhip64.so cannot be loaded ({library}: ")
    with hip_from(tmp_path), pytest.raises(eg.UnavailableError, match=message):
        find_gpu("hip", 0)
