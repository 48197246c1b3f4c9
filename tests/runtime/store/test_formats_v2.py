"""Files with open sizes, in version 2. Users have such files, so never write these again."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import epigemm as eg
from epigemm.cli.shapes_file import read_problems
from epigemm.runtime.store import tunings
from epigemm.runtime.store.tunings import Trial
from tests.helpers import Operands, check, target_of

V2 = Path(__file__).parents[2] / "data" / "v2"

EVERY_FIELD = eg.Problem(
    None, range(8, 4097, 8), range(1, 65), batch=range(1, 9),
    a=eg.Operand("bf16", stride=None, batch_stride=None),
    b=eg.Operand("bf16", "C", range(64, 257, 16), shared=True),
    ds=[eg.Operand("f32", batch_stride=2**24)], epilogue="Add",
)  # fmt: skip
EIGHTS = range(8, 2**20 + 1, 8)
LAYER = eg.Problem(
    None, EIGHTS, EIGHTS, a=eg.Operand("f16", stride=EIGHTS), ds=[eg.Operand("f32", axes="n")],
    epilogue="AddRelu",
)  # fmt: skip
TAIL = eg.Config(pipeline="wgmma", split_k=1, tail_split=4)
MISSES = [(LAYER, TAIL, "sm_90"), (EVERY_FIELD, eg.Config(), "gfx942")]
DEVICE = "sm_90, NVIDIA H100 80GB HBM3"
DECODE = replace(LAYER, m=range(1, 17))
TUNED = {LAYER: Trial(TAIL, 190.0), DECODE: Trial(eg.Config(pipeline="wgmma", split_k=8), 14.5)}
ARTIFACTS = {"cpu": "x86-64-v2", "hip": "gfx942", "cuda": "sm_90"}


def test_a_problem():
    text = (V2 / "problem.json").read_text()
    assert json.loads(text)["version"] == 2 and eg.Problem.from_json(text) == EVERY_FIELD


def test_only_what_version_1_cannot_say_is_written_as_version_2():
    plain = eg.Problem(range(1, 65), 8, 8, batch=2)
    changes = [
        {}, {"m": range(8, 65, 8)}, {"n": None}, {"k": range(1, 9)}, {"batch": range(1, 3)},
        {"a": eg.Operand("f16", stride=None)}, {"b": eg.Operand("f16", batch_stride=128)},
    ]  # fmt: skip
    versions = [json.loads(replace(plain, **x).to_json())["version"] for x in changes]
    assert versions == [1, 2, 2, 2, 2, 2, 2]


def test_a_log_of_misses():
    logged = read_problems(V2 / "misses.jsonl")
    assert [(problem, config, target.name) for problem, config, target in logged] == MISSES


def test_the_narrowest_tuning_serves_each_call_within_it(monkeypatch):
    monkeypatch.setenv("EPIGEMM_TUNINGS", str(V2 / "tunings.json"))
    assert tunings.stored() == {DEVICE: {x: {y.config: y} for x, y in TUNED.items()}}

    def tuned(m, n, k, stride):
        call = replace(LAYER, m=m, n=n, k=k, a=eg.Operand("f16", stride=stride))
        return (tunings.tuning_for(DEVICE, call, eg.Config()) or [None])[0]

    assert [tuned(5, 64, 128, 0), tuned(17, 8, 64, 72)] == [DECODE, LAYER]
    assert [tuned(5, 60, 128, 0), tuned(5, 64, 128, 129)] == [None, None]  # it breaks a promise


@pytest.mark.parametrize("name", ARTIFACTS.values())
def test_an_artifact(name):
    artifact = eg.Artifact.read(V2 / f"{name}.vmfb")
    assert artifact.problem == LAYER and artifact.target.endswith(name)
    assert artifact.description.constants[:5] == ("m", "n", "k", "stride_a", "split")
    call = LAYER.packed(m=3, n=8, k=1024)._replace(split=2)
    assert artifact.description.bindings.workspace_bytes(call) >= 2 * 3 * 8 * 4


@pytest.mark.emulated("gfx942")
def test_an_artifact_serves_its_calls(device, cold_cache, remove_compiler, monkeypatch):
    if not eg.Artifact.read(V2 / f"{ARTIFACTS[device]}.vmfb").description.target.runs_on(
        target_of(device)
    ):
        pytest.skip(f"the artifact is not for {target_of(device)}")
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", str(V2))
    remove_compiler()
    make = Operands(exact=True)
    for m, n, k, gap in [(1, 8, 8, 0), (37, 72, 520, 8)]:
        arrays = make((m, k), gap=gap), make((k, n), layout="C"), make((n,), "f32")
        check(*arrays, epilogue="AddRelu", exact=True, device=device)
