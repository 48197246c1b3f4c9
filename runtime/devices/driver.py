"""The interface to CUDA's or HIP's own library, for what IREE's runtime cannot do."""

import ctypes
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar

from epigemm.runtime.devices.launches import GpuKernel
from epigemm.spec.errors import Error

Handle = ctypes.c_void_p
Enqueue = Callable[[int], None]  # launches one kernel on the stream that it is given

_CAPTURE_RELAXED = 2  # in CUDA and HIP alike


class Driver(ABC):
    """CUDA's or HIP's library, for one device."""

    _EXCHANGE_CAPTURE_MODE: ClassVar[str]  # the name of that function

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
        if kernel.image not in self._functions:
            with self.launch_lock, self.current(), self.sparing_captures():
                if kernel.image not in self._functions:
                    self._functions[kernel.image] = self._load(kernel)
        return self._functions[kernel.image]

    @contextmanager
    def sparing_captures(self) -> Iterator[None]:
        """Enters the relaxed capture mode. In the others, an allocation invalidates captures."""
        mode = ctypes.c_int(_CAPTURE_RELAXED)
        self.call(self._EXCHANGE_CAPTURE_MODE, ctypes.byref(mode))
        try:
            yield
        finally:
            self.call(self._EXCHANGE_CAPTURE_MODE, ctypes.byref(mode))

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
