"""`epigemm doctor`. It forks, so each test runs it in a new process that has opened no device."""

import os
import textwrap
from pathlib import Path

import pytest

import epigemm as eg
from epigemm._doctor.checks import kernel_checks, pytorch_checks
from epigemm.compiler.choice import best_tiling, candidates
from epigemm.runtime.devices import open_device
from epigemm.spec.targets import target_named
from tests.emulator.attach import attaching_source
from tests.emulator.cases import PIPELINES
from tests.helpers import on_cuda, python, target_of

ROOT = Path(__file__).parents[3]
AMPLE_TIME = "-timeout=280"  # the tests may share their cores with anything
NO_LAYERS = "from epigemm._doctor import checks; checks._LAYERS.clear()"
ALL_PIPELINES = PIPELINES | {
    "sm_90": ["wgmma", "wgmma_pingpong", "mma", "linalg"],
    **{name: ["mma", "linalg"] for name in ("sm_80", "sm_86", "sm_89", "sm_120")},
    "cpu": ["data_tiled", "linalg"],
}


def doctor(*flags, setup="", **variables):
    """Runs the source `setup`, then the command."""
    source = textwrap.dedent(setup) + "\nimport sys, epigemm.cli\nsys.exit(epigemm.cli.main())"
    return python("-c", source, "doctor", *flags, cwd=ROOT, env=os.environ | variables)


def damaged(pattern, replacement, occurrence=0):
    """The `setup` that replaces one line of the listing of each kernel with a run-time M."""
    return textwrap.dedent(f"""
        from epigemm import _supply
        from tests.emulator.test_emulator import edited

        def compiled(request, compiled=_supply.compiled):
            artifact = compiled(request)
            if [*request.problem.open_ranges] != ["m"]:
                return artifact
            return edited(artifact, {pattern!r}, {replacement!r}, {occurrence})

        _supply.compiled = compiled
    """)


def lines(done, status):
    """The report's lines that have this status, by the name of their check."""
    found = [line[8:] for line in done.stdout.splitlines() if line.startswith(f"{status} ")]
    return {name: rest.strip() for name, _, rest in (line.partition("  ") for line in found)}


def assert_passes(done, target):
    assert done.returncode == 0, done.stdout + done.stderr
    passed = lines(done, "ok")
    assert passed.keys() >= {check.name for check in kernel_checks(target_named(target))}
    for pipeline in ALL_PIPELINES[target]:
        assert f"pipeline={pipeline} " in passed[f"{pipeline} run-time M"]
        assert "split_k=2" in passed[f"{pipeline} split-K"]
    opened = [remark for name, remark in passed.items() if name.endswith("open sizes")]
    assert opened and all("1x1x8x8, " in remark for remark in opened)


@pytest.mark.slow
def test_it_passes_on_the_cpu():
    assert_passes(doctor("-device=cpu", AMPLE_TIME), "cpu")


def test_it_reports_the_machine():
    variables = {"HSA_XNACK": "1", "HIP_API_TOKEN": "hush", "OTHER": "hush"}
    done = doctor("-device=cpu", "-only=f64", AMPLE_TIME, **variables)
    assert (done.returncode, list(lines(done, "ok"))) == (0, ["data_tiled f64"])
    report = {line[:15].strip(): line[15:] for line in done.stdout.splitlines()}
    assert report.keys() >= {"epigemm", "Python", "IREE runtime", "NumPy", "PyTorch", "OS"}
    assert report["IREE compiler"].startswith("3.14")
    assert report["device"].startswith(f"cpu: {target_named('cpu')}")
    assert "HSA_XNACK=1" in done.stdout
    assert "hush" not in done.stdout


def assert_passes_on_a_real_gpu(device, config):
    target = target_of(device)
    for check in [*kernel_checks(target), *pytorch_checks(target)]:  # for --prebuild to collect
        problem, given = check.request.problem, check.request.config
        open_device(device).queue().load(eg.compile(problem, target=target.name, config=given))
    if config.getoption("prebuild"):
        pytest.skip("its kernels are built")
    done = doctor(f"-device={device}")
    print(done.stdout)
    assert_passes(done, target.name)
    assert "too slow" not in done.stdout
    assert {"cuda": "libcuda.so", "hip": "libamdhip64.so"}[device] in done.stdout
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    if torch.cuda.is_available():
        assert lines(done, "ok").keys() >= {"PyTorch side stream", "PyTorch graph"}


@on_cuda
def test_it_passes_on_an_nvidia_gpu(device, pytestconfig):
    assert_passes_on_a_real_gpu(device, pytestconfig)


@pytest.mark.parametrize("device", ["hip"], indirect=True)
def test_it_passes_on_an_amd_gpu(device, pytestconfig):
    if not (pytestconfig.getoption("rocm") or pytestconfig.getoption("prebuild")):
        pytest.skip("needs an AMD GPU and --rocm")
    assert_passes_on_a_real_gpu(device, pytestconfig)


@pytest.mark.slow
@pytest.mark.parametrize("target", PIPELINES)
def test_it_passes_on_each_emulated_target(stand_in, target):
    done = doctor(AMPLE_TIME, setup=attaching_source(stand_in, target))
    assert_passes(done, target)
    assert f"hip:0: {target}" in done.stdout
    assert str(stand_in.parent) in done.stdout


@pytest.mark.parametrize("target", ALL_PIPELINES)
def test_each_pipeline_is_checked_where_a_missing_barrier_would_show(target):
    checks = {check.name: check.request for check in kernel_checks(target_named(target))}
    assert {"i8", "f32", "f64", "groups", "reductions"} <= {name.split()[1] for name in checks}
    for pipeline in ALL_PIPELINES[target]:
        request = checks[f"{pipeline} run-time M"]
        config = candidates(request.problem, request.target, request.config)[0]
        assert config.pipeline == pipeline
        if target != "cpu":
            assert config.waves[0] * config.waves[1] > 1
            assert request.problem.k >= 5 * config.tile[2]


def test_a_models_layers_are_checked_on_the_pipelines_that_they_get():
    assert {check.name for check in kernel_checks(target_named("gfx942"))} >= {
        "scheduled pair", "scheduled block-scaled fp8", "scheduled 4-bit weights",
        "decode 4-bit weights, few rows", "scheduled experts", "scheduled experts' gradient",
    }  # fmt: skip


def test_the_sparse_instruction_is_checked():
    gpu = target_named("gfx942")
    requests = (x.request for x in kernel_checks(gpu) if x.name.startswith("scheduled"))
    assert any(best_tiling(x.problem, gpu, x.config).is_sparse for x in requests)


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("damage", "remark"),
    [
        (("s_barrier$", "s_nop 0", -1), "LDS race"),
        (("buffer_store|global_store", "s_nop 0"), "elements are wrong at M = 100"),
    ],
    ids=["barrier", "store"],
)
def test_it_fails_without_an_instruction_and_goes_on(stand_in, damage, remark):
    setup = attaching_source(stand_in) + damaged(*damage) + NO_LAYERS
    done = doctor("-only=linalg", AMPLE_TIME, setup=setup)
    assert done.returncode == 1
    assert remark in lines(done, "FAILED")["linalg run-time M"]
    assert list(lines(done, "ok")) == ["linalg split-K", "linalg open sizes"]


@pytest.mark.slow
def test_it_fails_on_a_kernel_that_never_ends(stand_in):
    endless = damaged("s_endpgm", "s_nop 0\n.Lagain:\n\ts_branch .Lagain")
    setup = attaching_source(stand_in) + endless + "emulator.step_limit = 10**15"
    done = doctor("-only=linalg run", "-timeout=24", setup=setup)
    assert done.returncode == 1
    assert lines(done, "FAILED")["linalg run-time M"].startswith("hung: no answer in 4 s")


@pytest.mark.slow
def test_a_crash_is_reported_with_the_drivers_last_words():
    setup = """
        import os, signal
        from epigemm.runtime.devices.queue import Queue

        def run(queue, artifact, *arguments, run=Queue.run):
            if [*artifact.problem.open_ranges] == ["m"]:
                os.write(2, b"Memory access fault by GPU node-1\\n")
                signal.raise_signal(signal.SIGKILL)
            return run(queue, artifact, *arguments)

        Queue.run = run
    """
    done = doctor("-device=cpu", "-only=linalg", AMPLE_TIME, setup=setup)
    assert done.returncode == 1
    remark = lines(done, "FAILED")["linalg run-time M"]
    assert remark.startswith("crashed with SIGKILL: Memory access fault by GPU node-1")
    assert list(lines(done, "ok")) == ["linalg split-K", "linalg open sizes"]


def test_a_result_that_changes_between_launches_fails():
    setup = """
        from epigemm._doctor import kernels
        from epigemm.runtime.timing import ResidentProblem

        def launch(resident, count, launch=ResidentProblem.launch, turns=iter([1, 1])):
            return launch(resident, count) if next(turns, 0) else 0.0

        ResidentProblem.launch, kernels._SECONDS_OF_LAUNCHES = launch, 100
    """
    done = doctor("-device=cpu", "-only=f64", AMPLE_TIME, setup=setup)
    assert done.returncode == 1
    assert "launch 3 at M = 50 differs from the first" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "report"),
    [("_doctor.open_device", "FAILED to open cpu: hung"), ("_supply.compiled", "while compiling")],
    ids=["opening the device", "compiling"],
)
def test_a_hang_before_any_kernel_runs_ends_too(function, report):
    setup = f"import time, epigemm._doctor\nepigemm.{function} = lambda _: time.sleep(1000)"
    done = doctor("-device=cpu", "-timeout=3", setup=setup)
    assert done.returncode == 1
    assert report in done.stdout
    assert not lines(done, "ok")


@pytest.mark.slow
def test_only_without_the_compiler_do_kernels_come_from_a_library(tmp_path, cold_cache, command):
    flags, folder = ["-device=cpu", "-only=f64", AMPLE_TIME], tmp_path / "kernels"
    no_compiler = "from epigemm.compiler import toolchain; toolchain.version = lambda: None"
    missed = doctor(*flags, setup=no_compiler)
    assert (missed.returncode, list(lines(missed, "missing"))) == (3, ["data_tiled f64"])
    assert "epigemm compile --problems" in missed.stderr

    assert command("compile --problems", cold_cache / "misses.jsonl", "-o", folder).code == 0
    served = doctor(*flags, setup=no_compiler, EPIGEMM_LIBRARY_PATH=str(folder))
    assert served.returncode == 0
    assert "from the libraries" in served.stdout

    unreadable = """
        from epigemm.runtime.store import library, tunings
        library.matches = tunings.tuning_for = None
    """
    assert doctor(*flags, setup=unreadable, EPIGEMM_LIBRARY_PATH=str(folder)).returncode == 0


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("flag", "code", "message"),
    [
        ("-device=hip:63", 3, "unavailable"),
        ("-device=gpu", 2, "use hip, cuda or cpu"),
        ("-only=wgmma", 2, "use one of data_tiled run-time M"),
        ("-timeout=0", 2, "timeout"),
    ],
)
def test_what_it_cannot_do_is_one_line_and_an_exit_code(flag, code, message):
    done = doctor("-device=cpu", flag)
    assert done.returncode == code
    assert message in done.stderr.splitlines()[-1]
    assert code == 2 or "IREE runtime" in done.stdout, "the versions explain a missing device"
