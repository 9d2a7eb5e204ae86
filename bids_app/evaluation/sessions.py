"""Quality control of runs, and the combination of a session's runs into one scan."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from bids_app.models.scans import Run, Scan

MAX_CORRELATION = 1 - 1e-7  # keeps Fisher's z finite
COLUMNS = ["participant_id", "session_id", "name", "mean_fd", "minutes", "without_t1w"]


@dataclass(frozen=True)
class Connectome:
    """One run's FC (stage `func`) or SC (`dwi`), with its signals and its quality metrics."""

    stage: str
    name: str
    participant: str
    session: str | None
    matrix: np.ndarray
    signals: Run | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    without_t1w: bool = False  # registered directly to the template

    @property
    def mean_fd(self) -> float:
        """Mean framewise displacement in mm; NaN where unknown."""
        return self.metrics.get("mean_fd", np.nan)

    @property
    def minutes(self) -> float:
        """The duration after censoring; NaN where unknown."""
        return self.metrics.get("minutes", np.nan)


def find_low_quality_runs(
    runs: Sequence[Connectome], max_mean_fd: float, min_minutes: float
) -> dict[tuple[str, str], str]:
    """Find the runs that fail quality control.

    Parameters
    ----------
    runs : sequence of Connectome
    max_mean_fd : float
        The limit on each BOLD run's mean framewise displacement, in mm.
    min_minutes : float
        The required total duration of a session's remaining BOLD runs, after censoring.

    Returns
    -------
    reasons : dict
        The exclusion reason of each failing run, by (stage, name).
    """
    reasons = {}
    for run in runs:
        if not np.nan_to_num(np.triu(run.matrix, 1)).any():
            reasons[run.stage, run.name] = "The matrix has no nonzero edge."
        elif run.stage == "func" and run.mean_fd > max_mean_fd:
            reasons[run.stage, run.name] = (
                f"Mean framewise displacement is {run.mean_fd:.3f} mm, over --max-mean-fd "
                f"{max_mean_fd:g}."
            )
    low_motion_runs = (
        run for run in runs if run.stage == "func" and (run.stage, run.name) not in reasons
    )
    for session in _group_by_session(low_motion_runs):
        if (minutes := sum(run.minutes for run in session)) < min_minutes:
            reason = f"Only {minutes:.2f} minutes remain, under --min-minutes {min_minutes:g}."
            reasons |= {(run.stage, run.name): reason for run in session}
    return reasons


def combine_runs(runs: Iterable[Connectome]) -> tuple[list[Scan], pd.DataFrame]:
    """Average the runs of each session.

    Parameters
    ----------
    runs : iterable of Connectome

    Returns
    -------
    scans : list of Scan
        One for each session, sorted by participant and session. Without BOLD, FC is all NaN.
    table : DataFrame
        The metadata of each scan, as in `Cohort.table`.
    """
    scans, rows = [], []
    for session in _group_by_session(runs):
        bold_runs = [run for run in session if run.stage == "func"]
        sc_matrices = [run.matrix for run in session if run.stage == "dwi"]
        first_run = (bold_runs or session)[0]
        fc = average_fc([run.matrix for run in bold_runs] or [first_run.matrix * np.nan])
        sc = _average_matrices(sc_matrices) if sc_matrices else None
        signals = tuple(run.signals for run in bold_runs if run.signals)
        scans.append(Scan(fc, sc, signals, first_run.participant))

        entities = first_run.name.split("_")
        name = "_".join(
            entity for entity in entities if all(entity in run.name.split("_") for run in bold_runs)
        )
        run_fds = [run.mean_fd for run in bold_runs if run.mean_fd >= 0]
        mean_fd = sum(run_fds) / len(run_fds) if run_fds else np.nan
        minutes = sum(run.minutes for run in bold_runs) if bold_runs else np.nan
        without_t1w = int(any(run.without_t1w for run in session))
        session_id = first_run.session or np.nan
        rows.append((first_run.participant, session_id, name, mean_fd, minutes, without_t1w))
    table = pd.DataFrame(rows, columns=COLUMNS).astype({"session_id": object})
    return scans, table.assign(missing_regions=[count_missing_regions(scan.fc) for scan in scans])


def count_missing_regions(fc: np.ndarray) -> int:
    """Return the number of regions with no signal, which have NaN on the diagonal of `fc`."""
    return int(np.isnan(fc.diagonal()).sum())


def correlate_time_series(signals: np.ndarray) -> np.ndarray:
    """Compute FC from regional time series.

    Parameters
    ----------
    signals : ndarray of shape (n_volumes, n_regions)
        A censored volume is a row of NaN.

    Returns
    -------
    fc : ndarray of shape (n_regions, n_regions)
        Pearson's r; NaN for a missing or constant region.
    """
    # Matrix products would be faster, but round differently between machines, and a saved
    # analysis identifies its training scans by a hash of their FC.
    return pd.DataFrame(signals).corr().to_numpy()


def average_fc(matrices: Sequence[np.ndarray]) -> np.ndarray:
    """Average correlations as Fisher's z. Each edge is the mean of the runs that have it."""
    if len(matrices) == 1:
        return matrices[0]
    z = [
        np.arctanh(matrix.astype(float).clip(-MAX_CORRELATION, MAX_CORRELATION))
        for matrix in matrices
    ]
    fc = np.tanh(_average_matrices(z))
    np.fill_diagonal(fc, np.sign(fc.diagonal()))
    return fc


def compute_mean_matrix(matrices: Iterable[np.ndarray], weights: Iterable[float]) -> np.ndarray:
    """Return the weighted mean of each entry's non-NaN values, without stacking the matrices."""
    total, count = np.zeros(()), np.zeros(())
    for matrix, weight in zip(matrices, weights, strict=True):
        valid_mask = ~np.isnan(matrix)
        total, count = total + weight * np.where(valid_mask, matrix, 0), count + weight * valid_mask
    return total / np.where(count > 0, count, np.nan)


def _average_matrices(matrices: Sequence[np.ndarray]) -> np.ndarray:
    return compute_mean_matrix(matrices, np.ones(len(matrices))).astype(np.float32)


def _group_by_session(runs: Iterable[Connectome]) -> list[list[Connectome]]:
    sessions = defaultdict(list)
    for run in runs:
        sessions[run.participant, run.session or ""].append(run)
    return [sessions[key] for key in sorted(sessions)]
