"""ComBat with parametric empirical Bayes priors (Johnson et al., 2007; Fortin et al., 2018)."""

import numpy as np
from numpy.typing import ArrayLike

from bids_app.statistics.estimation import iterate_complete_blocks
from bids_app.statistics.linalg import RANK_TOLERANCE, center_within
from bids_app.statistics.permutations import encode_labels

MAX_ITERATIONS = 200
CONVERGENCE_TOLERANCE = 1e-6  # of standardized site means and variances


def harmonize_sites(
    features: np.ndarray, sites: ArrayLike, covariates: np.ndarray | None = None
) -> np.ndarray:
    """Remove each site's location and scale from each feature, preserving the covariates' effects.

    The result is for export. Tests on it are too liberal if the target was preserved, and
    cross-validation on it leaks: model the site instead.

    Parameters
    ----------
    features : ndarray of shape (samples, features)
        NaN stays NaN. A feature with no residual variance is returned unchanged.
    sites : array-like of shape (samples,)
        Site labels.
    covariates : ndarray of shape (samples, columns), optional
        Numeric columns whose effects are preserved. They are estimated within sites, so a column
        that is constant within every site is removed with the site effect.

    Returns
    -------
    ndarray of shape (samples, features)
    """
    site_codes = encode_labels(sites)
    harmonized = features.astype(np.result_type(features, np.float32))
    if not site_codes.any():
        return harmonized
    covariates = np.empty((len(features), 0)) if covariates is None else covariates
    expected, pooled_sd = _fit_standardization(harmonized, site_codes, covariates)
    columns = np.flatnonzero(pooled_sd > 0)
    for site in range(site_codes.max() + 1):
        block = np.ix_(site_codes == site, columns)
        standardized = (harmonized[block] - expected[block]) / pooled_sd[columns]
        location, variance = _estimate_site_effects(standardized)
        scale = pooled_sd[columns] / np.sqrt(variance)
        harmonized[block] = expected[block] + (standardized - location) * scale
    return harmonized


def _fit_standardization(
    features: np.ndarray, sites: np.ndarray, covariates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the grand mean plus the covariates' effect, and the residual SD of each feature."""
    expected, pooled_sd = np.zeros_like(features), np.zeros(features.shape[1])
    covariate_sd = covariates.std(axis=0)
    covariates = covariates / np.where(covariate_sd > 0, covariate_sd, 1)
    for rows, chunks in iterate_complete_blocks(features):
        within_site = center_within(covariates[rows], sites[rows])
        within_site[:, np.linalg.norm(within_site, axis=0) < RANK_TOLERANCE] = 0
        inverse = np.linalg.pinv(within_site, RANK_TOLERANCE)
        for columns in chunks:
            values = features[np.ix_(rows, columns)].astype(float)
            effects = (covariates[rows] - covariates[rows].mean(axis=0)) @ (inverse @ values)
            expected[np.ix_(rows, columns)] = values.mean(axis=0) + effects
            sd = center_within(values - effects, sites[rows]).std(axis=0)
            pooled_sd[columns] = sd * (sd > RANK_TOLERANCE * np.abs(values).max(axis=0))
    return expected, pooled_sd


def _estimate_site_effects(standardized: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the posterior mean and variance of each feature in one site's standardized values.

    The priors are normal and inverse gamma, with moments matched across features. A site with one
    sample, whose variance is unknown, keeps its scale.
    """
    counts = np.isfinite(standardized).sum(axis=0)
    means = np.nansum(standardized, axis=0) / np.maximum(counts, 1)
    squares = np.nansum((standardized - means) ** 2, axis=0)
    sample_variances = squares[counts > 1] / (counts[counts > 1] - 1)
    variance = np.ones_like(means)
    if np.count_nonzero(counts) < 2:
        return means, variance

    prior_mean, prior_variance = means[counts > 0].mean(), means[counts > 0].var(ddof=1)
    has_scale_prior = len(sample_variances) > 1 and np.ptp(sample_variances) > 0
    for _ in range(MAX_ITERATIONS):
        weights = prior_variance * counts
        location = (weights * means + variance * prior_mean) / (weights + variance)
        if not has_scale_prior:
            break
        shape = 2 + sample_variances.mean() ** 2 / sample_variances.var(ddof=1)
        scale = sample_variances.mean() * (shape - 1)
        residual_squares = squares + counts * (means - location) ** 2
        previous, variance = variance, (residual_squares / 2 + scale) / (counts / 2 + shape - 1)
        if np.abs(variance - previous).max() < CONVERGENCE_TOLERANCE:
            break
    return location, variance
