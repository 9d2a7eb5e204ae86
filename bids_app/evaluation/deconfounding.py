"""Adjustment of scores for the nuisance terms.

Regressing a confound out of the features leaves its nonlinear effects, which a model can learn.
So the scoring is adjusted too: classes are weighted to have equal confounds, and a numeric target
loses the part that the confounds predict. Both use a cross-fitted model of the target that never
sees a connectome, a prediction, or the participant whom it is applied to.
"""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression, RidgeCV

from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.nuisance import build_cohort_design, get_nuisance_table
from bids_app.statistics.design import Design
from bids_app.statistics.linalg import center_within, compute_basis
from bids_app.statistics.permutations import DesignError

PARTICIPANTS_PER_KNOT = 30
MAX_KNOT_COUNT = 5
CROSS_FIT_FOLD_COUNT = 5
INVERSE_PENALTY = 3.0  # weak, because shrinkage leaves imbalance; finite, for separable classes
RIDGE_PENALTIES = np.logspace(-2, 4, 7)
MIN_PROPENSITY = 1e-6
# Below this fraction of the target's variance, the residual is mostly model misfit.
MIN_RESIDUAL_FRACTION = {"classification": 0.05, "regression": 0.001}


@dataclass(frozen=True)
class ScoringAdjustment:
    """Each scan's target as it is scored, and the factor on its weight; both (scans,)."""

    target: np.ndarray
    weight_factors: np.ndarray


def build_spline_design(cohort: Cohort) -> Design:
    """Build the cohort's design, with a linear spline for each numeric nuisance term.

    Raises
    ------
    DesignError
        If the nuisance terms determine the target, or one of its classes, almost entirely.
    """
    # Redundant covariates do not harm a prediction, so they enter like automatic terms.
    covariates = cohort.covariates.reindex(cohort.table.index)
    design = build_cohort_design(replace(cohort, covariates=pd.DataFrame()), covariates)
    if not design.nuisance_terms:
        return design
    knot_count = min(cohort.participant_count // PARTICIPANTS_PER_KNOT, MAX_KNOT_COUNT)
    numeric_terms = get_nuisance_table(cohort).select_dtypes("number")
    hinges = [expand_hinges(values, knot_count) for values in numeric_terms.to_numpy(float).T]
    design = replace(design, nuisance=np.hstack([design.nuisance, *hinges]))

    centered = center_columns(encode_target(cohort), design)
    basis = compute_basis(center_columns(design.nuisance, design))
    residual_squares = np.sum((centered - basis @ (basis.T @ centered)) ** 2, axis=0)
    fraction = MIN_RESIDUAL_FRACTION[str(cohort.task)]
    if np.any(residual_squares < fraction * np.sum(centered**2, axis=0)):
        raise DesignError(
            f"The nuisance terms ({', '.join(design.nuisance_terms)}) explain over "
            f"{100 * (1 - fraction):g}% of the variance of the target, or of one of its classes, "
            "so its effect cannot be separated from theirs."
        )
    return design


def compute_scoring_adjustment(cohort: Cohort) -> ScoringAdjustment:
    """Adjust the scoring for the cohort's nuisance terms.

    Without nuisance terms nothing changes. If they determine the target, every weight is 0.
    """
    y, unit_factors = cohort.y, np.ones(len(cohort.scans))
    if not cohort.confounds and cohort.covariates.columns.empty:
        return ScoringAdjustment(y, unit_factors)
    try:
        design = build_spline_design(cohort)
    except DesignError:
        return ScoringAdjustment(y, 0 * unit_factors)
    if not design.nuisance_terms:
        return ScoringAdjustment(y, unit_factors)
    expected = _cross_fit_target(cohort, design)
    if not cohort.classes:
        return ScoringAdjustment(y - expected[:, 0], unit_factors)
    return ScoringAdjustment(y, _compute_overlap_weights(cohort, design, expected))


def encode_target(cohort: Cohort) -> np.ndarray:
    """Return the target as (scans, outputs): an indicator for every class, or the number."""
    return np.eye(len(cohort.classes))[cohort.y] if cohort.classes else cohort.y[:, None]


def center_columns(columns: np.ndarray, design: Design) -> np.ndarray:
    """Subtract the mean, or each participant's mean in a within-participant design."""
    if design.within_participants and columns.size:
        return center_within(columns, design.blocks.participants)
    return columns - columns.mean(axis=0)


def expand_hinges(values: np.ndarray, knot_count: int) -> np.ndarray:
    """Return standardized hinge functions (scans, knots) at quantiles of the distinct values."""
    distinct_values = np.unique(values[np.isfinite(values)])
    if len(distinct_values) < 3:
        return np.empty((len(values), 0))
    quantiles = np.linspace(0, 1, knot_count + 2)[1:-1]
    knots = np.unique(np.quantile(distinct_values[1:-1], quantiles, method="nearest"))
    hinges = np.fmax(values[:, None] - knots, 0)
    return (hinges - hinges.mean(axis=0)) / hinges.std(axis=0)


def _cross_fit_target(cohort: Cohort, design: Design) -> np.ndarray:
    """Predict each scan's target from the nuisance terms, by a model of other participants.

    Returns
    -------
    ndarray of shape (scans, outputs)
        The probability of each class, or the deviation from the training mean.
    """
    y, weights, nuisance = cohort.y, cohort.weights, design.nuisance
    _, first_scans = np.unique(cohort.participant_indices, return_index=True)
    order = np.lexsort((nuisance[first_scans, 0], y[first_scans], design.blocks.sites[first_scans]))
    folds = (np.argsort(order) % CROSS_FIT_FOLD_COUNT)[cohort.participant_indices]
    expected = np.zeros((len(y), len(cohort.classes) or 1))
    for fold in np.unique(folds):
        train, test = folds != fold, np.flatnonzero(folds == fold)
        if not cohort.classes:
            ridge = RidgeCV(RIDGE_PENALTIES).fit(nuisance[train], y[train], weights[train])
            training_mean = np.average(y[train], weights=weights[train])
            expected[test, 0] = ridge.predict(nuisance[test]) - training_mean
        elif len(np.unique(y[train])) > 1:
            model = LogisticRegression(C=INVERSE_PENALTY, solver="newton-cholesky")
            model.fit(nuisance[train], y[train], weights[train])
            expected[np.ix_(test, model.classes_)] = model.predict_proba(nuisance[test])
    return expected


def _compute_overlap_weights(
    cohort: Cohort, design: Design, propensities: np.ndarray
) -> np.ndarray:
    """Return generalized overlap weights (Li and Li, 2019) that keep each class's total weight."""
    present_classes, y = np.unique(cohort.y, return_inverse=True)
    inverses = 1 / propensities[:, present_classes].clip(MIN_PROPENSITY)
    factors = inverses[np.arange(len(y)), y] / inverses.sum(axis=1)
    factors *= pd.Series(y).groupby(design.blocks.sites).transform("nunique").to_numpy() > 1
    scales = np.bincount(y, cohort.weights) / np.bincount(y, cohort.weights * factors)
    return factors * scales[y]
