"""`bench`, `tune` and `compile` on other programs' files."""

import json
from pathlib import Path

import pytest

import epigemm as eg
from epigemm._bench import report
from epigemm._bench.results import CaseResult, Run, Timing
from epigemm.spec.targets import target_named
from tests.api.cli.test_compile import library
from tests.api.shapes.samples import FILES, LT, PLAIN, PROFILE
from tests.helpers import Operands, check


@pytest.fixture
def one_turn(monkeypatch):
    from epigemm._bench import cpu

    monkeypatch.setattr(cpu, "_interleaved", lambda calls: dict.fromkeys(calls, 1e-3))
    monkeypatch.setattr(cpu, "_copy_rate", lambda: 1e9)


@pytest.mark.one_in(8)
@pytest.mark.parametrize("format", FILES)
def test_the_three_commands(command, format, one_turn, monkeypatch, tmp_path):
    monkeypatch.setenv("EPIGEMM_TUNINGS", str(tmp_path / "tunings.json"))
    name, text, problems = FILES[format]
    Path(name).write_text(text)
    assert command(f"compile -shapes={name} -target=mi300x -o kernels").code == 0
    assert {x.problem for x in library("kernels")} == {
        x.on(target_named("mi300x")) for x in problems
    }
    code, out, _ = command(f"tune -shapes={name} -candidates=1 -top=1")
    assert code == 0 and out.count("1 tried, 0 failed") == 1
    peer = "numpy"
    if problems[0].is_quantized:
        pytest.importorskip("torch", reason="needs PyTorch")
        peer = "dequantized"
    code, out, err = command(f"bench -shapes={name} -peers={peer}")
    assert code == 0 and "logged call(s)" in out, err


@pytest.mark.slow
def test_bench_starts_with_the_most_work_and_keeps_the_counts(command, one_turn):
    Path("log").write_text(f"{LT} -n 48\n{LT} --beta 1 --gradient\n{PROFILE}\n{LT}\n")
    code, _, err = command("bench -shapes=log -peers=numpy -json=out.json")
    assert code == 0 and err.count("skipped 1 line(s)") == 1 and "2 problem(s) in 11 call" in err
    results = json.loads(Path("out.json").read_text())
    named = [(x["name"], x["calls"]) for x in results["cases"]]
    assert named == [("bf16 24x96x64 RC", 10), ("bf16 48x96x64 RC", 1)]
    assert results["totals"]["our_microseconds"] == pytest.approx(11_000)


def test_the_summary_is_weighted():
    def case(calls, ours, peer):
        timings = {"epigemm": Timing(ours, 0), "eager": Timing(peer, 0)}
        return CaseResult("case", "", 1, 1, timings=timings, calls=calls)

    run = Run("device", {}, {}, [case(3, 1000, 4000), case(1, 8000, 2000)])
    assert run.geometric_mean == pytest.approx(2)
    text = report.table(run)
    assert "14 ms with the fastest peers, and 11 ms with epigemm, so 3 ms (21.4%) saved" in text
    assert "only where it is faster: 9 ms (64.3%) saved" in text
    assert "6 ms (300.0%) lost" in report.table(Run("device", {}, {}, run.cases[1:]))


def test_flags_beside_a_bare_file(command):
    Path("s.csv").write_text("M,N,K\n24,96,64\n")
    code, _, err = command("compile -shapes=s.csv -prec=bf16 -epilogue=acc -target=gfx942 -o lib")
    assert code == 0 and [x.problem for x in library("lib")] == [PLAIN]
    assert "-dtype=bf16 -a_layout=R -b_layout=C -epilogue=acc" in err


def test_a_type_that_the_target_lacks_is_skipped_only_in_a_log(command):
    Path("log").write_text(f"{LT}\n{LT} --a_type f8_r --b_type f8_r\n")
    code, _, err = command("compile -shapes=log -target=gfx90a -o lib")
    assert code == 0 and "skipped 1 line(s), the first at line 2: a is fp8, which gfx90a" in err
    assert [x.problem for x in library("lib")] == [PLAIN]
    Path("s.csv").write_text("m,n,k,dtype\n8,8,8,f16\n8,8,8,fp8\n")
    assert command("compile -shapes=s.csv -target=gfx90a -o other").code == 2


def test_a_library_from_a_log_serves_the_logged_call(command, remove_compiler, monkeypatch):
    Path("log").write_text(f"{LT} --bias_vector --activation_type relu\n")
    assert command("compile -shapes=log -o lib").code == 0
    monkeypatch.setenv("EPIGEMM_CACHE_DIR", "empty")
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", str(Path("lib").absolute()))
    remove_compiler()
    new = Operands()
    x, weight, bias = new((24, 64), "bf16"), new((96, 64), "bf16"), new((96,), "f32")
    check(x, weight.T, bias, epilogue=lambda acc, bias: eg.ops.relu(acc + bias))


@pytest.mark.parametrize("words", ["compile -format=aiter -o lib", "tune -top=3"])
def test_a_flag_that_needs_a_file(command, words):
    code, _, err = command(words)
    assert code == 2 and "with -shapes=FILE" in err
