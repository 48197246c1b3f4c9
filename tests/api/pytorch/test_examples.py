"""The PyTorch scripts in examples/ and benchmarks/, and the code in docs/pytorch.md."""

import re
import socket
from pathlib import Path

import pytest

from tests.helpers import python

ROOT = Path(__file__).parents[3]


@pytest.mark.slow
def test_two_ranks_match_the_unsplit_block(monkeypatch):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", loopback)
    done = python(ROOT / "examples/tensor_parallel.py", 2)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("of 2 matches the unsplit block") == 2


@pytest.mark.slow
def test_a_pretrained_model_keeps_its_logits():
    """It downloads the model."""
    pytest.importorskip("transformers", reason="needs transformers")
    done = python(ROOT / "examples/fuse_gpt2.py")
    assert done.returncode == 0, done.stderr
    assert "6 MLP blocks fused" in done.stdout
    assert "the logits match" in done.stdout


@pytest.mark.slow
def test_a_pretrained_model_generates_the_same_text():
    """It downloads the model."""
    pytest.importorskip("transformers", reason="needs transformers")
    done = python(ROOT / "examples/generate_text.py")
    assert done.returncode == 0, done.stderr
    assert "the text matches" in done.stdout


@pytest.mark.slow
def test_a_pretrained_model_is_quantised_and_loaded_back():
    """It downloads the model."""
    pytest.importorskip("transformers", reason="needs transformers")
    done = python(ROOT / "examples/quantize_model.py")
    assert done.returncode == 0, done.stderr
    plain, eight, four, loaded = (float(x.split()[-1]) for x in done.stdout.splitlines()[-4:])
    assert eight < 1.05 * plain and loaded == four < 1.5 * plain


@pytest.mark.slow
def test_the_loss_runs_at_small_sizes():
    sizes = "--tokens=40 --width=16 --classes=600 --rounds=1 --turn=1 --no-compile --device=cpu"
    done = python(ROOT / "benchmarks/cross_entropy.py", *sizes.split())
    assert done.returncode == 0, done.stderr
    assert re.search(r"^epigemm +\d", done.stdout, re.M)


@pytest.mark.slow
def test_the_benchmark_runs_on_a_small_block():
    sizes = "--tokens=32 --width=16 --hidden=64 --rounds=1 --no-compile --device=cpu"
    done = python(ROOT / "benchmarks/mlp_block.py", *sizes.split())
    assert done.returncode == 0, done.stderr
    assert re.search(r"^epigemm +\d", done.stdout, re.M)


@pytest.mark.slow
def test_the_stack_of_layers_runs_at_small_sizes():
    sizes = "--tokens=16 --layers=2 --width=256 --hidden=256 --rounds=1 --turn=1 --device=cpu"
    options = "--no-compile --jobs=1 --profile=training:16"
    done = python(ROOT / "benchmarks/layer_stack.py", *sizes.split(), *options.split())
    assert done.returncode == 0, done.stderr
    assert re.search(r"^training +16( +[\d.]+){4}$", done.stdout, re.M)


def test_the_manuals_examples_work():
    text = (ROOT / "docs/pytorch.md").read_text(encoding="utf-8")
    blocks, names = re.findall(r"^```python\n(.*?)^```", text, re.M | re.S), {}
    assert blocks
    for block in blocks:
        exec(compile(block, "pytorch.md", "exec"), names)
