"""DLPack producers that do not do as they are asked."""

import ctypes

import numpy as np
import pytest

import epigemm as eg
from epigemm.spec.arrays import dlpack

ONES = np.ones((8, 8), np.float32)


class Producer:
    def __init__(self, export):
        self.__dlpack__ = export


def of_version_two(**options):
    capsule = ONES.__dlpack__(**options)
    ctypes.c_uint32.from_address(dlpack._pointer_of(capsule, b"dltensor_versioned")).value = 2
    return capsule


def test_one_that_knows_no_versions_is_read():
    assert (eg.gemm(ONES, Producer(lambda stream=None: ONES.__dlpack__())) == 8).all()


@pytest.mark.parametrize(
    ("export", "message"),
    [
        (of_version_two, "version 2, and epigemm reads 1"),
        (lambda **options: ONES.__dlpack__(**options | {"copy": True}), "a copy"),
        (lambda **options: None, "None, not an unused DLPack capsule"),
    ],
)
def test_a_capsule_that_is_unsafe_to_read_is_refused(export, message):
    with pytest.raises(eg.Error, match=f"b cannot be read through DLPack: it gave {message}"):
        eg.gemm(ONES, Producer(export))


def claiming(**fields):
    capsule = ONES.__dlpack__()
    for name, value in fields.items():
        setattr(dlpack.tensor_in(capsule), name, value)
    return capsule


def test_pairs_of_f16_are_not_read_as_f32():
    with pytest.raises(eg.Error, match="2 x 16 bits"):
        eg.gemm(ONES, Producer(lambda **_: claiming(bits=16, lanes=2)))


def test_a_gpus_address_is_not_read_on_the_host():
    for export in (lambda: claiming(device_type=2), lambda **_: claiming(device_type=2)):
        with pytest.raises(eg.Error, match="b is on cuda:0, and DLPack cannot copy it"):
            eg.reference(ONES, Producer(export))
