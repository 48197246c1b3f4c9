"""Imports point one way."""

import ast
from pathlib import Path

import pytest

from tests.helpers import run_script

ROOT = Path(__file__).parents[1]

MAY_IMPORT = {
    "spec": ("epigemm.spec",),
    "mlir": ("epigemm.spec", "epigemm.mlir", "iree.compiler"),
    "compiler": (
        "epigemm.spec",
        "epigemm.mlir",
        "epigemm.compiler",
        "epigemm.runtime.store.artifact",
    ),
    "runtime": ("epigemm.spec", "epigemm.runtime", "iree.runtime"),
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_what_is_below_it(layer):
    found = {(path, name) for path in (ROOT / layer).rglob("*.py") for name in imports_of(path)}
    ours = {(path, name) for path, name in found if name.startswith(("epigemm", "iree"))}
    assert ours
    assert not {(path, name) for path, name in ours if not name.startswith(MAY_IMPORT[layer])}


def test_choosing_a_config_imports_nothing_heavy():
    loaded = run_script("""
        import sys
        import epigemm.cli
        from epigemm.compiler.choice import candidates
        from epigemm.spec.targets import GPUS, target_named

        for target in [*GPUS, target_named("cpu")]:
            candidates(eg.Problem(3840, 4096, 4096), target, eg.Config())
        print(*sys.modules)
    """).split()
    assert not {"iree.compiler", "epigemm.mlir", "torch", "matplotlib", "rich"} & set(loaded)
