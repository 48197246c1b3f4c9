"""Global memory and scratch, which check every access."""

import ctypes

import numpy as np

from . import native
from .chips import Fault
from .coherence import Coherence


def outside(allocations, low, high):
    """The fault of an access to bytes `low` to `high`, which no allocation holds."""
    start = min(allocations, key=lambda start: abs(low - start))
    return Fault(
        f"access outside an allocation: bytes {low - start} to {high - start} "
        f"of the nearest, which has {allocations[start].size}"
    )


class GlobalMemory:
    """The allocations that a launch's arguments point into, and nothing else.

    Accesses are numbered, and each byte remembers its last write and the first read since. Those
    of an earlier workgroup are an access's rivals, which `Coherence` judges.
    """

    def __init__(self, allocations, coherence: Coherence):
        self.allocations = allocations  # start address -> bytes
        self.coherence = coherence
        self._library = native.library()
        # A kernel that reads no argument has an empty segment of them.
        rows = [(at, x.size, x.ctypes.data) for at, x in allocations.items() if x.size]
        self._table = (native.Allocation * len(rows))(*rows)
        self.last = native.Global(ctypes.addressof(self._table), len(rows))
        self._at = ctypes.addressof(self.last)

    def __enter__(self):
        for allocation in self._table:
            if not self._library.track(ctypes.byref(allocation)):
                raise MemoryError(f"cannot track an allocation of {allocation.size} bytes")
        return self

    def __exit__(self, *_):
        for allocation in self._table:
            self._library.untrack(ctypes.byref(allocation))

    def next_workgroup(self):
        self.last.first_own = len(self.coherence.log)

    def holds(self, address):
        return any(0 <= address - start < data.size for start, data in self.allocations.items())

    def access(self, wave, transfer, base, records=-1):
        """Executes a load or a store, and returns what its counter is to hold for it."""
        number = self.coherence.record(wave, transfer)
        lanes = 1 if transfer.counter == "scalar" else wave.exec_bits
        self.move(wave, transfer, base, records, lanes, number)
        return self.coherence.finishing(wave, transfer, number, self.last.low)

    def move(self, wave, transfer, base, records, lanes, number):
        rivals = self._library.global_access(
            self._at, transfer.at, wave.registers_at, lanes, base, records, number
        )
        if rivals == native.OUTSIDE:
            raise outside(self.allocations, self.last.low, self.last.high - 1)
        for i in range(rivals):
            self.coherence.judge(number, self.last.rivals[i])


class Scratch:
    """Each lane's private bytes."""

    def __init__(self, lanes, size):
        self._data = np.full((lanes, size), 0xFF, np.uint8)
        self._at, self._size = self._data.ctypes.data, size

    def access(self, wave, transfer, base):
        end = native.library().scratch_access(
            self._at, self._size, transfer.at, wave.registers_at, wave.exec_bits, base
        )
        if end:
            span = f"bytes {end - transfer.size} to {end - 1}"
            raise Fault(f"access outside an allocation: {span} of scratch, which has {self._size}")
        wave.counters[transfer.counter].append(None)
