"""Sizes are counted in bits, so they hold for a type that is narrower than a byte."""

import numpy as np
import pytest

from epigemm.spec.dtypes import DTYPES, DType, TypeKind


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_widths_agree_with_numpy(dtype):
    assert dtype.bytes_for(5) == np.zeros(5, dtype.numpy).nbytes
    assert dtype.count_in(dtype.bytes_for(5)) == 5
    assert dtype.is_fp8 == dtype.name.startswith("f8")


@pytest.mark.parametrize("kind", [TypeKind.INTEGER, TypeKind.FLOAT])
def test_a_4_bit_type_packs_two_elements_in_a_byte(kind):
    nibble = DType("nibble", kind, 4, np.dtype(np.uint8), "i4", 0)
    assert [nibble.bytes_for(count) for count in range(6)] == [0, 1, 1, 2, 2, 3]
    assert nibble.count_in(16) == 32
    assert not nibble.is_fp8
