"""MK-SVM (Dyrba et al., 2015): a support vector machine on a weighted sum of kernels."""

from itertools import product

import numpy as np
import torch
from sklearn.svm import SVC
from torch import Tensor

from bids_app.models.adjustment import CovariateResidualizer
from bids_app.models.baselines.unsigned import UnsignedEstimator
from bids_app.models.matrices import apply_in_chunks, matrix_to_vector, stack_fc
from bids_app.models.scans import Scan, assign_inner_folds, compute_participant_weights
from bids_app.models.validation import check_choice, resolve_seed

# Candidate weights of the kernels on edges, on node strength and on weighted clustering.
KERNEL_WEIGHTS = ((1, 0, 0), (0.8, 0.1, 0.1), (0.5, 0.25, 0.25), (0, 0.5, 0.5))
COSTS = (0.1, 1.0, 10.0)
INNER_FOLD_COUNT = 3


class MultiKernelSVM(UnsignedEstimator):
    """One-versus-rest linear SVMs, with kernel weights and cost selected on inner folds.

    Parameters
    ----------
    task : {"classification"}, default="classification"
        No other task is supported.
    polarity : {"absolute", "positive"}, default="absolute"
        Use the absolute value or the positive part of FC.
    device : {"cpu", "cuda", "auto"}, default="cpu"
        The torch device.
    random_state : int, RandomState or None, default=0
        Controls the inner folds.

    Examples
    --------
    >>> import numpy as np
    >>> fc = [np.corrcoef(scan) for scan in np.random.default_rng(0).normal(size=(8, 6, 50))]
    >>> MultiKernelSVM().fit(fc[:6], [0, 1] * 3).predict_proba(fc[6:]).shape
    (2, 2)
    """

    def _check_parameters(self) -> None:
        super()._check_parameters()
        check_choice(self.task, "task", ("classification",))

    def _fit(self, scans: list[Scan], targets: Tensor | None) -> None:
        assert targets is not None
        self.fc_residualizer_ = CovariateResidualizer.fit(stack_fc(scans, self._device), scans)
        blocks = self._extract_features(scans)
        self.residualizers_ = [CovariateResidualizer.fit(block, scans) for block in blocks]
        blocks = self._residualize(blocks, scans)
        kernels = np.stack([(block @ block.T).cpu().double().numpy() for block in blocks])
        mixtures = np.array(KERNEL_WEIGHTS) / np.einsum("kii->k", kernels).clip(1e-12) * len(scans)

        one_hot, weights = targets.cpu().numpy(), compute_participant_weights(scans)
        seed = resolve_seed(self.random_state)
        folds = assign_inner_folds(scans, one_hot, INNER_FOLD_COUNT, seed)
        candidates = list(product(mixtures, COSTS))
        held_out = [
            _predict_held_out(np.tensordot(mixture, kernels, 1), one_hot, weights, cost, folds)
            for mixture, cost in candidates
        ]
        contrast = (one_hot - self.class_prior_) * weights[:, None]
        best = np.argmax([(scores * contrast).sum() / (scores.std() or 1) for scores in held_out])
        mixture, cost = candidates[best]
        kernel = np.tensordot(mixture, kernels, 1)
        dual = targets.new_tensor(_fit_one_versus_rest(kernel, one_hot, weights, cost))
        self.weights_ = [
            weight * block.T @ dual for weight, block in zip(mixture, blocks, strict=True)
        ]
        self._calibrate(torch.from_numpy(held_out[best]), targets, scans)

    def _compute_scores(self, scans: list[Scan]) -> Tensor:
        blocks = self._residualize(self._extract_features(scans), scans)
        scores = [block @ weights for block, weights in zip(blocks, self.weights_, strict=True)]
        return torch.stack(scores).sum(0)

    def _extract_features(self, scans: list[Scan]) -> list[Tensor]:
        fc = stack_fc(scans, self._device)
        graph = torch.where(fc.isnan(), self.fc_residualizer_.mean, fc)
        graph.diagonal(dim1=1, dim2=2).zero_()
        return [matrix_to_vector(graph), graph.sum(-1), apply_in_chunks(compute_clustering, graph)]

    def _residualize(self, blocks: list[Tensor], scans: list[Scan]) -> list[Tensor]:
        pairs = zip(self.residualizers_, blocks, strict=True)
        return [residualizer(block, scans) for residualizer, block in pairs]


def compute_clustering(graph: Tensor) -> Tensor:
    """Return Zhang and Horvath's weighted clustering coefficient, as (n_scans, n_regions)."""
    triplets = graph.sum(-1) ** 2 - graph.square().sum(-1)
    return ((graph @ graph) * graph).sum(-1) / triplets.clamp(1e-12)


def _predict_held_out(
    kernel: np.ndarray, one_hot: np.ndarray, weights: np.ndarray, cost: float, folds: np.ndarray
) -> np.ndarray:
    scores = np.zeros(one_hot.shape)
    for fold in np.unique(folds):
        train = folds != fold
        dual = _fit_one_versus_rest(kernel[train][:, train], one_hot[train], weights[train], cost)
        fitted = kernel[:, train] @ dual
        scores[~train] = fitted[~train] - np.average(fitted[train], 0, weights[train])
    return scores


def _fit_one_versus_rest(
    kernel: np.ndarray, one_hot: np.ndarray, weights: np.ndarray, cost: float
) -> np.ndarray:
    """Return the dual coefficients, (n_scans, n_classes)."""
    dual = np.zeros(one_hot.shape)
    for class_index, labels in enumerate(one_hot.T):
        if labels.min() < labels.max():
            svm = SVC(C=cost, kernel="precomputed", class_weight="balanced")
            svm.fit(kernel, labels, weights)
            dual[svm.support_, class_index] = svm.dual_coef_[0]
    return dual
