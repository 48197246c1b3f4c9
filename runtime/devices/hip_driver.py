"""The few calls that epigemm makes to HIP itself."""

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from epigemm.runtime.devices import hip_library
from epigemm.runtime.devices.driver import Driver, Enqueue, Handle
from epigemm.runtime.devices.launches import GpuKernel
from epigemm.spec.errors import Error, UnavailableError


class HipDriver(Driver):
    """The copy of libamdhip64 that IREE has loaded."""

    _EXCHANGE_CAPTURE_MODE = "hipThreadExchangeStreamCaptureMode"

    def __init__(self, path: str, index: int) -> None:
        super().__init__(ctypes.CDLL(path), index)
        self._library.hipGetErrorName.restype = ctypes.c_char_p
        self.launch_lock, self._is_shared = _DeviceLock(self), False

    def _error(self, function: str, code: int) -> Error:
        self._library.hipGetLastError()  # or PyTorch would blame its own next kernel for it
        return Error(f"{function} failed with {self._library.hipGetErrorName(code).decode()}")

    def select(self, index: int) -> int:
        """Makes a device the current one, and returns the one that was."""
        previous = ctypes.c_int()
        self.call("hipGetDevice", ctypes.byref(previous))
        if previous.value != index:
            self.call("hipSetDevice", index)
        return previous.value

    @contextmanager
    def current(self) -> Iterator[None]:
        """Selects the device, then restores the caller's, which IREE's context pop fails to do."""
        callers = self.select(self.index)
        try:
            yield
        finally:
            self.select(callers)

    def check_shared_with(self, torch: Any) -> None:
        if self._is_shared:
            return
        ours, theirs = hip_library.path_of(self._library), hip_library.pytorchs_copy(torch)
        if theirs and theirs != ours:
            raise UnavailableError(
                f"PyTorch uses {theirs}, but epigemm had already loaded {ours}, and two HIP "
                "runtimes share no streams or memory; import torch before the first call on hip"
            )
        self._is_shared = True

    def _load(self, kernel: GpuKernel) -> Handle:
        module, function = Handle(), Handle()
        self.call("hipModuleLoadData", ctypes.byref(module), kernel.image)
        self.call("hipModuleGetFunction", ctypes.byref(function), module, kernel.name.encode())
        return function

    def bind(self, kernel: GpuKernel, grid: Sequence[int], parameters: Any) -> Enqueue:
        launch, on = self._library.hipModuleLaunchKernel, Handle()
        sizes = map(ctypes.c_uint, (*grid, *kernel.block, kernel.shared_bytes))
        arguments = (self.function(kernel), *sizes, on, parameters, None)

        def enqueue(stream: int) -> None:
            on.value = stream
            if code := launch(*arguments):
                raise self._error("hipModuleLaunchKernel", code)

        return enqueue

    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        places = Handle(destination), Handle(source)
        self.call("hipMemcpyDtoDAsync", *places, ctypes.c_size_t(size), Handle(stream))

    def wait_for_default_stream(self) -> None:
        with self.current():
            self.call("hipStreamSynchronize", None)


class _DeviceLock:
    """A lock that also makes the driver's device the current one while it is held.

    HIP reads the null stream as the current device's, and checks a captured launch against that
    device too. This is a class because a generator would add a microsecond to every call.
    """

    def __init__(self, driver: HipDriver) -> None:
        self._driver, self._lock, self._callers = driver, threading.Lock(), driver.index

    def __enter__(self) -> None:
        self._lock.acquire()
        try:
            self._callers = self._driver.select(self._driver.index)
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            if self._callers != self._driver.index:
                self._driver.select(self._callers)
        finally:
            self._lock.release()
