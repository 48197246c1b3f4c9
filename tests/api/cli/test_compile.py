"""`epigemm compile`."""

import shutil
from pathlib import Path

import pytest

import epigemm as eg
from epigemm.compiler.menu import entry_for
from epigemm.spec.targets import target_named

SMALL = "-m=96 -n=64 -k=128"


def library(folder):
    return [eg.Artifact.read(path) for path in sorted(Path(folder).iterdir())]


def test_one_kernel_and_its_sources(command):
    flags = f"compile --target mi300x {SMALL} -kbatch=4"
    code, out, _ = command(f"{flags} -o k.vmfb")
    artifact = eg.Artifact.read("k.vmfb")
    assert code == 0 and str(artifact.config) in out
    assert (artifact.target, artifact.config.split_k, artifact.problem.m) == ("gfx942", 4, 96)
    assert command(f"{flags} --emit mlir").out == artifact.mlir
    assert command(f"{flags} --emit asm -o k.s").code == 0
    assert Path("k.s").read_text() == artifact.assembly


def test_a_library_from_a_shapes_file(command):
    Path("s.csv").write_text("m,n,k,epilogue\n1..64,64,128,AddRelu\n*,64,128,AddRelu\n")
    assert command("compile --shapes s.csv --target cpu --target gfx942 -o a/b").code == 0
    found = {(x.target[:3], x.problem.m) for x in library("a/b")}
    assert found == {(target, m) for target in ("cpu", "gfx") for m in (range(1, 65), None)}


def test_a_gpu_library_has_what_run_needs_to_validate(command):
    for v, pipelines in [(1, 2), (0, 1)]:
        assert command(f"compile --target gfx942 {SMALL} -kbatch=4 -v={v} -o {v}").code == 0
        assert len({artifact.config.pipeline for artifact in library(str(v))}) == pipelines


def test_run_finds_what_compile_built_from_the_same_flags(command, remove_compiler, monkeypatch):
    assert command(f"compile {SMALL} -o kernels").code == 0
    monkeypatch.setenv("EPIGEMM_CACHE_DIR", "cache")
    remove_compiler()
    code, _, err = command(f"run {SMALL}")
    assert code == 3 and "epigemm compile --problems" in err and len(err.splitlines()) == 1
    shutil.rmtree("cache")
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", "kernels")
    assert command(f"run {SMALL}").code == 0


def test_problems_as_json_lines(command):
    problem = eg.Problem(96, 64, 128, ds=["f16", "f16"], epilogue="MultiplyMultiply")
    Path("p.jsonl").write_text(f"{problem.to_json()}\r\n\r\n" * 2, encoding="utf-8-sig")
    assert command("compile --problems p.jsonl --target cpu -o lib").code == 0
    assert [artifact.problem for artifact in library("lib")] == [problem]


def test_a_library_can_be_built_again_from_its_own_artifacts(command):
    assert command(f"compile --target gfx942 {SMALL} -kbatch=4 -o old").code == 0
    assert command("compile --problems old -o new").code == 0
    old, new = ({(x.problem, x.config, x.target) for x in library(f)} for f in ("old", "new"))
    assert old == new
    assert "has no .vmfb files" in command("compile --problems . -o new").err


@pytest.mark.parametrize("line", ["{", "7", '{"problem": 1, "version": 1}', '{"problem": {}}'])
def test_a_bad_line_is_named_before_anything_is_built(command, line):
    Path("p.jsonl").write_text(f"{eg.Problem(8, 8, 8).to_json()}\n{line}\n")
    code, _, err = command("compile --problems p.jsonl --target cpu -o lib")
    assert code == 2 and "p.jsonl: line 2: " in err and not Path("lib").exists()


@pytest.mark.parametrize(("target", "count", "length"), [("sm_90", 32, 128), ("gfx942", 48, 86)])
def test_explain_counts_the_real_slices_of_k(command, monkeypatch, target, count, length):
    monkeypatch.setattr("epigemm.compiler.toolchain.version", lambda: None)  # nothing is compiled
    out = command(f"explain -target={target} -m=128 -n=128 -k=4096 -kbatch=48").out
    assert "split_k=48" in out and f"{count} slice(s) of at most {length} elements" in out


@pytest.mark.slow
def test_a_menu_serves_calls_of_any_size_without_the_compiler(
    command, cold_cache, remove_compiler, monkeypatch
):
    flags = "-prec=f32 -epilogue=acc"
    assert command(f"compile -menu=1 -m=* -n=48 -k=64..4096/64 {flags} -o kernels").code == 0
    assert len(library("kernels")) > 1
    assert (
        f"{len(library('kernels'))} kernel(s)"
        in command(f"explain -m=* -n=48 -k=64..4096/64 {flags}").out
    )
    monkeypatch.setenv("EPIGEMM_CACHE_DIR", "empty")
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", "kernels")
    remove_compiler()
    for m, k in [(1, 64), (7, 4096), (300, 128)]:
        code, out, _ = command(f"run -m={m} -n=48 -k={k} {flags} -repeat=1")
        assert code == 0 and ": correct\n" in out and "Kernel: " in out
    assert "runs a kernel from a library" in command(f"explain -m=7 -n=48 -k=64 {flags}").out


def test_a_menu_needs_a_folder(command):
    code, _, err = command("compile -menu=1 -m=* -o k.vmfb")
    assert code == 2 and "give -o FOLDER" in err


@pytest.mark.parametrize("target", ["sm_90", "gfx942", "cpu"])
def test_explain_names_the_menus_kernel_and_its_split(command, monkeypatch, target):
    monkeypatch.setattr("epigemm.compiler.toolchain.version", lambda: None)
    problem, chip = eg.Problem(16, 64, 32768), target_named(target)
    entry = entry_for(problem, chip, eg.Config(), chip.rates.units)
    lines = command(f"explain -target={target} -m=16 -n=64 -k=32768 -epilogue=acc").out.splitlines()
    assert lines[-4:-1] == [
        "eg.gemm:    runs a kernel from the menu",
        f"  for       {entry.problem}",
        f"  config    {entry.config}",
    ]
    assert lines[-1].endswith("slices of K" if (entry.split or 1) > 1 else "none")


def test_run_can_time_the_menus_kernel(command):
    code, out, _ = command("run -m=7 -n=48 -k=64 -prec=f32 -epilogue=acc -menu=1 -repeat=1")
    assert code == 0 and ": correct\n" in out and "Kernel: f32 " in out
