"""Suites with an open size, and the GPU's benchmark with the CPU standing in for the device."""

import json
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

import epigemm as eg
from epigemm._bench import SUITES, report, sweeps
from epigemm._bench.ours import Ours
from epigemm._cases import Case
from epigemm.cli import main
from epigemm.cli.shapes_file import read_shapes
from epigemm.runtime.devices import open_device


def test_the_suites_sweep_m_and_k():
    serving = sweeps.points(read_shapes(SUITES["serving"]), {})
    assert [x.sweep for x in serving] == ["plain"] * 60 + ["bias_gelu"] * 60 + ["residual"] * 60
    assert not any(x.problem.open_ranges for x in serving)
    gradients = sweeps.points(read_shapes(SUITES["wgrad"]), {})
    assert {x.problem.layouts for x in gradients} == {"CRR"}
    assert "wgrad 5120x1280x3000" in [x.name for x in gradients]


def test_other_widths_and_values():
    rows = sweeps.with_widths(read_shapes(SUITES["serving"])[:4], [(96, 32), (8, 16)])
    names = [x.name for x in sweeps.points(rows, {"m": [7, 2]})]
    assert names == ["plain 7x96x32", "plain 2x96x32", "plain 7x8x16", "plain 2x8x16"]


def test_a_range_takes_the_usual_values_that_are_nearest():
    row = Case(eg.Problem(range(16, 129, 16), 8, 8), eg.Config())
    assert [x.problem.m for x in sweeps.points([row], {})] == [16, 32, 64, 112, 128]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-suite=decode", "serving"),
        ("-m=4", "no row has one"),
        ("-suite=serving -m=4,0", "a value of -m"),
        ("-suite=serving -widths=64", "6144x4096"),
        ("-widths=64x64", "one of M, N and K open"),
        ("-suite=serving -shapes=x.csv", "give one"),
    ],
)
def test_bad_flags(flags, message, capsys):
    assert main(["bench", "-device=cpu", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.fixture
def gpu(monkeypatch):
    """The GPU's benchmark on CPU tensors. A call of ours takes 2 us, and one of a peer 3 us."""
    torch = pytest.importorskip("torch")
    from epigemm._bench import gpu, profiler

    events = []

    def record(name, nanoseconds):
        facts = {"name": name, "duration_ns": nanoseconds, "start_ns": len(events)}
        facts |= {"device_type": torch.autograd.DeviceType.CUDA, "is_user_annotation": False}
        events.append(SimpleNamespace(**{x: partial(facts.get, x) for x in facts}))

    def call(contender, rotation, count):
        contender(*next(rotation))
        for _ in range(count):
            record("gemm", 2000 if isinstance(contender, partial) else 3000)

    @contextmanager
    def profile(activities):
        events.clear()
        yield SimpleNamespace(
            profiler=SimpleNamespace(kineto_results=SimpleNamespace(events=lambda: events[::-1])),
            key_averages=lambda: [
                SimpleNamespace(device_time_total=x.duration_ns() / 1e3) for x in events
            ],
        )

    monkeypatch.setattr(profiler, "profile", profile)
    monkeypatch.setattr(profiler, "_call", call)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda _: record("at::spin_kernel(long)", 900))
    monkeypatch.setattr(gpu, "_select", lambda _: "cpu")
    monkeypatch.setattr(gpu, "_ceilings", lambda: {"matrix": 1e15, "bytes": 1e12})
    monkeypatch.setattr(gpu, "_LARGER_THAN_L2", 1)
    return gpu


@pytest.mark.one_in(2)
@pytest.mark.parametrize("loses_markers", [False, True])
def test_a_sweep_reports_scores_against_each_peer(gpu, monkeypatch, loses_markers):
    if loses_markers:
        monkeypatch.setattr(gpu.torch.cuda, "_sleep", lambda _: None)
    rows = sweeps.with_widths(read_shapes(SUITES["serving"])[-1:], [(40, 64)])
    cases, ours = sweeps.points(rows, {"m": [1, 200]}), Ours(open_device("cpu"))
    ours.compile_all(cases)
    monkeypatch.setattr("epigemm.compiler.toolchain.compile_mlir", None)  # nothing is left to do
    bench = gpu.Bench(ours, ["eager", "blaslt"])
    bench.run.cases += map(bench.measure, cases)
    lines = [line.split() for line in report.table(bench.run).splitlines()]
    assert ["*x40x64", "1.50", "1.50"] in lines
    assert ["blaslt", "2", "1.500", "1.500", "residual", "1x40x64"] in lines
    assert json.loads(report.to_json(bench.run))["cases"][1]["place"]["value"] == "200"


def test_a_fixed_case_keeps_the_layout_of_its_output(gpu):
    problem = eg.Problem(24, 40, 64, a=eg.Operand("f32", "C"), e=eg.Operand("f32", "C", 32))
    [case] = sweeps.points([Case(problem, eg.Config())], {})
    result = gpu.Bench(Ours(open_device("cpu")), ["eager"]).measure(case)
    assert result.score == pytest.approx(1.5)
    assert result.timings["epigemm"].host_microseconds


def test_the_dynamic_peer_compiles_once_for_all_m_but_1(monkeypatch):
    torch = pytest.importorskip("torch")
    from epigemm._bench import torch_peers

    graphs = []

    def backend(graph, operands):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    torch_peers._compiled_for_any_m.cache_clear()
    problem = eg.Problem(1, 16, 32, a="f32", ds=["f32", eg.Operand("f32", axes="n")],
                         epilogue="acc + d0 + d1")  # fmt: skip
    for m in (1, 3, 5, 16, 32, 2500):
        a, b, d, bias = torch.rand(m, 32), torch.rand(16, 32).T, torch.rand(m, 16), torch.rand(16)
        [e] = torch_peers.compiled_for_any_m(replace(problem, m=m), [a])(a, b, d, bias)
        torch.testing.assert_close(e, a @ b + d + bias)
    torch_peers._compiled_for_any_m.cache_clear()
    assert len(graphs) == 2
