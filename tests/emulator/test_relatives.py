"""The Radeons and APUs that share an architecture with a chip that all the tests run on."""

import pytest

import epigemm as eg
from epigemm.spec.targets import target_named
from epigemm.spec.targets.amd import AMD_GPUS
from tests.emulator import CHIPS, RELATIVES
from tests.emulator.cases import on, slow_unless
from tests.helpers import Operands, assert_right

EPILOGUE = "gelu(acc / 64 + d0) * d1"


def test_every_target_is_emulated():
    assert [gpu.name for gpu in AMD_GPUS] == list(CHIPS)


@pytest.mark.parametrize(
    ("product", "name"),
    [("RX7800XT", "gfx1101"), ("780M", "gfx1103"), ("890M", "gfx1150"), ("8060S", "gfx1151"),
     ("strix-halo", "gfx1151"), ("RX9060XT", "gfx1200")],
)  # fmt: skip
def test_a_product_names_its_target(product, name):
    assert target_named(product).name == name


@on(*RELATIVES)
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(300, 264, 200), slow_unless(False, 7, 136, 2048), slow_unless(False, 99, 17, 77)],
)
@pytest.mark.one_in(6)
def test_the_default_kernel_is_right(gpu, m, n, k):
    make = Operands()
    operands = make((m, k)), make((k, n), layout="C"), make((n,)), make((m, n))
    result = eg.gemm(*operands, epilogue=EPILOGUE, device="hip")
    assert_right(result, *operands, epilogue=EPILOGUE)
