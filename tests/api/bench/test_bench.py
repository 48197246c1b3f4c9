"""`epigemm bench`: it checks before it times, and reports what it found. No speed is asserted."""

import json

import numpy as np
import pytest

import epigemm as eg
from epigemm._bench import SUITE, cpu, numpy_peer, ours
from epigemm._bench.contenders import natural
from epigemm._bench.results import OURS, CaseResult, Run, Timing
from epigemm._validation import random_inputs
from epigemm.cli import main
from epigemm.cli.shapes_file import read_shapes

SHAPES = """name,m,n,k,dtype,a_layout,b_layout,ds,epilogue
$small$,48,40,64,bf16,R,C,n mn,gelu_tanh(acc + d0) + d1
"""


@pytest.fixture
def bench(tmp_path, monkeypatch):
    quick = {"_REST_SECONDS": 0, "_SECONDS_PER_TURN": 1e-3, "_ROUNDS": 2, "_PATIENCE_SECONDS": 0}
    for name, value in quick.items():
        monkeypatch.setattr(cpu, name, value)
    (tmp_path / "shapes.csv").write_text(SHAPES)
    return lambda *flags: main(
        ["bench", "-device=cpu", f"-shapes={tmp_path / 'shapes.csv'}", *flags]
    )


def test_a_table_json_and_a_plot(bench, tmp_path, capsys):
    files = [f"-json={tmp_path / 'run.json'}", f"-plot={tmp_path / 'run.png'}"]
    assert bench("-peers=numpy", *files) == 0
    run = json.loads((tmp_path / "run.json").read_text())
    [case] = run["cases"]
    times = {name: timing["microseconds"] for name, timing in case["timings"].items()}
    assert case["score"] == pytest.approx(times["numpy"] / times["epigemm"])
    assert case["floor_microseconds"] > 0
    assert f"{case['score']:.2f}" in capsys.readouterr().out
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_peer_is_left_out(bench, monkeypatch, capsys):
    monkeypatch.setitem(numpy_peer._FAST, "gelu_tanh", np.abs)
    assert bench("-peers=numpy") == 0
    assert "Left out: numpy (wrong" in capsys.readouterr().out


def test_our_own_wrong_result_fails_the_run(bench, monkeypatch, capsys):
    monkeypatch.setattr(ours, "gemm", lambda *arrays, **options: -eg.gemm(*arrays, **options))
    assert bench("-peers=none") == 1
    assert "our result is wrong" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["-peers=cublas", "-cases=large", "-plot=run.gif", "-json=/"])
def test_bad_flags(bench, flag, capsys):
    assert bench(flag) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_the_score_is_against_the_fastest_peer():
    def case(**times):
        return CaseResult("", "", 1, 1, timings={x: Timing(t, 0) for x, t in times.items()})

    cases = [case(**{OURS: 10}, slow=90, fast=40), case(**{OURS: 10}, slow=10), case(**{OURS: 1})]
    assert [(x.fastest_peer, x.score) for x in cases] == [("fast", 4), ("slow", 1), (None, None)]
    assert Run("", {}, {}, cases).geometric_mean == pytest.approx(2)


def test_the_cpu_suite_halves_the_largest_and_repeats_all_in_f32():
    cases = {case.name: case.problem for case in cpu.Bench.cases(read_shapes(SUITE))}
    assert len(cases) == 20
    assert (cases["ck_default"].m, cases["ck_default_f32"].n, cases["ffn_gelu"].m) == (
        1920,
        2048,
        16384,
    )
    assert {d.dtype for d in cases["fp8_scaled_f32"].ds} == {"f32"}


@pytest.mark.parametrize("case", read_shapes(SUITE), ids=lambda case: case.name)
@pytest.mark.parametrize("peer", ["numpy", "eager"])
def test_the_peers_compute_the_suite(case, peer):
    if peer == "eager":
        pytest.importorskip("torch")
    big = case.problem
    problem = eg.Problem(24, 16, 32, a=big.a, b=big.b, ds=big.ds, e=big.e, epilogue=big.epilogue)
    inputs = random_inputs(problem, 24)
    arrays = [
        natural(x, matrix, problem)
        for x, matrix in zip(inputs, problem.matrices(problem.largest), strict=False)
    ]
    assert cpu._error_meter(problem, inputs)(cpu._peer(peer, problem, arrays)()) < 0.01


@pytest.mark.parametrize("peer", ["numpy", "eager"])
def test_the_peers_take_masks_and_bytes(peer):
    if peer == "eager":
        pytest.importorskip("torch")
    epilogue = "where(~d0, 9 * acc, 0), acc > 0"
    problem = eg.Problem(24, 16, 32, a="f32", ds=["bool"], e=["u8", "bool"], epilogue=epilogue)
    inputs = random_inputs(problem)
    outputs = cpu._peer(peer, problem, [x[0] for x in inputs])()
    assert cpu._error_meter(problem, inputs)(outputs) < 0.01


def test_the_vendor_library_takes_as_much_of_each_epilogue_as_it_can():
    pytest.importorskip("torch")
    from epigemm._bench.torch_peers import _library_fusion

    fusions = {case.name: _library_fusion(case.problem) for case in read_shapes(SUITE)}
    assert fusions["ffn_gelu"].activation == "gelu_tanh"
    assert (fusions["decode_narrow"].bias, fusions["decode_narrow"].activation) == (0, None)
    assert fusions["fp8_scaled"].scales == (0, 1)
    assert fusions["ck_default"] is None


def test_rounds_go_on_until_the_best_turns_are_confirmed(monkeypatch):
    turns = {
        OURS: [9, 5, 9, 5.1, 1], "lucky": [4, 8, 8, 4.1, 1], "hopeless": [17, 1],
    }  # fmt: skip
    monkeypatch.setattr(cpu, "_ROUNDS", 2)
    monkeypatch.setattr(cpu, "_turn", lambda name: turns[name].pop(0))
    assert cpu._interleaved({x: x for x in turns}) == {OURS: 5, "lucky": 4, "hopeless": 17}
    assert all(left == [1] for left in turns.values())


@pytest.mark.parametrize("step", [1, 2])
def test_the_peers_compute_a_pair_from_one_matrix(step):
    torch = pytest.importorskip("torch")
    from epigemm._bench import contenders, numpy_peer, torch_peers

    pair = (eg.Operand("f32", step=step),) * 2
    problem = eg.Problem(5, 6, 7, a="f32", b=pair, epilogue="silu(acc0) * acc1")
    shapes = [x.shape[1:] for x in contenders.input_matrices(problem)]
    a, joined = (torch.randn(shape, generator=torch.manual_seed(0)) for shape in shapes)
    wanted = eg.reference(a, contenders.parts(problem, joined), epilogue=problem.epilogue)
    for [got] in (
        torch_peers.reference(problem, a, joined),
        torch_peers.eager(problem, [a])(a, joined),
        numpy_peer.numpy(problem, [])(a.numpy(), joined.numpy()),
    ):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
    assert torch.equal(torch_peers.bare(problem, [a])(a, joined), a @ joined)
