"""What a check found."""

from dataclasses import dataclass
from enum import StrEnum

from epigemm._validation import Verdict


class Status(StrEnum):
    PASSED = "ok"
    FAILED = "FAILED"
    SKIPPED = "skipped"  # it does not apply to this machine
    MISSING = "missing"  # there is no compiler, and no library has its kernel


@dataclass(frozen=True)
class Outcome:
    status: Status
    remark: str = ""

    @staticmethod
    def of(verdict: Verdict, call: str) -> "Outcome":
        if verdict.passed:
            return Outcome(Status.PASSED)
        remark = f"{verdict.wrong} elements are wrong at {call}; {verdict.first_wrong}"
        return Outcome(Status.FAILED, remark)
