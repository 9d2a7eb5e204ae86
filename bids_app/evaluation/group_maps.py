"""Group means of directed connectivity maps."""

import numpy as np

from bids_app.evaluation.cohort import Cohort


def compute_group_maps(
    cohort: Cohort, strengths: np.ndarray, directions: np.ndarray
) -> dict[str, np.ndarray]:
    """Average maps over the participants of each class, or of each half of a median split.

    Parameters
    ----------
    cohort : Cohort
        Without a target, all participants form one group.
    strengths, directions : ndarray of shape (n_scans, n_regions, n_regions)

    Returns
    -------
    arrays : dict of ndarray
        `groups` (labels), `maps` and `directions` (n_groups, n_regions, n_regions), and with
        several groups the `difference` of the last and the first map.
    """
    labels, group_indices = list(cohort.classes) or ["all"], np.zeros(len(strengths))
    if cohort.classes:
        group_indices = cohort.y
    elif cohort.target:
        median = np.median(cohort.y)
        labels, group_indices = [f"up to {median:g}", f"over {median:g}"], cohort.y > median
    group_weights = [cohort.weights * (group_indices == index) for index in range(len(labels))]
    maps = np.array([average_maps(strengths, weights) for weights in group_weights])
    arrays = {
        "groups": np.array(labels),
        "maps": maps,
        "directions": np.array([average_maps(directions, weights) for weights in group_weights]),
    }
    return arrays | ({"difference": maps[-1] - maps[0]} if len(labels) > 1 else {})


def average_maps(maps: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean over the first axis, ignoring NaN, as float32."""
    total = np.einsum("s,s...->...", weights, np.nan_to_num(maps))
    with np.errstate(invalid="ignore"):
        return (total / np.einsum("s,s...->...", weights, np.isfinite(maps))).astype(np.float32)
