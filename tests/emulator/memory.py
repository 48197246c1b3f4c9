"""The three memories that a wave can reach, each of which checks every access.

An access is an array of byte addresses, and its data an array of bytes of the same shape.
"""

import numpy as np

from .chips import Fault


class GlobalMemory:
    """The allocations that a launch's arguments point into, and nothing else."""

    def __init__(self, allocations):
        self.allocations = allocations  # start address -> bytes
        self.bytes_stored = 0

    def read(self, addresses):
        data, offsets = self._locate(addresses)
        return data[offsets]

    def write(self, addresses, values):
        data, offsets = self._locate(addresses)
        data[offsets] = values
        self.bytes_stored += offsets.size

    def holds(self, address):
        return any(0 <= address - start < data.size for start, data in self.allocations.items())

    def _locate(self, addresses):
        if not addresses.size:
            return np.empty(0, np.uint8), addresses
        low, high = int(addresses.min()), int(addresses.max())
        for start, data in self.allocations.items():
            if start <= low and high < start + data.size:
                return data, addresses - start
        start = min(self.allocations, key=lambda start: abs(low - start))
        raise Fault(
            f"access outside an allocation: bytes {low - start} to {high - start} "
            f"of the nearest, which has {self.allocations[start].size}"
        )


class Scratch:
    """Each lane's private bytes."""

    def __init__(self, lanes, size):
        self.data = np.full((lanes, size), 0xFF, np.uint8)

    def read(self, lanes, addresses):
        _check_bounds("scratch", addresses, self.data.shape[1])
        return self.data[lanes[:, None], addresses]

    def write(self, lanes, addresses, values):
        _check_bounds("scratch", addresses, self.data.shape[1])
        self.data[lanes[:, None], addresses] = values


class Lds:
    """A workgroup's shared memory, with a race detector.

    Waves run one after another from barrier to barrier, which is only one of the orders that the
    hardware may choose. So each byte remembers which waves have read and written it since the last
    barrier, and any pair of accesses whose order would matter is a fault.
    """

    def __init__(self, size):
        self.data = np.full(size, 0xFF, np.uint8)
        self.readers = np.zeros(size, np.uint32)  # a bit for each wave
        self.writers = np.zeros(size, np.uint32)
        self.awaited = np.zeros(size, np.uint8)  # direct-to-LDS loads that have yet to land here

    def barrier(self):
        self.readers[:] = self.writers[:] = 0

    def read(self, wave, addresses):
        _check_bounds("LDS", addresses, self.data.size)
        me = np.uint32(1 << wave.number)
        writers = self.writers[addresses]
        _forbid(addresses, (writers != 0) & (writers & me == 0), "reads what another wave wrote")
        _forbid(addresses, self.awaited[addresses] != 0, "reads where a load has yet to land")
        self.readers[addresses] |= me
        return self.data[addresses]

    def write(self, wave, addresses, values):
        self._check_write(wave, addresses, values)
        self.writers[addresses] |= np.uint32(1 << wave.number)
        self.data[addresses] = values

    def write_later(self, wave, addresses, values):
        """Starts a write that may land at any time until the function returned is called."""
        self._check_write(wave, addresses, values)
        self.awaited[addresses] += 1

        def land():
            self.awaited[addresses] -= 1
            self.write(wave, addresses, values)

        return land

    def _check_write(self, wave, addresses, values):
        _check_bounds("LDS", addresses, self.data.size)
        others = (self.readers[addresses] | self.writers[addresses]) & ~np.uint32(1 << wave.number)
        changed = self.data[addresses] != values  # two waves may well copy the same element
        _forbid(addresses, (others != 0) & changed, "overwrites what another wave used")


def _forbid(addresses, racing, what):
    if racing.any():
        raise Fault(f"LDS race at byte {addresses[racing][0]}: a wave {what}, with no barrier")


def _check_bounds(name, addresses, size):
    if addresses.size and not 0 <= addresses.min() <= addresses.max() < size:
        span = f"bytes {addresses.min()} to {addresses.max()}"
        raise Fault(f"access outside an allocation: {span} of {name}, which has {size}")
