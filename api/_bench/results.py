"""What a benchmark run found."""

import statistics
from dataclasses import dataclass, field

OURS = "epigemm"
BARE = "bare"  # the product alone, which is a yardstick and no peer


@dataclass(frozen=True)
class Timing:
    microseconds: float  # the device's time on a GPU, and the whole call's on the CPU
    error: float  # against float64, in norm
    wall_microseconds: float | None = None  # on a GPU, for each of many calls back to back
    host_microseconds: float | None = None  # the part of that before the call returns


@dataclass(frozen=True)
class Place:
    """Where a case stands in a sweep's table of scores."""

    sweep: str
    line: str
    value: str


@dataclass
class CaseResult:
    name: str
    problem: str
    flop: int
    floor_microseconds: float
    config: str = ""
    timings: dict[str, Timing] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # contenders, and why
    place: Place | None = None

    @property
    def fastest_peer(self) -> str | None:
        peers = [name for name in self.timings if name not in (OURS, BARE)]
        return min(peers, key=lambda name: self.timings[name].microseconds, default=None)

    @property
    def score(self) -> float | None:
        """The fastest peer's time over ours."""
        return self.score_against(self.fastest_peer)

    def score_against(self, peer: str | None) -> float | None:
        if peer is None or peer not in self.timings or OURS not in self.timings:
            return None
        return self.timings[peer].microseconds / self.timings[OURS].microseconds


@dataclass
class Run:
    device: str
    versions: dict[str, str]
    ceilings: dict[str, float]  # measured: FLOP/s by kind of product, and "bytes" per second
    cases: list[CaseResult] = field(default_factory=list)

    @property
    def geometric_mean(self) -> float | None:
        scores = [case.score for case in self.cases if case.score]
        return statistics.geometric_mean(scores) if scores else None
