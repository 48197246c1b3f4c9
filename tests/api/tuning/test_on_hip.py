"""`epigemm tune -device=hip`, with an emulated GPU in the command and in its child."""

import re

import pytest

from epigemm import cli
from epigemm._tuning import worker
from epigemm.runtime.store import tunings
from tests.api.cli.test_doctor import emulated
from tests.emulator.cases import slow_unless

FEWER_LAUNCHES = "from epigemm.runtime import timing; timing._MOST_COPIES = 2\n"


@pytest.mark.parametrize(
    "target", ["gfx942", slow_unless(False, "gfx950"), slow_unless(False, "gfx1151")]
)
def test_it_runs_to_the_end_and_stores_each_trial(emulator, stand_in, target, monkeypatch, capsys):
    monkeypatch.setattr(
        worker, "_CHILD", emulated(stand_in, target) + FEWER_LAUNCHES + worker._CHILD
    )
    assert cli.main(["tune", "-device=hip", "-m=24", "-n=64", "-k=256", "-candidates=3"]) == 0
    report = capsys.readouterr().out
    assert "3 tried, 0 failed, 0 left to try" in report
    (by_problem,) = tunings.stored().values()
    (trials,) = by_problem.values()
    best = min(trials.values(), key=lambda trial: trial.microseconds)
    assert re.search(r"(\S+) us with", report)[1] == f"{best.microseconds:g}"
