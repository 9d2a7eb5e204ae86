"""Calibration and blending of scores, fitted on held-out predictions."""

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax
from torch import Tensor

# In logits for a typical score. The lower bound is positive, which preserves the ranking of scans.
SLOPE_BOUNDS = (0.1, 20.0)
MIN_SCORE_SCALE = 1e-5  # smaller held-out scores are rounding error, as with two participants
LINK_KNOT_COUNT = 201


def fit_platt_scaling(
    scores: np.ndarray, one_hot: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the slope and intercepts that map `scores`, (n_scans, n_classes), to logits.

    The `one_hot` labels are smoothed by one pseudo-observation, so that a small sample that is
    separable by chance does not yield probabilities of 0 and 1.
    """
    n_participants, n_classes = weights.sum(), one_hot.shape[1]
    smoothed = (n_participants * one_hot + 1 / n_classes) / (n_participants + 1)
    scale = np.sqrt(scores.var(1).mean())
    scale = scale if scale > MIN_SCORE_SCALE else 1.0

    def compute_loss(parameters: np.ndarray) -> float:
        logits = parameters[0] * scores / scale + parameters[1:]
        return -weights @ (smoothed * log_softmax(logits, 1)).sum(1) / n_participants

    initial = np.r_[1.0, np.zeros(n_classes)]
    solution = minimize(compute_loss, initial, bounds=[SLOPE_BOUNDS] + [(None, None)] * n_classes).x
    return solution[0] / scale, solution[1:]


def fit_median_link(scores: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the posterior median of the target given a score, as knots of shape (2, n_knots).

    The score is modeled as linear in the target with Gaussian noise, and the prior is the training
    distribution of `values`. The median minimizes the absolute error, corrects the shrinkage of
    ridge regression, and respects the target's bounds and skew.
    """
    slope, offset = np.polyfit(values, scores, 1, w=np.sqrt(weights))
    noise_std = np.sqrt(np.average((scores - slope * values - offset) ** 2, weights=weights)) or 1.0
    slope = max(slope, SLOPE_BOUNDS[0] * noise_std / values.std())
    order = np.argsort(values)
    expected = slope * (values[order] - np.average(values, weights=weights))
    expected += np.average(scores, weights=weights)

    knots = np.linspace(expected[0] - 4 * noise_std, expected[-1] + 4 * noise_std, LINK_KNOT_COUNT)
    log_joint = np.log(weights[order]) - ((knots[:, None] - expected) / noise_std) ** 2 / 2
    posterior = np.exp(log_softmax(log_joint, 1))
    cdf = posterior.cumsum(1) - posterior / 2
    return np.stack([knots, [np.interp(0.5, row, values[order]) for row in cdf]])


def compute_log_evidence(scores: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """Return the log-likelihood ratio of optimally scaled `scores` against a constant prediction.

    `scores`, (..., n_scans, n_outputs), and `targets` are centered. The result is 0 if they are
    negatively correlated.
    """
    covariance = (scores * targets).sum(-1) @ weights
    variance_product = (scores.square().sum(-1) @ weights) * (targets.square().sum(-1) @ weights)
    r_squared = (covariance.clamp(0) ** 2 / variance_product.clamp(1e-30)).clamp(max=1 - 1e-6)
    return -weights.sum() / 2 * torch.log1p(-r_squared)


def fit_score_scale(scores: Tensor) -> Tensor:
    """Return the factor that gives `scores` unit RMS, or 0 if they are rounding error."""
    rms = scores.square().mean().sqrt()
    return torch.where(rms > MIN_SCORE_SCALE, 1 / rms, 0)
