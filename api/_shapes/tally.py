"""What a file held: its cases with their counts, and the lines that were skipped."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path

from epigemm._cases import Case
from epigemm._shapes.entries import Entry, Fields
from epigemm._shapes.table import NO_HEADER
from epigemm.spec.errors import UsageError, UsageTypeError, brief

FORMATS = {
    "shapes": "shapes files",
    "tunableop": "PyTorch TunableOp's CSV",
    "hipblaslt": "hipblaslt-bench lines and hipBLASLt's YAML profiles",
    "rocblas": "rocblas-bench lines and rocBLAS's YAML profiles",
    "aiter": "AITER's CSV",
    "ckprofiler": "ckProfiler lines",
    "iree": "iree-kernel-benchmark's results",
    "record": "what EPIGEMM_RECORD writes",
}
KNOWN_FORMATS = f"epigemm reads {', '.join(f'{y} ({x})' for x, y in FORMATS.items())}"

_MOST_REASONS = 20


@dataclass(slots=True)
class Lines:
    first: int
    count: int = 1

    def __add__(self, other: "Lines | None") -> "Lines":
        return Lines(min(self.first, other.first), self.count + other.count) if other else self


@dataclass
class Shapes:
    path: Path
    flags: Fields
    calls: dict[Case, int] = field(default_factory=dict)
    formats: dict[str, None] = field(default_factory=dict)
    hint: str = ""
    _lines: dict[Case, Lines] = field(default_factory=dict)
    _skipped: dict[str, Lines] = field(default_factory=dict)  # by their reason
    _defaults: dict[str, str] = field(default_factory=dict)

    @property
    def is_log(self) -> bool:
        """Whether a program wrote it. A shapes file can be mended, so its faults are errors."""
        return "shapes" not in self.formats

    def add(self, format: str, entry: Entry, lines: Lines) -> None:
        self.formats[format] = None
        self.calls[entry.case] = self.calls.get(entry.case, 0) + entry.calls * lines.count
        self._lines[entry.case] = lines + self._lines.get(entry.case)
        self._defaults = {**entry.defaults, **self._defaults}

    def skip(self, reason: str, lines: Lines) -> None:
        self._skipped[reason] = lines + self._skipped.get(reason)

    def usable(self, check: Callable[[Case], None]) -> list[Case]:
        """The cases that `check` does not refuse."""
        cases = []
        for case in self.calls:
            try:
                check(case)
                cases.append(case)
            except (UsageError, UsageTypeError) as reason:
                if not self.is_log:
                    raise UsageError(f"{self.path}: {case.problem}: {reason}") from None
                self.skip(str(reason), self._lines[case])
        self.require_some(cases)
        return cases

    def require_some(self, cases: Collection[Case]) -> None:
        if not cases:
            reasons = (
                "; ".join(self._reasons()) or f"{NO_HEADER} above any row, and no line of a log"
            )
            raise UsageError(f"{self.path}: nothing in it can be run: {reasons}. {KNOWN_FORMATS}")

    def remarks(self) -> list[str]:
        """How the file was understood."""
        found = []
        if self.is_log:
            counts = f"{len(self.calls)} problem(s) in {sum(self.calls.values())} call(s)"
            found.append(f"{counts}, from {', '.join(self.formats)}")
        if self._defaults:
            used = (f"-{x}={brief(y) if ' ' in y else y}" for x, y in self._defaults.items())
            found.append(f"defaults for what it leaves out: {' '.join(used)}")
        if unused := [f"-{name}" for name in self.flags if name not in self._defaults]:
            found.append(f"it leaves nothing to {' or '.join(unused)}, so that was not used")
        return [f"{self.path}: {message}" for message in found]

    def warnings(self) -> list[str]:
        return [f"{self.path}: {message}" for message in (*self._reasons(), self.hint) if message]

    def _reasons(self) -> list[str]:
        ranked = sorted(self._skipped.items(), key=lambda item: -item[1].count)
        found = [
            f"skipped {lines.count} line(s), the first at line {lines.first}: {reason}"
            for reason, lines in ranked[:_MOST_REASONS]
        ]
        if rest := ranked[_MOST_REASONS:]:
            count = sum(lines.count for _, lines in rest)
            found.append(f"skipped {count} more line(s), for {len(rest)} other reason(s)")
        return found
