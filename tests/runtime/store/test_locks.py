"""A lock whose holder is dead or stopped delays a process briefly, and loses nothing."""

import errno
import fcntl
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import epigemm as eg
from epigemm.runtime.store import cache, locks, tunings
from epigemm.runtime.store.tunings import Trial
from tests.runtime.store.test_formats import DEVICE, V1

pytestmark = [pytest.mark.timeout(60), pytest.mark.filterwarnings("ignore:flock not supported")]

KEY = "0" * 32
ARTIFACT = eg.Artifact.read(V1 / "gfx942.vmfb")


@pytest.fixture
def path(tmp_path, monkeypatch):
    """The tunings. The cache is beside them."""
    monkeypatch.setattr(locks, "PATIENCE_SECONDS", 0.1)
    monkeypatch.setenv("EPIGEMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("EPIGEMM_TUNINGS", str(tmp_path))
    return shutil.copyfile(V1 / "tunings.json", tmp_path / "tunings.json")


def break_flock(monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)


@pytest.fixture(params=["empty marker", "another host's marker", "no locks", "stopped holder"])
def abandon(request, monkeypatch):
    """Call it with the path of a lock."""
    kind, files = request.param, []

    def abandon(lock):
        lock.write_text("4242\nanother-host\n" if "host" in kind else "")
        if kind == "stopped holder":
            files.append(lock.open())
            fcntl.flock(files[-1], fcntl.LOCK_EX)
        else:
            break_flock(monkeypatch, errno.ENOLCK if kind == "no locks" else errno.ENOSYS)

    yield abandon
    for file in files:
        file.close()


def store(device):
    config = eg.Config(split_k=2)
    tunings.merge({device: {eg.Problem(8, 8, 8): {config: Trial(config, 1.0)}}})


def test_a_kernel_is_built_and_kept(path, abandon):
    abandon(path.with_name(f"epigemm-{KEY}.lock"))
    assert cache.cached_or_built(KEY, lambda: ARTIFACT) is ARTIFACT
    assert bytes(cache.cached(KEY)) == bytes(ARTIFACT)


def test_a_tuning_is_stored(path, abandon):
    abandon(path.with_name(".tunings.json.lock"))
    store("mine")
    assert set(tunings.stored()) == {DEVICE, "mine"}


@pytest.mark.parametrize("has_flock", [True, False])
def test_a_slow_holder_that_is_alive_is_awaited(path, monkeypatch, has_flock):
    monkeypatch.setattr(locks, "PATIENCE_SECONDS", 0.8)
    if not has_flock:
        break_flock(monkeypatch, errno.ENOSYS)
    started = threading.Event()

    def slow_build():
        started.set()
        time.sleep(2)
        return ARTIFACT

    with ThreadPoolExecutor(1) as pool:
        holder = pool.submit(cache.cached_or_built, KEY, slow_build)
        started.wait()
        waiter = cache.cached_or_built(KEY, lambda: pytest.fail("it was built twice"))
    assert bytes(waiter) == bytes(holder.result())


@pytest.mark.parametrize("step", [(shutil, "copymode"), (os, "fsync"), (Path, "replace")])
def test_a_writer_that_was_stopped_and_resumes_undoes_nothing(path, monkeypatch, step):
    """It stops before it reads, before its write is done, or just before it renames."""
    original = getattr(*step)

    def overtaken(*arguments):
        monkeypatch.setattr(*step, original)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(store, "second").result()
        return original(*arguments)

    monkeypatch.setattr(os, "utime", lambda *_: None)  # a stopped process touches nothing
    monkeypatch.setattr(*step, overtaken)
    store("first")
    assert set(tunings.stored()) == {DEVICE, "first", "second"}
    assert [*path.parent.iterdir()] == [path]


def test_writers_with_no_lock_at_all_lose_nothing(path, monkeypatch):
    break_flock(monkeypatch, errno.ENOLCK)
    devices = [f"device {number}" for number in range(16)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(store, devices))
    assert set(tunings.stored()) == {DEVICE, *devices}
