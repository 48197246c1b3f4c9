"""Which copy of HIP a new process finds, in each way that ROCm can be installed."""

import os
import shutil
import subprocess

import pytest

from tests.emulator import c_compiler
from tests.helpers import python

# The stand-in has no GPU here, so the report is the library that opening `hip` left loaded.
SCRIPT = """
import ctypes, os, pathlib
from epigemm.runtime import devices
from epigemm.runtime.devices import hip_library
hip_library._INSTALLS = pathlib.Path("opt").absolute()
{before}
variable = os.environ.get("IREE_HIP_DYLIB_PATH")
try:
    devices.open_device("hip")
except Exception as error:
    assert "ROCm finds no AMD GPU" in str(error), error
assert os.environ.get("IREE_HIP_DYLIB_PATH") == variable
{after}
print(*{{os.path.relpath(x.split(None, 5)[5].strip()) for x in open("/proc/self/maps")
        if "libamdhip64" in x}})
"""
WHEEL = "site/_rocm_sdk_core/lib/libamdhip64.so.7"
BUNDLED = "site/torch/lib/libamdhip64.so"
SYSTEM = "my rocm/lib/libamdhip64.so.7"
ELSEWHERE = "elsewhere/libamdhip64.so.6"


@pytest.fixture
def loaded_by(stand_in, tmp_path):
    """Installs copies of the stand-in, and says which of them a new process loads."""

    def run(copies, before="", after="", **variables):
        for name in copies:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(stand_in, tmp_path / name)
        (tmp_path / "site/torch").mkdir(parents=True, exist_ok=True)
        (tmp_path / "site/torch/__init__.py").touch()
        unset = ("ROCM_PATH", "IREE_HIP_DYLIB_PATH")
        environment = {name: x for name, x in os.environ.items() if name not in unset}
        environment |= {"PYTHONPATH": str(tmp_path / "site"), **variables}
        script = SCRIPT.format(before=before, after=after)
        done = python("-c", script, env=environment, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run


@pytest.mark.one_in(4)
@pytest.mark.skipif(os.access("/dev/kfd", os.F_OK), reason="this machine has a ROCm of its own")
@pytest.mark.parametrize(
    ("copies", "variables"),
    [
        ([SYSTEM, "my rocm/lib/libamdhip64.so.6", "opt/rocm/lib/libamdhip64.so"],
         {"ROCM_PATH": "my rocm"}),
        ([ELSEWHERE], {"LD_LIBRARY_PATH": "elsewhere"}),
        (["opt/rocm/lib/libamdhip64.so.7", "opt/rocm-7.1.0/lib/libamdhip64.so.7"], {}),
        (["opt/rocm-7.10.0/lib/libamdhip64.so.7", "opt/rocm-7.2.0/lib/libamdhip64.so.7"], {}),
        ([WHEEL, SYSTEM], {"ROCM_PATH": "my rocm"}),
        ([ELSEWHERE, WHEEL], {"IREE_HIP_DYLIB_PATH": "absent;elsewhere"}),
        ([ELSEWHERE, WHEEL], {"IREE_HIP_DYLIB_PATH": f"file:{ELSEWHERE}"}),
    ],
    ids=["ROCM_PATH", "the loader", "/opt/rocm", "versions", "wheels", "a folder", "a file"],
)  # fmt: skip
def test_rocm_is_found_without_the_bare_name(loaded_by, copies, variables):
    assert loaded_by(copies, **variables) == copies[0]


def test_a_copy_that_is_already_loaded_wins(loaded_by):
    before, copies = f"ctypes.CDLL({ELSEWHERE!r})", [ELSEWHERE, WHEEL, BUNDLED, SYSTEM]
    assert loaded_by(copies, before, IREE_HIP_DYLIB_PATH=f"file:{SYSTEM}") == ELSEWHERE


def test_a_pytorch_that_is_imported_later_shares_the_runtime(loaded_by):
    after = f"ctypes.CDLL({BUNDLED!r})"
    assert loaded_by([BUNDLED, SYSTEM], after=after, ROCM_PATH="my rocm") == BUNDLED


def test_of_two_loaded_copies_pytorchs_is_taken(loaded_by, stand_in, tmp_path):
    (tmp_path / "c.c").write_text("int hipInit(int); int start(void) { return hipInit(0); }")
    linking = [c_compiler(), "-shared", "-fPIC", "-o", "_C.so", "c.c", stand_in]
    subprocess.run(linking, cwd=tmp_path, check=True)
    before = f"""
import sys, types
ctypes.CDLL({ELSEWHERE!r}), ctypes.CDLL("./_C.so"), ctypes.CDLL({SYSTEM!r})
sys.modules["torch"] = types.SimpleNamespace(_C=types.SimpleNamespace(__file__="./_C.so"))
assert os.path.samefile(hip_library.load(), {str(stand_in)!r})
"""
    assert ELSEWHERE in loaded_by([ELSEWHERE, SYSTEM], before)
