"""What epigemm asks of a GPU's own driver, beside what it asks of IREE."""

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
        self.turn: AbstractContextManager[Any] = threading.Lock()
        self.workspaces: dict[int, tuple[int, int, Any]] = {}  # by stream: address, size, owner
        self._functions: dict[bytes, Handle] = {}

    def call(self, function: str, *arguments: Any) -> None:
        if code := getattr(self._library, function)(*arguments):
            raise self._error(function, code)

    def function(self, kernel: GpuKernel) -> Handle:
        """The kernel is never unloaded, since a stream or a captured graph may still hold it."""
        with self.turn, self.current():
            if kernel.image not in self._functions:
                self._functions[kernel.image] = self._load(kernel)
            return self._functions[kernel.image]

    def sparing_captures(self) -> AbstractContextManager[None]:
        """Lets this thread set up the device while a stream is being captured."""
        return nullcontext()

    def check_shared_with(self, torch: Any) -> None:  # noqa: B027
        """Raises if PyTorch's streams and pointers mean nothing to this library."""

    @abstractmethod
    def current(self) -> AbstractContextManager[None]:
        """Makes this device the thread's current one, and then gives the caller's back."""

    @abstractmethod
    def bind(self, kernel: GpuKernel, grid: Sequence[int], parameters: Any) -> Enqueue:
        """`parameters` points at each argument, whose value is read at every launch."""

    @abstractmethod
    def copy(self, destination: int, source: int, size: int, stream: int) -> None:
        """Enqueues a copy within the device's memory."""

    @abstractmethod
    def wait_for_default_stream(self) -> None: ...

    @abstractmethod
    def _load(self, kernel: GpuKernel) -> Handle: ...

    @abstractmethod
    def _error(self, function: str, code: int) -> Error: ...
