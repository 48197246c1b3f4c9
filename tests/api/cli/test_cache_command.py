"""`epigemm cache`."""

import os

import pytest

import epigemm as eg
from epigemm.runtime.store import cache


@pytest.fixture(scope="module")
def artifact():
    return eg.compile(
        eg.Problem(96, 64, 128, ds=["f16"] * 2, epilogue="MultiDMultiply"), target="cpu"
    )


@pytest.fixture
def filled(artifact, cold_cache):
    for number in range(3):
        cache.cached_or_built(f"{number:032x}", lambda: artifact)
    artifact.save(cold_cache / "mine.vmfb")
    return cold_cache


@pytest.mark.parametrize("action", ["", "info", "list", "prune", "clear"])
def test_a_cache_that_does_not_exist_yet(command, cold_cache, action):
    code, out, err = command(f"cache {action}")
    assert (code, err) == (0, "") and ("0 kernel(s)" in out or not out)
    assert not cold_cache.exists()


def test_info_and_list(command, filled, artifact):
    assert command("cache info").out.startswith(f"{filled}: 3 kernel(s), ")
    oldest = cache.entries()[-1].path
    oldest.write_bytes(b"damaged")
    os.utime(oldest, (1e9, 1e9))
    *sound, damaged = command("cache list").out.splitlines()
    assert [line.endswith(f"{artifact.problem}  {artifact.config}") for line in sound] == [True] * 2
    assert damaged.startswith("2001-09-0") and damaged.endswith("cannot be read")


def test_prune_and_clear(command, filled, artifact):
    assert command("cache prune").out.startswith("Removed 0 ")
    assert command(f"cache prune -size={2 * len(bytes(artifact))}").out.startswith("Removed 1 ")
    assert command("cache clear").out.startswith("Removed 2 ")
    assert [path.name for path in filled.iterdir()] == ["mine.vmfb"]
