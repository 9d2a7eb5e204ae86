"""The input of all estimators: a sequence of scans, which scikit-learn splits like any list."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Run:
    """The regional time series of one BOLD run.

    Parameters
    ----------
    signals : ndarray of shape (n_volumes, n_regions)
        A censored volume is a row of NaN, and a missing region is a column of NaN.
    repetition_time : float
        In seconds.
    name : str, optional
        A label for messages and file names.
    """

    signals: np.ndarray
    repetition_time: float
    name: str = ""


@dataclass(frozen=True)
class Scan:
    """The data of one participant in one session.

    Parameters
    ----------
    fc : ndarray of shape (n_regions, n_regions)
        Pearson's r, with NaN for a missing region.
    sc : ndarray of shape (n_regions, n_regions), optional
        Structural connectivity in any units, with NaN for a missing region.
    runs : tuple of Run, optional
    person : str, optional
        Participant ID. The scans of one participant have a total sample weight of 1. A scan
        without an ID counts as a participant of its own.
    group : str, optional
        Family or site, which inner cross-validation never splits. Defaults to `person`.
    covariates : ndarray of shape (n_covariates,), optional
        Regressed out of the features. NaN marks a missing value.
    """

    fc: np.ndarray
    sc: np.ndarray | None = None
    runs: tuple[Run, ...] = ()
    person: str | None = None
    group: str | None = None
    covariates: np.ndarray | None = None


def compute_participant_weights(scans: Sequence[Scan]) -> np.ndarray:
    """Return sample weights, (n_scans,), that sum to 1 for each participant."""
    return compute_inverse_counts(_encode_labels([scan.person for scan in scans]))


def compute_inverse_counts(indices: np.ndarray) -> np.ndarray:
    """Return weights that sum to 1 for each distinct value of the nonnegative `indices`."""
    return 1 / np.bincount(indices)[indices]


def get_split_groups(scans: Sequence[Scan]) -> np.ndarray:
    """Return each scan's group index, or its participant index if there is only one group."""
    groups = _encode_labels([scan.group or scan.person for scan in scans])
    return groups if groups.any() else _encode_labels([scan.person for scan in scans])


def assign_inner_folds(
    scans: Sequence[Scan], targets: np.ndarray | None, n_folds: int, seed: int
) -> np.ndarray:
    """Return each scan's fold index, below `n_folds`, grouped and stratified by `targets`.

    `targets` are one-hot classes or a value, (n_scans, n_outputs). Unlike scikit-learn's splitters,
    this accepts a class with fewer than `n_folds` members.
    """
    groups = get_split_groups(scans)
    columns = np.zeros((len(scans), 1)) if targets is None else targets.reshape(len(scans), -1)
    strata = columns @ np.arange(1, 1 + columns.shape[1])
    group_means = np.bincount(groups, strata) / np.bincount(groups)
    order = np.lexsort((np.random.default_rng(seed).random(len(group_means)), group_means))
    return (np.argsort(order) % n_folds)[groups]


def subsample_scans(scans: Sequence[Scan], max_scans: int) -> tuple[np.ndarray | slice, list[Scan]]:
    """Return the indices and the scans of a reproducible subsample of at most `max_scans`.

    If that is all scans, the indices are a slice, which selects from an array without a copy.
    """
    if len(scans) <= max_scans:
        return slice(None), list(scans)
    indices = np.random.default_rng(0).permutation(len(scans))[:max_scans]
    return indices, [scans[index] for index in indices]


def _encode_labels(labels: Sequence[str | None]) -> np.ndarray:
    """Number `labels` in order of appearance. Each None gets a number of its own."""
    codes: dict[str | int, int] = {}
    keys = (index if name is None else name for index, name in enumerate(labels))
    return np.array([codes.setdefault(key, len(codes)) for key in keys])
