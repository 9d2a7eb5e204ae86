"""The probability that a direction is more than a difference between its two regions.

A region with stronger input than its partner seems to drive it, although their weights are equal.
For the pair (i, j) that bias is proportional to `factor[i] - factor[j]`: a gradient, which sums to
0 around any cycle of regions. Asymmetric weights have no such constraint. Factors and asymmetries
are random effects here, and the posterior is averaged over a grid of their variances.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import sparse, special

from bids_app.models.bebop.pooling import PooledDirections

# Prior probabilities of the standard deviation of the logarithm of a region's input strength, and
# of that of `(w_ij - w_ji) / (w_ij + w_ji)`. They decide only where there are few regions.
FACTOR_STD_PRIOR = {0.0: 0.3, 0.07: 0.25, 0.14: 0.2, 0.2: 0.15, 0.28: 0.07, 0.4: 0.025, 0.56: 0.005}
ASYMMETRY_STD_PRIOR = {0.0: 0.4, 0.3: 0.15, 0.45: 0.15, 0.7: 0.15, 1.2: 0.15}
ASYMMETRIC_FRACTIONS = (0.2, 0.5, 1.0)  # of the pairs; equally probable
# The bias is only approximately a gradient. These standard deviations, relative to that of the
# factors, cover the remainder in simulations with symmetric weights.
SHARED_FACTOR_STD = 0.25  # of a second factor, which acts through the pair's correlation
COUPLING_MISFIT_STD = 0.6  # of a residual in proportion to the pair's coupling
CONSTANT_MISFIT_STD = 0.04  # of a residual that does not depend on it
# With nonlinear hemodynamics, the remainder still favors asymmetry by up to 0.2 nats per region.
# Symmetry is credited with this log-likelihood, in full from the given standard deviation.
MISFIT_NATS_PER_REGION = 0.25
MISFIT_FACTOR_STD = 0.14


@dataclass(frozen=True)
class _MixedModelFit:
    """The log-likelihood, and two arrays with a value for each contrast.

    `z` is the contrast's direction less the bias that the other pairs predict, over the standard
    deviation of that difference under symmetry. It is positive if it has the direction's sign.
    `shrinkage` is the fraction of the variance of the difference that is due to asymmetry.
    """

    log_likelihood: float
    z: np.ndarray
    shrinkage: np.ndarray


def estimate_asymmetry_probability(
    pooled: PooledDirections, excess: np.ndarray, averaging: np.ndarray
) -> np.ndarray:
    """Return the posterior probability that the weights are asymmetric in the observed direction.

    Parameters
    ----------
    pooled : PooledDirections
    excess : ndarray of shape (n_blocks, n_pairs)
        `pooled.excess`, summed within independent blocks of participants.
    averaging : ndarray of shape (n_pairs, n_means)
        The signed weights of means over pairs.

    Returns
    -------
    ndarray of shape (n_pairs + n_means,)
    """
    pair_count = excess.shape[1]
    contrasts = sparse.vstack([sparse.eye_array(pair_count), sparse.csr_array(averaging.T)], "csr")
    log_posterior, probabilities = [], []
    for factor_std, asymmetry_std in product(FACTOR_STD_PRIOR, ASYMMETRY_STD_PRIOR):
        fit = _fit_mixed_model(pooled, excess, contrasts, factor_std, asymmetry_std)
        log_prior = np.log(FACTOR_STD_PRIOR[factor_std] * ASYMMETRY_STD_PRIOR[asymmetry_std])
        if asymmetry_std == 0:
            misfit_fraction = min(1, factor_std / MISFIT_FACTOR_STD)
            log_prior += misfit_fraction * MISFIT_NATS_PER_REGION * np.unique(pooled.pairs).size
        for fraction in ASYMMETRIC_FRACTIONS:
            log_ratios, probability = _apply_spike_and_slab(fit, fraction)
            log_posterior.append(log_prior + fit.log_likelihood + log_ratios[:pair_count].sum())
            probabilities.append(probability * (asymmetry_std > 0))
    return special.softmax(log_posterior) @ np.array(probabilities)


def _fit_mixed_model(
    pooled: PooledDirections,
    excess: np.ndarray,
    contrasts: sparse.csr_array,
    factor_std: float,
    asymmetry_std: float,
) -> _MixedModelFit:
    """Fit Gaussian factors and asymmetries with the given standard deviations.

    The covariance of the pairs is diagonal plus `loadings @ loadings.T`, which the Woodbury
    identity inverts at the cost of a matrix over regions.
    """
    direction = excess.sum(axis=0, dtype=float)
    sensitivity = pooled.own_moment * pooled.coupling  # the direction of a one-way connection
    misfit = np.hypot(COUPLING_MISFIT_STD * sensitivity, CONSTANT_MISFIT_STD * pooled.own_moment)
    variance = len(excess) * excess.var(axis=0, dtype=float) + 1e-12
    variance += (asymmetry_std * sensitivity) ** 2 + (factor_std * misfit) ** 2
    identity = sparse.eye_array(len(pooled.direction), format="csr")
    incidence = factor_std * (identity[pooled.pairs[0]] - identity[pooled.pairs[1]])
    scales = (sensitivity, SHARED_FACTOR_STD * pooled.own_moment * pooled.correlation)
    loadings = sparse.hstack([incidence * scale[:, None] for scale in scales], "csr")

    weighted = sparse.csr_array(loadings / variance[:, None])
    precision = (loadings.T @ weighted).toarray() + np.eye(loadings.shape[1])
    covariance = np.linalg.inv(precision)
    residuals = (direction - loadings @ (covariance @ (weighted.T @ direction))) / variance
    log_determinant = np.log(variance).sum() + np.linalg.slogdet(precision)[1]

    # Within a mean, each pair's asymmetry counts by its effect on the direction.
    weights = sparse.csr_array(contrasts * np.abs(sensitivity))
    effects = sparse.csr_array(weights * sensitivity)
    projected = effects @ weighted
    information = effects**2 @ (1 / variance) - (projected * (projected @ covariance)).sum(axis=1)
    shrinkage = asymmetry_std**2 * information / np.maximum((weights**2).sum(axis=1), 1e-30)
    score = np.sign(contrasts @ direction) * (effects @ residuals)
    z = score / np.sqrt(np.maximum(information * (1 - shrinkage), 1e-30))
    return _MixedModelFit(-(direction @ residuals + log_determinant) / 2, z, shrinkage)


def _apply_spike_and_slab(fit: _MixedModelFit, fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """Give the variance of the asymmetries to only `fraction` of the pairs, one pair at a time.

    Return each contrast's log-likelihood ratio to the Gaussian prior, and the probability that it
    is asymmetric in the observed direction.
    """

    def compute_log_bayes_factor(shrinkage: np.ndarray) -> np.ndarray:
        return (np.log1p(-shrinkage) + fit.z**2 * shrinkage) / 2

    shrinkage = fit.shrinkage / (fraction * (1 - fit.shrinkage) + fit.shrinkage)
    slab = np.log(fraction) + compute_log_bayes_factor(shrinkage)
    total = slab if fraction == 1 else np.logaddexp(np.log1p(-fraction), slab)
    probability = np.exp(slab - total) * special.ndtr(fit.z * np.sqrt(shrinkage.clip(min=0)))
    return total - compute_log_bayes_factor(fit.shrinkage), probability
