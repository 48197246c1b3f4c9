"""A machine that misbehaves: each fault ends in the right result or in an `eg.Error`."""

import ctypes
import errno
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

import epigemm as eg
from epigemm.compiler import toolchain
from epigemm.runtime.store import cache, tunings
from tests.helpers import python

PROBLEM = eg.Problem(8, 8, 8, a="f32")
ONES = np.ones((8, 8), np.float32)
CALL = "import numpy as np, epigemm as eg; x = np.ones((8, 8), 'f4'); print(eg.gemm(x, x).sum())"


@pytest.fixture
def scratch(tmp_path, monkeypatch, cold_cache):
    """The temporary folder, of this process and of its children."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def fake_compiler(folder, commands):
    (path := folder / "iree-compile").write_text(f"#!/bin/sh\n{commands}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("commands", "message"),
    [
        ("kill -SEGV $$", "crashed with SIGSEGV"),
        ("echo 'x.mlir:1: error: no such op' >&2; exit 1", "failed: no such op"),
        ("exec sleep 60", "took more than 1 s"),
    ],
)
def test_a_broken_compiler_leaves_the_ir_and_a_command_that_repeats_it(
    scratch, tmp_path, monkeypatch, commands, message
):
    real, fake = toolchain.executable(), fake_compiler(tmp_path, commands)
    monkeypatch.setattr(toolchain, "executable", lambda: fake)
    monkeypatch.setenv("EPIGEMM_COMPILE_TIMEOUT", "1")
    with pytest.raises(eg.CompileError, match=message) as caught:
        eg.compile(PROBLEM, target="cpu")
    fake_compiler(tmp_path, f'exec {shlex.quote(str(real))} "$@"')  # now it is mended
    fake.with_name("iree-lld").symlink_to(real.with_name("iree-lld"))
    subprocess.run(shlex.split(str(caught.value).partition("to repeat it, run ")[2]), check=True)
    assert not cache.entries()


@pytest.mark.parametrize(
    ("commands", "message"),
    [
        ("kill -KILL $$", "killed with SIGKILL"),
        ("kill -TERM $$", "killed with SIGTERM"),
        ("echo 'LLVM ERROR: out of memory' >&2; kill -ABRT $$", "out of memory"),
        ("echo 'error: No space left on device' >&2; exit 1", "No space left"),
    ],
)
def test_a_starved_compiler_leaves_no_second_choice_in_the_cache(
    scratch, tmp_path, monkeypatch, compiles, commands, message
):
    fake = fake_compiler(tmp_path, commands)
    monkeypatch.setattr(toolchain, "executable", lambda: fake)
    with pytest.raises(eg.CompileError, match=message):
        eg.compile(eg.Problem(512, 512, 512), target="gfx942")
    assert len(compiles) == 1 and not cache.entries()


def interrupted(folder, commands, *arguments):
    """Runs the command line with a compiler that interrupts it, and returns how many were started.

    The compiler first prints more than a pipe holds, so it goes on only once it is waited for.
    """
    pids = folder / "pids"
    fake = fake_compiler(folder, f"head -c 2000000 /dev/zero; echo $$ >> {pids}; {commands}")
    script = f"""
import pathlib, signal, subprocess, sys
from epigemm.cli import main
from epigemm.compiler import toolchain
signal.signal(signal.SIGINT, signal.default_int_handler)
del subprocess.Popen.__del__  # which, with luck, would reap a child that nothing waited for
toolchain.executable = lambda: pathlib.Path({str(fake)!r})
code = main(sys.argv[1:])
pids = pathlib.Path({str(pids)!r}).read_text().split()
print(code, [pid for pid in pids if pathlib.Path("/proc", pid).exists()])
"""
    done = python("-c", script, *arguments, process_group=0)
    assert done.stderr.endswith("interrupted\n")
    assert done.stdout.endswith("130 []\n")  # not even a zombie is left
    return len(pids.read_text().split())


def test_an_interrupt_leaves_no_child_and_no_file(scratch, cold_cache, tmp_path):
    """A notebook sends it to Python alone."""
    arguments = ["run", "-m=8", "-n=8", "-k=8", "-device=cpu"]
    assert interrupted(tmp_path, "kill -INT $PPID; exec sleep 60", *arguments) == 1
    assert [*scratch.iterdir(), *cold_cache.iterdir()] == []


@pytest.mark.slow
def test_ctrl_c_stops_the_threads_that_build_a_library(scratch, cold_cache, tmp_path):
    """A terminal sends it to the whole process group."""
    arguments = ["compile", "-m=512", "-n=512", "-k=512", "-target=cpu", f"-o={tmp_path}/kernels"]
    assert interrupted(tmp_path, "kill -INT -$PPID; exec sleep 60", *arguments) == 1
    assert [*scratch.iterdir(), *cold_cache.iterdir(), *(tmp_path / "kernels").iterdir()] == []


@pytest.mark.slow
def test_a_process_killed_while_writing_does_no_harm(scratch):
    killed = python("-c", f"import os; os.fsync = lambda _: os.kill(os.getpid(), 9); {CALL}")
    assert killed.returncode == -signal.SIGKILL
    assert not cache.entries()
    assert (eg.gemm(ONES, ONES) == 8).all()
    assert len(cache.entries()) == 1


def no_space(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_disk_under_the_cache_only_warns(scratch, cold_cache, monkeypatch, caplog):
    monkeypatch.setattr(os, "fsync", no_space)
    assert (eg.gemm(ONES, ONES) == 8).all()
    assert "No space left" in caplog.text
    assert not any(cold_cache.iterdir())


def test_a_full_disk_leaves_the_file_that_was_there(tmp_path, monkeypatch):
    artifact = eg.compile(PROBLEM, target="cpu")
    (path := tmp_path / "kernel.vmfb").write_text("old")
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(OSError, match=r"No space left.*kernel\.vmfb"):
        artifact.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_full_disk_under_the_compiler_is_named(scratch, tmp_path, monkeypatch):
    monkeypatch.setenv("EPIGEMM_TUNINGS", str(tmp_path))
    monkeypatch.setattr(Path, "write_text", no_space)
    for work in (lambda: eg.gemm(ONES, ONES), lambda: eg.tune(PROBLEM, device="cpu")):
        with pytest.raises(eg.UnavailableError, match=r"No space left.*TMPDIR"):
            work()
    assert not any(scratch.iterdir())
    assert not tunings.stored()  # or no later search would try those configs


def obey_permissions():
    """Root gives up, for the program that it starts next, its right to ignore them."""
    pr_capbset_drop, cap_dac_override, cap_dac_read_search = 24, 1, 2
    for capability in (cap_dac_override, cap_dac_read_search):
        ctypes.CDLL(None).prctl(pr_capbset_drop, capability, 0, 0, 0)


@pytest.mark.slow
def test_a_read_only_cache_and_tunings_out_of_reach(cold_cache, tmp_path, monkeypatch):
    eg.gemm(ONES, ONES)
    [entry] = cache.entries()
    entry.path.chmod(0o444)
    cold_cache.chmod(0o555)
    (locked := tmp_path / "locked").mkdir(0)
    monkeypatch.setenv("EPIGEMM_TUNINGS", str(locked / "tunings"))
    if subprocess.run(["test", "-w", cold_cache], preexec_fn=obey_permissions).returncode == 0:
        pytest.skip("this account cannot give up its right to write")
    script = f"""
{CALL}
import sys
from epigemm.cli import main
from epigemm.runtime.store import tunings
print("iree.compiler" in sys.modules, eg.gemm(x, x, epilogue="acc / 2").sum())
print(main(["cache", "clear"]))
try:
    tunings.merge(tunings.stored())
except eg.Error as error:
    print(error)
"""
    done = python("-c", script, preexec_fn=obey_permissions)
    cold_cache.chmod(0o755), locked.chmod(0o755)
    hit, miss, _, code, refusal = done.stdout.splitlines()
    assert (hit, miss, code) == ("512.0", "False 256.0", "3")
    assert "Permission denied" in refusal and "set EPIGEMM_TUNINGS" in refusal
    assert "set EPIGEMM_CACHE_DIR" in done.stderr and "check its permissions" in done.stderr
    assert [*cold_cache.iterdir()] == [entry.path]


@pytest.mark.slow
def test_paths_with_spaces_and_accents_and_no_home(tmp_path):
    (folder := tmp_path / "José's 空 folder").mkdir()
    (no_folder := tmp_path / "file").touch()
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("EPIGEMM_", "XDG_"))}
    homeless = kept | {"HOME": str(no_folder / "home"), "TMPDIR": str(folder)}
    done = python("-c", CALL, env=homeless)
    assert done.stdout == "512.0\n" and "EPIGEMM_CACHE_DIR" in done.stderr
    done = python("-c", CALL, env=homeless | {"EPIGEMM_CACHE_DIR": str(folder)})
    assert (done.stdout, done.stderr) == ("512.0\n", "")
    assert [path.suffix for path in folder.iterdir()] == [".vmfb"]


def test_a_compiler_installed_under_a_path_with_spaces(scratch, tmp_path, monkeypatch):
    (home := tmp_path / "my project's venv").mkdir()
    real = toolchain.executable()
    for file in real.parent.iterdir():  # IREE finds its tools beside its library
        if file.name.startswith(("iree-", "libIREECompiler")):
            try:
                (home / file.name).hardlink_to(file)
            except OSError:
                shutil.copy(file, home)
        else:
            (home / file.name).symlink_to(file)
    monkeypatch.setattr(toolchain, "executable", lambda: home / real.name)
    for target in ("cpu", "gfx942", "sm_90"):
        assert eg.compile(PROBLEM, target=target).resources.dispatches == 1
    shutil.rmtree(home)


def test_a_result_too_large_for_memory_is_refused():
    script = """
import resource, numpy as np, epigemm as eg
column = np.ones((2**18, 1), "f4")
resource.setrlimit(resource.RLIMIT_AS, (2**37, 2**37))
try:
    eg.gemm(column, column.T)
except eg.UnavailableError as error:
    print(isinstance(error, MemoryError), error)
"""
    assert "True a product of 262144x262144x1 does not fit" in python("-c", script).stdout


def repeated(*shape):
    """An array of any size that takes no memory."""
    return np.broadcast_to(np.float32(1), shape)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ([repeated(2**31, 8), ONES], {}, "m is 2147483648"),
        ([repeated(8, 2**31), repeated(2**31, 8)], {}, "k is 2147483648"),
        ([repeated(2**20, 8), repeated(8, 2**20)], {}, "the limit is 1 TiB"),
        ([ONES] * 27, {"epilogue": "MultiDAdd"}, "the limit is 24"),
        ([ONES] * 2, {"epilogue": "acc, " * 5}, "return 1 to 4"),
        ([ONES] * 2, {"epilogue": "acc = acc + 1; " * 1000 + "acc"}, "more than 1000 operations"),
        ([ONES] * 2, {"epilogue": "acc" + " " * 50_000}, "longer than 50000 characters"),
        ([ONES] * 2, {"split_k": 4097}, "from 1 to 4096"),
    ],
)
def test_a_limit_is_refused_before_any_work(arrays, options, message, cold_cache, compiles):
    with pytest.raises(eg.Error, match=message):
        eg.gemm(*arrays, **options)
    assert not compiles and not cold_cache.exists()
