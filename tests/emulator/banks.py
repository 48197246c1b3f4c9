"""Which lanes LDS serves in the same cycle, and from how many banks of a dword.

The groups of reads were measured on the MI300X, MI350X, W7900 and RX 9070 XT (nod-ai/amd-shark-ai,
docs/empirical-lds); gfx90a is given the MI300X's. Those of writes are runs of lanes, as in
Composable Kernel's "Understanding AMD GPU LDS and Bank Conflicts". Each half of a ds_read2 is taken
to be served like a write.
"""

import functools
from typing import NamedTuple

# The order in which a 16-byte read takes the quads of each 32 lanes.
_QUADS_OVER_32_BANKS = 0, 5, 1, 4, 2, 7, 3, 6
_QUADS_OVER_64_BANKS = 0, 3, 5, 6, 1, 2, 4, 7


class Banking(NamedTuple):
    banks: int
    group_size: int
    lane_order: tuple[int, ...]  # group after group

    @property
    def cycles(self):
        """Those of an access with no conflict."""
        return len(self.lane_order) // self.group_size


@functools.cache
def banking(chip, size, is_single_read):
    """For an access of `size` bytes a lane."""
    banks = chip.lds_banks if is_single_read and size != 12 else 32
    dwords = 4 if size == 12 else max(size // 4, 1)
    lanes = range(chip.wave_size)
    if is_single_read and dwords == 4 and chip.generation < 12:
        quads = _QUADS_OVER_32_BANKS if banks == 32 else _QUADS_OVER_64_BANKS
        lanes = [lane & 32 | quads[lane % 32 // 4] * 4 | lane & 3 for lane in lanes]
    return Banking(banks, banks // dwords, tuple(lanes))
