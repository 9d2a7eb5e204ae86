"""Per-scan losses. Inputs are (..., n_outputs) or (..., n_edges), and results are (...)."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from bids_app.models.adjustment import compute_participant_mean
from bids_app.models.scans import Scan

PERTURBATION = 0.05  # the paper's delta, which moves absent connections into a sigmoid's range
# A sigmoid decoder is initialized at no connection: most of SC is near 0, and a bias learns slowly.
INITIAL_DECODER_BIAS = math.log(PERTURBATION / (1 - PERTURBATION))


def build_phenotype_loss(
    targets: Tensor | None, scans: Sequence[Scan], balanced: bool
) -> Callable[[Tensor, Tensor], Tensor]:
    """Return a loss function of scores and of indices into `targets`, (n_scans, n_outputs).

    It is the absolute error for one output, the cross-entropy for one-hot classes (weighted by
    inverse frequency if `balanced`), and 0 if `targets` is None.
    """
    if targets is None:
        return lambda scores, indices: scores.new_zeros(indices.shape)
    if targets.shape[1] == 1:
        return lambda scores, indices: (scores - targets[indices]).abs().sum(-1)
    class_prior = compute_participant_mean(targets, scans)
    weighted = targets / class_prior / len(class_prior) if balanced else targets
    return lambda scores, indices: -(scores.log_softmax(-1) * weighted[indices]).sum(-1)


def compute_edge_loss(edges: Tensor, sc: Tensor) -> Tensor:
    """Return the mean squared error over the edges where `sc` is not NaN, or 0 if there is none."""
    mask = ~sc.isnan()
    return ((edges - sc.nan_to_num()) * mask).square().sum(-1) / mask.sum(-1).clamp(1)


def add_perturbation(sc: Tensor) -> Tensor:
    """Return the target of a sigmoid decoder, from `sc` in [0, 1]."""
    return (sc + PERTURBATION).clamp(max=1)
