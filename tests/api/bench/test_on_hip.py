"""`epigemm bench -device=hip`, on the emulator and with a stand-in for PyTorch for ROCm."""

import json
from dataclasses import replace

import pytest

from epigemm import cli
from epigemm._bench import SUITE
from epigemm.cli.shapes_file import read_shapes
from epigemm.runtime import arrays
from epigemm.spec.targets import target_named
from tests.emulator.cases import on

pytest.importorskip("torch", reason="needs PyTorch")

from tests.api.bench import rocm_torch

SHAPES = """name,m,n,k,dtype,e_dtype,ds,epilogue
bias,16,64,128,bf16,bf16,n,acc + d0
scaled,16,64,128,fp8,bf16,m:f32 n:f32,acc * d0 * d1
"""


@pytest.fixture
def rocm(emulator, stand_in, monkeypatch):
    monkeypatch.setitem(arrays.LIBRARIES, "torch", arrays._Torch())
    monkeypatch.setattr("epigemm._bench.gpu._ROUNDS", 1)
    monkeypatch.setattr("epigemm._bench.gpu._WALL_CALLS", 2)
    with rocm_torch.installed(monkeypatch, emulator, stand_in) as gpu:
        yield gpu


@pytest.fixture
def flags(tmp_path):
    (tmp_path / "shapes.csv").write_text(SHAPES)
    return ["bench", "-device=hip", f"-shapes={tmp_path / 'shapes.csv'}"]


@pytest.mark.slow
@on("gfx942")
def test_it_runs_to_the_end(rocm, flags, tmp_path, capsys):
    path = tmp_path / "results.json"
    assert cli.main([*flags, "-peers=eager,triton,blaslt", f"-json={path}"]) == 0
    bias, scaled = json.loads(path.read_text())["cases"]
    assert bias["timings"].keys() == {"epigemm", "eager", "triton", "blaslt"}, bias["left_out"]
    assert scaled["timings"].keys() >= {"epigemm", "eager"}, scaled["left_out"]
    assert bias["timings"]["epigemm"]["microseconds"] == rocm_torch.NANOSECONDS / 1000
    assert "gfx942" in capsys.readouterr().out


@on("gfx942")
def test_a_profiler_that_sees_no_kernel_is_an_error(rocm, flags, capsys):
    rocm.is_profiled = False
    assert cli.main([*flags, "-cases=bias"]) != 0
    assert "profiler saw no kernel" in capsys.readouterr().err


@on("gfx942")
def test_tritons_largest_tiles_fit_in_lds(rocm):
    from epigemm._bench import triton_peer

    tilings = list(triton_peer._tilings(replace(read_shapes(SUITE)[0].problem, m=1024)))
    assert max(x.rows * x.columns for x in tilings) == 256 * 256
    assert all((x.stages - 1) * (x.rows + x.columns) * x.depth_bytes <= 64 << 10 for x in tilings)


@on("gfx942", "gfx950", "sm_90")
def test_the_suites_fp8_is_the_one_that_the_vendors_library_takes(target):
    gpu = target_named(target)
    (scaled,) = (case for case in read_shapes(SUITE) if case.name == "fp8_scaled")
    assert scaled.problem.on(gpu).product_type is gpu.fp8[0]
