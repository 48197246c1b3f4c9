"""The interface to CUDA's or HIP's own library, for what IREE's runtime cannot do."""

import ctypes
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from epigemm.runtime.devices.launches import GpuKernel
from epigemm.spec.errors import Error

Handle = ctypes.c_void_p
Enqueue = Callable[[int], None]  # launches one kernel on the stream that it is given


class Driver(ABC):
    """CUDA's or HIP's library, for one device."""

    def __init__(self, library: ctypes.CDLL, index: int) -> None:
        self._library, self.index = library, index
        # A thread holds this while it loads or launches kernels.
        self.launch_lock: AbstractContextManager[Any] = threading.Lock()
        self.workspaces: dict[int, tuple[int, int, Any]] = {}  # by stream: address, size, owner
        self._functions: dict[bytes, Handle] = {}

    def call(self, function: str, *arguments: Any) -> None:
        if code := getattr(self._library, function)(*arguments):
            raise self._error(function, code)

    def function(self, kernel: GpuKernel) -> Handle:
        """Loads a kernel. It is never unloaded, since a stream or a captured graph may hold it."""
        with self.launch_lock, self.current():
            if kernel.image not in self._functions:
                self._functions[kernel.image] = self._load(kernel)
            return self._functions[kernel.image]

    def sparing_captures(self) -> AbstractContextManager[None]:
        """Lets this thread set up the device without invalidating a graph capture in progress."""
        return nullcontext()

    def check_shared_with(self, torch: Any) -> None:  # noqa: B027
        """Raises if PyTorch's streams and pointers mean nothing to this library."""

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Makes this device the thread's current one, and restores the previous one afterwards."""

    @abstractmethod
    def bind(self, kernel: GpuKernel, grid: Sequence[int], parameters: Any) -> Enqueue:
        """Prepares a launch. `parameters` points at the arguments, which each launch reads anew."""

    @abstractmethod
    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        """Enqueues a copy within the device's memory."""

    @abstractmethod
    def wait_for_default_stream(self) -> None: ...

    @abstractmethod
    def _load(self, kernel: GpuKernel) -> Handle: ...

    @abstractmethod
    def _error(self, function: str, code: int) -> Error: ...
