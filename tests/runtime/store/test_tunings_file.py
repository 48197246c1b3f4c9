"""The tunings are the user's data. A fault may lose the newest trial, and never the file."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import epigemm as eg
from epigemm.runtime.store import tunings
from tests.helpers import python, run_script
from tests.runtime.store.test_artifact import flipped
from tests.runtime.store.test_formats import DEVICE, LAYER, TRIALS, V1
from tests.runtime.test_faults import no_space

SOUND = (V1 / "tunings.json").read_bytes()


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("EPIGEMM_TUNINGS", str(tmp_path))
    return shutil.copyfile(V1 / "tunings.json", tmp_path / "tunings.json")


def test_a_file_cut_anywhere_is_ignored_and_kept(path):
    for length in range(0, len(SOUND) - 1, 7):
        path.write_bytes(SOUND[:length])
        assert tunings.tuning_for(DEVICE, LAYER, eg.Config()) is None
        with pytest.raises(eg.Error, match="not a sound tunings file"):
            tunings.merge({})
        assert path.read_bytes() == SOUND[:length]


def test_a_flipped_bit_is_refused_or_changes_one_value(path):
    """People edit this file, so it has no checksum. A config from it is checked before use."""
    for position in range(len(SOUND)):
        path.write_bytes(flipped(SOUND, position, 1 << position % 8))
        with suppress(eg.Error):
            [[trials]] = (problems.values() for problems in tunings.read(path).values())
            assert len({*trials.values()} & {*TRIALS}) >= len(TRIALS) - 1


def test_a_full_disk(path, monkeypatch):
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(eg.Error, match=r"No space left.*EPIGEMM_TUNINGS"):
        tunings.merge({}, forget=[(DEVICE, LAYER)])
    assert path.read_bytes() == SOUND and not [*path.parent.glob("*.partial")]


def test_a_process_killed_while_writing(path):
    script = "import os; os.fsync = lambda _: os.kill(os.getpid(), 9); "
    script += "from epigemm.runtime.store import tunings; tunings.merge({})"
    assert python("-c", script).returncode == -signal.SIGKILL
    assert path.read_bytes() == SOUND
    tunings.merge({}, forget=[(DEVICE, LAYER)])  # its lock died with it
    assert not any(tunings.stored().values())


@pytest.mark.slow
def test_processes_that_write_at_once_lose_nothing(path):
    script = """
        import os
        from epigemm.runtime.store.tunings import Trial, merge
        for config in (eg.Config(split_k=n) for n in range(1, 21)):
            merge({str(os.getpid()): {eg.Problem(8, 8, 8): {config: Trial(config, 1.0)}}})
    """
    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(run_script, [script] * 3)] == [""] * 3
    counts = [len(x) for problems in tunings.stored().values() for x in problems.values()]
    assert sorted(counts) == [len(TRIALS), 20, 20, 20]
