"""The CPU's own pipeline: each instruction set, each path through the packing, and threads."""

import os
import re
import textwrap

import pytest

import epigemm as eg
from epigemm.compiler.choice import candidates
from epigemm.runtime import devices
from epigemm.runtime.devices.queue import Queue
from epigemm.spec.targets import target_named
from epigemm.spec.targets.cpu import host_cpu
from epigemm.spec.targets.cpu_launch import RESERVATION
from epigemm.spec.tiling.cpu_orders import Multiplier, Order
from tests.helpers import (
    LIST_WORKERS,
    Operands,
    assert_gaps_untouched,
    assert_right,
    check,
    poisoned,
    python,
)

DEFAULT = eg.Problem(3840, 4096, 4096, ds=["f16", "f16"], epilogue="MultiplyMultiply")


@pytest.mark.parametrize(
    ("level", "a_type", "b_type", "layouts"),
    [
        ("x86-64-v3", "f16", "f16", "RCR"), ("x86-64-v3", "bf16", "bf16", "CRR"),
        ("x86-64-v3", "i8", "i8", "RRC"), ("x86-64-v3", "f64", "f8e4m3fn", "CCR"),
        ("x86-64-v2", "f16", "bf16", "RCR"), ("x86-64-v4", "bf16", "f8e5m2", "RCC"),
        ("x86-64-v4+avx512bf16", "f8e4m3fn", "i8", "CRR"),
        ("x86-64-v4+avx512vnni", "i8", "i8", "CRR"),
    ],
)  # fmt: skip
@pytest.mark.one_in(2)
def test_each_instruction_set(level, a_type, b_type, layouts):
    """Several tiles each way and several blocks of K, all ragged."""
    if not target_named(f"cpu:{level}").runs_on(host_cpu()):
        pytest.skip(f"this CPU is not {level}")
    draw, (m, n, k) = Operands(), (131, 150, 203)
    arrays = (
        draw((m, k), a_type, layouts[0], 3),
        draw((k, n), b_type, layouts[1], 1),
        draw((m, n)),
        draw((n,), "f32"),
    )
    out, epilogue = poisoned((m, n), "bf16", layouts[2], 5), "gelu(acc + d1) * d0"
    problem = eg.Problem.like(*arrays, epilogue=epilogue, out=out)
    artifact = eg.compile(problem, target=f"cpu:{level}", config=eg.Config(tile=(48, 64, 64)))
    assert_right(eg.load(artifact)(*arrays, out=out), *arrays, epilogue=epilogue)
    assert_gaps_untouched(out)
    assert ("zmm" in artifact.assembly) == ("v4" in level)


@pytest.mark.parametrize(
    ("dtype", "m", "n", "k", "split_k"),
    [
        ("bf16", 5, 264, 320, 1),
        ("f32", 20, 264, 320, 2),
        ("f32", 20, 261, 320, 1),
        ("bf16", 5, 264, 322, 1),
    ],
)
@pytest.mark.one_in(4)
def test_a_skinny_problem_streams_its_weights(dtype, m, n, k, split_k):
    """In place if they are whole panels and whole words, and else through the packing."""
    draw = Operands(exact=True)
    a, b = draw((m, k), dtype), draw((k, n), dtype, "C", gap=2)
    check(a, b, draw((m, n)), draw((n,)), epilogue="acc * d0 + d1", split_k=split_k, exact=True)


@pytest.mark.one_in(4)
@pytest.mark.parametrize(("m", "layout"), [(1, "C"), (5, "R"), (16, "C"), (100, "C")])
def test_slices_may_end_inside_a_vector_though_k_does_not(m, layout):
    draw = Operands(exact=True)
    check(draw((m, 64), "f32"), draw((64, 72), "f32", layout), split_k=3, exact=True)


THIN = [
    ("cpu", "f32", "f32", 1), ("cpu", "bf16", "bf16", 3), ("cpu", "i8", "i8", 7),
    ("cpu", "f16", "f8e4m3fn", 2), ("cpu", "f64", "f64", 4), ("cpu", "bf16", "i8", 8),
    ("cpu:x86-64-v3", "bf16", "bf16", 3), ("cpu:x86-64-v2", "f64", "f32", 1),
]  # fmt: skip


def check_thin(target, types, shape, layouts, config):
    """Whole numbers, so that any term lost or counted twice shows. Returns the artifact."""
    if not target_named(target).runs_on(host_cpu()):
        pytest.skip(f"this CPU is not {target}")
    draw, (m, n, k) = Operands(exact=True), shape
    a, b = draw((m, k), types[0], layouts[0], 3), draw((k, n), types[1], layouts[1], 1)
    arrays, epilogue = (a, b, draw((m, n)), draw((n,))), "acc * d0 + d1"
    out = poisoned((m, n), "f64", layouts[2], 5)
    problem = eg.Problem.like(*arrays, epilogue=epilogue, out=out)
    artifact = eg.compile(problem, target=target, config=config(problem))
    assert_right(eg.load(artifact)(*arrays, out=out), *arrays, epilogue=epilogue, exact=True)
    assert_gaps_untouched(out)
    return artifact


def order_of(problem, target, config):
    multiplier = Multiplier.of(problem, target_named(target))
    return Order.of(problem, config.instruction, multiplier)


@pytest.mark.parametrize(("target", "a_type", "b_type", "few"), THIN)
@pytest.mark.parametrize(("layouts", "split_k"), [("RCR", 1), ("CCC", 2), ("RRR", 1)])
@pytest.mark.one_in(16)
def test_dot_products_over_ragged_tiles_and_blocks(target, a_type, b_type, few, layouts, split_k):
    def config(problem):
        depth = Multiplier.of(problem, target_named(target)).vector_depth
        return eg.Config(tile=(48, 16, 64), instruction=(3, 2, depth), split_k=split_k)

    shape = (101, few, 203) if layouts == "RRR" else (few, 101, 203)
    artifact = check_thin(target, (a_type, b_type), shape, layouts, config)
    assert order_of(artifact.problem, target, artifact.config) is Order.DOTS


@pytest.mark.parametrize(("target", "a_type", "b_type", "few"), THIN)
@pytest.mark.parametrize(("layouts", "split_k"), [("RRR", 1), ("CRC", 2), ("CCR", 1)])
@pytest.mark.one_in(24)
def test_strips_over_ragged_tiles_and_blocks(target, a_type, b_type, few, layouts, split_k):
    shape = (151, 4 * few, 203) if layouts == "CCR" else (4 * few - 1, 151, 203)
    config = eg.Config(tile=(18, 64, 64), split_k=split_k)
    artifact = check_thin(target, (a_type, b_type), shape, layouts, lambda problem: config)
    assert order_of(artifact.problem, target, artifact.config) is Order.STRIPS


@pytest.mark.parametrize(
    ("m", "n", "layout", "given", "order"),
    [
        (1, 4096, "C", {}, Order.DOTS),
        (4096, 2, "C", {}, Order.DOTS),
        (1, 4096, "C", {"batch_invariant": True}, Order.BLOCKS),
        (16, 4096, "C", {}, Order.BLOCKS),
        (16, 4096, "R", {}, Order.STRIPS),
        (512, 4096, "R", {}, Order.BLOCKS),
    ],
)
def test_the_order_follows_the_shape(m, n, layout, given, order):
    problem, target = eg.Problem(m, n, 4096, b=eg.Operand("f16", layout)), "cpu:x86-64-v4"
    [config, *_] = candidates(problem, target_named(target), eg.Config(**given))
    assert order_of(problem, target, config) is order


@pytest.mark.parametrize(
    ("target", "dtype", "instruction", "least"),
    [
        ("cpu:x86-64-v4+avx512bf16", "bf16", r"vdpbf16ps\s.*zmm", 24),
        ("cpu:x86-64-v4+avx512vnni", "i8", r"vpdpwssd\s.*zmm", 24),
        ("cpu:x86-64-v4", "f16", r"vfmadd231ps\s.*zmm", 24),
        ("cpu:x86-64-v3", "bf16", r"vfmadd231ps\s.*ymm", 12),
        ("cpu:aarch64", "f16", r"fmla\s+v\d+\.4s", 24),
    ],
)
@pytest.mark.parametrize("shape", [(3840, 4096, 4096), (None, None, None)], ids=["fixed", "open"])
@pytest.mark.one_in(6)
def test_the_main_loop_is_a_register_tile_of_vectors(target, dtype, instruction, least, shape):
    artifact = eg.compile(eg.Problem(*shape, a=dtype), target=target)
    loops = [x for x in re.split(r"\.LBB\w+", artifact.assembly) if re.search(instruction, x)]
    main_loop = max(loops, key=len)
    assert len(re.findall(instruction, main_loop)) >= 2 * least, "it is unrolled twice"
    assert not re.search(r"%r[sb]p\)|\[(sp|x29)", main_loop), "it spills"


def test_the_default_problem_is_one_data_tiled_kernel_with_work_for_every_core():
    artifact = eg.compile(DEFAULT, target="cpu")
    [[workgroups, _, _]] = devices.open_device("cpu").queue().grids(artifact, DEFAULT.largest)
    assert artifact.config.pipeline == "data_tiled"
    assert workgroups // RESERVATION >= devices.thread_count()
    assert artifact.description.scratch.bytes_for(DEFAULT.largest) == 0, "acc reaches memory"


@pytest.mark.parametrize(
    ("config", "limit"),
    [
        ({"tile": (48, 40, 64)}, "tile must be a multiple"),
        ({"instruction": (40, 32, 1)}, "vector registers"),
        ({"instruction": (4, 2, 16), "batch_invariant": True}, "another order"),
        ({"tile": (2400, 1024, 64)}, "bytes"),
        ({"waves": (2, 2)}, "no waves"),
        ({"pipeline": "wgmma"}, "the nearest is data_tiled"),
    ],
)
def test_an_impossible_config_names_its_limit(config, limit):
    with pytest.raises(ValueError, match=limit):
        eg.compile(DEFAULT, target="cpu:x86-64-v4", config=eg.Config(**config))


def test_the_thread_count_changes_no_bit(monkeypatch):
    monkeypatch.setattr(devices.cpu, "_chosen_threads", None)
    draw, results = Operands(), []
    a, b = draw((400, 300)), draw((300, 500))
    for threads in (1, 3, devices.thread_count()):
        eg.set_num_threads(threads)
        results.append(check(a, b).tobytes())
    assert len(set(results)) == 1
    with pytest.raises(ValueError, match="n is 0"):
        eg.set_num_threads(0)


@pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="needs Linux's scheduling policies")
def test_the_caller_waits_without_displacing_irees_worker_and_has_its_policy_back(monkeypatch):
    monkeypatch.setattr(devices.cpu, "_chosen_threads", None)
    draw, policies, wait, before = Operands(), [], Queue._wait, os.sched_getscheduler(0)
    monkeypatch.setattr(
        Queue, "_wait", lambda queue: (policies.append(os.sched_getscheduler(0)), wait(queue))
    )
    eg.gemm(draw((400, 300)), draw((300, 500)), config=eg.Config(pipeline="linalg"))
    assert policies == [os.SCHED_BATCH if before == os.SCHED_OTHER else before]
    assert os.sched_getscheduler(0) == before


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity masks")
@pytest.mark.parametrize(("setting", "workers"), [("", 0), ("eg.set_num_threads(3)", 5)])
@pytest.mark.one_in(2)
def test_workers_follow_the_setting_and_stay_inside_the_affinity_mask(setting, workers):
    script = f"""
        import os
        mask = {{max(os.sched_getaffinity(0))}}
        os.sched_setaffinity(0, mask)
        import numpy as np, epigemm as eg
        {setting}
        a, b = np.ones((400, 300), "f2"), np.ones((300, 500), "f2")
        eg.gemm(a, b)  # two workers
        eg.gemm(a, b, config=eg.Config(pipeline="linalg"))  # and IREE's three
        print(len(workers()), all(os.sched_getaffinity(x) == mask for x in workers()))
    """
    script = textwrap.dedent(LIST_WORKERS + script)
    assert python("-c", script).stdout.split() == [str(workers), "True"]
