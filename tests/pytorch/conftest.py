import pytest


@pytest.fixture(autouse=True)
def seeded():
    pytest.importorskip("torch", reason="needs PyTorch").manual_seed(0)
