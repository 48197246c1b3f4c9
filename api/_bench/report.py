"""A run as a table, as JSON and as a plot."""

import io
import json
import statistics
from dataclasses import asdict
from typing import Any

from epigemm._bench.results import BARE, OURS, CaseResult, Run, Totals

_NO_VALUE = "-"
_MOST_LISTED = 10


def _number(value: float | None) -> str:
    return _NO_VALUE if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    ]


def _listed(names: list[str]) -> str:
    rest = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")


def table(run: Run) -> str:
    names = list(dict.fromkeys(name for case in run.cases for name in case.timings))

    def times(case: CaseResult, field: str) -> list[str]:
        return [_number(getattr(case.timings.get(name), field, None)) for name in names]

    is_weighted = any((case.calls or 1) > 1 for case in run.cases)
    rows = [["case", *["calls"] * is_weighted, "floor", *names, "of floor", "score"]]
    for case in run.cases:
        share = f"{case.floor_microseconds / case.timings[OURS].microseconds:.0%}"
        score = f"{case.score:.2f}" if case.score else _NO_VALUE
        floor, calls = _number(case.floor_microseconds), [str(case.calls or 1)] * is_weighted
        rows.append([case.name, *calls, floor, *times(case, "microseconds"), share, score])
    ceilings = ", ".join(
        f"{rate / 1e9:.0f} GB/s" if kind == "bytes" else f"{kind} {rate / 1e9:.0f} GFLOP/s"
        for kind, rate in run.ceilings.items()
    )
    lines = [f"{run.device}; measured ceilings: {ceilings}"]
    lines += ["", "Time, in microseconds", *_aligned(rows)]
    if mean := run.geometric_mean:
        title = "Geometric mean of the scores (the fastest peer's time over ours)"
        lines += ["", f"{title}{', weighted by the calls' * is_weighted}: {mean:.2f}"]
    if totals := run.totals:
        lines += _savings(totals, sum(case.calls or 0 for case in run.cases))
    if ratios := [f"{x.name} {1 / y:.3f}" for x in run.cases if (y := x.score_against(BARE))]:
        lines += ["", f"Our time over that of the bare product: {_listed(ratios)}"]
    if any(case.timings[OURS].wall_microseconds for case in run.cases):
        rows = [["case", *names, "our host time"]]
        for case in run.cases:
            host = _number(case.timings[OURS].host_microseconds)
            rows.append([case.name, *times(case, "wall_microseconds"), host])
        lines += ["", "Wall time for each of many calls back to back", *_aligned(rows)]
    reasons: dict[str, list[str]] = {}
    for case in run.cases:
        for name, reason in case.left_out.items():
            reasons.setdefault(f"{name} ({reason})", []).append(case.name)
    lines += [""] * bool(reasons) + [f"Left out: {x}: {_listed(y)}" for x, y in reasons.items()]
    for sweep in dict.fromkeys(case.place.sweep for case in run.cases if case.place):
        lines += _sweep(sweep, [x for x in run.cases if x.place and x.place.sweep == sweep])
    return "\n".join(lines)


def _savings(totals: Totals, all_calls: int) -> list[str]:
    def saved(microseconds: float) -> str:
        less = totals.peer_microseconds - microseconds
        share = abs(less) / totals.peer_microseconds
        return f"{_duration(abs(less))} ({share:.1%}) {'saved' if less >= 0 else 'lost'}"

    counted = f"{totals.calls} of the " * (totals.calls < all_calls) or "the "
    lines = [
        f"Time of {counted}{all_calls} logged call(s): {_duration(totals.peer_microseconds)} with "
        f"the fastest peers, and {_duration(totals.our_microseconds)} with epigemm, so "
        f"{saved(totals.our_microseconds)}"
    ]
    if totals.best_microseconds < totals.our_microseconds:
        lines.append(f"With epigemm only where it is faster: {saved(totals.best_microseconds)}")
    return lines


def _duration(microseconds: float) -> str:
    unit, size = next(x for x in (("s", 1e6), ("ms", 1e3), ("us", 0)) if microseconds >= x[1])
    return f"{_number(microseconds / (size or 1))} {unit}"


def _sweep(title: str, cases: list[CaseResult]) -> list[str]:
    """The scores with a column for each value of the open size, then their means and the least."""
    scores = {(x.place.line, x.place.value): f"{x.score:.2f}" for x in cases if x.place and x.score}
    if not scores:
        return []
    shapes, values = (list(dict.fromkeys(keys)) for keys in zip(*scores, strict=True))
    grid = [[shape, *(scores.get((shape, x), _NO_VALUE) for x in values)] for shape in shapes]
    peers = list(dict.fromkeys(name for case in cases for name in case.timings if name != OURS))
    against = {peer: [(x.score_against(peer), x.name) for x in cases] for peer in peers}
    if len(peers) > 1:
        against["the fastest peer"] = [(x.score, x.name) for x in cases]
    rows = [["against", "cases", "geometric mean", "least", "at"]]
    for peer, pairs in against.items():
        known = {name: score for score, name in pairs if score}
        mean, worst = statistics.geometric_mean(known.values()), min(known, key=known.__getitem__)
        rows.append([peer, str(len(known)), f"{mean:.3f}", f"{known[worst]:.3f}", worst])
    return ["", f"Scores of {title}", *_aligned([["MxNxK", *values], *grid]), "", *_aligned(rows)]


def to_json(run: Run) -> str:
    document: Any = {"version": 1, **asdict(run), "geometric_mean": run.geometric_mean}
    document["totals"] = run.totals and asdict(run.totals)
    for entry, case in zip(document["cases"], run.cases, strict=True):
        entry |= {"fastest_peer": case.fastest_peer, "score": case.score}
    return json.dumps(document, indent=1) + "\n"


def plot(run: Run, file_format: str) -> bytes:
    from matplotlib.figure import Figure

    cases = [case for case in run.cases if case.score][::-1]
    figure = Figure(figsize=(7.5, 1.3 + 0.32 * len(cases)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(range(len(cases)), [case.score for case in cases], color="#2a6f97", zorder=2)
    labels = [f"{case.score:.2f}  ({case.fastest_peer})" for case in cases]
    axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.set_yticks(range(len(cases)), [case.name for case in cases], parse_math=False)
    axes.axvline(1, color="#c1121f", linewidth=1, zorder=3)
    axes.set_xlim(0, 1.35 * max((case.score or 1 for case in cases), default=1))
    axes.set_xlabel("fastest peer's time / epigemm's time")
    axes.set_title(f"{run.device}: geometric mean {run.geometric_mean or 0:.2f}", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    figure.savefig(image, format=file_format, dpi=130)
    return image.getvalue()
