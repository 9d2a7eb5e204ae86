"""Prediction of new scans by the fitted models of all cross-validation folds."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from bids_app.models.estimator import ConnectomeEstimator
from bids_app.models.scans import Scan


@dataclass(frozen=True)
class FoldEnsemble:
    """The mean of one model over folds.

    A scan of a training participant is predicted only by the fold that held the participant out.
    All methods take `held_out_folds`, of shape (n_scans,): the index of that fold, or NaN for a
    new participant.

    Parameters
    ----------
    estimators : sequence of ConnectomeEstimator
        The fitted estimator of each fold, in fold order.
    """

    estimators: Sequence[ConnectomeEstimator]

    def predict_target(
        self, scans: Sequence[Scan], held_out_folds: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Return `prediction`, (n_scans,), and for classes `probability`, (n_scans, n_classes)."""
        if self.estimators[0].task == "regression":
            predictions = (estimator.predict(scans) for estimator in self.estimators)
            return {"prediction": self._average_folds(predictions, held_out_folds)}
        probabilities = (estimator.predict_proba(scans) for estimator in self.estimators)
        probability = self._average_folds(probabilities, held_out_folds)
        prediction = self.estimators[0].predict_from_proba(probability)
        return {"prediction": prediction, "probability": probability}

    def predict_sc(self, scans: Sequence[Scan], held_out_folds: np.ndarray) -> np.ndarray:
        """Return the predicted SC, (n_scans, n_regions, n_regions)."""
        predictions = (estimator.predict_sc(scans) for estimator in self.estimators)
        return self._average_folds(predictions, held_out_folds)

    def _average_folds(
        self, predictions: Iterable[np.ndarray], held_out_folds: np.ndarray
    ) -> np.ndarray:
        fold_count = len(self.estimators)
        held_out_mask = held_out_folds == np.arange(fold_count)[:, None]
        weights = np.where(np.isnan(held_out_folds), 1 / fold_count, held_out_mask)
        pairs = zip(predictions, weights.astype(np.float32), strict=True)
        return np.asarray(sum((values.T * fold_weights).T for values, fold_weights in pairs))
