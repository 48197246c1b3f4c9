"""Files with pairs, quantised operands, internal forms and routines. Never write these again."""

import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import epigemm as eg
from epigemm.cli.shapes_file import read_problems
from epigemm.runtime.store.requests import Recorded
from epigemm.spec.routines import Combine, Quantize, Route, RoutineProblem
from tests.helpers import Operands, check, target_of

FOLDER = Path(__file__).parents[2] / "data" / "v2_forms"

CODES = eg.Operand("u4", "C", block=(32, 1), scale_dtype="f16", zeros=True)
GATED = eg.Problem(None, 8, 64, b=(CODES, CODES), epilogue="acc0 * acc1")
QUANTIZE = RoutineProblem(Quantize("f16", "u4", "f16", 1, 32, zeros=True, has_whole_runs=True))
EXPERTS = eg.Problem(None, 8, 64, b=(eg.Operand("f16", step=2),) * 2, groups=3, gathered="a")
RECORD = [
    GATED,
    QUANTIZE,
    EXPERTS,
    replace(EXPERTS, groups=None, gathered="", listed=True),
    eg.Problem(
        8, 16, None, a=eg.Operand("f16", "C", shared=True), b=eg.Operand("f16", shared=True),
        batch=3, k_groups=True,
    ),
    eg.Problem(None, 8, 64, a=("f16", "f16"), b=("f16", "f16"), ds=[eg.Operand("bool", step=2)],
               epilogue="argmax(where(d0, acc, 0), axis=1)"),
    RoutineProblem(Route("i64")),
    RoutineProblem(Combine("bf16", "f32", None, 2, 8)),
]  # fmt: skip

# The weight that both of the files below hold: the codes 2 and 5, less 1, times a half.
VALUES = [[0.5, 2] * 16] * 4


def test_a_record():
    lines = read_problems(FOLDER / "record.jsonl")
    assert all(isinstance(x, Recorded) for x in lines)
    assert [problem for problem, _, _ in lines] == RECORD


@pytest.mark.emulated("gfx942")
def test_a_library_quantises_and_multiplies(device, cold_cache, remove_compiler, monkeypatch):
    built = [eg.Artifact.read(path).description for path in FOLDER.glob("*.vmfb")]
    serving = {x.problem for x in built if x.target.runs_on(target_of(device))}
    if GATED not in serving or not any(x.target.runs_on(target_of("cpu")) for x in built):
        pytest.skip(f"the library is not for {target_of(device)} on this host")
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", str(FOLDER))
    remove_compiler()
    make = Operands()
    w = eg.quantize(weight := make((16, 64)), "u4", block=(1, 32), zeros=True)
    assert np.abs(w.dequantize() - weight).max() < 0.25
    check(make((5, 64)), (w[:8].T, w[8:].T), epilogue="acc0 * acc1", device=device)


def test_a_pickled_weight():
    w = pickle.loads((FOLDER / "quantized.pickle").read_bytes())
    assert (w.dtype, w.block, w.dequantize().tolist()) == ("u4", (1, 16), VALUES)


def test_a_quantised_layers_state():
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    blank = eg.Quantized(torch.zeros(4, 32, dtype=torch.int8), torch.ones(4), block=(1, -1))
    layer = eg.torch.Linear.from_quantized(blank)
    layer.load_state_dict(torch.load(FOLDER / "linear.pt", weights_only=True))
    assert layer.quantized.dequantize().tolist() == VALUES
