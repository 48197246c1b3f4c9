"""The scripts in examples/, and the code in the manual."""

import re
import runpy
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from epigemm import _supply
from epigemm._artifacts import request_for
from epigemm.cli import main
from tests.helpers import python

ROOT = Path(__file__).parents[1]
PAGES = [
    "api",
    "sizes",
    "cli",
    "logs",
    "quantised",
    "numerics",
    "deployment",
    "tuning",
    "cpu",
    "../README",
]


def test_compile_then_run(tmp_path):
    compiled = python(ROOT / "examples/compile_kernel.py", "cpu", "layer.vmfb", cwd=tmp_path)
    assert compiled.returncode == 0, compiled.stderr
    ran = python(ROOT / "examples/run_kernel.py", "layer.vmfb", cwd=tmp_path)
    assert ran.stdout.count("on cpu: correct") == 3, ran.stderr


def test_the_recipe_for_cks_instances(tmp_path, monkeypatch):
    recipe = runpy.run_path(ROOT / "examples/ck_instances.py")
    instances = list(recipe["instances"](4096, 4096))
    kinds = {(x.a.dtype, x.layouts, config.pipeline, x.m) for x, config in instances}
    assert len(kinds) == len(instances) == 2 * 4 * 2

    # Two of them, to see that each M gets the one that suits it.
    pair = [x for x in instances if x[0].a.dtype == "f16" and x[0].layouts == "RCR"]
    recipe["build"](pair, ["gfx942"], tmp_path)
    monkeypatch.setenv("EPIGEMM_LIBRARY_PATH", str(tmp_path))
    for m, pipeline in [(16, "memory"), (4096, "compute_v3")]:
        found = _supply.stored(request_for(replace(pair[0][0], m=m), "gfx942", None))
        assert (found.config.pipeline, found.problem.m) == (pipeline, None)


@pytest.mark.parametrize("page", PAGES)
def test_the_manuals_examples_work(page, tmp_path, monkeypatch, capsys):
    """Runs a page's `python` blocks and the commands of its `console` blocks, in order."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EPIGEMM_DEVICE", "cpu")
    monkeypatch.setenv("EPIGEMM_TUNINGS", str(tmp_path))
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


def recipes():
    """Each recipe's code by its heading, after that of the arrays which they all start from."""
    start, *sections = (ROOT / "docs/recipes.md").read_text(encoding="utf-8").split("\n## ")
    code = [re.findall(r"^```python\n(.*?)^```", x, re.M | re.S)[0] for x in (start, *sections)]
    return {x.splitlines()[0]: code[0] + y for x, y in zip(sections, code[1:], strict=True)}


@pytest.mark.parametrize("heading", recipes())
def test_a_recipe_works_by_itself(heading):
    if "import torch" in (code := recipes()[heading]):
        pytest.importorskip("torch", reason="needs PyTorch").manual_seed(0)
    exec(compile(code, "recipes.md", "exec"), {})


def test_every_link_of_the_manual_leads_somewhere():
    def prose(page):
        return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)

    def leads_somewhere(page, link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not (anchor and target.exists()):
            return target.exists()
        headings = re.findall(r"^#+ (.*)", prose(target), re.M)
        return anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]

    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [(x, y) for x in pages for y in re.findall(r"\]\((?!https:)([^)\s]+)\)", prose(x))]
    assert links
    assert not [(page.name, link) for page, link in links if not leads_somewhere(page, link)]


def test_the_manual_has_every_environment_variable():
    def variables(*patterns):
        files = [path for pattern in patterns for path in ROOT.glob(pattern)]
        return {
            x for path in files for x in re.findall(r"EPIGEMM_[A-Z_]+", path.read_text("utf-8"))
        }

    sources = [f"{layer}/**/*.py" for layer in ("spec", "mlir", "compiler", "runtime", "api")]
    assert variables(*sources) <= variables("docs/deployment.md")
