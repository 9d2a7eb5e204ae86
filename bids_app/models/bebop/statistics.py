"""Statistics of all ordered pairs of regions: the input features of the direction network.

Signals are (n_runs, n_channels, n_regions, n_samples), and results are (n_runs, n_channels,
n_regions, n_regions). `weights`, (n_runs, 1, 1, n_samples), sum to 1 over a run, and are 0 at
censored samples. All statistics are invariant to a region's offset and gain.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import softplus

from bids_app.device import compute_batch_size

RIDGE = 0.03  # of a unit diagonal; allows more regions than samples
WINDOW_SAMPLES = 10  # 20 s: long enough to estimate a slope, short enough to resolve changes
POWER_FLOOR = 0.05  # of a unit variance; keeps the slope of a low-variance window finite
DEPENDENCE_CHANNELS = 18
COUPLING_CHANNELS = 8


def standardize(signals: Tensor, weights: Tensor) -> Tensor:
    """Scale each signal to zero mean and unit variance."""
    centered = signals - (signals * weights).sum(-1, keepdim=True)
    return centered * ((centered.square() * weights).sum(-1, keepdim=True) + 1e-8).rsqrt()


def compute_covariance(first: Tensor, second: Tensor, weights: Tensor) -> Tensor:
    """Return the mean product of each region's `first` with each region's `second`."""
    return first @ (second * weights).mT


def compute_precision(correlation: Tensor, ridge: float) -> Tensor:
    """Return the inverse of `correlation + ridge * identity`."""
    identity = torch.eye(correlation.shape[-1], device=correlation.device)
    return torch.linalg.inv_ex(correlation + ridge * identity).inverse


def compute_partial_correlation(precision: Tensor) -> Tensor:
    """Normalize `precision`. The diagonal encodes how well the other regions predict a region."""
    diagonal = precision.diagonal(dim1=-2, dim2=-1)
    scale = diagonal.rsqrt()
    normalized = precision * scale[..., None] * scale[..., None, :]
    return torch.diag_embed(1 + diagonal.log() / 4) - normalized


def compute_residual_moments(probes: Tensor, correlation: Tensor) -> Tensor:
    """Subtract from `probes[i, j]` its expectation if j were i plus independent noise.

    The residual is 0 from a cause to its effect. In reverse it is nonzero, unless the signals are
    Gaussian and synchronous. The diagonal retains each region's own moment.
    """
    self_moments = probes.diagonal(dim1=-2, dim2=-1)
    return probes - self_moments[..., None] * correlation + torch.diag_embed(self_moments) / 4


def compute_dependence(scores: Tensor, weights: Tensor) -> Tensor:
    """Return correlations, lagged correlations and higher moments, both marginal and partial."""
    correlation = compute_covariance(scores, scores, weights)
    precision = compute_precision(correlation, RIDGE)
    channels = [
        correlation / 2,
        compute_partial_correlation(precision),
        compute_partial_correlation(compute_precision(correlation, 20 * RIDGE)),
    ]
    projection = precision * precision.diagonal(dim1=-2, dim2=-1).rsqrt()[..., None, :]
    nonlinearities = (softplus(2 * scores - 1), softplus(-2 * scores - 1), 3 * scores.tanh())
    for probe in (scores.roll(1, -1), scores.roll(2, -1), *nonlinearities):
        moment = compute_covariance(probe, scores, weights)
        residual = compute_residual_moments(moment, correlation)
        channels += [residual, residual @ projection, projection.mT @ moment @ projection]
    return torch.cat(channels, dim=1)


def compute_dynamic_coupling(scores: Tensor, weights: Tensor) -> Tensor:
    """Return statistics of the regression of j on i across short windows.

    When a connection's strength varies, its target's variance covaries and its source's does not.
    """
    step = WINDOW_SAMPLES // 2
    windows = (scores * (weights > 0)).unfold(-1, WINDOW_SAMPLES, step).permute(3, 0, 1, 2, 4)
    window_weights = weights.unfold(-1, WINDOW_SAMPLES, step).sum(-1).permute(3, 0, 1, 2)[..., None]
    window_weights = window_weights / window_weights.sum(0)
    power = windows.square().mean(-1, keepdim=True) + POWER_FLOOR
    activity = power.log() - (power.log() * window_weights).sum(0)

    # The number of source regions per chunk; the factor 2 allows for temporaries.
    chunk_size = compute_batch_size(2 * power.numel(), scores.device)
    targets = windows, power, activity
    sources = zip(*(tensor.split(chunk_size, -2) for tensor in targets), strict=True)
    chunks = [_compute_window_statistics(source, targets, window_weights) for source in sources]
    return torch.cat(chunks, -2)


def _compute_window_statistics(
    sources: Sequence[Tensor], targets: Sequence[Tensor], window_weights: Tensor
) -> Tensor:
    """Regress each target on each source in each window, and summarize over the windows."""
    windows, power, activity = sources
    target_windows, target_power, target_activity = (tensor.mT for tensor in targets)
    product = windows @ target_windows / WINDOW_SAMPLES
    slope = product / power
    explained = slope * product
    r_squared, residual = explained / target_power, (target_power - explained).log()

    def compute_mean(values: Tensor) -> Tensor:
        return (values * window_weights).sum(0)

    def compute_activity_covariance(values: Tensor) -> Tensor:
        return (values * (activity * window_weights)).sum(0)

    mean_product, mean_slope = compute_mean(product), compute_mean(slope)
    channels = [
        mean_slope - mean_product,
        compute_mean(slope.square()) - mean_slope.square(),
        compute_activity_covariance(slope),
        compute_mean(r_squared) - mean_product.square(),
        compute_activity_covariance(r_squared),
        compute_activity_covariance(target_activity) / 2,
        compute_activity_covariance(residual) / 2,
        (compute_mean(residual.square()) - compute_mean(residual).square()) / 4,
    ]
    return torch.cat(channels, dim=1)
