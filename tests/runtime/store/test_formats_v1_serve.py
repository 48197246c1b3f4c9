"""What release 0.1 stored still serves calls. Users have such files, so never write these again.

`v1_workspaces` has artifacts that split K. Those for GPUs also have more Ds than can be bound, so
two are copied to the workspace, whose size version 1 recorded as one line over M.
"""

import json
import shutil

import pytest

import epigemm as eg
from epigemm.cli import main
from epigemm.runtime.call import Call
from epigemm.runtime.devices import open_device
from tests.helpers import Operands, assert_right, check, target_of
from tests.runtime.devices.test_hip_streams import emulator, target, torch  # noqa: F401
from tests.runtime.store.test_formats import DEVICE, LAYER, MISSES, V1

WORKSPACES = V1.with_name("v1_workspaces")
make = Operands(exact=True)


def many_ds(m):
    ds = [*(make((m, 32)) for _ in range(13)), make((m, 32), gap=8), make((m, 1), "f32")]
    return [make((m, 128)), make((128, 32), layout="C"), *ds]


@pytest.mark.parametrize(("name", "fixed"), [("gfx942", 900), ("sm_90", 34820)])
@pytest.mark.parametrize("m", [1, 2, 100, 100_001])
def test_the_copied_ds_lie_where_the_old_module_puts_them(name, fixed, m):
    description = eg.Artifact.read(WORKSPACES / f"{name}.vmfb").description
    bindings, call = description.bindings, description.problem.packed(m=m)
    scratch = fixed - (32 * 2 + 32 * 2 + 4 + 3 * 256) + 2 * 32 * 4 * m  # the rest is partial sums
    first = -(-scratch // 256) * 256
    assert bindings.offset(bindings.copied[0], call) == first
    last, [*_, d] = bindings.offset(bindings.copied[-1], call), bindings.copied_ds(call)
    assert last + d.byte_span <= bindings.workspace_bytes(call) <= fixed + 404 * m


@pytest.mark.emulated("gfx942")
def test_an_artifact_with_a_workspace(device, cold_cache, remove_compiler, monkeypatch):
    name = {"cpu": "x86-64-v2", "hip": "gfx942", "cuda": "sm_90"}[device]
    if not eg.Artifact.read(WORKSPACES / f"{name}.vmfb").description.target.runs_on(
        target_of(device)
    ):
        pytest.skip(f"the artifact is not for {target_of(device)}")
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", str(WORKSPACES))
    remove_compiler()
    for m in (1, 3, 41):
        if device == "cpu":
            check(make((m, 128), "f32"), make((128, 8), "f32", "C"), exact=True)
        else:
            check(*many_ds(m), epilogue="MultiDAdd", exact=True, device=device)


def test_its_copies_are_made_on_pytorchs_stream(torch):  # noqa: F811
    kernel = eg.load(WORKSPACES / "gfx942.vmfb")
    *arrays, strided, column = many_ds(1)  # with one row, the stand-in's packed copy has any stride
    e = kernel(*map(torch.Tensor, (*arrays, strided, column)))
    assert_right(e.values, *arrays, strided, column, epilogue="MultiDAdd", exact=True)


def test_a_tuning_picks_the_kernel(tmp_path, monkeypatch, cold_cache):
    """The stored file is for an MI300X, so its device and configs are swapped for this CPU's."""
    document = json.loads((V1 / "tunings.json").read_text())
    [entry] = document["devices"].pop(DEVICE)
    entry["trials"][0]["config"] = {"pipeline": "linalg", "split_k": 2}
    document["devices"][open_device("cpu").identity] = [entry]
    (tmp_path / "tunings.json").write_text(json.dumps(document))
    monkeypatch.setenv("EPIGEMM_TUNINGS", str(tmp_path))
    seen, run = set(), Call.run
    monkeypatch.setattr(Call, "run", lambda x, *rest: seen.add(x.artifact) or run(x, *rest))
    for m in (2, 29):
        arrays = make((m, 16), "f32"), make((16, 8), "f32", "C"), make((8,), "f32")
        check(*arrays, epilogue="AddRelu", exact=True)
    assert {(x.problem, x.config.pipeline, x.config.split_k) for x in seen} == {
        (LAYER, "linalg", 2)
    }


def test_a_log_of_misses_is_built(tmp_path):
    log = shutil.copy(V1 / "misses.jsonl", tmp_path)
    assert main(["compile", "--problems", str(log), "-o", str(tmp_path / "kernels")]) == 0
    built = {(x.problem, x.target) for x in map(eg.Artifact.read, tmp_path.glob("kernels/*"))}
    assert built == {(problem, name) for problem, _, name in MISSES}
