"""What a benchmark run found."""

import math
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
    calls: int | None = None  # how often the user's file has it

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


@dataclass(frozen=True)
class Totals:
    """The time of all the calls in a user's file, as far as a peer has run them too."""

    calls: int
    peer_microseconds: float  # with each case's fastest peer
    our_microseconds: float
    best_microseconds: float  # with the faster of those two in each case


@dataclass
class Run:
    device: str
    versions: dict[str, str]
    ceilings: dict[str, float]  # measured: FLOP/s by kind of product, and "bytes" per second
    cases: list[CaseResult] = field(default_factory=list)

    @property
    def geometric_mean(self) -> float | None:
        """The mean of the scores, in which a case counts once for each of its calls."""
        logs = [(math.log(case.score), case.calls or 1) for case in self.cases if case.score]
        return math.exp(statistics.fmean(*zip(*logs, strict=True))) if logs else None

    @property
    def totals(self) -> Totals | None:
        times = [
            (x.calls, *(x.calls * x.timings[y].microseconds for y in (x.fastest_peer, OURS)))
            for x in self.cases
            if x.calls and x.fastest_peer and x.score
        ]
        if not times:
            return None
        calls, theirs, ours = zip(*times, strict=True)
        return Totals(sum(calls), sum(theirs), sum(ours), sum(map(min, theirs, ours)))
