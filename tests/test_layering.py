"""Imports point one way. docs/architecture.md shows the same table."""

import ast
import graphlib
from functools import cache
from pathlib import Path, PurePosixPath

import pytest

from tests.helpers import run_script

ROOT = Path(__file__).parents[1]
LAYERS = ("spec", "mlir", "compiler", "runtime", "api")

_BASICS = ["spec/errors", "spec/limits", "spec/dtypes"]
_PROBLEMS = [*_BASICS, "spec", "spec/epilogue", "spec/targets"]
_UNTILED = [*_PROBLEMS, "spec/arrays", "spec/checking"]
_SPEC = [*_UNTILED, "spec/tiling"]
_MLIR = [*_SPEC, "iree/compiler"]
_SHARED = ["mlir/dsl", "mlir/numerics", "mlir/module", "mlir/parts", "mlir/linalg"]
_MAIN_LOOPS = ["mlir/amd", "mlir/nvidia", "mlir/nvidia/hopper", "mlir/nvidia/mma", "mlir/cpu"]
_SEARCH = [*_SPEC, "runtime/store/artifact", "compiler/search"]
_FAMILIES = ["compiler/amd", "compiler/nvidia", "compiler/cpu"]
_STORE = [*_UNTILED, "runtime/store", "runtime/store/artifact"]
_LIBRARY = [*_SEARCH, *_STORE, "compiler", "runtime/devices", "runtime", "api"]

# A module belongs to the part with the longest matching path. It may import its own part, and
# those listed. So "spec" stands for the files of spec/ that have no row of their own.
MAY_IMPORT = {
    "spec/errors": [],
    "spec/limits": _BASICS,
    "spec/dtypes": _BASICS,
    "spec/epilogue": _BASICS,
    "spec/targets": _BASICS,
    "spec": _PROBLEMS,
    "spec/tiling": [*_BASICS, "spec", "spec/targets"],
    "spec/arrays": [*_BASICS, "spec", "spec/epilogue"],
    "spec/checking": _UNTILED,
    "mlir/dsl": _MLIR,
    "mlir/numerics": [*_MLIR, *_SHARED[:1]],
    "mlir/module": [*_MLIR, *_SHARED[:2]],
    "mlir/parts": [*_MLIR, *_SHARED[:3]],
    "mlir/linalg": [*_MLIR, *_SHARED[:4]],
    "mlir/amd": [*_MLIR, *_SHARED],
    "mlir/cpu": [*_MLIR, *_SHARED],
    "mlir/nvidia": [*_MLIR, *_SHARED],
    "mlir/nvidia/hopper": [*_MLIR, *_SHARED, "mlir/nvidia"],
    "mlir/nvidia/mma": [*_MLIR, *_SHARED, "mlir/nvidia"],
    "mlir/routines": [*_MLIR, *_SHARED],
    "mlir": [*_MLIR, *_SHARED, *_MAIN_LOOPS, "mlir/routines"],
    "compiler/search": _SEARCH,
    "compiler/amd": _SEARCH,
    "compiler/nvidia": _SEARCH,
    "compiler/cpu": _SEARCH,
    "compiler": [*_SEARCH, *_FAMILIES],
    "runtime/store/artifact": _STORE,
    "runtime/store": _STORE,
    "runtime/devices": [*_STORE, "iree/runtime"],
    "runtime": [*_STORE, "runtime/devices", "iree/runtime"],
    "api": _LIBRARY,
    "api/_bench": [*_LIBRARY, *_SHARED, "mlir/cpu"],  # it builds a kernel that measures the peak
    "api/cli": [*_LIBRARY, "api/_bench"],
    "api/__main__": ["api/cli"],
}

# Each of these is made inside a function, so importing the first module does not load the second.
LIKE = ("spec/problem", "spec/arrays/grouped_arguments")  # Problem.like closes the only cycle
BUILD = ("compiler/build", "mlir/planning")  # only compiling may load IREE's compiler


def sources():
    paths = (path for layer in LAYERS for path in sorted((ROOT / layer).rglob("*.py")))
    return {
        x.relative_to(ROOT).with_suffix("").as_posix().removesuffix("/__init__"): x for x in paths
    }


def imported_names(path):
    """Every dotted name that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def longest_match(path, known):
    path = PurePosixPath(path)
    return next(str(x) for x in (path, *path.parents) if str(x) in known)


@cache
def imports():
    """For each module, the modules of ours and the halves of IREE that it imports."""
    files = sources()
    graph = {module: set() for module in files}
    for module, path in files.items():
        for package, *rest in (name.split(".") for name in imported_names(path)):
            if package == "iree":
                graph[module].add(f"iree/{rest[0]}")
            elif package == "epigemm":
                inside = rest if rest and rest[0] in LAYERS else ["api", *rest]
                graph[module].add(longest_match("/".join(inside), files))
    return graph


def part_of(module):
    return module if module.startswith("iree/") else longest_match(module, MAY_IMPORT)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_a_part_imports_only_what_the_table_allows(part):
    modules = [module for module in imports() if part_of(module) == part]
    assert modules
    found = {(module, other) for module in modules for other in imports()[module]}
    allowed = {part, *MAY_IMPORT[part]}
    assert not {pair for pair in found - {LIKE, BUILD} if part_of(pair[1]) not in allowed}


def test_every_folder_of_the_generator_and_the_runtime_has_a_row():
    folders = {x.parent for x in ROOT.glob("*/*/__init__.py") if x.parts[-3] in LAYERS[:-1]}
    assert {x.relative_to(ROOT).as_posix() for x in folders} <= set(MAY_IMPORT)


def test_the_only_cycle_is_inside_problem_like():
    graph = {module: others - {module} for module, others in imports().items()}
    graph[LIKE[0]].remove(LIKE[1])
    graphlib.TopologicalSorter(graph).prepare()  # its CycleError lists the modules of a cycle


def test_the_tests_mirror_the_source():
    spellings = {"api/pytorch": "api/torch", "api/bench": "api/_bench", "api/tuning": "api/_tuning"}
    spellings |= {"api/shapes": "api/_shapes", "api/quantized": "api/_quantized"}
    files = (path for path in (ROOT / "tests").glob("*/**/test_*.py"))
    folders = {path.parent.relative_to(ROOT / "tests").as_posix() for path in files}
    mirrored = {spellings.get(x, x) for x in folders - {"emulator", "fuzz"}}
    assert set(LAYERS) <= mirrored <= set(sources())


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
