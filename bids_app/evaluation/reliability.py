"""Split-half and between-session reliability of connectivity maps."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from bids_app.evaluation.metrics import normalize_rows
from bids_app.models.scans import Run

MAX_SPLIT_HALF_PARTICIPANTS = 40  # enough for a mean; each costs two more maps


def split_halves(run: Run) -> list[Run]:
    """Split `run` into two parts with equal numbers of uncensored volumes."""
    volume_counts = np.isfinite(run.signals).any(axis=1).cumsum()
    split_index = np.searchsorted(volume_counts, volume_counts[-1] // 2, side="right")
    return [replace(run, signals=half) for half in np.split(run.signals, [split_index])]


def compute_agreement(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """Compare two maps of each participant, over the edges that are finite in all.

    Parameters
    ----------
    first, second : ndarray of shape (n_participants, n_regions, n_regions)

    Returns
    -------
    mean_r : float
        The mean correlation between a participant's two maps.
    identification_rate : float
        The fraction of maps whose most similar map in the other set is the same participant's.
    """
    edge_mask = np.isfinite(first).all(axis=0) & np.isfinite(second).all(axis=0)
    np.fill_diagonal(edge_mask, False)
    participant_count = len(first)
    if participant_count == 0 or edge_mask.sum() <= 2:
        return np.nan, np.nan
    similarity = normalize_rows(first[:, edge_mask]) @ normalize_rows(second[:, edge_mask]).T
    matches = [similarity.argmax(axis) == np.arange(participant_count) for axis in (0, 1)]
    identification_rate = float(np.mean(matches)) if participant_count > 1 else np.nan
    return similarity.diagonal().mean(), identification_rate


def compute_reliability(
    participant_indices: np.ndarray,
    runs: Sequence[Run],
    measures: dict[str, np.ndarray],
    compute_measures: Callable[[list[Run]], dict[str, np.ndarray]],
) -> pd.DataFrame:
    """Compute the split-half and between-session reliability of several kinds of map.

    Parameters
    ----------
    participant_indices : ndarray of shape (n_scans,)
        Each scan's participant index. A participant's first two scans are compared.
    runs : sequence of Run
        One run of each scan, for the split halves.
    measures : dict of ndarray of shape (n_scans, n_regions, n_regions)
        The scans' maps, by name.
    compute_measures : callable
        Computes the same dictionary for a list of runs.

    Returns
    -------
    table : DataFrame
        One row for each of `measures`.
    """
    participant_rows = list(
        pd.Series(participant_indices).groupby(participant_indices).indices.values()
    )
    sample = participant_rows[:: -(-len(participant_rows) // MAX_SPLIT_HALF_PARTICIPANTS)]
    halves = compute_measures([half for rows in sample for half in split_halves(runs[rows[0]])])
    first, second = (
        np.array([rows[:2] for rows in participant_rows if len(rows) > 1], int).reshape(-1, 2).T
    )
    rows = [
        (
            name,
            *compute_agreement(halves[name][::2], halves[name][1::2]),
            *compute_agreement(maps[first], maps[second]),
            len(sample),
            len(first),
        )
        for name, maps in measures.items()
    ]
    columns = ["split_half_r", "split_half_identification"]
    columns += ["between_session_r", "between_session_identification"]
    return pd.DataFrame(rows, columns=["measure", *columns, "people", "people_with_sessions"])
