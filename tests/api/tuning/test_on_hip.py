"""`epigemm tune -device=hip`, with an emulated GPU in the command and in its child."""

import re

import pytest

from epigemm.runtime.store import tunings
from tests.api.cli.test_doctor import ROOT
from tests.helpers import python


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1151"])
@pytest.mark.usefixtures("stand_in")  # which needs a C compiler, as the command does
def test_it_runs_to_the_end_and_stores_each_trial(target):
    command = "epigemm tune -device=hip -m=24 -n=64 -k=256 -candidates=3"
    done = python("-m", "tests.emulator", target, *command.split(), cwd=ROOT)
    assert done.returncode == 0, done.stderr
    report = done.stdout
    assert "3 tried, 0 failed, 0 left to try" in report
    (by_problem,) = tunings.stored().values()
    (trials,) = by_problem.values()
    best = min(trials.values(), key=lambda trial: trial.microseconds)
    assert re.search(r"(\S+) us with", report)[1] == f"{best.microseconds:g}"
