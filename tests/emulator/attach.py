"""Makes epigemm's `hip` devices the emulated ones, for a while and for this process alone."""

import os
from contextlib import contextmanager
from unittest import mock

import iree.runtime as rt

from epigemm import _gemm
from epigemm.runtime import devices
from epigemm.runtime.queue import Queue

from .driver import Emulator


@contextmanager
def hip_from(folder):
    """IREE's `hip` driver takes its library from `folder`. Devices opened meanwhile are dropped."""
    get_driver = rt.get_driver

    def fresh_driver(name):
        if name != "hip":
            return get_driver(name)
        # IREE's cached driver would outlive this block, and child processes inherit a variable.
        with mock.patch.dict(os.environ, IREE_HIP_DYLIB_PATH=str(folder)):
            return rt._binding.create_hal_driver(name)

    def take_hip(table):
        return {name: table.pop(name) for name in list(table) if name.startswith("hip")}

    opened, queues = take_hip(devices._devices), take_hip(devices._queues)
    _gemm.forget()
    try:
        with mock.patch.object(rt, "get_driver", fresh_driver):
            yield
    finally:
        _gemm.forget()
        take_hip(devices._devices)
        for queue in take_hip(devices._queues).values():
            queue.close()
        devices._devices.update(opened)
        devices._queues.update(queues)


@contextmanager
def emulating(library, chips):
    """`hip:0` is the first of `chips`, and so on. A fault is raised by the call that caused it."""
    emulator = Emulator(library, chips)
    load, run = Queue.load, Queue.run

    def teaching_load(queue, artifact):
        if queue.name.startswith("hip"):
            emulator.teach(artifact.vmfb, artifact.assembly)
        try:
            return load(queue, artifact)
        finally:
            emulator.check()

    def checked_run(*arguments, **options):
        try:
            return run(*arguments, **options)
        finally:
            emulator.check()

    with hip_from(library.parent), mock.patch.multiple(Queue, load=teaching_load, run=checked_run):
        yield emulator
