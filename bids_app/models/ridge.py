"""Ridge regression on blocks of features, tuned by leave-one-group-out cross-validation.

With `G = (K + penalty / weights)^-1` for the kernel `K`, the dual coefficients are `G y`, and the
residuals of a group `g` in a fit without it are `G[g, g]^-1 (G y)[g]`. One matrix inverse therefore
gives the entire inner cross-validation.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bids_app.models.adjustment import compute_participant_mean
from bids_app.models.calibration import compute_log_evidence
from bids_app.models.scans import (
    Scan,
    compute_participant_weights,
    get_split_groups,
    subsample_scans,
)

PENALTIES = np.logspace(-2, 2, 9)  # for a kernel whose diagonal averages 1
TEMPERATURE = 2  # held-out errors are not independent, so their likelihood overstates the evidence
MAX_SEARCH_SCANS = 1500  # the best penalty is a noise-to-signal ratio, which a subsample estimates
# For arrays with one row for each training scan, which dominate the size of an SC model. Their
# rounding errors average out in a prediction.
STORAGE_DTYPE = torch.bfloat16


@dataclass(frozen=True)
class Ridge:
    """The linear map `features @ weights @ loadings`.

    `loadings` is None unless n_outputs exceeds n_scans, where the factorized form is smaller.
    """

    weights: Tensor
    loadings: Tensor | None

    def __call__(self, features: Tensor) -> Tensor:
        """Predict (n_scans, n_outputs) from `features`, (n_scans, n_features)."""
        scores = features @ self.weights.to(features)
        return scores if self.loadings is None else scores @ self.loadings.to(features)


@dataclass(frozen=True)
class RidgeFit:
    """A ridge, its held-out predictions of the training scans, and the blocks that it uses."""

    ridge: Ridge
    held_out: Tensor
    block_indices: list[int]


def fit_ridge(
    blocks: Sequence[Tensor],
    targets: Tensor,
    scans: Sequence[Scan],
    mixtures: np.ndarray | None = None,
    *,
    average: bool = False,
) -> RidgeFit:
    """Fit a multiple-kernel ridge regression, and select its kernel weights and penalty.

    Parameters
    ----------
    blocks : sequence of Tensor of shape (n_scans, n_features)
        Centered features. Each block defines a linear kernel.
    targets : Tensor of shape (n_scans, n_outputs)
        Centered targets.
    scans : sequence of Scan
        Define the sample weights and the groups that are held out.
    mixtures : ndarray of shape (n_candidates, n_blocks), optional
        Candidate kernel weights. By default, each block alone.
    average : bool, default=False
        Average the candidates and penalties by their evidence, instead of minimizing the held-out
        error. This has lower variance, but the scale of the predictions must then be calibrated.

    Returns
    -------
    fit : RidgeFit
    """
    candidates = targets.new_tensor(np.eye(len(blocks)) if mixtures is None else mixtures)
    variances = torch.stack([block.norm() ** 2 / len(block) for block in blocks]).clamp(1e-8)
    indices, subsample = subsample_scans(scans, MAX_SEARCH_SCANS)
    kernels = torch.stack([_compute_gram(block[indices]) for block in blocks])
    kernel_weights, penalty = _tune_ridge(
        kernels, candidates / variances, targets[indices], subsample, average
    )
    block_indices = kernel_weights.nonzero()[:, 0].tolist()
    if len(subsample) < len(scans):
        kernel = targets.new_zeros(len(scans), len(scans))
        for index in block_indices:
            kernel += kernel_weights[index] * _compute_gram(blocks[index])
    else:
        kernel = torch.tensordot(kernel_weights, kernels, 1)
    dual, held_out = solve_dual(kernel, targets, scans, penalty)
    if targets.shape[1] > len(dual):
        bases = [(kernel_weights[i] * blocks[i].T).to(STORAGE_DTYPE) for i in block_indices]
        ridge = Ridge(torch.cat(bases), dual.to(STORAGE_DTYPE))
    else:
        weights = [blocks[i].T @ (kernel_weights[i] * dual) for i in block_indices]
        ridge = Ridge(torch.cat(weights), None)
    return RidgeFit(ridge, held_out, block_indices)


def solve_dual(
    kernel: Tensor, targets: Tensor, scans: Sequence[Scan], penalty: float | Tensor
) -> tuple[Tensor, Tensor]:
    """Solve weighted ridge regressions with an intercept, for `kernel`, (..., n_scans, n_scans).

    Return the dual coefficients and the held-out predictions, both (..., n_scans, n_outputs). The
    predictions exclude the training mean: it falls when a high value is held out, which would bias
    an uninformative model below chance.
    """
    weights = kernel.new_tensor(compute_participant_weights(scans))
    factor = torch.linalg.cholesky_ex(torch.diag_embed(penalty / weights) + kernel).L
    inverse = torch.cholesky_inverse(factor)
    row_sums = inverse.sum(-1, keepdim=True)
    inverse.addcmul_(row_sums, row_sums.mT / row_sums.sum(-2, keepdim=True), value=-1)

    weights = weights / weights.sum()
    centered = targets - weights[None] @ targets
    dual = inverse @ centered
    held_out = centered.expand_as(dual).clone()
    for indices in _stack_groups_by_size(get_split_groups(scans), kernel.device):
        block = inverse[..., indices[:, :, None], indices[:, None, :]]
        residuals = torch.linalg.inv_ex(block).inverse @ dual[..., indices, :]
        fractions = weights[indices][:, None]
        mean_shift = fractions @ centered[..., indices, :] / (1 - fractions.sum(-1, keepdim=True))
        held_out[..., indices, :] += mean_shift - residuals
    return dual, held_out


def _compute_gram(features: Tensor) -> Tensor:
    return features @ features.T


def _stack_groups_by_size(groups: np.ndarray, device: torch.device) -> list[Tensor]:
    """Return, for each group size, the scan indices of those groups as (n_groups, size)."""
    order = np.argsort(groups, kind="stable")
    sizes = np.bincount(groups)[groups[order]]
    stacks = (order[sizes == size].reshape(-1, size) for size in np.unique(sizes))
    return [torch.as_tensor(stack, device=device) for stack in stacks]


def _tune_ridge(
    kernels: Tensor, mixtures: Tensor, targets: Tensor, scans: Sequence[Scan], average: bool
) -> tuple[Tensor, Tensor]:
    """Return the kernel weights and the penalty."""
    weights = targets.new_tensor(compute_participant_weights(scans))
    penalties = targets.new_tensor(PENALTIES)
    targets = targets - compute_participant_mean(targets, scans)
    # A rotation of the outputs preserves the squared error, and reduces them to at most n_scans.
    targets = torch.linalg.qr(targets.T, mode="r").R.T

    def predict_held_out(mixture: Tensor) -> Tensor:
        kernel = torch.tensordot(mixture, kernels, 1)
        return solve_dual(kernel, targets, scans, penalties[:, None])[1]

    predictions = map(predict_held_out, mixtures)
    if average:
        evidence = torch.stack([compute_log_evidence(y, targets, weights) for y in predictions])
        posterior = (evidence / TEMPERATURE).flatten().softmax(0).view_as(evidence)
        return posterior.sum(1) @ mixtures, (posterior.sum(0) @ penalties.log()).exp()
    errors = torch.stack([(y - targets).square().sum(-1) @ weights for y in predictions])
    mixture_index, penalty_index = divmod(int(errors.argmin()), len(penalties))
    return mixtures[mixture_index], penalties[penalty_index]
