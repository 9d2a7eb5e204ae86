"""Phenotype prediction in DSBGM, as a sum of regional contributions.

A head's `fit` receives the `slope` and `intercept` that map encoded targets to their original
scale, and returns those that map the head's scores to logits or values. Regional scores have shape
(n_scans, n_outputs, n_regions), and `network_mean` is the training mean of the network's.
`compute_saliency` returns those of FC and of SC, stacked on a first axis.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from bids_app.models.adjustment import compute_participant_mean
from bids_app.models.calibration import fit_median_link, fit_platt_scaling, fit_score_scale
from bids_app.models.dsbgm.features import SC_BLOCK, Blocks
from bids_app.models.dsbgm.linear import compute_regional_scores, fit_linear_path
from bids_app.models.ensemble_training import TrainingResult
from bids_app.models.scans import Scan, compute_participant_weights


@dataclass(frozen=True)
class NetworkHead:
    """The published head: the network's scores, without calibration."""

    network_mean: Tensor

    @classmethod
    def fit(
        cls,
        blocks: Blocks,
        targets: Tensor,
        scans: Sequence[Scan],
        result: TrainingResult | None,
        network_mean: Tensor | None,
        slope: float,
        intercept: np.ndarray,
    ) -> tuple[Self, float, np.ndarray]:
        """Center the network's scores, and add their mean to the intercept."""
        assert network_mean is not None
        return cls(network_mean), slope, intercept + slope * network_mean.sum(-1).cpu().numpy()

    def compute_saliency(
        self, blocks: Blocks, network_scores: Tensor, slope: float, intercept: np.ndarray
    ) -> np.ndarray:
        """Return the regional contributions to the logits or the value."""
        centered = network_scores - self.network_mean
        return slope * _stack_modalities(centered, torch.zeros_like(centered))


@dataclass(frozen=True)
class BlendedHead:
    """The calibrated scores of the linear path or of the network.

    `blend_weights` scales the two; only models saved in formats 1 and 2 have both. In regression,
    `link` holds the knots, (2, n_knots), that map a score to a value.
    """

    network_mean: Tensor | None
    linear_weights: Blocks
    blend_weights: Tensor
    link: np.ndarray | None

    @classmethod
    def fit(
        cls,
        blocks: Blocks,
        targets: Tensor,
        scans: Sequence[Scan],
        result: TrainingResult | None,
        network_mean: Tensor | None,
        slope: float,
        intercept: np.ndarray,
    ) -> tuple[Self, float, np.ndarray]:
        """Fit the linear path on `blocks` if there is no network; calibrate on held-out scores."""
        weights = compute_participant_weights(scans)
        linear_weights: Blocks = {}
        if result and network_mean is not None:
            held_out = torch.zeros_like(targets)
            held_out[result.validation_indices] = result.validation_scores - network_mean.sum(-1)
        else:
            centered = targets - compute_participant_mean(targets, scans)
            linear_weights, held_out = fit_linear_path(blocks, centered, scans)
        scale = fit_score_scale(held_out)
        blend_weights = scale * targets.new_tensor([1, 0] if linear_weights else [0, 1])
        scores = (scale * held_out).cpu()
        y_true, link = targets.cpu().double().numpy(), None
        if targets.shape[1] > 1:
            slope, intercept = fit_platt_scaling(scores.double().numpy(), y_true, weights)
        else:
            link = fit_median_link(scores.numpy()[:, 0], slope * y_true[:, 0] + intercept, weights)
            intercept = np.interp([0], *link)
        return cls(network_mean, linear_weights, blend_weights, link), slope, intercept

    def compute_saliency(
        self, blocks: Blocks, network_scores: Tensor | None, slope: float, intercept: np.ndarray
    ) -> np.ndarray:
        """Return the regional contributions to the logits or the value."""
        fc_weights = {name: w for name, w in self.linear_weights.items() if name != SC_BLOCK}
        terms = []
        if fc_weights:
            terms.append(self.blend_weights[0] * compute_regional_scores(blocks, fc_weights))
        if network_scores is not None and self.network_mean is not None:
            terms.append(self.blend_weights[1] * (network_scores - self.network_mean))
        fc_scores, sc_scores = sum(terms[1:], terms[0]), torch.zeros_like(terms[0])
        if SC_BLOCK in self.linear_weights:
            sc_weights = {SC_BLOCK: self.linear_weights[SC_BLOCK]}
            sc_scores = self.blend_weights[0] * compute_regional_scores(blocks, sc_weights)
        contributions = _stack_modalities(fc_scores, sc_scores)
        if self.link is None:
            return slope * contributions
        scores = contributions.sum((0, -1), keepdims=True)
        deviations = np.interp(scores, *self.link) - intercept
        ratio = np.divide(deviations, scores, out=np.zeros_like(scores), where=scores != 0)
        return contributions * ratio


def _stack_modalities(fc_scores: Tensor, sc_scores: Tensor) -> np.ndarray:
    return torch.stack([fc_scores, sc_scores]).cpu().double().numpy()
