"""The artifact file."""

import os
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import epigemm as eg
from epigemm.compiler.build import build
from epigemm.runtime.devices import open_device
from epigemm.spec.targets import target_named
from epigemm.spec.targets.cpu import host_cpu
from tests.helpers import Operands, assert_right, run_script

PROBLEM = eg.Problem(6, 8, 4, a="f32", ds=[eg.Operand("f32", axes="n")], epilogue="AddRelu")
make = Operands()
A, B, BIAS = make((6, 4), "f32"), make((4, 8), "f32", "C"), make((8,), "f32")


def flipped(content, position, bits=1):
    damaged = bytearray(content)
    damaged[position] ^= bits
    return bytes(damaged)


DAMAGES = {  # what happens to an artifact, and what its reader then says
    "empty": (lambda x: b"", "cut short"),
    "no last byte": (lambda x: bytes(x)[:-1], "cut short"),
    "no first byte": (lambda x: bytes(x)[1:], "checksum"),
    "only the end": (lambda x: bytes(x)[-100:], "lengths"),
    "a flipped bit": (lambda x: flipped(bytes(x), 1000), "checksum"),
    "a foreign module": (lambda x: x.vmfb, "not an epigemm artifact"),
    "a later version": (lambda x: flipped(bytes(x), -44, 64), "newer epigemm"),
}


@pytest.fixture(scope="module")
def artifact():
    return eg.compile(PROBLEM, target="cpu")


def test_a_saved_artifact_describes_itself_and_runs(artifact, tmp_path):
    artifact.save(path := tmp_path / "a kernel \N{GREEK SMALL LETTER ALPHA}.vmfb")
    kernel = eg.load(str(path), device="cpu")
    loaded = kernel.artifact
    assert (loaded.problem, loaded.config) == (PROBLEM, artifact.config)
    assert loaded.target == host_cpu().name and loaded.resources.dispatches == 1
    assert "hal.executable" in loaded.mlir and loaded.assembly == artifact.assembly != ""
    assert_right(kernel(A, B, BIAS), A, B, BIAS, epilogue="AddRelu")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.one_in(3)
@pytest.mark.parametrize("target", ["cpu", "gfx942", "sm_90"])
def test_building_it_again_gives_the_same_bytes(target):
    """So it holds no temporary path of the machine that built it."""
    first, second = (build(PROBLEM, target_named(target), eg.Config()) for _ in range(2))
    assert bytes(first) == bytes(second)


@pytest.mark.parametrize("m", [6, None])
def test_iree_run_module_runs_it(tmp_path, m):
    problem = eg.Problem(m, 8, 4, a="f32", ds=PROBLEM.ds, epilogue="AddRelu")
    eg.compile(problem, target="cpu", config=eg.Config(split_k=2)).save(tmp_path / "k.vmfb")
    for name, array in {"a": A, "b": B.T, "d": BIAS}.items():
        np.save(tmp_path / name, np.ascontiguousarray(array))
    program = Path(find_spec("iree._runtime_libs").origin).with_name("iree-run-module")
    flags = "--module=k.vmfb --device=local-task --task_worker_local_memory=4194304"
    flags += " --function=main --input=@a.npy --input=@b.npy --input=@d.npy --output=@e.npy"
    subprocess.run([program, *flags.split(), *["--input=6"] * (not m)], cwd=tmp_path, check=True)
    assert_right(np.load(tmp_path / "e.npy"), A, B, BIAS, epilogue="AddRelu")


def test_any_flipped_bit_is_caught(artifact):
    content = bytes(artifact)
    anywhere = random.Random(0).sample(range(len(content)), 500)
    for position in [*anywhere, *range(len(content) - 64, len(content))]:
        with pytest.raises(eg.ArtifactError):
            eg.Artifact(flipped(content, position, 1 << position % 8))


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_named(artifact, tmp_path, damage):
    change, message = DAMAGES[damage]
    (path := tmp_path / "k.vmfb").write_bytes(change(artifact))
    with pytest.raises(eg.ArtifactError, match=rf"k\.vmfb .*{message}"):
        eg.load(path)


def test_loading_reserves_no_more_memory_than_the_file_needs(artifact, tmp_path):
    artifact.save(path := tmp_path / "k.vmfb")
    printed = run_script(f"""
        import resource
        eg.set_num_threads(1)
        eg.load({str(path)!r})
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**26,) * 2)
        print("hal.executable" in eg.load({str(path)!r}).artifact.mlir)
    """)
    assert printed == "True\n"


def test_a_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    (path := tmp_path / "weights.bin").touch()
    os.truncate(path, 2**28 + 1)
    with pytest.raises(eg.ArtifactError, match=r"weights\.bin is larger than 256 MiB"):
        eg.load(path)
    monkeypatch.setattr("epigemm.runtime.store.artifact._MAX_BYTES", 2**21)
    with pytest.raises(eg.ArtifactError, match="/dev/zero is larger than 2 MiB"):
        eg.load("/dev/zero")


def test_what_is_not_a_file_is_named(tmp_path):
    for path in (tmp_path, tmp_path / "absent.vmfb"):
        with pytest.raises(eg.ArtifactError, match=f"cannot read {path}"):
            eg.load(path)
    with pytest.raises(TypeError, match="give a path"):
        eg.load(PROBLEM)


def test_code_for_another_machine_is_refused_before_it_runs():
    other = "cpu:aarch64" if host_cpu().level.architecture == "x86_64" else "cpu:x86-64-v3"
    with pytest.raises(eg.UnavailableError, match=f"is for {other}, but cpu is"):
        eg.load(eg.compile(PROBLEM, target=other))


@pytest.mark.parametrize(
    ("built_for", "host"),
    [("cpu:x86-64-v3", "cpu:x86-64-v2"), ("cpu:x86-64-v4+avx512bf16", "cpu:x86-64-v4+avx512vnni")],
)
def test_so_is_code_for_features_that_the_cpu_lacks(
    built_for, host, tmp_path, monkeypatch, remove_compiler, cold_cache
):
    [path] = eg.build_library([PROBLEM], targets=[built_for], folder=tmp_path)
    monkeypatch.setattr(open_device("cpu"), "target", target_named(host))
    with pytest.raises(eg.UnavailableError, match=re.escape(f"{built_for}, but cpu is {host}")):
        eg.load(path)
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", str(tmp_path))
    remove_compiler()
    with pytest.raises(eg.UnavailableError, match="no library has a kernel"):
        eg.gemm(A, B, BIAS, epilogue="AddRelu")


def test_saving_to_a_pipe(artifact):
    reader, writer = os.pipe()
    with ThreadPoolExecutor(1) as pool, os.fdopen(reader, "rb") as pipe:
        received = pool.submit(pipe.read)
        with os.fdopen(writer, "wb"):
            artifact.save(f"/dev/fd/{writer}")
        assert received.result() == bytes(artifact)


def test_saving_keeps_a_files_permissions(artifact, tmp_path):
    (path := tmp_path / "private.vmfb").touch(0o600)
    artifact.save(path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_saving_replaces_the_file_behind_a_link(artifact, tmp_path):
    (tmp_path / "real").write_text("old")
    (link := tmp_path / "link").symlink_to("real")
    artifact.save(link)
    assert link.is_symlink() and (tmp_path / "real").read_bytes() == bytes(artifact)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((A, B), "takes a, b and 1 D"),
        ((A[:5], B, BIAS), "a product of 5x8x4"),
        ((A.astype(np.float16), B, BIAS), "a is f16, but this kernel takes f32"),
        ((A, B, make((6, 8), "f32")), "d0 varies along an axis"),
    ],
)
def test_a_kernel_refuses_another_problems_arrays(artifact, arguments, message):
    with pytest.raises(eg.Error, match=message):
        eg.load(artifact)(*arguments)
