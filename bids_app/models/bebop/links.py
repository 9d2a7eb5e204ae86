"""The probability of a connection in a whole-brain atlas, from correlations at several ridges.

The direction network is trained on sparse graphs, and its cost per pair is high. This network is
trained mostly on dense reciprocal graphs, and reads only second-order statistics.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from bids_app.models.bebop.statistics import (
    compute_covariance,
    compute_partial_correlation,
    compute_precision,
    standardize,
)

KEY_PREFIX = "links."  # of the weights; models saved by 0.3.0 or earlier have none
MIN_REGIONS = 65  # from this atlas size, the gate gives the direction network a weight of 0
RIDGES = (0.5, 4.0)  # times the ratio of regions to samples
SHARPENING = 0.35  # weight of each neighboring sample, which is subtracted to flatten the spectrum
FEATURE_COUNT = 2 * (1 + len(RIDGES)) + 4
WIDTH = 24


def compute_link_features(signals: Tensor, observed_mask: Tensor) -> Tensor:
    """Return symmetric features, (n_regions, n_regions, FEATURE_COUNT), of one run.

    `signals` is (n_regions, n_samples). The features are the correlations and partial correlations
    of the signals and of their sharpened version, each standardized over pairs; the pair's shared
    neighbors and its degree; and the numbers of regions and of samples.
    """
    n_regions, n_samples = len(signals), float(observed_mask.sum())
    weights = observed_mask / n_samples
    padded = pad(signals, (1, 1), "replicate")
    sharpened = signals - SHARPENING * (padded[:, :-2] + padded[:, 2:])
    scores = standardize(torch.stack([signals, sharpened]), weights)
    correlation = compute_covariance(scores, scores, weights)
    precisions = (compute_precision(correlation, ridge * n_regions / n_samples) for ridge in RIDGES)
    statistics = _standardize_pairs(
        torch.cat([correlation, *map(compute_partial_correlation, precisions)])
    )

    profiles = statistics[-2:].mean(0)
    degrees = (profiles.square().mean(0) + 0.1).log()
    design = signals.new_tensor([n_regions / 150, n_samples / 200]).log().clamp(-1, 1)
    features = [
        statistics / 2,
        _standardize_pairs((profiles.relu() @ profiles.relu())[None]) / 2,
        (degrees + degrees[:, None])[None],
        design[:, None, None].expand(-1, n_regions, n_regions),
    ]
    return torch.cat(features).permute(1, 2, 0)


def _standardize_pairs(matrices: Tensor) -> Tensor:
    """Standardize the off-diagonal entries of each of `matrices`, and set the diagonal to 0."""
    off_diagonal = 1 - torch.eye(matrices.shape[-1], device=matrices.device)
    weights = off_diagonal.flatten() / off_diagonal.sum()
    return standardize(matrices.flatten(1), weights).view_as(matrices) * off_diagonal


def select_link_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the link network's state among a model's `weights`; it is empty if there is none."""
    return {
        key.removeprefix(KEY_PREFIX): tensor
        for key, tensor in weights.items()
        if key.startswith(KEY_PREFIX)
    }


class LinkNetwork(nn.Sequential):
    """Map link features, (..., FEATURE_COUNT), to the logit of a connection, (...)."""

    def __init__(self) -> None:
        super().__init__(
            nn.Linear(FEATURE_COUNT, WIDTH),
            nn.SiLU(),
            nn.Linear(WIDTH, WIDTH),
            nn.SiLU(),
            nn.Linear(WIDTH, 1),
            nn.Flatten(-2),
        )
