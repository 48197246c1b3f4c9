"""The cache of kernels."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import epigemm as eg
from epigemm import _supply
from epigemm.cli import main
from epigemm.runtime.store import cache, tunings
from tests.helpers import run_script
from tests.runtime.store.test_artifact import DAMAGES

PROBLEM = eg.Problem(64, 64, 128, ds=["f16"], epilogue="acc + d0")

CALL = """
    import sys
    a = np.ones((8, 8), np.float32)
    assert (eg.gemm(a, a, a, epilogue=lambda acc, d: acc + d) == 9).all()
    print("compiled" if "iree.compiler" in sys.modules else "found")
"""


@pytest.fixture(scope="module")
def artifact():
    return eg.compile(PROBLEM, target="cpu")


def store(artifact, number, last_used=None):
    cache.cached_or_built(key := f"{number:032x}", lambda: artifact)
    if last_used:
        os.utime(cache.entries()[0].path, (last_used, last_used))
    return key


@pytest.mark.parametrize("count", [3, pytest.param(8, marks=pytest.mark.slow)])
def test_one_process_compiles_and_the_others_never_import_the_compiler(cold_cache, count):
    with ThreadPoolExecutor(count) as pool:
        printed = sorted(pool.map(run_script, [CALL] * count))
    assert printed == ["compiled\n", *["found\n"] * (count - 1)]
    assert run_script(CALL) == "found\n"
    assert [path.suffix for path in cold_cache.iterdir()] == [".vmfb"]


@pytest.mark.slow
def test_two_processes_of_eight_threads_compile_each_kernel_once(cold_cache):
    script = """
        from concurrent.futures import ThreadPoolExecutor
        from epigemm import _supply

        build, built = _supply.build, []
        _supply.build = lambda *arguments: built.append(arguments) or build(*arguments)

        def call(number):
            x, scale = np.full((40, 24), number, "f4"), number % 3 + 2
            return (eg.gemm(x, x.T, epilogue=f"{scale} * acc") == scale * 24 * number**2).all()

        assert all(ThreadPoolExecutor(8).map(call, range(64)))
        print(len(built))
    """
    with ThreadPoolExecutor(2) as pool:
        assert sum(map(int, pool.map(run_script, [script] * 2))) == 3
    assert [path.suffix for path in cold_cache.iterdir()] == [".vmfb"] * 3


def test_what_shapes_the_code_is_in_the_key(cold_cache, compiles, monkeypatch):
    def is_compiled(problem=PROBLEM, target="cpu", **config):
        compiles.clear()
        eg.compile(problem, target=target, config=eg.Config(**config))
        return bool(compiles)

    assert is_compiled()
    assert not is_compiled()
    assert not is_compiled(replace(PROBLEM, epilogue=lambda x, y: x + y))
    assert not is_compiled(replace(PROBLEM, a=eg.Operand("float16", stride=128)))
    assert is_compiled(replace(PROBLEM, epilogue="acc - d0"))
    assert is_compiled(tile=(48, 64, 64))
    assert is_compiled(split_k=2)
    assert is_compiled(target="gfx942")
    monkeypatch.setattr(_supply, "generator_identity", lambda: "a later release")
    assert is_compiled()


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_rebuilt(damage, artifact, cold_cache, monkeypatch, caplog):
    builds = []
    monkeypatch.setattr(_supply, "build", lambda *request: builds.append(request) or artifact)
    eg.compile(PROBLEM, target="cpu")
    [entry] = cache.entries()
    entry.path.write_bytes(DAMAGES[damage][0](artifact))
    assert bytes(eg.compile(PROBLEM, target="cpu")) == entry.path.read_bytes() == bytes(artifact)
    assert len(builds) == 2 and caplog.text.count("ignoring a cache entry") == 1


def test_nothing_fails_for_want_of_a_cache(artifact, cold_cache, caplog):
    cold_cache.write_text("a file where the folder should be")
    assert cache.cached_or_built("0" * 32, lambda: artifact) is artifact
    assert "EPIGEMM_CACHE_DIR" in caplog.text


def test_a_failed_build_leaves_nothing_behind(cold_cache):
    with pytest.raises(ZeroDivisionError):
        cache.cached_or_built("0" * 32, lambda: 1 / 0)
    assert not any(cold_cache.iterdir())


def test_the_least_recently_used_go_when_the_cache_is_full(artifact, cold_cache, monkeypatch):
    monkeypatch.setenv("EPIGEMM_CACHE_SIZE", str(3 * len(bytes(artifact))))
    keys = [store(artifact, number, last_used=1000 + number) for number in range(3)]
    cache.cached(keys[0])
    keys.append(store(artifact, 3))
    assert [bool(cache.cached(key)) for key in keys] == [True, False, True, True]


def test_only_our_own_files_are_removed(artifact, cold_cache):
    store(artifact, 0)
    others = ["mine.vmfb", f"{'a' * 32}.vmfb", "misses.jsonl", "notes.lock", "epigemm-1.vmfb"]
    abandoned = [f"epigemm-{'b' * 32}.lock", f".epigemm-{'c' * 16}.partial"]
    for name in (*others, *abandoned):
        artifact.save(cold_cache / name)
        os.utime(cold_cache / name, (1, 1))
    (being_written := cold_cache / f".epigemm-{'d' * 16}.partial").touch()
    (link := cold_cache / f"epigemm-{'e' * 32}.vmfb").symlink_to("mine.vmfb")
    assert len(cache.prune(0)) == 1
    assert {path.name for path in cold_cache.iterdir()} == {*others, being_written.name, link.name}


@pytest.mark.parametrize("words", [["clear"], ["prune", "-size=0"]])
def test_the_command_spares_tunings_in_the_same_folder(words, artifact, cold_cache, monkeypatch):
    monkeypatch.setenv("EPIGEMM_TUNINGS", str(cold_cache))
    tunings.merge({"a GPU": {PROBLEM: {artifact.config: tunings.Trial(artifact.config, 1.0)}}})
    (cold_cache / "library").mkdir()
    artifact.save(cold_cache / "library" / f"epigemm-{'a' * 32}.vmfb")
    theirs = {*cold_cache.rglob("*")}
    for path in theirs:
        os.utime(path, (1, 1))
    store(artifact, 0)
    assert main(["cache", *words]) == 0
    assert {*cold_cache.rglob("*")} == theirs


def test_sizes_as_people_write_them():
    sizes = [cache.read_size("size", text) for text in ("0", "4096", "500M", "1.5 GiB", "2gb")]
    assert sizes == [0, 4096, 500 * 2**20, 3 * 2**29, 2**31]
    for text in ("", "-1", "big", "1,5G", "1e9"):
        with pytest.raises(ValueError, match="give a size such as"):
            cache.read_size("size", text)
