"""Pickles that release 0.1 wrote. Users have such files, so never write these again."""

import pickle
import platform
from pathlib import Path

import numpy as np
import pytest

import epigemm as eg
from epigemm.spec.targets import target_named

PICKLES = Path(__file__).parents[1] / "data" / "pickles"


def unpickled(name):
    return pickle.loads((PICKLES / f"{name}.pickle").read_bytes())


def test_problems_operands_and_configs():
    bias, epilogue = eg.Operand("f32", axes="n"), "relu(acc + d0), sum(acc, axis=1)"
    ranged, grouped, operand, config = unpickled("values")
    new = eg.Problem(range(1, 65), 32, 16, ds=[bias], epilogue=epilogue)
    assert (ranged, hash(ranged), ranged.to_json()) == (new, hash(new), new.to_json())
    assert ranged.covers(new)
    assert grouped == eg.Problem(None, 32, 16, a="bf16", groups=4)
    assert operand == eg.Operand("bf16", "C", 72)
    assert config == eg.Config(pipeline="memory", tile=(128, 32, 64), split_k=2)


@pytest.mark.parametrize("target", ["cpu:x86-64-v2", "gfx942", "sm_80"])
def test_an_artifact_is_rebuilt_from_its_bytes(target):
    artifact = unpickled(target.removeprefix("cpu:"))
    assert artifact.problem == eg.Problem(4, 16, 16, a="f32")
    assert artifact.description.target == target_named(target) and artifact.assembly
    assert bytes(pickle.loads(pickle.dumps(artifact))) == bytes(artifact)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernel is for x86-64")
def test_an_unpickled_artifact_runs():
    a, b = np.split(np.arange(320, dtype="f4").reshape(20, 16), [4])
    np.testing.assert_array_equal(eg.load(unpickled("x86-64-v2"))(a, b), a @ b)


def test_every_public_name_is_found_where_it_was():
    """A pickle names a function or a class by its module."""
    modules = {
        "_artifacts": "compile load build_library", "_gemm": "gemm", "_grouped": "grouped_gemm",
        "_tuning": "tune", "runtime.artifact": "Artifact", "runtime.devices": "set_num_threads",
        "runtime.kernel": "Kernel", "spec.config": "Config Pipeline", "spec.reference": "reference",
        "spec.errors": "Error ArtifactError CompileError UnavailableError",
        "spec.problem": "Operand Problem",
    }  # fmt: skip
    for module, names in modules.items():
        for name in names.split():
            assert pickle.loads(f"cepigemm.{module}\n{name}\n.".encode()) is getattr(eg, name)


def test_a_linear_layer():
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    layer = unpickled("linear")
    assert layer.epilogue is eg.ops.relu
    assert layer(torch.ones(1, 2)).tolist() == [[4, 0]]
