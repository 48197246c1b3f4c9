import pytest


@pytest.fixture(autouse=True)
def seeded():
    pytest.importorskip("torch", reason="needs PyTorch").manual_seed(0)
    from epigemm.torch._products import _exact_lengths

    _exact_lengths.cache_clear()  # or a test's kernels would depend on the tests before it
