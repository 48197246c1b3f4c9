"""A long-lived process: nothing that epigemm remembers grows without bound."""

import pytest

from tests.helpers import run_script

SMALL_MEMOS = """
    from epigemm import _gemm
    from epigemm.runtime import kernel

    _gemm._calls.limit = kernel.MOST_REMEMBERED_CALLS = 1024
"""
# Not ru_maxrss: it starts at the parent's, and compiling raises it, so it would hide a leak.
MEASURE = """
    import mmap, pathlib

    def peak_kib(numbers):
        pages = 0
        for number in numbers:
            step(number)
            if number % 50 == 0:
                pages = max(pages, int(pathlib.Path("/proc/self/statm").read_text().split()[1]))
        return pages * mmap.PAGESIZE // 1024

    first, second = (peak_kib(range(start, start + half)) for start in (0, half))
    print(second - first)
"""


def growth_kib(script, count):
    """What the second half of `count` calls of the script's `step` adds to the memory in use.

    The first half must be long enough to fill every memo.
    """
    return int(run_script(f"{SMALL_MEMOS}{script}\n    half = {count // 2}\n{MEASURE}"))


@pytest.mark.parametrize("calls", [10_000, pytest.param(50_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("size", [8, pytest.param(168, marks=pytest.mark.slow)])
def test_many_calls(size, calls):
    """The larger product runs on worker threads."""
    script = f"""
    x = np.ones(({size}, {size}), "f4")
    eg.set_num_threads(2)

    def step(_):
        eg.gemm(x, x, 2.0, epilogue=lambda acc, scale: acc * scale)
    """
    assert growth_kib(script, calls) < 256


@pytest.mark.slow
def test_many_values_of_m():
    """They are shuffled, so that the first half has those that start a worker, with its memory."""
    script = """
    a, b, out = np.ones((10_000, 4), "f4"), np.ones((4, 4), "f4"), np.ones((10_000, 4), "f4")

    def step(number):
        m = 1 + number * 7919 % 10_000
        assert eg.gemm(a[:m], b, out=out[:m])[-1, -1] == 4
    """
    assert growth_kib(script, 10_000) < 1024


@pytest.mark.slow
@pytest.mark.parametrize("is_recorded", [False, True])
def test_many_calls_whose_sizes_all_vary(is_recorded, monkeypatch, tmp_path):
    """No M, N and K come twice, but the pairs of N and K do, as a model's layers would."""
    if is_recorded:
        monkeypatch.setenv("EPIGEMM_RECORD", str(tmp_path / "record.jsonl"))
    script = """
    a, w = np.ones((2600, 16), "f4"), np.ones((16, 16), "f4")

    def step(number):
        m, n, k = 70 + number * 7919 % 50_000 // 20, 4 + number % 4, 8 + number % 5
        assert eg.gemm(a[:m, :k], w[:n, :k].T)[-1, -1] == k
    """
    assert growth_kib(script, 50_000) < 1024


@pytest.mark.slow
def test_many_strides_and_addresses():
    script = """
    memory, b = np.ones(100_000, "f4"), np.ones((4, 4), "f4")
    kernel = eg.load(eg.compile(eg.Problem.like(b, b), target="cpu"))

    def step(number):
        a = np.lib.stride_tricks.as_strided(memory[number:], (4, 4), (16 + 4 * number, 4))
        assert (kernel(a, memory[number : number + 16].reshape(4, 4)) == 4).all()
    """
    assert growth_kib(script, 10_000) < 1024


@pytest.mark.slow
def test_many_kernels(cold_cache, monkeypatch):
    """Each epilogue is another way to write `acc`, so one module can stand for them all."""
    monkeypatch.setenv("EPIGEMM_CACHE_SIZE", "1M")
    script = """
    from dataclasses import replace
    from epigemm import _supply
    from epigemm.compiler import menu

    x = np.ones((4, 4), "f4")
    built = _gemm.bound([x, x], (None,) * 5).artifact
    _supply.build = lambda problem, *_: eg.Artifact.assemble(
        built.vmfb, replace(built.description, problem=problem), "", ""
    )

    def step(number):
        steps = [f"acc = {['minimum', 'maximum'][int(bit)]}(acc, acc)" for bit in f"{number:013b}"]
        assert (eg.gemm(x, x, epilogue="; ".join([*steps, "acc"])) == 4).all()
        menu.best_entry.cache_clear()  # it is bounded, but would take too long to fill
    """
    assert growth_kib(script, 4400) < 2048
    assert sum(path.stat().st_size for path in cold_cache.iterdir()) <= 2**20
