"""`epigemm run`, `epigemm devices`, and what all commands share: flags, errors and exit codes."""

import json
from pathlib import Path

import pytest

from epigemm.cli import COMMANDS, ck_program, main, shell
from epigemm.runtime.timing import ResidentProblem
from tests.helpers import python

SMALL = "-m=96 -n=64 -k=128 -warmup=1 -repeat=2"


def test_flags_in_every_spelling_and_the_last_wins(command):
    code, out, _ = command("run -m=5 -m 96 --n=64 --k 128 --a-layout=row -prec fp16 -split_k=1")
    assert code == 0 and out.startswith("Problem: f16 96x64x128 RCR '(acc * d0) * d1'\n")


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "flags",
    [
        "-m=0",
        "-n=0",
        "-k=0",
        "-batch=0",
        "-m=1 -n=1 -stride_e=7 -ds=none",
        "-prec=fp8 -b_dtype=bf8 -ds=m:f32,scalar:f32,mn:i8:C",
        "-prec=bf16 -ds=n -e_dtype=bf16,f32 -epilogue=silu(acc+d0),exp(acc)",
        "-epilogue=-acc -pipeline=linalg",
        "-batch=3 -stride_a=384 -batch_stride_a=128 -batch_stride_b=64 -batch_stride_e=7000",
    ],
)
def test_unusual_problems_validate(command, flags):
    code, out, err = command(f"run {SMALL} {flags} -json=1")
    assert (code, err) == (0, "") and ": correct\n" in out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("rn", "the command is 'rn'; use one of run"),
        ("run -m=abc", "m is 'abc'; it must be a whole number"),
        ("run -m=-1", "m is -1"),
        ("run -m=1e3", "m is '1e3'"),
        ("run -m=", "-m has no value"),
        ("run -m=--", "-m has no value"),
        ("run -m", "-m needs a value"),
        ("run -m=64..1", "the end of m is 1"),
        ("run -n=4..64/8", "starts on a multiple of its step, as 8..64/8 does"),
        ("run -k=8..64/0", "the step of k is 0"),
        ("run -k=*/8", "a range such as 1..64 or 8..4096/8"),
        ("run -stride_a=8..", "a range such as"),
        ("run -k=1..64 -stride_a=32", "at least K = 64"),
        ("run -batch=2 -batch_stride_e=100", "its elements overlap"),
        ("run -tail_split=0", "tail_split is 0"),
        ("run -k=99999999999", "it must be from 0 to"),
        ("run 64", "'64' is not a flag"),
        ("run -kbach=2", "did you mean -kbatch"),
        ("run -kbatch=0", "kbatch is 0"),
        ("run -a_layout=X", "a_layout is 'X'; use one of R, C"),
        ("run -stride_a=100", "at least K = 4096"),
        ("run -prec=fp4", "use one of f16"),
        ("run -ds=k", "axes[:dtype[:layout]]"),
        ("run -ds=n -epilogue=AddAdd", "takes 2 D(s), not 1"),
        ("run -epilogue=acc+", "cannot read the epilogue"),
        ("run -epilogue=acc&d0", "applies & to a float"),
        ("run -tile=64x64", "give 3 whole numbers"),
        ("run -tile=7x5x3", "the tile must be a multiple of"),
        ("run -pipeline=memory", "has no pipeline memory"),
        ("run -v=3", "v is 3"),
        ("run -repeat=0", "repeat is 0"),
        ("run -device=gpu", "use hip, cuda or cpu"),
        ("run -device=", "-device has no value"),
        ("run -json=1 -jsonfile=absent/r.json", "folder that does not exist"),
        ("compile -target=gfx9 -o=k.vmfb", "use one of gfx90a"),
        ("compile -target=cpu", "-o kernel.vmfb"),
        ("compile -target=cpu -target=gfx942 -o=k.vmfb", "that is 2 kernels"),
        ("compile -target=gfx942 -prec=f8e4m3fn -o=k.vmfb", "use f8e4m3fnuz"),
        ("compile -emit=ptx", "-emit"),
        ("compile -shapes=absent.csv -o=lib", "absent.csv: No such file"),
        ("compile -shapes= -o=lib", "-shapes has no value"),
        ("compile -shapes=s.csv -m=8 -o=lib", "-shapes and -m each describe"),
        ("devices -all", "is not a flag"),
        ("cache empty", "use one of info, list, prune, clear"),
        ("cache prune -size=lots", "give a size such as"),
        ("cache clear -size=1G", "-size is for prune"),
    ],
)
def test_bad_usage_exits_2_with_one_line(command, words, message):
    code, out, err = command(words)
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert err.startswith("epigemm: error: ") and message in err
    assert not any(Path().iterdir())


@pytest.mark.parametrize("flags", ["-device=hip:63", "-device=cuda:63", "-m=500000 -n=500000"])
def test_what_this_machine_cannot_run_exits_3_with_one_line(command, flags):
    code, out, err = command(f"run {flags}")
    assert (code, out, len(err.splitlines())) == (3, "", 1)


def test_a_failed_compile_exits_1_with_one_line(command, cold_cache, monkeypatch, tmp_path):
    monkeypatch.setenv("EPIGEMM_COMPILE_TIMEOUT", "0.001")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    code, _, err = command(f"run {SMALL}")
    assert (code, len(err.splitlines())) == (1, 1) and "took more than 0.001 s" in err


@pytest.mark.parametrize(("words", "program"), [("run", main), ("", ck_program.main)])
def test_one_wrong_element_exits_1(command, monkeypatch, words, program):
    outputs = ResidentProblem.outputs

    def slightly_off(self):
        [e] = outputs(self)
        e[0, 95, 63] *= 1.004
        return [e]

    monkeypatch.setattr(ResidentProblem, "outputs", slightly_off)
    code, out, err = command(f"{words} {SMALL} -json=1 -jsonfile=r", program=program)
    assert code == 1 and ": fail\n" in out
    assert err.startswith("1 element(s) are wrong; row 95, column 63 is")
    assert json.loads(Path("r").read_text())["verification"] == "fail"


OPEN = "-m=1..96 -n=8..64/8 -k=1..700 -batch=1..3 -stride_a=* -batch_stride_e=* -repeat=1 -warmup=0"


def test_open_sizes_are_timed_at_the_typical_call(command):
    code, out, err = command(f"run {OPEN} -json=1 -jsonfile=r")
    assert (code, err) == (0, "") and ": correct\n" in out
    assert "Problem: f16 1..3x1..96x8..64/8x1..700 " in out and "Timed at: f16 3x96x64x700 " in out
    assert json.loads(Path("r").read_text())["K"] == 700


def test_open_sizes_are_also_validated_at_other_calls(command, monkeypatch):
    outputs = ResidentProblem.outputs

    def wrong_in_one_row(self):
        [e] = outputs(self)
        return [e + 1 if e.shape[1] == 1 else e]

    monkeypatch.setattr(ResidentProblem, "outputs", wrong_in_one_row)
    code, _, err = command(f"run {OPEN}")
    assert code == 1 and "in f16 1x1x8x1 " in err


def test_a_library_with_open_sizes_serves_a_fixed_run(command, remove_compiler, monkeypatch):
    assert command(f"compile {OPEN.partition(' -repeat')[0]} -o kernels").code == 0
    monkeypatch.setenv("EPIGEMM_CACHE_DIR", "cache")
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", "kernels")
    remove_compiler()
    code, out, _ = command("run -m=5 -n=16 -k=33 -batch=2 -stride_a=41 -batch_stride_e=99")
    assert code == 0 and ": correct\n" in out


def test_a_kernel_with_an_open_k_runs_an_empty_one(command, monkeypatch):
    flags = "-m=5 -n=16 -prec=f32 -epilogue=Add"
    assert command(f"compile {flags} -k=* -o kernels").code == 0
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", "kernels")
    code, out, _ = command(f"run {flags} -k=0")
    assert code == 0 and "Kernel: f32 5x16x* " in out and ": correct\n" in out


def test_cks_program_takes_only_numbers(command):
    code, _, err = command("-m=1..64", program=ck_program.main)
    assert code == 2 and "m must be a number here" in err


def test_an_unchosen_device_is_named_on_stderr(command, monkeypatch):
    monkeypatch.delenv("EPIGEMM_DEVICE")
    monkeypatch.setattr(shell, "best_device", lambda: shell.open_device("cpu"))
    code, _, err = command(f"run {SMALL}")
    assert code == 0 and err.startswith("Using cpu: ")


def test_long_work_shows_progress(command, monkeypatch):
    monkeypatch.setattr("epigemm._progress._SECONDS_BETWEEN_LINES", -1)
    _, _, err = command(f"run {SMALL}")
    assert "Timing: 3 of 3\n" in err and "Validating: 96 of 96\n" in err


def test_devices_accounts_for_each_kind(command):
    code, out, _ = command("devices")
    assert code == 0 and all(word in out for word in ("hip", "cuda", "cpu:", "compiler: IREE"))


@pytest.mark.parametrize("name", COMMANDS)
def test_help(command, name):
    assert f"  {name} " in command("").out
    code, out, _ = command(f"{name} --help")
    assert code == 0 and out.startswith(f"usage: epigemm {name}")


def test_a_name_that_the_locale_cannot_show(monkeypatch):
    monkeypatch.setenv("EPIGEMM_CACHE_DIR", "/Größen")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert python("-m", "epigemm", "cache").stdout.startswith(r"/Gr\xf6\xdfen: 0 kernel(s)")


def test_as_a_process():
    done = python("-m", "epigemm", "run", "-m=abc")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
