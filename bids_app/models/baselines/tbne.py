"""t-BNE (Cao et al., 2017): the cohort's FC as a sum of rank-one networks."""

import torch
from torch import Tensor

from bids_app.models.adjustment import CovariateResidualizer
from bids_app.models.baselines.unsigned import UnsignedEstimator
from bids_app.models.matrices import stack_fc
from bids_app.models.references import RidgeEstimator
from bids_app.models.scans import Scan

RANKS = (8, 24, 64)
ITERATION_COUNT = 15
DAMPING = 1e-3  # of a Gram matrix's diagonal, for collinear factors


class TensorEmbedding(UnsignedEstimator, RidgeEstimator):
    """Ridge regression on the loadings of a CP decomposition of FC, whose rank is tuned.

    Parameters
    ----------
    task : {"classification", "regression", "reconstruction"}, default="classification"
        Predict class labels, a continuous value, or SC.
    polarity : {"absolute", "positive"}, default="absolute"
        Use the absolute value or the positive part of FC.
    device : {"cpu", "cuda", "auto"}, default="cpu"
        The torch device.
    random_state : int, RandomState or None, default=0
        Has no effect, as the fit is deterministic.

    Examples
    --------
    >>> import numpy as np
    >>> fc = [np.corrcoef(scan) for scan in np.random.default_rng(0).normal(size=(8, 6, 50))]
    >>> TensorEmbedding().fit(fc[:6], [0, 1] * 3).predict_proba(fc[6:]).shape
    (2, 2)
    """

    def _fit_features(self, scans: list[Scan]) -> int:
        fc = stack_fc(scans, self._device)
        self.fc_residualizer_ = CovariateResidualizer.fit(fc, scans)
        self.factors_ = [fit_cp_factors(self.fc_residualizer_(fc, scans), rank) for rank in RANKS]
        return len(RANKS)

    def _extract_features(self, scans: list[Scan], candidate_index: int) -> Tensor:
        residuals = self.fc_residualizer_(stack_fc(scans, self._device), scans)
        return compute_loadings(residuals, *self.factors_[candidate_index])


def fit_cp_factors(matrices: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Return factors L and R, (n_regions, rank), that approximate each matrix as `L diag(c) R^T`.

    This is alternating least squares, initialized with the leading singular vectors.
    """
    rows = matrices.flatten(0, 1)
    left = right = torch.linalg.eigh(rows.T @ rows).eigenvectors[:, -rank:]
    for _ in range(2 * ITERATION_COUNT):
        loadings = compute_loadings(matrices, left, right)
        moments = ((matrices @ right) * loadings[:, None]).sum(0)
        updated = _solve_damped((right.T @ right) * (loadings.T @ loadings), moments)
        left, right = right, torch.nn.functional.normalize(updated, dim=0)  # FC is symmetric
    return left, right


def compute_loadings(matrices: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Return each matrix's least-squares `c`, as (n_scans, rank)."""
    return _solve_damped((left.T @ left) * (right.T @ right), ((matrices @ right) * left).sum(1))


def _solve_damped(gram: Tensor, moments: Tensor) -> Tensor:
    damped = gram + torch.diag(DAMPING * gram.diagonal() + 1e-12)
    return torch.linalg.solve(damped, moments, left=False)
