"""The scripts in examples/, and the code in the manual."""

import re
import shlex
from pathlib import Path

import pytest

from epigemm.cli import main
from tests.helpers import python

ROOT = Path(__file__).parents[1]
PAGES = ["api", "cli", "numerics", "deployment"]


def test_compile_then_run(tmp_path):
    compiled = python(ROOT / "examples/compile_kernel.py", "cpu", "layer.vmfb", cwd=tmp_path)
    assert compiled.returncode == 0, compiled.stderr
    ran = python(ROOT / "examples/run_kernel.py", "layer.vmfb", cwd=tmp_path)
    assert ran.stdout.count("on cpu: correct") == 3, ran.stderr


@pytest.mark.parametrize("page", PAGES)
def test_the_manuals_examples_work(page, tmp_path, monkeypatch, capsys):
    """Runs a page's `python` blocks and the commands of its `console` blocks, in order."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EPIGEMM_DEVICE", "cpu")
    text = (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8")
    blocks, names = re.findall(r"^```(python|console|csv)\n(.*?)^```", text, re.M | re.S), {}
    assert blocks
    for language, block in blocks:
        if language == "python":
            exec(compile(block, f"{page}.md", "exec"), names)
        elif language == "csv":
            Path("shapes.csv").write_text(block, encoding="utf-8")
        else:
            for command in re.findall(r"^\$ epigemm (.*)", block.replace("\\\n", ""), re.M):
                assert main(shlex.split(command)) == 0, capsys.readouterr().err


def test_the_manual_has_every_environment_variable():
    def variables(*patterns):
        files = [path for pattern in patterns for path in ROOT.glob(pattern)]
        return {
            x for path in files for x in re.findall(r"EPIGEMM_[A-Z_]+", path.read_text("utf-8"))
        }

    sources = [f"{layer}/**/*.py" for layer in ("spec", "mlir", "compiler", "runtime", "api")]
    assert variables(*sources) <= variables("docs/deployment.md")
