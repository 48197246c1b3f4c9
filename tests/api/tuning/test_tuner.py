"""The tuner on the CPU: what it stores, what it survives, and that `eg.gemm` listens."""

import json
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import epigemm as eg
from epigemm import _supply
from epigemm._artifacts import request_for, write_library
from epigemm._tuning import Search, worker
from epigemm.cli import main
from epigemm.compiler import toolchain
from epigemm.compiler.choice import candidates
from epigemm.compiler.menu import entry_for
from epigemm.runtime.call import Call
from epigemm.runtime.devices import open_device
from epigemm.runtime.store import tunings
from epigemm.runtime.store.artifact import Artifact
from epigemm.runtime.store.tunings import Trial
from epigemm.spec.targets.cpu import host_cpu
from tests.helpers import Operands, check, check_groups

PROBLEM = eg.Problem(200, 136, 96, ds=["f16"], epilogue="Add")
FLAGS = ["-m=200", "-n=136", "-k=96", "-epilogue=Add"]
RANKING = candidates(PROBLEM, host_cpu(), eg.Config())
UNTUNED = entry_for(PROBLEM, host_cpu(), eg.Config(), open_device("cpu").units).config


def search(most=3):
    return Search(request_for(PROBLEM, "cpu", None), open_device("cpu"), most)


def stored_trials():
    return tunings.stored()[open_device("cpu").identity][PROBLEM]


def config_that_gemm_runs(monkeypatch, **options):
    seen, launch = [], Call.launch
    monkeypatch.setattr(Call, "launch", lambda x, at: seen.append(x.artifact) or launch(x, at))
    draw = Operands()
    check(draw((200, 96)), draw((96, 136), layout="C"), draw((200, 136)), epilogue="Add", **options)
    return seen[-1].config


def store(*trials, device=None):
    tunings.merge({device or open_device("cpu").identity: {PROBLEM: {x.config: x for x in trials}}})


def test_no_blas_thread_competes_with_a_cpu_candidate(monkeypatch):
    report = "import numpy, threadpoolctl\n"
    report += "print({pool['num_threads'] for pool in threadpoolctl.threadpool_info()})"
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    environment = worker.Worker(PROBLEM, "cpu")._environment
    assert subprocess.check_output([sys.executable, "-c", report], env=environment) == b"{1}\n"


def test_tune_stores_readable_trials_and_gemm_then_uses_the_fastest(tunings_path, monkeypatch):
    with ThreadPoolExecutor(1) as executor:
        best = eg.tune(PROBLEM, device="cpu", seconds=600, executor=executor)
    document = json.loads(tunings_path.read_text())
    [entry] = document["devices"][open_device("cpu").identity]
    assert document["version"] == 1
    assert {eg.Config(**trial["config"]) for trial in entry["trials"]} == set(RANKING)
    assert eg.Config(**min(entry["trials"], key=lambda x: x["microseconds"])["config"]) == best
    assert config_that_gemm_runs(monkeypatch) == best


def test_a_tuning_yields_to_the_caller_and_belongs_to_its_device(monkeypatch):
    store(Trial(RANKING[-1], 1.0), device="another machine")
    assert config_that_gemm_runs(monkeypatch) == UNTUNED
    store(Trial(RANKING[1], 2.0), Trial(RANKING[2], 3.0))
    eg._gemm.forget()
    assert config_that_gemm_runs(monkeypatch) == RANKING[1]
    assert config_that_gemm_runs(monkeypatch, split_k=2).split_k == 2


def test_a_spent_budget_stops_after_the_first_that_works():
    best = search().run(1e-9, None, lambda _: None)
    assert list(stored_trials()) == [best.config] == RANKING[:1]


def test_an_interrupted_search_loses_nothing_and_resumes():
    def interrupt(trial):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search().run(600, None, interrupt)
    [first] = stored_trials().values()
    tried = []
    search().run(600, None, tried.append)
    assert [trial.config for trial in tried] == RANKING[1:3]
    assert stored_trials()[first.config] == first


@pytest.mark.one_in(4)
@pytest.mark.parametrize(
    ("fault", "report"),
    [("wrong", "is wrong"), ("crash", "SIGSEGV"), ("hang", "hung"), ("compile", "no luck")],
)
def test_a_bad_candidate_is_reported_and_skipped(fault, report, monkeypatch, caplog):
    compiled, try_out = _supply.compiled, worker.Worker.try_out

    def sabotaged_compile(request):
        good = compiled(request)
        if request.config != RANKING[1] or fault in ("crash", "hang"):
            return good
        if fault == "compile":
            raise eg.CompileError("no luck")
        other = compiled(replace(request, problem=replace(PROBLEM, epilogue="Subtract")))
        return Artifact.assemble(other.vmfb, good.description, "", "")

    def sabotaged_trial(self, artifact):
        with monkeypatch.context() as patch:
            if artifact.config == RANKING[1] and fault in ("crash", "hang"):
                os.kill(self._child[0].pid, signal.SIGSEGV if fault == "crash" else signal.SIGSTOP)
                patch.setattr(self, "_patience", 1 if fault == "hang" else 60)
            return try_out(self, artifact)

    monkeypatch.setattr(_supply, "compiled", sabotaged_compile)
    monkeypatch.setattr(worker.Worker, "try_out", sabotaged_trial)
    with caplog.at_level(logging.WARNING, "epigemm"):
        best = search().run(600, None, lambda _: None)
    assert best.config in (RANKING[0], RANKING[2])
    assert [bool(stored_trials()[x].failure) for x in RANKING[:3]] == [False, True, False]
    assert report in stored_trials()[RANKING[1]].failure
    assert report in caplog.text


def test_a_search_that_timed_out_is_tried_again(cold_cache, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # the IR of each failure is kept
    command = ["tune", *FLAGS, "-device=cpu", "-candidates=1"]
    with monkeypatch.context() as patch:
        patch.setenv("EPIGEMM_COMPILE_TIMEOUT", "0.001")
        assert main(command) != 0
    assert "took more than" in stored_trials()[RANKING[0]].failure
    assert main(command) == 0
    assert stored_trials()[RANKING[0]].microseconds


@pytest.mark.parametrize(
    ("failure", "lasts"),
    [
        ("iree-compile took more than 300 s (EPIGEMM_COMPILE_TIMEOUT); the IR is kept", False),
        ("iree-compile crashed with SIGKILL; the IR is kept", False),
        ("it crashed with SIGKILL", False),
        ("it hung for 30 s", False),
        ("it failed: f16 200x136x96 does not fit in memory", False),
        ("it is wrong in 3 of the elements checked", True),
        ("it left part of the output unwritten", True),
    ],
)
def test_only_a_wrong_result_is_held_against_a_config(failure, lasts):
    """These are the words that the first release stored."""
    failed, timed = Trial(RANKING[0], failure=failure), Trial(RANKING[0], 1.0)
    store(failed)
    assert search().pending == RANKING[1:3] + ([] if lasts else RANKING[:1])
    for trial in (timed, failed):
        store(trial)
        assert stored_trials()[RANKING[0]] == (failed if lasts else timed)


def tune_by_hand(problem, device):
    """Stores a tuning that is not the heuristic's choice, and returns its request."""
    place = open_device(device)
    request = request_for(problem, place.target, None)
    config = candidates(request.problem, place.target, eg.Config())[1]
    tunings.merge({place.identity: {request.problem: {config: Trial(config, 1.0)}}})
    return replace(request, config=config)


@pytest.fixture
def kernels_run(monkeypatch):
    seen, run = set(), Call.run

    def recording(self, *arguments):
        seen.add((self.artifact.problem, self.artifact.config))
        return run(self, *arguments)

    monkeypatch.setattr(Call, "run", recording)
    return seen


@pytest.mark.one_in(2)
@pytest.mark.parametrize("m", [range(1, 65), None])
@pytest.mark.parametrize("kind", ["plain", "lists", "offsets", "batch"])
def test_the_tuned_kernel_serves_every_m(m, kind, device, kernels_run):
    draw = Operands(exact=True)
    b = draw((2, 96, 136) if kind == "offsets" else (96, 136), layout="C")
    members = {"offsets": {"groups": 2}, "batch": {"batch": 2}}.get(kind, {})
    problem = eg.Problem(m, 136, 96, b=eg.Operand("f16", "C", shared=kind == "batch"), **members)
    tuned = tune_by_hand(problem, device)
    for rows in (1, 2, 3, 5, 8, 13, 21, 34, 55, 64):
        a = draw((2, rows, 96) if kind == "batch" else (rows, 96))
        if kind == "offsets":
            check_groups(a, b, offsets=[rows // 2, rows], exact=True, device=device)
        elif kind == "lists":
            np.testing.assert_array_equal(eg.grouped_gemm([a], b, device=device)[0], a @ b)
        else:
            check(a, b, exact=True, device=device)
    assert kernels_run == {(tuned.problem, tuned.config)}


@pytest.mark.slow
def test_a_tuning_with_open_sizes_serves_the_calls_within_it(kernels_run):
    strided = eg.Operand("f32", stride=None)
    problem = eg.Problem(range(1, 41), range(8, 65, 8), range(1, 200), a=strided)
    request = request_for(problem, "cpu", None)
    best = Search(request, open_device("cpu"), 1).run(600, None, lambda _: None)
    draw = Operands(exact=True)
    for m, n, k, gap in [(40, 64, 199, 0), (2, 8, 3, 5), (17, 24, 64, 1)]:
        check(draw((m, k), "f32", gap=gap), draw((k, n), "f32", "C"), exact=True)
    assert kernels_run == {(problem, best.config)}
    check(draw((17, 64), "f32"), draw((64, 25), "f32", "C"), exact=True)  # N breaks the promise
    assert len(kernels_run) == 2


@pytest.mark.parametrize("source", ["cache", "library"])
def test_a_later_process_finds_the_tuned_kernel(
    source, cold_cache, tmp_path, monkeypatch, remove_compiler, compiles, kernels_run
):
    tuned = tune_by_hand(eg.Problem(range(1, 65), 136, 96), "cpu")
    # A tuning for one M in which nothing worked must not hide that of the range.
    failed = {tuned.config: Trial(tuned.config, failure="it hung for 30 s")}
    tunings.merge({open_device("cpu").identity: {replace(tuned.problem, m=7): failed}})
    write_library([tuned], tmp_path / "kernels")
    if source == "library":
        monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", str(tmp_path / "kernels"))
        monkeypatch.setenv("EPIGEMM_CACHE_DIR", str(tmp_path / "empty"))
        remove_compiler()
    compiles.clear()
    draw = Operands(exact=True)
    for rows in (7, 9, 64):
        eg._gemm.forget()
        check(draw((rows, 96)), draw((96, 136), layout="C"), exact=True)
    assert main(["run", "-m=11", "-n=136", "-k=96", "-epilogue=acc", "-device=cpu"]) == 0
    assert not compiles and kernels_run == {(tuned.problem, tuned.config)}


def test_candidates_built_here_are_timed_without_the_compiler(tmp_path, monkeypatch, capsys):
    assert main(["tune", *FLAGS, "-candidates=2", "-target=cpu", f"-o={tmp_path / 'lib'}"]) == 0
    monkeypatch.setenv("EPIGEMM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(toolchain, "version", lambda: None)
    assert main(["tune", *FLAGS, "-device=cpu"]) == 3
    assert "compile --problems" in capsys.readouterr().err
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", str(tmp_path / "lib"))
    assert main(["tune", *FLAGS, "-device=cpu"]) == 0
    assert set(stored_trials()) == set(RANKING[:2])
    assert config_that_gemm_runs(monkeypatch) == tunings.ranked(stored_trials().values())[0].config
    # A tuned config that no library has must not stop the call.
    store(Trial(RANKING[2], 1e-3))
    eg._gemm.forget()
    assert config_that_gemm_runs(monkeypatch) == RANKING[0]


def test_merging_keeps_both_machines_and_the_shorter_time(tmp_path, monkeypatch, tunings_path):
    store(Trial(RANKING[0], 5.0), Trial(RANKING[1], 4.0), Trial(RANKING[2], 1.0))
    with monkeypatch.context() as patch:
        patch.setenv("EPIGEMM_TUNINGS", str(tmp_path / "theirs"))
        store(Trial(RANKING[0], 3.0), Trial(RANKING[2], failure="it is wrong"))
        store(Trial(RANKING[1], 9.0), device="another machine")
    assert main(["tune", "--merge", str(tmp_path / "theirs" / "tunings.json")]) == 0
    assert [stored_trials()[x].microseconds for x in RANKING[:3]] == [3.0, 4.0, None]
    assert tunings.stored()["another machine"][PROBLEM][RANKING[1]].microseconds == 9.0


@pytest.mark.parametrize(
    "content",
    ["", "{", "[]", '{"version": 2, "devices": {}}', '{"version": 1, "devices": {"x": [{}]}}'],
)
def test_a_bad_file_is_never_overwritten_and_never_stops_a_call(
    content, tunings_path, monkeypatch, caplog
):
    tunings_path.write_text(content)
    with pytest.raises(eg.Error, match="not a sound tunings file"):
        eg.tune(PROBLEM, device="cpu")
    assert config_that_gemm_runs(monkeypatch) == UNTUNED
    assert "ignoring the tunings" in caplog.text
    assert tunings_path.read_text() == content


def test_a_tuning_that_is_not_valid_here_is_ignored(monkeypatch, caplog):
    store(Trial(eg.Config(pipeline="wgmma"), 1.0))
    assert config_that_gemm_runs(monkeypatch) == UNTUNED
    assert "ignoring a tuning" in caplog.text


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), "60"])
def test_a_bad_budget_is_refused(seconds):
    with pytest.raises(eg.Error, match="seconds is"):
        eg.tune(PROBLEM, device="cpu", seconds=seconds)


@pytest.mark.slow
def test_a_dask_cluster_can_do_the_compiling(tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": None}
    with (
        distributed.LocalCluster(host="127.0.0.1", local_directory=tmp_path, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        executor = client.get_executor()
        paths = eg.build_library(
            [PROBLEM], targets=["gfx942", "cpu"], folder=tmp_path / "lib", executor=executor
        )
        best = search(2).run(600, executor, lambda _: None)
    assert [Artifact.read(path).target for path in paths] == ["gfx942", host_cpu().name]
    assert best.config in RANKING[:2]
