"""The GPUs that the ROCm tests run on: emulated ones, or with --rocm the machine's own."""

import pytest

from epigemm import _gemm
from epigemm.runtime.devices import open_device
from tests.emulator import ARCHITECTURES, CHIPS
from tests.emulator.attach import emulating


@pytest.fixture(params=ARCHITECTURES)
def target(request):
    """The name of one AMD target of each architecture, in turn."""
    return request.param


@pytest.fixture
def emulator(stand_in, target):
    """`hip` is an emulated `target`, even with --rocm."""
    with emulating(stand_in, [CHIPS[target]]) as attached:
        yield attached


@pytest.fixture
def gpu(request, target):
    """`hip` is a `target`, whose name this is."""
    if not request.config.getoption("rocm"):
        request.getfixturevalue("emulator")
    elif (present := open_device("hip").target.name) != target:
        pytest.skip(f"the GPU is {present}")
    _gemm.forget()
    return target
