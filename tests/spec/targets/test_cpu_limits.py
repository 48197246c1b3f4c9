"""The thread count obeys OpenMP's variables and a cgroup's quota."""

import os

import pytest

from epigemm.spec.targets import cpu, cpu_limits, target_named
from tests.helpers import LIST_WORKERS, run_script

V2 = "0::/pod/job", "/", "cgroup2 cgroup2 rw"
V1 = "5:cpuset:/\n4:cpu,cpuacct:/pod/job\n0::/", "/", "cgroup cgroup rw,cpu,cpuacct"
V1_CONTAINER = "4:cpu,cpuacct:/docker/1f/job", "/docker/1f", "cgroup cgroup rw,cpu,cpuacct"


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("hierarchy", "files", "cpus"),
    [
        (V2, {"pod/job/cpu.max": "200000 100000\n"}, 2),
        (V2, {"pod/job/cpu.max": "max 100000\n"}, 48),
        (V2, {"pod/job/cpu.max": "800000 100000\n", "pod/cpu.max": "250000 100000\n"}, 3),
        (V2, {"cpu.max": "10000 100000\n", "other/cpu.max": "junk"}, 1),
        (V2, {"pod/job/cpu.max": "9900000 100000\n", "pod/cpu.max": ""}, 48),
        (V1, v1_quota("pod/job", -1) | v1_quota("pod", 200000), 2),
        (V1, v1_quota("pod/job", -1), 48),
        (V1_CONTAINER, v1_quota(".", 600000) | v1_quota("job", 400000), 4),
    ],
)
def test_a_cgroups_quota_limits_the_cpus(hierarchy, files, cpus, tmp_path, monkeypatch):
    groups, root, kind = hierarchy
    (tmp_path / "cgroup").write_text(f"{groups}\n")
    (tmp_path / "mountinfo").write_text(f"37 36 0:33 {root} {tmp_path}/fs rw shared:9 - {kind}\n")
    for name, content in files.items():
        (path := tmp_path / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    monkeypatch.setattr(cpu_limits, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(48))
    assert cpu_limits.usable_cpus() == target_named("cpu:x86-64-v2").rates.units == cpus


@pytest.mark.parametrize(
    ("text", "limits"),
    [("3", [3]), ("4,2", [4]), (" 2 ", [2]), *((x, []) for x in ("", "0", "-1", "many", "2.5"))],
)
def test_omp_num_threads_is_read_as_openmp_reads_it(text, limits, monkeypatch):
    monkeypatch.delenv("OMP_THREAD_LIMIT", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    assert list(cpu_limits.openmp_limits()) == limits


def test_omp_num_threads_does_not_reach_the_cost_model(monkeypatch):
    """The model's split of K decides the bits, which the thread count must never change."""
    units = target_named("cpu:x86-64-v2").rates.units
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert target_named("cpu:x86-64-v2").rates.units == units


def test_one_thread_means_no_workers_until_set_num_threads_is_called():
    script = (
        LIST_WORKERS
        + """
        a = np.ones((256, 256), np.float32)
        for _ in range(2):
            assert (eg.gemm(a, a) == 256).all()
            print(len(workers()))
            eg.set_num_threads(3)
    """
    )
    assert run_script(script, env=os.environ | {"OMP_NUM_THREADS": "1"}).split() == ["0", "2"]


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
@pytest.mark.parametrize(
    ("size", "sharers", "siblings", "expected"),
    [("1280K", "3", "3", 1280), ("2048K", "00000000,000000f0", "10", 512),
     ("16384K", "1", "1", 2048), ("64K", "1", "1", 256), ("many", "1", "1", None)],
)  # fmt: skip
def test_the_l2_is_a_cores_share(size, sharers, siblings, expected, tmp_path, monkeypatch):
    files = {"cache/index2/level": "2", "cache/index2/size": size, "cache/index0/level": "1"}
    files |= {"cache/index2/shared_cpu_map": sharers, "topology/thread_siblings": siblings}
    for name, text in files.items():
        path = tmp_path / f"cpu{min(os.sched_getaffinity(0))}" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    monkeypatch.setattr(cpu, "_CACHES", tmp_path)
    usual = cpu.host_cpu().level.l2_bytes
    assert cpu.host_l2_bytes.__wrapped__() == (1024 * expected if expected else usual)
