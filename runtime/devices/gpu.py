"""A GPU as a device: its queue in IREE, and the vendor's driver for direct launches."""

from contextlib import AbstractContextManager

from epigemm.runtime.devices.base import Device, lock
from epigemm.runtime.devices.cuda_driver import CudaDriver
from epigemm.runtime.devices.discovery import find_gpu
from epigemm.runtime.devices.driver import Driver
from epigemm.runtime.devices.hip_driver import HipDriver
from epigemm.runtime.devices.launches import check_grids
from epigemm.runtime.store.artifact import Artifact
from epigemm.spec.signature import Extents


class GpuDevice(Device):
    def __init__(self, kind: str, index: int) -> None:
        self._place = kind, index
        found = find_gpu(*self._place)
        self.name, self.product, self.target = f"{kind}:{index}", found.product, found.target
        self.units, self._library = found.units or self.target.rates.units, found.library
        self._driver: Driver | None = None

    @property
    def driver(self) -> Driver:
        """The vendor's driver. It is loaded on first use, since a CUDA context takes GPU memory."""
        if self._driver is None:
            kind, index = self._place
            with lock:
                self._driver = self._driver or (
                    CudaDriver(index) if kind == "cuda" else HipDriver(self._library, index)
                )
        return self._driver

    def load(self, artifact: Artifact, flop: float = float("inf")) -> None:
        if not (queue := self.queue()).has_loaded(artifact):
            with self.driver.current(), self.driver.sparing_captures():
                queue.load(artifact)

    def grids(self, artifact: Artifact, extents: Extents) -> list[list[int]]:
        """The workgroup counts of each kernel. Raises if one cannot be launched."""
        check_grids(artifact, extents, grids := self.queue().grids(artifact, extents))
        return grids

    def check_launch(self, artifact: Artifact, extents: Extents) -> None:
        if extents.m and extents.n and extents.batch:
            self.grids(artifact, extents)

    def wait_for_default_stream(self) -> None:
        self.driver.wait_for_default_stream()

    def _current(self) -> AbstractContextManager[None]:
        return self.driver.current()

    def _create(self, queue_name: str) -> object:
        found = find_gpu(*self._place)
        with self.driver.sparing_captures():
            return found.driver.create_device(found.device_id)
