"""One IREE device: its memory, its loaded modules, and its one timeline of submissions."""

import ctypes
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any
from weakref import WeakKeyDictionary

import iree.runtime as rt
import numpy as np
from numpy.typing import NDArray

from epigemm.runtime.store.artifact import Artifact
from epigemm.spec.arrays import dlpack
from epigemm.spec.errors import Error, OutOfMemoryError, UnavailableError
from epigemm.spec.signature import Extents

Buffer = Any  # IREE's HalBuffer

_MOST_REMEMBERED_BUFFERS = 4096
_ANY_ALIGNMENT = rt.MemoryAccess.READ | rt.MemoryAccess.WRITE | rt.MemoryAccess.UNALIGNED


class _AddressImporter:
    """Wraps foreign memory in an IREE buffer. IREE's Python bindings allow this only by DLPack."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._length = dlpack.extents([0])
        # IREE copies the fields at once, but reads `deleter` (null) when it drops the buffer.
        # So this one tensor serves every import, and is never freed.
        self._tensor = dlpack.ManagedTensor(ndim=1, code=1, bits=8, lanes=1, shape=self._length)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._tensor))

    def __call__(self, device: Any, address: int, size: int) -> Buffer:
        with self._lock:
            self._tensor.data, self._length[0] = address, size
            capsule = dlpack.capsule_of(self._tensor)
            return device.from_dlpack_capsule(capsule, memory_access=_ANY_ALIGNMENT).get_buffer()


class Queue:
    """A synchronous queue: each method waits for its work, and a lock serialises the threads.

    `current` gives a context manager within which the calling thread may use the device.
    """

    def __init__(
        self, name: str, device: Any, current: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self.name, self.device, self._current = name, device, current
        self._instance = rt.VmInstance()
        self._hal = rt.create_hal_module(self._instance, device)
        self._import = _AddressImporter()
        self._lock = threading.RLock()
        self._timeline, self._time = device.create_semaphore(0), 0
        self._now = rt.HalFence(0).ref
        self._borrowed: dict[tuple[int, int], Buffer] = {}
        self._programs: WeakKeyDictionary[Artifact, tuple[Any, Any, Any]] = WeakKeyDictionary()
        self._workspace: Buffer = None

    def close(self) -> None:
        """Drops every IREE object, which otherwise reports leaks when Python exits."""
        with suppress(Error), self._current():
            self._wait()
        self._programs.clear()
        vars(self).clear()

    def park(self) -> None:
        """Waits for the call in progress, and lets no other thread start one."""
        self._lock.acquire()

    def borrow(self, address: int, size: int) -> Buffer:
        """A buffer over the device's memory. The caller keeps that memory alive."""
        if not size:
            return self.workspace(0)  # it is never read
        if (buffer := self._borrowed.get((address, size))) is None:
            if len(self._borrowed) >= _MOST_REMEMBERED_BUFFERS:
                self._borrowed.clear()
            with self._current():
                buffer = self._borrowed[address, size] = self._import(self.device, address, size)
        return buffer

    def address(self, buffer: Buffer) -> int:
        view = rt.HalBufferView(buffer, [1], rt.HalElementType.UINT_8)
        capsule = self.device.create_dlpack_capsule(view, 0, 0)
        return int(dlpack.tensor_in(capsule).data)

    def allocate(self, size: int, memory: Any = rt.MemoryType.DEVICE_LOCAL) -> Buffer:
        usage = rt.BufferUsage.DEFAULT
        if memory != rt.MemoryType.DEVICE_LOCAL:
            usage |= rt.BufferUsage.MAPPING
        try:
            with self._current():
                return self.device.allocator.allocate_buffer(memory, usage, max(size, 1))
        except (RuntimeError, MemoryError) as error:
            raise OutOfMemoryError(f"{self.name} cannot allocate {size} bytes") from error

    def workspace(self, size: int) -> Buffer:
        """A workspace of at least `size` bytes. It is kept, and all kernels share it."""
        with self._lock:
            if self._workspace is None or self._workspace.byte_length() < size:
                self._workspace = None  # free it first
                self._workspace = self.allocate(size)
            return self._workspace

    def upload(self, content: NDArray[np.uint8], destination: Buffer = None) -> Buffer:
        destination = self.allocate(content.size) if destination is None else destination
        if content.size:
            staging = self._staging(content.size)
            _mapped(staging)[:] = content
            self._copy(staging, destination)
        return destination

    def download(self, buffer: Buffer) -> NDArray[np.uint8]:
        staging = self._staging(buffer.byte_length())
        self._copy(buffer, staging)
        return _mapped(staging).copy()

    def _staging(self, size: int) -> Buffer:
        host = rt.MemoryType.HOST_LOCAL | rt.MemoryType.HOST_CACHED | rt.MemoryType.DEVICE_VISIBLE
        return self.allocate(size, host)

    def _copy(self, source: Buffer, destination: Buffer) -> None:
        with self._lock, self._current():
            self._time += 1
            self.device.queue_copy(source, destination, [], [(self._timeline, self._time)])
            self._wait()

    def has_loaded(self, artifact: Artifact) -> bool:
        return artifact in self._programs

    def load(self, artifact: Artifact) -> tuple[Any, Any, Any]:
        """Loads the module, and returns its context and its `launch` and `grids` functions.

        They stay loaded for as long as the artifact lives.
        """
        with self._lock:
            if (program := self._programs.get(artifact)) is None:
                try:
                    module = rt.VmModule.copy_buffer(self._instance, artifact.vmfb)
                    with self._current():
                        context = rt.VmContext(self._instance, modules=[self._hal, module])
                except (RuntimeError, ValueError) as error:
                    # IREE appends the driver's log, which may end in bytes that are not text.
                    message = str(error)
                    if isinstance(error, UnicodeDecodeError):
                        message = error.object.decode(errors="replace")
                    reason = " ".join(message.split())[:400]
                    raise UnavailableError(
                        f"{self.name} cannot load {artifact}: {reason}"
                    ) from None
                launch, grids = map(module.lookup_function, ("launch", "grids"))
                program = self._programs[artifact] = context, launch, grids
            return program

    def grids(self, artifact: Artifact, extents: Extents) -> list[list[int]]:
        """The workgroup counts of each kernel. The module gives them as unsigned i32s."""
        with self._lock:
            context, _, function = self.load(artifact)
            passed = artifact.description.bindings.passed
            arguments, results = rt.VmVariantList(len(passed)), rt.VmVariantList(0)
            for name in passed:
                arguments.push_int(extents.named(name))
            context.invoke(function, arguments, results)
            counts = [results.get_variant(index) % 2**32 for index in range(len(results))]
            return [counts[first : first + 3] for first in range(0, len(counts), 3)]

    def run(
        self, artifact: Artifact, buffers: Sequence[Buffer], extents: Extents, repeats: int = 1,
        copies: int = 1,
    ) -> float:  # fmt: skip
        """Runs the kernel `repeats` times. Returns the seconds from submitting it to its end."""
        with self._lock, self._current():
            try:
                started = self._submit(artifact, buffers, extents, repeats, copies)
                started = started if self.name == "cpu" else time.perf_counter()
                self._wait()
            except BaseException:  # after Ctrl-C, the caller must not free arrays that are in use
                with suppress(Error):
                    self._wait()
                raise
            return time.perf_counter() - started

    def _submit(
        self,
        artifact: Artifact,
        buffers: Sequence[Buffer],
        extents: Extents,
        repeats: int,
        copies: int,
    ) -> float:
        """Submits the launches without waiting, and returns the time of the submission."""
        context, launch, _ = self.load(artifact)
        bindings = artifact.description.bindings
        arguments = rt.VmVariantList(len(buffers) + len(bindings.passed) + 5)
        for buffer in buffers:
            arguments.push_ref(buffer.ref)
        arguments.push_ref(self.workspace(bindings.workspace_bytes(extents)).ref)
        for number in (*map(extents.named, bindings.passed), repeats, copies):
            arguments.push_int(number)
        arguments.push_ref(self._now)
        arguments.push_ref(rt.HalFence.create_at(self._timeline, self._time + 1).ref)
        results, started = rt.VmVariantList(0), time.perf_counter()
        self._time += 1  # before the call, since Ctrl-C may raise as soon as the call returns
        try:
            context.invoke(launch, arguments, results)
        except (RuntimeError, ValueError) as error:
            self._time -= 1
            raise Error(f"{self.name} could not launch {artifact}: {error}") from None
        return started

    def _wait(self) -> None:
        try:
            self._timeline.wait(self._time)
        except (RuntimeError, ValueError) as error:
            self._timeline, self._time = (
                self.device.create_semaphore(0),
                0,
            )  # a failed one stays failed
            raise Error(f"{self.name} failed: {error}") from None


def _mapped(buffer: Buffer) -> NDArray[np.uint8]:
    mapped: NDArray[np.uint8] = buffer.map().asarray([buffer.byte_length()], np.dtype(np.uint8))
    return mapped
