"""Threads, forks and exits. Each would hang, crash or print leaks if IREE were used plainly."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import epigemm as eg
from epigemm.runtime.devices import open_device
from tests.helpers import LIST_WORKERS, Operands, check, run_script


@pytest.mark.one_in(2)
@pytest.mark.parametrize("size", [8, 256], ids=["inline", "on workers"])
def test_threads_may_share_a_kernel_and_its_workspace(size):
    def work(seed):
        make = Operands(seed, exact=True)
        a, b = make((size, size), "f32"), make((size, size), "f32")
        return all(np.array_equal(eg.gemm(a, b, split_k=2), a @ b) for _ in range(8))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(12)))


def test_a_new_thread_may_load_and_run_a_kernel(device):
    make = Operands(exact=True)
    arrays = make((64, 96)), make((96, 72), layout="C"), make((72,))
    open_device(device).queue()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(check, *arrays, epilogue="acc - d0", device=device, exact=True).result()


def test_a_forked_child_computes_and_both_exit_quietly():
    printed = run_script("""
        import os, signal, sys, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking beside threads
        a = np.ones((256, 256), np.float32)
        kernel = eg.load(eg.compile(eg.Problem.like(a, a), target="cpu"))
        kept = kernel(a, a), eg.gemm(a, a)
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        signal.alarm(60)
        print(kernel(a, a).min(), eg.gemm(a, a).max())
    """)
    assert printed == "256.0 256.0\n" * 2


def test_exit_is_quiet_while_a_thread_is_in_a_call():
    printed = run_script("""
        import threading
        a, started = np.ones((256, 256), np.float32), threading.Event()

        def work():
            while True:
                eg.gemm(a, a)
                started.set()

        threading.Thread(target=work, daemon=True).start()
        print(started.wait(60))
    """)
    assert printed == "True\n"


def test_an_interrupted_call_ends_before_its_arrays_are_freed():
    printed = run_script("""
        import signal
        eg.set_num_threads(2)
        a = np.ones((3072, 4), np.float32)  # a result this large is unmapped when it is freed
        eg.gemm(a, a.T)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for seconds in np.linspace(2e-5, 8e-4, 60):
            try:
                signal.setitimer(signal.ITIMER_REAL, seconds)
                while True:
                    eg.gemm(a, a.T)
            except KeyboardInterrupt:
                pass
        print(eg.gemm(a, a.T).min())
    """)
    assert printed == "4.0\n"


def test_the_thread_count_may_change_at_any_time():
    printed = run_script(
        LIST_WORKERS
        + """
        a = np.ones((256, 256), np.float32)
        for count in (2, 5, 1, 3):
            eg.set_num_threads(count)
            assert (eg.gemm(a, a) == 256).all()
            print(len(workers()))
    """
    )
    assert printed.split() == ["1", "4", "0", "2"], "the caller is one of the threads"
    with pytest.raises(ValueError, match="n is 0"):
        eg.set_num_threads(0)


def test_a_call_leaves_the_floating_point_mode_alone():
    make = Operands()
    check(make((8, 8), "f32"), make((8, 8), "f32"), split_k=2)
    assert np.float32(1e-38) / np.float32(16) > 0
