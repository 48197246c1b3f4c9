"""The installed package, away from the checkout, with and without the compiler."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from tests.helpers import python

ROOT = Path(__file__).parents[1]
LAYERS = ("api", "spec", "mlir", "compiler", "runtime")
SMALL = ["-m=64", "-n=48", "-k=32"]
WITHOUT_THE_COMPILER = [
    "iree-base-runtime",
    "numpy",
    "ml_dtypes",
    "filelock",
    "platformdirs",
    "rich",
]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for layer in LAYERS:
        shutil.copytree(ROOT / layer, folder / layer, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(sources, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    built = python("-m", "build", "--wheel", "--no-isolation", "--outdir", folder, sources)
    assert built.returncode == 0, built.stdout + built.stderr
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_under_one_name(wheel, sources):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    files = [path.relative_to(sources) for x in LAYERS for path in (sources / x).rglob("*.*")]
    assert names == {f"epigemm/{path.as_posix().removeprefix('api/')}" for path in files}


def link_installed(distribution, folder):
    """Makes one of this environment's distributions importable from `folder`."""
    for file in metadata.files(distribution):
        if file.parts[0] != ".." and "__pycache__" not in file.parts:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).symlink_to(file.locate())


def test_a_library_serves_where_the_compiler_is_absent(wheel, tmp_path, cold_cache):
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    for distribution in WITHOUT_THE_COMPILER:
        link_installed(distribution, site)
    environment = os.environ | {"PYTHONPATH": str(site), "EPIGEMM_LIBRARY_PATH": "kernels"}

    def epigemm(*arguments):
        return python("-S", "-m", "epigemm", *arguments, env=environment, cwd=tmp_path)

    missed = epigemm("run", *SMALL, "-device=cpu")
    assert missed.returncode == 3 and "epigemm compile --problems" in missed.stderr

    log = cold_cache / "misses.jsonl"
    python("-m", "epigemm", "compile", "--problems", log, "-o", "kernels", cwd=tmp_path, check=True)
    shutil.rmtree(cold_cache)
    ran = epigemm("run", *SMALL, "-device=cpu")
    assert ran.stdout.endswith("correct\n"), ran.stderr


class Environment:
    """A new virtual environment. It installs from the package index."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / "venv", with_pip=True)

    def __call__(self, program, *arguments, **variables):
        command = [self.folder / "venv/bin" / program, *arguments]
        environment = os.environ | {"EPIGEMM_DEVICE": "cpu"} | variables
        environment.pop("PYTHONPATH", None)
        done = subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


@pytest.fixture
def git_url(sources, tmp_path):
    """A repository of the sources as they are now, committed or not."""
    folder = shutil.copytree(sources, tmp_path / "repository")
    shutil.copy(ROOT / ".gitignore", folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-C", folder]
    for words in ("init -q", "add .", "commit -q --no-verify --no-gpg-sign -m sources"):
        subprocess.run([*git, *words.split()], check=True)
    return f"git+{folder.as_uri()}"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_an_install_runs_the_main_job(source, request, tmp_path, cold_cache):
    installed = Environment(tmp_path)
    installed("pip", "install", request.getfixturevalue(source))
    assert installed("epigemm", "run").endswith("correct\n")
    assert installed("tile_example_gemm_multi_d_fp16", *SMALL).endswith("correct\n")


@pytest.mark.slow
def test_the_recipe_for_a_machine_without_the_compiler(wheel, tmp_path, cold_cache):
    command = [sys.executable, "-m", "epigemm", "compile", "--target=cpu", "-o", "kernels"]
    subprocess.run(command, cwd=tmp_path, check=True)
    shutil.rmtree(cold_cache)
    installed = Environment(tmp_path)
    installed("pip", "install", "--no-deps", wheel)
    installed("pip", "install", "iree-base-runtime==3.14.*", *WITHOUT_THE_COMPILER[1:])
    assert "compiler: none" in installed("epigemm", "devices")
    assert installed("epigemm", "run", EPIGEMM_LIBRARY_PATH="kernels").endswith("correct\n")
