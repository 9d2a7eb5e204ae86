"""Base class of the estimators that predict a phenotype or SC from FC."""

from typing import ClassVar, Literal, Self, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.base import BaseEstimator
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import ClassifierTags, RegressorTags, Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from bids_app.device import select_device
from bids_app.models.calibration import fit_platt_scaling
from bids_app.models.ensemble_training import PreparedFit, complete_fits
from bids_app.models.matrices import vector_to_matrix
from bids_app.models.sc_scaling import SCScaler
from bids_app.models.scans import Scan, compute_participant_weights, get_split_groups
from bids_app.models.training import History
from bids_app.models.validation import (
    InvalidInputError,
    RandomState,
    ScanData,
    check_choice,
    check_device,
    check_scans,
    check_target,
    resolve_seed,
)

Task = Literal["classification", "regression", "reconstruction"]
TASKS: tuple[Task, ...] = get_args(Task)
MAX_BALANCED_RATIO = 2  # of class priors; above it, the most probable class is rarely the minority


class ConnectomeEstimator(BaseEstimator):
    """A scikit-learn estimator whose samples are scans.

    Subclasses implement `_fit` or `_prepare_fit`, `_compute_scores` and `_predict_edges`.
    """

    # Part of the key of cached folds. Increment it in a subclass whose results change.
    algorithm_version: ClassVar[int] = 1

    def __init__(
        self, task: Task = "classification", *, device: str = "cpu", random_state: RandomState = 0
    ):
        self.task = task
        self.device = device
        self.random_state = random_state

    def fit(self, X: ScanData, y: ArrayLike | None = None) -> Self:
        """Fit the estimator.

        Parameters
        ----------
        X : sequence of Scan, or ndarray of shape (n_scans, n_regions, n_regions)
            Training scans, or their FC as Pearson's r. NaN marks a missing region.
        y : array-like of shape (n_scans,), optional
            Class labels or values. Ignored in reconstruction, whose target is `Scan.sc`.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        complete_fits([self.prepare_fit(X, y)])
        return self

    def prepare_fit(self, X: ScanData, y: ArrayLike | None = None) -> PreparedFit:
        """Run the first phase of `fit`, so that `complete_fits` can train several fits at once."""
        self._check_parameters()
        scans = check_scans(X)
        if self.task == "reconstruction":
            scans = [scan for scan in scans if scan.sc is not None]
        if not scans or not get_split_groups(scans).any():
            modalities = "FC and SC" if self.task == "reconstruction" else "FC"
            raise InvalidInputError(
                f"X has {min(len(scans), 1)} participants with {modalities}; at least 2 are "
                "required for training."
            )
        targets = None
        if self.task != "reconstruction":
            targets = self._encode_target(scans, check_target(y, len(scans), self.task))
        self.n_regions_ = len(scans[0].fc)
        self.history_: History = []
        self.sc_scaler_: SCScaler | None = None
        return self._prepare_fit(self._preprocess(scans), targets)

    def predict_scores(self, X: ScanData) -> np.ndarray:
        """Predict logits, or the value of a continuous target.

        Parameters
        ----------
        X : sequence of Scan, or ndarray of shape (n_scans, n_regions, n_regions)
            Scans, or their FC as Pearson's r.

        Returns
        -------
        scores : ndarray of shape (n_scans, n_classes), or (n_scans, 1) in regression
        """
        scans = self._check_phenotype_input(X)
        with torch.no_grad():
            scores = self._compute_scores(scans)
        return self.slope_ * scores.cpu().double().numpy() + self.intercept_

    @available_if(lambda self: self.task == "classification")
    def predict_proba(self, X: ScanData) -> np.ndarray:
        """Predict class probabilities.

        Parameters
        ----------
        X : sequence of Scan, or ndarray of shape (n_scans, n_regions, n_regions)
            Scans, or their FC as Pearson's r.

        Returns
        -------
        probabilities : ndarray of shape (n_scans, n_classes)
            Columns are in the order of `classes_`.
        """
        return softmax(self.predict_scores(X), 1)

    def predict(self, X: ScanData) -> np.ndarray:
        """Predict class labels or values.

        Parameters
        ----------
        X : sequence of Scan, or ndarray of shape (n_scans, n_regions, n_regions)
            Scans, or their FC as Pearson's r.

        Returns
        -------
        y_pred : ndarray of shape (n_scans,)
        """
        if self.task == "classification":
            return self.predict_from_proba(self.predict_proba(X))
        return self.predict_scores(X)[:, 0]

    def predict_from_proba(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the most probable class for each row of `probabilities`, (n_scans, n_classes).

        With imbalanced classes, probabilities are first divided by `class_prior_`.
        """
        if self.class_prior_.max() > MAX_BALANCED_RATIO * self.class_prior_.min():
            probabilities = probabilities / self.class_prior_
        return self.classes_[probabilities.argmax(1)]

    def predict_sc(self, X: ScanData) -> np.ndarray:
        """Predict structural connectivity.

        Parameters
        ----------
        X : sequence of Scan, or ndarray of shape (n_scans, n_regions, n_regions)
            Scans, or their FC as Pearson's r.

        Returns
        -------
        sc : ndarray of shape (n_scans, n_regions, n_regions)
            In the units of the training SC.
        """
        scans = self._check_input(X)
        if self.sc_scaler_ is None:
            raise ValueError(
                f"This estimator was fitted with task={self.task!r} and has no SC decoder. "
                "Use task='reconstruction'."
            )
        with torch.no_grad():
            scaled = vector_to_matrix(self._predict_edges(scans)).cpu().numpy()
        return self.sc_scaler_.unscale(scaled)

    def score(self, X: ScanData, y: ArrayLike) -> float:
        """Return the accuracy, or in regression the R squared, of `predict(X)` against `y`."""
        metric = accuracy_score if self.task == "classification" else r2_score
        return metric(y, self.predict(X))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        tags.input_tags.allow_nan = True
        tags.target_tags.required = self.task != "reconstruction"
        if self.task == "classification":
            tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags()
        elif self.task == "regression":
            tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags()
        return tags

    def _prepare_fit(self, scans: list[Scan], targets: Tensor | None) -> PreparedFit:
        """Fit completely. Override this to train networks together with those of other folds."""
        self._fit(scans, targets)
        return PreparedFit()

    def _fit(self, scans: list[Scan], targets: Tensor | None) -> None:
        """Fit to one-hot or z-scored `targets`, (n_scans, n_outputs), or to SC if they are None."""
        raise NotImplementedError

    def _compute_scores(self, scans: list[Scan]) -> Tensor:
        """Return scores, (n_scans, n_outputs), before `slope_` and `intercept_` are applied."""
        raise NotImplementedError

    def _predict_edges(self, scans: list[Scan]) -> Tensor:
        """Return predicted SC, (n_scans, n_edges), on the scale of `sc_scaler_`."""
        raise NotImplementedError

    def _preprocess(self, scans: list[Scan]) -> list[Scan]:
        """Transform validated scans, in both fitting and prediction."""
        return scans

    @property
    def _device(self) -> torch.device:
        return select_device(self.device)

    def _check_parameters(self) -> None:
        check_choice(self.task, "task", TASKS)
        check_device(self.device)
        resolve_seed(self.random_state)

    def _check_input(self, X: ScanData) -> list[Scan]:
        check_is_fitted(self, "n_regions_")
        return self._preprocess(check_scans(X, self.n_regions_))

    def _check_phenotype_input(self, X: ScanData) -> list[Scan]:
        scans = self._check_input(X)
        if self.task == "reconstruction":
            raise ValueError("task='reconstruction' predicts no phenotype. Call predict_sc.")
        return scans

    def _encode_target(self, scans: list[Scan], y: np.ndarray) -> Tensor:
        weights = compute_participant_weights(scans)
        if self.task == "classification":
            self.classes_ = np.unique(y)
            targets = (y[:, None] == self.classes_).astype(float)
            self.class_prior_ = np.average(targets, 0, weights)
            self.slope_, self.intercept_ = 1.0, np.zeros(len(self.classes_))
        else:
            self.slope_, self.intercept_ = float(y.std()), np.average(y[:, None], 0, weights)
            targets = (y[:, None] - self.intercept_) / self.slope_
        return torch.tensor(targets, dtype=torch.float32, device=self._device)

    def _calibrate(self, held_out: Tensor, targets: Tensor, scans: list[Scan]) -> None:
        """Calibrate class probabilities on the held-out scores of the training scans."""
        if self.task == "classification":
            scores, one_hot = (tensor.cpu().double().numpy() for tensor in (held_out, targets))
            weights = compute_participant_weights(scans)
            self.slope_, self.intercept_ = fit_platt_scaling(scores, one_hot, weights)

    def _fit_sc_scaler(self, scans: list[Scan], logarithmic: bool = True) -> Tensor:
        """Fit `sc_scaler_`, and return scaled SC, (n_scans, n_edges), with NaN where missing."""
        matrices = [scan.sc for scan in scans if scan.sc is not None]
        self.sc_scaler_ = SCScaler.fit(matrices, logarithmic)
        return self.sc_scaler_.scale_edges(scans, self._device)
