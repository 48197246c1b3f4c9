"""A workgroup's shared memory, with a race detector.

Waves run one after another from barrier to barrier, which is only one of the orders that the
hardware may choose. So each byte remembers the waves that have read or written it, and any pair of
accesses whose order would matter is a fault. A barrier orders only the accesses that their waves
had waited for; the others stay marked past it. Nothing here asks which s_barrier a wave is at, so
groups of waves may run any number of barriers apart.
"""

import ctypes

import numpy as np

from . import native
from .chips import Fault

_RACES = {
    native.UNFINISHED_WRITE: "reads what another wave wrote",
    native.UNFINISHED_USE: "overwrites what another wave used",
    native.YET_TO_LAND: "uses a place where a load has yet to land",
}


class Lds:
    """An access is its `Transfer`, each lane's address as bytes, and the exec mask."""

    def __init__(self, size):
        self._library = native.library()
        self._bytes, self._marks = np.zeros((2, size), np.uint8), np.zeros((2, size), np.uint32)
        rows = [row.ctypes.data for row in (*self._bytes, *self._marks)]
        self._state = native.Lds(size, 0, *rows)
        self._at = ctypes.addressof(self._state)
        self._carried = []  # (wave, access), for those that the last barrier did not order

    def reset(self):
        """Makes it the next workgroup's."""
        self._bytes[0] = 0xFF
        self.barrier([])

    def barrier(self, waves):
        self._marks.fill(0)
        self._carried = [
            (wave.number, access)
            for wave in waves
            for access in (*wave.counters["lds"], *wave.landing)
            if access
        ]
        for number, (transfer, addresses, lanes) in self._carried:
            self._library.lds_mark(self._at, transfer.at, addresses, lanes, number)

    def access(self, wave, transfer):
        """Executes a ds_read or a ds_write."""
        access = transfer, wave.vgprs[transfer.address].tobytes(), wave.exec_bits
        wave.conflicts.append(self._move(wave, *access))
        wave.counters["lds"].append(access)

    def send(self, wave, transfer, start):
        """Starts a direct load's write, which may land at any time until the result is called."""
        addresses = (start + transfer.size * wave.lanes).astype(np.uint32)
        access = transfer, addresses.tobytes(), wave.exec_bits
        end = start + transfer.size * wave.exec_bits.bit_length()
        for own in filter(None, wave.counters["lds"]):  # they are in another queue than the load
            if self._touches(own, start, end):
                raise Fault(
                    f"LDS race at bytes {start} to {end - 1}: a direct load may land before "
                    f"its own wave's `{own[0].text}` has finished"
                )
        self._move(wave, *access)
        wave.landing.append(access)

        def land():
            _, addresses, lanes = wave.landing.popleft()
            self._library.lds_land(self._at, transfer.at, addresses, lanes)

        return land

    def _move(self, wave, transfer, addresses, lanes):
        if wave.signalled:
            raise Fault("LDS race: a wave uses LDS between a barrier's signal and its wait")
        outcome = self._library.lds_access(
            self._at, transfer.at, addresses, lanes, wave.number, wave.registers_at
        )
        if outcome >= 0:
            return outcome
        byte = self._state.fault
        if outcome == native.OUTSIDE:
            span = f"bytes {byte} to {byte + transfer.size - 1}"
            raise Fault(
                f"access outside an allocation: {span} of LDS, which has {self._state.size}"
            )
        cause = self._cause(wave, transfer, byte, outcome)
        raise Fault(f"LDS race at byte {byte}: a wave {_RACES[outcome]}{cause}")

    def _cause(self, wave, transfer, byte, outcome):
        for number, access in self._carried:
            is_rival = number != wave.number and (transfer.is_store or access[0].is_store)
            if is_rival and self._touches(access, byte, byte + 1):
                return f"; wave {number} did not wait for `{access[0].text}` before the barrier"
        return "" if outcome == native.YET_TO_LAND else ", with no barrier"

    def _touches(self, access, start, end):
        transfer, addresses, lanes = access
        return self._library.lds_touches(transfer.at, addresses, lanes, start, end)
