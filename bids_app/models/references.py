"""Reference models, against which all other models are compared."""

import numpy as np
import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from bids_app.models.adjustment import CovariateResidualizer, compute_participant_mean
from bids_app.models.estimator import ConnectomeEstimator
from bids_app.models.log_euclidean import SHRINKAGES
from bids_app.models.ridge import fit_ridge
from bids_app.models.scans import Scan, compute_participant_weights
from bids_app.models.tangent import embed_scans, fit_tangent_reference, is_identity


class Constant(ConnectomeEstimator):
    """Predicts the class prior, the median value or the mean SC of the training participants."""

    def predict_from_proba(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the majority class for each row of `probabilities`."""
        return self.classes_[probabilities.argmax(1)]

    def _fit(self, scans: list[Scan], targets: Tensor | None) -> None:
        self.mean_sc_: Tensor | None = None
        if targets is None:
            self.mean_sc_ = compute_participant_mean(self._fit_sc_scaler(scans), scans)
        elif self.task == "classification":
            self.intercept_ = np.log(self.class_prior_)
        else:
            values, weights = targets.cpu().numpy()[:, 0], compute_participant_weights(scans)
            median = np.quantile(values, 0.5, weights=weights, method="inverted_cdf")
            self.intercept_ = self.intercept_ + self.slope_ * median

    def _compute_scores(self, scans: list[Scan]) -> Tensor:
        return torch.zeros(len(scans), 1, device=self._device)

    def _predict_edges(self, scans: list[Scan]) -> Tensor:
        assert self.mean_sc_ is not None
        return self.mean_sc_.expand(len(scans), -1)


class RidgeEstimator(ConnectomeEstimator):
    """Ridge regression on features with missing values imputed and covariates regressed out.

    The penalty and one of the candidate feature sets are selected by inner cross-validation.
    """

    def _fit_features(self, scans: list[Scan]) -> int:
        """Fit the state that `_extract_features` needs, and return the number of candidates."""
        return 1

    def _extract_features(self, scans: list[Scan], candidate_index: int) -> Tensor:
        """Return features, (n_scans, n_features), on the estimator's device."""
        raise NotImplementedError

    def _fit(self, scans: list[Scan], targets: Tensor | None) -> None:
        targets = self._fit_sc_scaler(scans) if targets is None else targets
        self.target_mean_ = compute_participant_mean(targets, scans)
        held_out = self._fit_centered(scans, (targets - self.target_mean_).nan_to_num())
        self._calibrate(held_out, targets, scans)

    def _fit_centered(self, scans: list[Scan], targets: Tensor) -> Tensor:
        """Fit centered `targets`, and return their held-out predictions."""
        return self._select_candidate(scans, targets, self._fit_features(scans))

    def _select_candidate(self, scans: list[Scan], targets: Tensor, n_candidates: int) -> Tensor:
        blocks, residualizers = [], []
        for candidate_index in range(n_candidates):
            features = self._extract_features(scans, candidate_index)
            residualizers.append(CovariateResidualizer.fit(features, scans))
            blocks.append(residualizers[-1](features, scans))
        fit = fit_ridge(blocks, targets, scans)
        self.ridge_, self.candidate_index_ = fit.ridge, fit.block_indices[0]
        self.residualizer_ = residualizers[self.candidate_index_]
        return fit.held_out

    def _compute_scores(self, scans: list[Scan]) -> Tensor:
        features = self._extract_features(scans, self.candidate_index_)
        return self.ridge_(self.residualizer_(features, scans))

    def _predict_edges(self, scans: list[Scan]) -> Tensor:
        return self.target_mean_ + self._compute_scores(scans)


class TangentRidge(RidgeEstimator):
    """Ridge regression on tangent-space FC.

    The shrinkage of FC and the ridge penalty are selected by leave-one-group-out cross-validation
    on the training scans; the shrinkage in the tangent space at the identity.

    Parameters
    ----------
    task : {"classification", "regression", "reconstruction"}, default="classification"
        Predict class labels, a continuous value, or SC.
    device : {"cpu", "cuda", "auto"}, default="cpu"
        The torch device.
    random_state : int, RandomState or None, default=0
        Has no effect, as the fit is deterministic.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        Class labels, in classification.
    n_regions_ : int
        Number of regions seen in `fit`.
    mean_fc_ : Tensor of shape (n_regions, n_regions)
        The reference point of the tangent space: the mean FC, or above 256 regions the identity.

    Examples
    --------
    >>> import numpy as np
    >>> signals = np.random.default_rng(0).normal(size=(20, 6, 100))
    >>> signals[10:, 0] += 2 * signals[10:, 1]
    >>> fc = np.array([np.corrcoef(scan) for scan in signals])
    >>> y = np.repeat(["control", "patient"], 10)
    >>> TangentRidge().fit(fc[::2], y[::2]).score(fc[1::2], y[1::2])
    1.0
    """

    algorithm_version = 3

    def get_edge_weights(self) -> np.ndarray | None:
        """Return the weights on tangent-space FC.

        Returns
        -------
        weights : ndarray of shape (n_outputs, n_edges), or None
            Edges are in the order of `numpy.triu_indices(n_regions_, 1)`. A positive weight raises
            the logit or the value. None in reconstruction.
        """
        check_is_fitted(self, "n_regions_")
        if self.task == "reconstruction":
            return None
        return self.slope_ * self.ridge_.weights.T.cpu().double().numpy()

    def _fit_centered(self, scans: list[Scan], targets: Tensor) -> Tensor:
        """Select the shrinkage at the identity, whose features all folds share; then whiten."""
        self.mean_fc_ = torch.eye(len(scans[0].fc), device=self._device)
        self.shrinkages_: tuple[float, ...] = SHRINKAGES
        held_out = self._select_candidate(scans, targets, len(SHRINKAGES))
        self.mean_fc_ = fit_tangent_reference(scans, self._device)
        if is_identity(self.mean_fc_):
            return held_out
        self.shrinkages_ = (SHRINKAGES[self.candidate_index_],)
        return self._select_candidate(scans, targets, 1)

    def _extract_features(self, scans: list[Scan], candidate_index: int) -> Tensor:
        return embed_scans(scans, self.mean_fc_, self.shrinkages_[candidate_index])
