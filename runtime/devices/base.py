"""What every device has: a name, a target, and queues that are opened on first use."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from epigemm.runtime.devices.queue import Queue
from epigemm.runtime.store.artifact import Artifact
from epigemm.spec.signature import Extents
from epigemm.spec.targets.hardware import Target

lock: Any = threading.RLock()  # held while a device, a queue or a driver is being opened
open_queues: dict[str, Queue] = {}


class Device(ABC):
    """A CPU or a GPU. It holds no IREE object, so it survives a fork or a new thread count."""

    name: str
    product: str
    target: Target
    units: int  # its SMs or CUs

    @property
    def identity(self) -> str:
        """The key under which tunings are stored. Devices that share it are equally fast."""
        return f"{self.target.tunings_name}, {self.product}"

    def queue(self, flop: float = float("inf")) -> Queue:
        """The queue for a call with this much work."""
        key = self._queue_name(flop)
        if (queue := open_queues.get(key)) is None:
            with lock, self._current():
                queue = open_queues.get(key) or Queue(
                    self.name, self._create(key), self._around(key)
                )
                open_queues[key] = queue
        return queue

    def load(self, artifact: Artifact, flop: float = float("inf")) -> None:
        """Loads a kernel for calls with this much work, unless it is loaded already."""
        self.queue(flop).load(artifact)

    def check_launch(self, artifact: Artifact, extents: Extents) -> None:  # noqa: B027
        """Raises if the problem is too large for this device to launch."""

    def wait_for_default_stream(self) -> None:  # noqa: B027
        """Waits for the work that other libraries have queued on the default stream."""

    def _current(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _around(self, queue_name: str) -> Callable[[], AbstractContextManager[None]]:
        """The context manager that the named queue enters around each piece of work."""
        return self._current

    def _queue_name(self, flop: float) -> str:
        return self.name

    @abstractmethod
    def _create(self, queue_name: str) -> object: ...
