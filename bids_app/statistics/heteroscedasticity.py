"""Corrections for an error variance that depends on the tested term.

If the smaller of two classes has the larger variance, both Student's test and the permutation
test reject too often. Each observation's variance is estimated from all features together, which
is far more precise than a variance for each class and feature.
"""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from bids_app.device import compute_batch_size
from bids_app.statistics.contrasts import Contrast
from bids_app.statistics.linalg import RANK_TOLERANCE, center_within, sum_within

# Without this evidence, t and its parametric p are those of ordinary least squares. A smaller
# factor is negligible, as in any balanced design.
CORRECTION_ALPHA, MIN_CORRECTED_FACTOR = 0.01, 1.05
# The maximum statistic is far more sensitive, and sign flips are valid with equal variances too.
SIGN_FLIP_ALPHA, MIN_SIGN_FLIP_FACTOR = 0.05, 1.01
MAX_UNIT_LEVERAGE = 0.75  # a sum over a large cluster overstates its leverage, and can exceed 1


@dataclass(frozen=True)
class VarianceInflation:
    """The `factor` by which a contrast's variance groups understate its sampling variance.

    `p` tests whether the observations' variances increase with their leverage on the tested term,
    in the manner of Breusch and Pagan (1979).
    """

    factor: float = 1.0
    p: float = 1.0

    @property
    def correction(self) -> float:
        """The factor on the variances of the estimates: 1 without strong evidence."""
        is_corrected = self.p <= CORRECTION_ALPHA and self.factor > MIN_CORRECTED_FACTOR
        return self.factor if is_corrected else 1.0

    @property
    def requires_sign_flips(self) -> bool:
        """Whether the residuals are not exchangeable, so that permutations would be liberal."""
        return self.p <= SIGN_FLIP_ALPHA and self.factor > MIN_SIGN_FLIP_FACTOR


def estimate_variance_inflation(
    residuals: np.ndarray, basis: np.ndarray, null_df: np.ndarray, contrast: Contrast
) -> VarianceInflation:
    """Compare the observations' variances with those that the contrast's variance groups imply.

    Parameters
    ----------
    residuals : ndarray of shape (observations, features)
        Residuals of the null model, 0 where missing.
    basis : ndarray of shape (observations, rank)
        Orthonormal basis of the tested term, orthogonal to the null model.
    null_df : ndarray of shape (observations,)
        1 minus each observation's leverage in the null model.
    contrast : Contrast

    Returns
    -------
    VarianceInflation
    """
    leverage = np.sum(basis**2, axis=1)
    mean_squares = _average_squared_errors(residuals, basis)
    mask = (null_df - leverage > RANK_TOLERANCE) & (mean_squares > 0)
    units, groups = (
        np.unique(labels[mask], return_inverse=True)[1]
        for labels in (contrast.units, contrast.variance_groups)
    )
    if units.max(initial=0) < 2:
        return VarianceInflation()
    leverage, df, mean_squares = leverage[mask], (null_df - leverage)[mask], mean_squares[mask]
    variances = mean_squares / df
    group_variances = (np.bincount(groups, mean_squares) / np.bincount(groups, df))[groups]
    if leverage @ variances <= MIN_SIGN_FLIP_FACTOR * (leverage @ group_variances):
        return VarianceInflation()
    # The cube root makes a variance estimate nearly normal (Wilson and Hilferty, 1931).
    columns = np.column_stack([leverage, np.cbrt(variances / group_variances)])
    unit_sums = sum_within(center_within(columns, groups), units)
    p = stats.pearsonr(*unit_sums.T, alternative="greater").pvalue
    return VarianceInflation(float(leverage @ variances / (leverage @ group_variances)), float(p))


def draw_sign_flips(contrast: Contrast, nuisance: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Draw the weights of a wild bootstrap, under which each observation keeps its variance.

    Parameters
    ----------
    contrast : Contrast
    nuisance : ndarray of shape (observations, columns)
        Orthonormal basis of the nuisance terms, net of the intercepts.
    count, seed : int
        Number and seed of the draws.

    Returns
    -------
    ndarray of shape (count, observations)
        A random sign for each participant or cluster, divided by `sqrt(1 - leverage)` to restore
        the variance that the null model absorbed (Davidson and Flachaire, 2008).
    """
    leverage = np.sum(nuisance**2, axis=1)
    if not contrast.within_participants:  # a participant's own intercept is flipped with its rows
        leverage += 1 / np.bincount(contrast.intercept_groups)[contrast.intercept_groups]
    scales = (1 - np.bincount(contrast.units, leverage).clip(max=MAX_UNIT_LEVERAGE)) ** -0.5
    signs = np.random.default_rng(seed).choice([-1, 1], (count, len(scales)))
    return (signs * scales).astype(np.float32)[:, contrast.units]


def _average_squared_errors(residuals: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return each observation's mean squared full-model residual over standardized features."""
    sums, counts = np.zeros((2, len(residuals)))
    basis, chunk_size = basis.astype(residuals.dtype), compute_batch_size(len(residuals), "cpu")
    for start in range(0, residuals.shape[1], chunk_size):
        chunk = residuals[:, start : start + chunk_size]
        observed_mask = chunk != 0
        squares = (chunk - basis @ (basis.T @ chunk)) ** 2 * observed_mask
        sums += squares @ (observed_mask.sum(axis=0) / (squares.sum(axis=0) + RANK_TOLERANCE))
        counts += observed_mask.sum(axis=1)
    return sums / np.maximum(counts, 1)
