"""How fast a target moves and computes. The cost model reads nothing else about it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Rates:
    """A unit is a CU, an SM or a core. Bandwidths are in bytes a second."""

    units: int
    bandwidth: float  # of memory
    cache_bandwidth: float  # of the cache that the units share
    unit_bandwidth: float  # the most that one unit takes from that cache
    unit_operations: float  # the epilogue's, a second
    latency: float  # seconds, of a load when memory is busy
    launch: float  # seconds, that a kernel takes however little it does
    boost: float = 0.0  # the share of idle units' time that a higher clock wins back
