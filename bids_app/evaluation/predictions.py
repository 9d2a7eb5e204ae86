"""Predictions of a fitted model for its test scans, and the table of predictions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from bids_app.errors import UnusableDataError
from bids_app.evaluation.cohort import ID_COLUMNS
from bids_app.evaluation.metrics import compute_reconstruction_metrics
from bids_app.evaluation.sessions import compute_mean_matrix
from bids_app.models.estimator import ConnectomeEstimator
from bids_app.models.sc_scaling import SCScaler
from bids_app.models.scans import Scan, compute_participant_weights

RECONSTRUCTION_METRICS = ("mae", "r", "demeaned_r", "top1", "avgrank")


def predict_target(model: ConnectomeEstimator, scans: Sequence[Scan]) -> dict[str, np.ndarray]:
    """Return each scan's prediction and, from a classifier, the probability of each class."""
    if model.task == "classification":
        probability = model.predict_proba(scans)
        results = {"prediction": model.predict_from_proba(probability), "probability": probability}
    else:
        results = {"prediction": model.predict(scans)}
    _check_divergence(not all(np.isfinite(values).all() for values in results.values()))
    return results


def score_predicted_sc(
    predicted: np.ndarray, test: Sequence[Scan], training: Sequence[Scan]
) -> dict[str, np.ndarray]:
    """Score the predicted SC of one fold.

    All models are scored on one scale: log SC, from 0 to 1 over the range of the training scans.

    Parameters
    ----------
    predicted : ndarray of shape (n_test_scans, n_regions, n_regions)
        In the units of the measured SC.
    test, training : sequence of Scan
        The scans of the fold.

    Returns
    -------
    scores : dict of ndarray of shape (n_test_scans,)
        Each of `RECONSTRUCTION_METRICS`; NaN for a scan without SC.
    """
    _check_divergence(bool(np.isinf(predicted).any()))
    training = [scan for scan in training if scan.sc is not None]
    scaler = SCScaler.fit([scan.sc for scan in training if scan.sc is not None])
    edge_indices = np.triu_indices(predicted.shape[1], 1)

    def scale_edges(sc: Any) -> np.ndarray:
        return scaler.scale(sc[edge_indices])

    scores = {name: np.full(len(test), np.nan) for name in RECONSTRUCTION_METRICS}
    if rows := [row for row, scan in enumerate(test) if scan.sc is not None]:
        metrics = compute_reconstruction_metrics(
            np.stack([scale_edges(test[row].sc) for row in rows]),
            np.stack([scale_edges(predicted[row]) for row in rows]),
            compute_mean_matrix(
                (scale_edges(scan.sc) for scan in training), compute_participant_weights(training)
            ),
            np.array([test[row].person for row in rows]),
        )
        for name, values in metrics.items():
            scores[name][rows] = values
    return scores


def tabulate_predictions(
    scans: pd.DataFrame,
    classes: Sequence[str],
    folds: np.ndarray,
    results: dict[str, dict[str, np.ndarray]],
    scoring_columns: pd.DataFrame,
) -> pd.DataFrame:
    """Build `predictions.tsv`.

    Parameters
    ----------
    scans : DataFrame
        The cohort's `table`.
    classes : sequence of str
        The class labels; empty for a numeric target.
    folds : ndarray of shape (n_repeats, n_scans)
        Each scan's fold index.
    results : dict
        The out-of-fold results, by model name.
    scoring_columns : DataFrame
        Joined by scan index, as the last columns.

    Returns
    -------
    table : DataFrame
        One row for each model, repeat and scan. Repeats and folds are numbered from 1.
    """
    tables = []
    for model, result in results.items():
        for repeat, prediction in enumerate(result["prediction"]):
            table = scans[ID_COLUMNS].assign(
                model=model,
                repeat=repeat + 1,
                fold=folds[repeat] + 1,
                truth=scans.get("truth"),
                prediction=np.array(classes)[prediction] if classes else prediction,
            )
            for class_index, name in enumerate(classes):
                table[f"probability_{name}"] = result["probability"][repeat, :, class_index]
            tables.append(table.join(scoring_columns))
    return pd.concat(tables, ignore_index=True)


def _check_divergence(has_diverged: bool) -> None:
    """Raise if a model diverged, which the scores would hide because they skip NaN."""
    if has_diverged:
        raise UnusableDataError(
            "The predictions are not finite. Add participants, or remove the model from --models."
        )
