"""How fast a target moves and computes. The cost model reads nothing else about it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Rates:
    """A target's speeds. A unit is a CU, an SM or a core, and bandwidths are in bytes a second."""

    units: int
    bandwidth: float  # of memory
    cache_bandwidth: float  # of the cache that the units share
    unit_bandwidth: float  # the most that one unit takes from that cache
    unit_operations: float  # the epilogue operations that one unit does in a second
    latency: float  # the seconds that a load takes when memory is busy
    launch: float  # the seconds that even an empty kernel takes
    boost: float = 0.0  # the share of idle units' time that a higher clock wins back
