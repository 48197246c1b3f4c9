"""CPU kernels run on the caller and its helpers, with the bits that IREE's runtime gives."""

import sys

import numpy as np
import pytest

import epigemm as eg
from epigemm.runtime.devices import open_device
from epigemm.runtime.devices.cpu_launcher import threads_worth
from epigemm.runtime.devices.queue import Queue
from epigemm.runtime.timing import ResidentProblem
from tests.helpers import LIST_WORKERS, Operands, run_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere IREE runs the kernels")


def test_several_kernels_give_the_bits_of_irees_runtime(monkeypatch):
    draw = Operands()
    a, b = draw((300, 600), "f32"), draw((600, 200), "f32")
    a[:7] *= np.float32(1e-39)  # both take subnormal numbers as zero
    problem = eg.Problem.like(a, b, epilogue="acc, sum(acc, 1)")
    artifact = eg.compile(problem, target="cpu", config=eg.Config(split_k=2))
    resident = ResidentProblem(artifact, open_device("cpu"), [a[None], b[None]])
    resident.launch(1)
    monkeypatch.setattr(Queue, "run", lambda *_: pytest.fail("the call went through IREE"))
    product, sums = eg.load(artifact)(a, b)
    expected_product, expected_sums = resident.outputs()
    assert artifact.resources.dispatches > 2 and not product[:7].any()
    assert np.array_equal(product, expected_product[0])
    assert np.array_equal(sums, expected_sums[0, :, 0])


def test_a_call_gets_the_threads_that_its_work_pays_for():
    artifact = eg.compile(eg.Problem(None, None, None, a="f32"), target="cpu")

    def threads(m, n, k):
        return threads_worth(artifact, artifact.problem.packed(m=m, n=n, k=k, batch=1))

    assert threads(8, 8, 8) == threads(64, 64, 64) == 1
    assert 1 < threads(128, 128, 128) < 16 and threads(1, 576, 576) > 1
    assert threads(2048, 2048, 2048) >= 64


@pytest.mark.slow
def test_workers_fall_asleep_and_wake_again():
    printed = run_script("""
        import time
        eg.set_num_threads(3)
        a = np.ones((256, 256), np.float32)
        from epigemm.runtime.devices.team import Field, teams
        for _ in range(3):
            assert all((eg.gemm(a, a) == 256).all() for _ in range(200))
            while teams[True].words[Field.AWAKE]:
                time.sleep(0.01)
        print(teams[True].words[Field.STARTED], teams[True].words[Field.INSIDE])
    """)
    assert printed == "2 0\n"


def test_tensors_run_on_pytorchs_threads_except_in_a_forked_child():
    pytest.importorskip("torch", reason="needs PyTorch")
    script = """
        import os, signal, warnings, torch
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking beside threads
        torch.set_num_threads(3), eg.set_num_threads(2)
        a = torch.ones(256, 256)
        print(np.unique(eg.gemm(a, a).numpy()), len(workers()), flush=True)
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            eg.set_num_threads(4)  # more than PyTorch has
        signal.alarm(60)
        print(np.unique(eg.gemm(a, a).numpy()), len(workers()), flush=True)
        os._exit(0)  # in the child, PyTorch's own clean-up would crash
    """
    assert run_script(LIST_WORKERS + script).splitlines() == ["[256.] 0", "[256.] 1", "[256.] 3"]
