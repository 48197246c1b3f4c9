"""Files that version 1 of each format wrote. Users have such files, so never write these again."""

from pathlib import Path

import pytest

import epigemm as eg
from epigemm.cli.shapes_file import read_problems
from epigemm.runtime.store import tunings
from epigemm.runtime.store.artifact import Description, Resources
from epigemm.runtime.store.tunings import Trial
from epigemm.spec.targets import target_named
from epigemm.spec.targets.cpu import host_cpu
from epigemm.spec.workspace import Workspace
from tests.helpers import Operands, check

V1 = Path(__file__).parents[2] / "data" / "v1"

SQUARE = eg.Problem(32, 32, 32, ds=["f16"], epilogue="Multiply")
LAYER = eg.Problem(None, 8, 16, a="f32", ds=[eg.Operand("f32", axes="n")], epilogue="AddRelu")
EVERY_FIELD = eg.Problem(
    range(1, 65), 32, 16, batch=2,
    a=eg.Operand("bf16", "C", 72), b=eg.Operand("i8", "R", 40, shared=True),
    ds=["f16", eg.Operand("f32", axes="m"), eg.Operand("f32", axes="")],
    e=[eg.Operand("f32", "C", 88), "fp8"],
    epilogue="t = gelu(acc * d2 + d1); where(t > 0.5, t, -1), cast(t, 'f16') * d0",
)  # fmt: skip
EVERY_OPTION = eg.Config(
    pipeline="compute_v3", tile=(128, 128, 64), waves=(2, 2), instruction=(32, 32, 8), stages=2,
    split_k=4, batch_invariant=True,
)  # fmt: skip
MISSES = [(SQUARE, EVERY_OPTION, "gfx942"), (LAYER, eg.Config(), "cpu:x86-64-v4+avx512bf16")]
DEVICE = "gfx942, AMD Instinct MI300X"
TRIALS = [
    Trial(eg.Config(pipeline="memory", split_k=2), 12.5),
    Trial(EVERY_OPTION, 20.0),
    Trial(eg.Config(pipeline="compute_v4"), failure="it crashed with SIGSEGV"),
]


def test_a_problem():
    assert eg.Problem.from_json((V1 / "problem.json").read_bytes()) == EVERY_FIELD
    assert read_problems(V1 / "problem.json") == [(EVERY_FIELD, eg.Config(), None)]


def test_a_log_of_misses():
    logged = read_problems(V1 / "misses.jsonl")
    assert [(problem, config, target.name) for problem, config, target in logged] == MISSES


def test_tunings(monkeypatch):
    monkeypatch.setenv("EPIGEMM_TUNINGS", str(V1 / "tunings.json"))
    assert tunings.stored() == {DEVICE: {LAYER: {trial.config: trial for trial in TRIALS}}}
    assert tunings.tuning_for(DEVICE, LAYER, eg.Config()) == (LAYER, TRIALS[0].config)


@pytest.mark.parametrize(
    ("name", "target", "problem", "config", "resources", "mnemonic"),
    [
        ("x86-64-v2", "cpu:x86-64-v2", LAYER,
         eg.Config(pipeline="data_tiled", tile=(4, 4, 8), instruction=(1, 4, 1), split_k=1),
         Resources(dispatches=1), "addps"),
        ("gfx942", "gfx942", SQUARE,
         eg.Config(pipeline="compute_v3", tile=(32, 32, 32), waves=(1, 1), instruction=(16, 16, 16),
                   stages=2, split_k=1),
         Resources(dispatches=1, instruction="v_mfma_f32_16x16x16_f16", registers=33,
                   shared_bytes=4096, scratch_bytes=0, occupancy=4), "v_mfma_f32_16x16x16_f16"),
    ],
)  # fmt: skip
def test_an_artifact(name, target, problem, config, resources, mnemonic):
    artifact = eg.Artifact.read(V1 / f"{name}.vmfb")
    versions = {"epigemm": "0.1.0", "iree": "3.14.0"}
    assert artifact.description == Description(
        problem, config, target_named(target), resources, Workspace(), versions
    )
    assert "hal.executable" in artifact.mlir and mnemonic in artifact.assembly
    assert b"\x7fELF" in artifact.vmfb


def test_a_library_of_them_can_be_built_again():
    assert [(x, target.name) for x, _, target in read_problems(V1)] == [
        (SQUARE, "gfx942"),
        (LAYER, "cpu:x86-64-v2"),
    ]


@pytest.mark.skipif(host_cpu().level.architecture != "x86_64", reason="needs an x86-64 CPU")
@pytest.mark.parametrize("m", [1, 29])
def test_the_cpus_artifact_runs(m, cold_cache, remove_compiler, monkeypatch):
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", str(V1))
    remove_compiler()
    make = Operands(exact=True)
    arrays = make((m, 16), "f32"), make((16, 8), "f32", "C"), make((8,), "f32")
    check(*arrays, epilogue="AddRelu", exact=True)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("problem.json", read_problems),
        ("misses.jsonl", read_problems),
        ("tunings.json", tunings.read),
    ],
)
def test_a_later_version_is_refused(name, read, tmp_path):
    text = (V1 / name).read_text()
    (path := tmp_path / name).write_text(text.replace('"version": 1', '"version": 99', 1))
    with pytest.raises(eg.Error, match=r"format version (is )?99"):
        read(path)
