import pytest

from epigemm import _gemm


@pytest.fixture(autouse=True)
def tunings_path(tmp_path, monkeypatch):
    """Each test has its own tunings."""
    monkeypatch.setenv("EPIGEMM_TUNINGS", str(tmp_path / "tunings.json"))
    _gemm.forget()
    yield tmp_path / "tunings.json"
    _gemm.forget()
