"""The linear path from feature blocks to a phenotype."""

from collections.abc import Sequence
from itertools import product

import numpy as np
from torch import Tensor

from bids_app.models.dsbgm.features import REGIONAL_BLOCKS, SC_BLOCK, Blocks
from bids_app.models.matrices import vector_to_matrix
from bids_app.models.ridge import fit_ridge
from bids_app.models.scans import Scan

# Candidate weights of the blocks that are added to one block of FC, whose weight is 1.
ADDED_KERNEL_WEIGHTS = {"amplitude": (0.0, 0.2), SC_BLOCK: (0.0, 0.5, 2.0)}


def fit_linear_path(
    blocks: Blocks, targets: Tensor, scans: Sequence[Scan]
) -> tuple[Blocks, Tensor]:
    """Fit centered `targets`; return weights, (n_features, n_outputs), and held-out scores."""
    fc_names = [name for name in blocks if name not in ADDED_KERNEL_WEIGHTS]
    added_names = [name for name in blocks if name in ADDED_KERNEL_WEIGHTS]
    names = fc_names + added_names
    added_weights = product(*(ADDED_KERNEL_WEIGHTS[name] for name in added_names))
    candidates = product(np.eye(len(fc_names)), added_weights)
    mixtures = np.array([[*one_hot, *added] for one_hot, added in candidates])
    fit = fit_ridge([blocks[name] for name in names], targets, scans, mixtures, average=True)
    selected = [names[index] for index in fit.block_indices]
    weights = fit.ridge.weights.split([blocks[name].shape[1] for name in selected])
    return dict(zip(selected, weights, strict=True)), fit.held_out


def compute_regional_scores(blocks: Blocks, weights: Blocks) -> Tensor:
    """Decompose scores to (n_scans, n_outputs, n_regions). Each endpoint gets half of an edge."""
    terms = {name: blocks[name][:, None] * weight.T for name, weight in weights.items()}
    scores = [term for name, term in terms.items() if name in REGIONAL_BLOCKS]
    if edge_terms := [term for name, term in terms.items() if name not in REGIONAL_BLOCKS]:
        scores.append(vector_to_matrix(sum(edge_terms[1:], edge_terms[0])).sum(-1) / 2)
    return sum(scores[1:], scores[0])
