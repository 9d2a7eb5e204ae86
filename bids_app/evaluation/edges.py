"""Selection of the directed edges most associated with the target, with stability and p-values."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression, Ridge

from bids_app.evaluation.cohort import Cohort
from bids_app.statistics.design import Design
from bids_app.statistics.glm import SIGN_FLIP, fit_glm
from bids_app.statistics.linalg import center_within, compute_basis

EDGES_PER_SIGN = 5  # the paper's five most positive and five most negative
RESAMPLE_COUNT = 50
MIN_STD = 1e-4  # of values from 0 to 1; a smaller standard deviation is rounding error
COLUMNS = ["class", "from", "to", "weight", "stability", "p"]


@dataclass(frozen=True)
class EdgeSelection:
    """A table with `COLUMNS`. If `skip_reason` is set, the table is empty or its `p` is NaN."""

    table: pd.DataFrame
    skip_reason: str | None
    has_sign_flips: bool = False

    @classmethod
    def from_skip_reason(cls, skip_reason: str) -> "EdgeSelection":
        """Return a selection with no edges."""
        return cls(pd.DataFrame(columns=COLUMNS), skip_reason)


def select_edges(
    cohort: Cohort, maps: np.ndarray, design: Design, permutation_count: int, seed: int
) -> EdgeSelection:
    """Select the edges with the most extreme regression weights.

    Parameters
    ----------
    cohort : Cohort
        A cohort with a target.
    maps : ndarray of shape (scans, regions, regions)
        Directed maps; NaN where a region is missing.
    design : Design
        The cohort's design, whose nuisance terms are regressed out of the edges.
    permutation_count, seed : int
        Number of permutations; seed of the permutations and the resampling.

    Returns
    -------
    EdgeSelection
        `weight` is the coefficient of the standardized edge in a logistic or ridge regression,
        positive where the edge is greater in `class`. `stability` is the fraction of random
        halves of the participants that select the edge again. `p` is family-wise over all edges
        and classes.
    """
    edge_mask = (np.isfinite(maps).mean(axis=0) > 0.5) & ~np.eye(maps.shape[1], dtype=bool)
    sources, targets = np.nonzero(edge_mask)
    values = maps.reshape(len(maps), -1).compress(edge_mask.ravel(), axis=1)
    edges = residualize_edges(values, design, cohort.weights)
    if not edges.any():
        return EdgeSelection.from_skip_reason("No edge varies after adjustment.")

    weights = fit_weights(cohort, edges, np.ones(len(edges), bool))
    signs, halves = mark_extremes(weights), draw_halves(cohort, np.random.default_rng(seed))
    matches = (mark_extremes(fit_weights(cohort, edges, half)) == signs for half in halves)
    stability = sum(matches, np.zeros(signs.shape)) / len(halves)
    result = fit_glm(values, design, permutation_count, seed, one_vs_rest=True)
    p_values = result.table["p_fwe"].to_numpy().reshape(weights.shape)

    selected = class_indices, edge_indices = np.nonzero(signs)
    names = np.array(cohort.region_names)
    classes = np.array(cohort.classes[-len(weights) :] or [None])
    table = pd.DataFrame(
        {
            "class": classes[class_indices],
            "from": names[sources[edge_indices]],
            "to": names[targets[edge_indices]],
            "weight": weights[selected],
            "stability": stability[selected],
            "p": p_values[selected],
        }
    )
    table = table.iloc[np.lexsort((-weights[selected], class_indices))].reset_index(drop=True)
    has_sign_flips = bool(result.table["resampling"].eq(SIGN_FLIP).any())
    return EdgeSelection(table, result.skip_reason, has_sign_flips)


def residualize_edges(values: np.ndarray, design: Design, weights: np.ndarray) -> np.ndarray:
    """Regress the nuisance terms out of each column and scale it to unit variance; NaN becomes 0.

    In a within-participant design, each participant's mean is removed as well.
    """
    missing_mask = ~np.isfinite(values)
    values = np.where(missing_mask, np.nanmean(values, axis=0), values).astype(np.float32)
    nuisance = np.column_stack([np.ones(len(values)), design.nuisance])
    if design.within_participants:
        values = center_within(values, design.blocks.participants).astype(np.float32)
        nuisance = center_within(nuisance, design.blocks.participants)
    root_weights = np.sqrt(weights)[:, None]
    basis = (compute_basis(nuisance * root_weights) / root_weights).astype(np.float32)
    weights = weights.astype(np.float32)
    values -= basis @ ((basis.T * weights) @ values)
    values[missing_mask] = 0
    std = np.sqrt(weights @ values**2 / weights.sum())
    return values / np.where(std > MIN_STD, std, np.inf)


def fit_weights(cohort: Cohort, edges: np.ndarray, scan_mask: np.ndarray) -> np.ndarray:
    """Return the coefficients (outcomes, edges) of a regression on the scans in `scan_mask`.

    The penalty grows with the number of edges, which keeps the shrinkage similar across atlases.
    """
    penalty = edges.shape[1]
    model = LogisticRegression(C=1 / penalty) if cohort.classes else Ridge(penalty, solver="lsqr")
    model.fit(edges[scan_mask], cohort.y[scan_mask], cohort.weights[scan_mask])
    return np.atleast_2d(model.coef_)


def mark_extremes(weights: np.ndarray) -> np.ndarray:
    """Mark the largest weights of each row with 1 and the smallest with -1."""
    count = min(EDGES_PER_SIGN, weights.shape[1] // 2)
    order = np.argpartition(weights, [count - 1, -count], axis=1)
    signs = np.zeros(weights.shape, np.int8)
    np.put_along_axis(signs, order[:, :count], -1, axis=1)
    np.put_along_axis(signs, order[:, -count:], 1, axis=1)
    return signs


def draw_halves(cohort: Cohort, rng: np.random.Generator) -> list[np.ndarray]:
    """Return scan masks with half of the participants, stratified by the classes that they have."""
    participants = cohort.participant_indices
    labels = pd.Series(cohort.y if cohort.classes else np.zeros(len(participants)))
    strata = pd.factorize(labels.groupby(participants).agg(frozenset))[0]
    members = [np.flatnonzero(strata == stratum) for stratum in np.unique(strata)]
    halves = (
        [rng.permutation(indices)[len(indices) // 2 :] for indices in members]
        for _ in range(RESAMPLE_COUNT)
    )
    return [np.isin(participants, np.concatenate(half)) for half in halves]
