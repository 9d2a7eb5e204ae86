"""The direction of one run whose regions are densely coupled, and the gate that detects such runs.

The direction network reads partial correlations, which orient a sparse acyclic graph but not a
dense reciprocal one. There its output restates the correlation matrix, so it is replaced.
"""

from collections.abc import Mapping

import numpy as np

from bids_app.models.bebop.moments import (
    StandardizedRun,
    compute_moments,
    fit_probe,
    fit_spatial_model,
    whiten_run,
)
from bids_app.models.bebop.signals import PreprocessedRun

# Keys of the coefficients among the weights. Models saved by 0.2.1 or earlier have neither.
GATE_KEY, DIRECTION_KEY = "dense.gate", "dense.direction"
DEGREE_FLOOR = 0.3  # keeps the logarithm finite for uncorrelated regions
# The gate is exactly 0 or 1 beyond this logit. Even a small fraction of the network's direction
# would dominate a group mean, because its bias is the same in every participant.
SATURATION_LOGIT = 1.5


def compute_gate_features(run: StandardizedRun) -> np.ndarray:
    """Return 1, and the logarithms of the region count and of the correlation graph's degree.

    The degree is a region's sum of squared correlations with the others. It is estimated as the
    product of the correlations in the run's two halves, so that sampling noise adds nothing.
    """
    halves = np.array_split(run.observed_values, 2, axis=1)
    first, second = (half @ half.T / half.shape[1] for half in halves)
    product = first * second
    degree = (product.sum() - product.trace()) / len(product)
    return np.array([1, np.log(len(product)), np.log(max(degree, 0) + DEGREE_FLOOR)])


def compute_direction_features(run: StandardizedRun) -> np.ndarray:
    """Return the antisymmetric features, (2, n_regions, n_regions), of the direction logit.

    The log-likelihood ratio of two directions is proportional to the asymmetry of the moments,
    to the sample count, and to the pair's coupling, which its partial correlation predicts.
    """
    model = fit_spatial_model([run])
    whitened = whiten_run(run, model)
    moments = compute_moments(whitened, fit_probe([whitened]))
    couplings = [np.ones_like(moments), model.partial_correlation]
    return np.array(couplings) * (moments - moments.T) * model.n_samples


def compute_gate(run: PreprocessedRun, coefficients: Mapping[str, np.ndarray]) -> float:
    """Return the weight of the dense hypothesis, from 0 to 1."""
    logit = compute_gate_features(_standardize_valid_regions(run)) @ coefficients[GATE_KEY]
    return float(np.interp(logit, [-SATURATION_LOGIT, SATURATION_LOGIT], [0, 1]))


def estimate_direction(run: PreprocessedRun, coefficients: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return `2 P(row drives column) - 1` under the dense hypothesis."""
    features = compute_direction_features(_standardize_valid_regions(run))
    return np.tanh(np.tensordot(coefficients[DIRECTION_KEY], features, 1) / 2)


def _standardize_valid_regions(run: PreprocessedRun) -> StandardizedRun:
    return StandardizedRun.from_preprocessed(run).select_valid_regions()
