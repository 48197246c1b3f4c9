"""The layer that gives MLIR values Python's operators."""

import pytest

ir = pytest.importorskip("iree.compiler.ir", reason="needs IREE's compiler")

from epigemm.mlir.dsl.memory import bytes_of  # noqa: E402
from epigemm.mlir.dsl.values import constant  # noqa: E402


@pytest.fixture(autouse=True)
def module():
    with ir.Context(), ir.Location.unknown(), ir.InsertionPoint((built := ir.Module.create()).body):
        yield built


@pytest.mark.parametrize(("number", "written"), [(-(2**31), -(2**31)), (2**32 - 1, -1), (5, 5)])
def test_a_constant_may_be_signed_or_unsigned(module, number, written):
    constant(number)
    assert f"arith.constant {written} : i32" in str(module)


@pytest.mark.parametrize("number", [2**32 + 5, 2**32, -(2**31) - 1])
def test_a_constant_that_does_not_fit_is_refused(number):
    with pytest.raises(OverflowError, match="fits in i32"):
        constant(number)


@pytest.mark.parametrize(("source", "name"), [("i32", "i8"), ("i32", "i16"), ("i8", "i32")])
def test_irees_rewrite_of_a_bitcast_cannot_drop_the_sign(module, source, name):
    constant(-1, source, 8).bitcast(name).to("i64")
    assert "llvm.bitcast" in str(module) and "vector.bitcast" not in str(module)


def test_an_element_narrower_than_a_byte_has_no_address():
    assert bytes_of("bf16") == 2
    with pytest.raises(TypeError, match="no address"):
        bytes_of("i4")
