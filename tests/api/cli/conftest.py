from typing import NamedTuple

import pytest

from epigemm import cli


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs a command line in this process, in an empty folder and on the CPU."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EPIGEMM_DEVICE", "cpu")

    def run(words, *more, program=cli.main):
        return Outcome(program([*words.split(), *map(str, more)]), *capsys.readouterr())

    return run
