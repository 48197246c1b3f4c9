"""Libraries, and the road to a machine that has no compiler."""

import errno
import multiprocessing
import os
import re
import shlex
import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

import epigemm as eg
from epigemm import _gemm
from epigemm.cli import main
from epigemm.runtime.store.artifact import Description
from tests.helpers import Operands, check

N, K = 48, 32
EPILOGUE = "acc * d0 + d1"
ANY_M = eg.Problem(None, N, K, ds=[eg.Operand("f32", axes="m"), "f16"], epilogue=EPILOGUE)


def layer(m, epilogue=EPILOGUE, **options):
    make = Operands(exact=True)
    a, b, scale, residual = (
        make((m, K)),
        make((K, N), layout="C"),
        make((m, 1), "f32"),
        make((m, N)),
    )
    check(a, b, scale, residual, epilogue=epilogue, exact=True, **options)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    [path] = eg.build_library(
        [ANY_M, ANY_M], targets=["cpu"], folder=tmp_path_factory.mktemp("lib")
    )
    return path


@pytest.fixture
def library(built, cold_cache, tmp_path, monkeypatch):
    folder = shutil.copytree(built.parent, tmp_path / "library")
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", str(folder))
    return folder


def test_one_artifact_serves_every_m_and_nothing_is_written(library, cold_cache, compiles):
    before = {path: path.stat().st_mtime_ns for path in [library, *library.iterdir()]}
    for m in (1, 2, 4096):
        layer(m)
    assert not compiles and not cold_cache.exists()
    assert before == {path: path.stat().st_mtime_ns for path in [library, *library.iterdir()]}


def test_a_batched_artifact_takes_a_number_and_one_bias(library, remove_compiler):
    ds = [eg.Operand("f32", axes=""), eg.Operand("f16", axes="n")]
    eg.build_library([replace(ANY_M, batch=3, ds=ds)], targets=["cpu"], folder=library)
    remove_compiler()
    make = Operands(exact=True)
    check(
        make((3, 5, K)), make((3, K, N), layout="C"), 2, make((N,)), epilogue=EPILOGUE, exact=True
    )


def test_a_batch_that_shares_b_is_served_as_rows_or_as_a_batch(library, remove_compiler):
    batched = replace(ANY_M, batch=3, b=eg.Operand("f16", "C", shared=True), e="f32")
    eg.build_library([batched], targets=["cpu"], folder=library)
    remove_compiler()
    make = Operands(exact=True)
    for outer, out_dtype in [((7, 1), "f16"), ((2, 5), "f16"), ((3, 5), "f32")]:
        arrays = make((*outer, K)), make((N, K)).T, make((*outer, 1), "f32"), make((*outer, N))
        check(*arrays, epilogue=EPILOGUE, out_dtype=out_dtype, exact=True)


def test_it_must_have_what_the_caller_asked_for(library, built, remove_compiler):
    remove_compiler()
    config = eg.Artifact.read(built).config
    layer(5, config=eg.Config(tile=config.tile), split_k=config.split_k)
    for other in [{"split_k": 3}, {"out_dtype": "f32"}, {"epilogue": "acc * d0 - d1"}]:
        with pytest.raises(eg.UnavailableError, match="no library has a kernel"):
            layer(5, **other)


def test_names_and_strangers_do_not_matter(library, built, remove_compiler, monkeypatch, caplog):
    content = built.read_bytes()
    (library / built.name).rename(library / "z.vmfb")
    (library / "damaged.vmfb").write_bytes(content[:99] + b"?" + content[100:])
    (library / "empty.vmfb").touch()
    (library / "folder.vmfb").mkdir()
    (library / "dangling.vmfb").symlink_to("nowhere")
    listed = [str(library / "absent"), "", "~no-such-user/kernels", str(library)]
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", os.pathsep.join(listed))
    remove_compiler()
    layer(5)
    assert all(word in caplog.text for word in ("damaged.vmfb", "empty.vmfb", "absent"))


def test_a_file_that_could_not_be_read_is_read_again(library, remove_compiler, monkeypatch):
    def too_many_files(path):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    remove_compiler()
    with monkeypatch.context() as patch, pytest.raises(eg.UnavailableError):
        patch.setattr(Description, "read", too_many_files)
        layer(5)
    layer(5)


def test_the_heuristics_choice_wins_among_matches(library, built, remove_compiler):
    eg.compile(ANY_M, target="cpu", config=eg.Config(tile=(6, 16, 16))).save(library / "a.vmfb")
    shutil.rmtree(os.environ["EPIGEMM_CACHE_DIR"])
    remove_compiler()
    assert bytes(eg.compile(ANY_M, target="cpu")) == built.read_bytes()


def test_a_miss_prints_the_command_that_fills_it(
    cold_cache, remove_compiler, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EPIGEMM_MISSES", str(log := tmp_path / "my misses.jsonl"))
    calls = [{"m": 5}, {"m": 5}, {"m": 5, "split_k": 2}]
    remove_compiler()
    for call in calls:
        with pytest.raises(eg.UnavailableError) as miss:
            layer(**call)
    lines = log.read_text().splitlines()
    assert len(set(lines)) == len(lines) > 1

    monkeypatch.undo()
    monkeypatch.chdir(tmp_path)
    assert main(shlex.split(re.search("`epigemm (.*)`", str(miss.value))[1])) == 0

    monkeypatch.setenv("EPIGEMM_CACHE_DIR", str(cold_cache))
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", "kernels")
    remove_compiler()
    _gemm.forget()
    for call in calls:
        layer(**call)


def test_a_miss_is_logged_even_where_the_cache_cannot_be_written(cold_cache, remove_compiler):
    cold_cache.touch()
    remove_compiler()
    with pytest.raises(eg.UnavailableError) as miss:
        layer(5)
    log = Path(re.search(r"--problems (\S+)", str(miss.value))[1])
    assert EPILOGUE.replace("acc * d0", "(acc * d0)") in log.read_text()
    shutil.rmtree(log.parent)


def test_bad_arguments_are_refused_before_anything_is_built(tmp_path):
    for problems, targets, message in [
        (ANY_M, ["cpu"], "give a list of eg.Problem"),
        ([ANY_M], [], "targets is empty"),
        ([ANY_M], ["cpu", "gfx9"], "target is 'gfx9'"),
    ]:
        with pytest.raises(eg.Error, match=message):
            eg.build_library(problems, targets=targets, folder=tmp_path / "kernels")
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_any_executor_may_build_a_library(cold_cache, tmp_path):
    problem = replace(ANY_M, m=64, a="fp8", b="fp8")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        paths = eg.build_library(
            [problem], targets=["mi300x", "cpu"], folder=tmp_path, executor=pool
        )
    amd, cpu = map(eg.Artifact.read, paths)
    assert (amd.problem.a.dtype, cpu.problem.a.dtype) == ("f8e4m3fnuz", "f8e4m3fn")
    assert amd.config.instruction
