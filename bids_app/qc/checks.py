"""The result of a processing stage: QC checks, metrics, executed steps and plot data."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np


class QCStatus(StrEnum):
    """The status of a QC check, in order of increasing severity.

    `SKIPPED` marks a correction that was not applied. It does not affect the status of the scan.
    """

    SKIPPED = "skipped"
    PASS = "pass"
    CHECK = "check"
    FAIL = "fail"


@dataclass(frozen=True)
class QCCheck:
    """One check, such as `QCCheck("Head motion", QCStatus.PASS, "Mean FD is 0.11 mm.")`."""

    name: str
    status: QCStatus
    reason: str


def build_check(name: str, needs_review: bool, reason: str, advice: str = "") -> QCCheck:
    """Return a check that passes, or one with the status `CHECK` and `advice` after `reason`."""
    if needs_review:
        return QCCheck(name, QCStatus.CHECK, f"{reason} {advice}".rstrip())
    return QCCheck(name, QCStatus.PASS, reason)


@dataclass(frozen=True)
class StageResult:
    """The QC checks and provenance of one stage for one scan.

    Attributes
    ----------
    checks : list of QCCheck
        The checks that ran, in order.
    metrics : dict of str to float
        Columns of the quality table; see `bids_app.qc.metrics`.
    steps : dict of str to dict
        Parameters of each step that ran, from which the methods text is rendered.
    plot_data : dict of str to ndarray
        Small arrays for the report's figures. Images must exclude the face.
    """

    checks: list[QCCheck]
    metrics: dict[str, float] = field(default_factory=dict)
    steps: dict[str, dict[str, Any]] = field(default_factory=dict)
    plot_data: dict[str, np.ndarray] = field(default_factory=dict)

    def __or__(self, other: "StageResult") -> "StageResult":
        """Merge two partial results. For duplicate keys, `other` takes precedence."""
        return StageResult(
            self.checks + other.checks,
            self.metrics | other.metrics,
            self.steps | other.steps,
            self.plot_data | other.plot_data,
        )

    @property
    def failure_reason(self) -> str:
        """The reasons of the failed checks."""
        return " ".join(check.reason for check in self.checks if check.status is QCStatus.FAIL)

    @property
    def status(self) -> QCStatus:
        """The most severe status among the checks."""
        statuses = [QCStatus.PASS, *(check.status for check in self.checks)]
        return max(statuses, key=list(QCStatus).index)
