"""Weighted metrics of one fold, vectorized over sample weights.

Scans are on the last axis of `y_true` and `weights`; the other axes broadcast. An undefined metric,
such as the AUC of a single class, is NaN.
"""

import numpy as np

EPSILON = 1e-6  # a standard deviation below this fraction of the RMS is rounding error
SCAN_CHUNK_SIZE = 200  # bounds the memory of the metrics of SC


def compute_weighted_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean over the last axis, of the values that are not NaN."""
    valid_mask = ~np.isnan(values)
    return _divide(
        (np.where(valid_mask, values, 0) * weights).sum(-1), (valid_mask * weights).sum(-1)
    )


def compute_correlation(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return Pearson's r, which is 0 where `second` is constant."""
    a, b = (
        values - compute_weighted_mean(values, weights)[..., None] for values in (first, second)
    )
    variance_a = compute_weighted_mean(a**2, weights)
    variance_b = compute_weighted_mean(b**2, weights)
    varying_mask = variance_b > EPSILON**2 * compute_weighted_mean(second**2, weights)
    r = _divide(compute_weighted_mean(a * b, weights), np.sqrt(variance_a * variance_b))
    return np.where(varying_mask, r, 0) + np.where(variance_a > 0, 0, np.nan)


def compute_auc(y_true: np.ndarray, probability: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the area under the ROC curve of each class against the rest, averaged over classes.

    `probability` is (n_scans, n_classes), and `y_true` holds class indices.
    """
    areas = []
    for label, scores in enumerate(probability.T):
        order = np.argsort(scores)
        tie_starts = np.unique(scores[order], return_index=True)[1]
        positives, negatives = (
            np.add.reduceat((weights * mask)[..., order], tie_starts, axis=-1)
            for mask in (y_true == label, y_true != label)
        )
        lower_negatives = negatives.cumsum(-1) - negatives / 2
        areas.append(
            _divide((positives * lower_negatives).sum(-1), positives.sum(-1) * negatives.sum(-1))
        )
    return compute_weighted_mean(np.stack(areas, -1), np.ones(1))


def compute_mae(y_true: np.ndarray, y_pred: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the mean absolute error."""
    return compute_weighted_mean(np.abs(y_true - y_pred), weights)


def compute_classification_metrics(
    y_true: np.ndarray, y_pred: np.ndarray, probability: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """Return all classification metrics. Precision and F1 average the classes in `y_true`.

    Sensitivity and specificity are those of the second of two classes; with more classes, the
    means of each class against the rest.
    """
    labels = np.arange(probability.shape[1])
    true_mask, predicted_mask = y_true[:, None] == labels, y_pred[:, None] == labels
    true_positives = weights @ (true_mask & predicted_mask)
    true_counts = weights @ true_mask
    predicted_counts = weights @ predicted_mask
    class_mask = true_counts > 0
    positive_mask = labels > 0 if len(labels) == 2 else class_mask
    specificities = _divide(weights @ (~true_mask & ~predicted_mask), weights @ ~true_mask)
    return {
        "auc": compute_auc(y_true, probability, weights),
        "accuracy": _divide(true_positives.sum(-1), true_counts.sum(-1)),
        "balanced_accuracy": compute_weighted_mean(
            _divide(true_positives, true_counts), class_mask
        ),
        "sensitivity": compute_weighted_mean(_divide(true_positives, true_counts), positive_mask),
        "specificity": compute_weighted_mean(specificities, positive_mask),
        "precision": compute_weighted_mean(
            np.nan_to_num(_divide(true_positives, predicted_counts)), class_mask
        ),
        "f1": compute_weighted_mean(
            _divide(2 * true_positives, true_counts + predicted_counts), class_mask
        ),
        "brier": compute_weighted_mean(((probability - true_mask) ** 2).sum(1) / 2, weights),
    }


def compute_regression_metrics(
    y_true: np.ndarray, y_pred: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """Return all regression metrics."""
    variance = compute_weighted_mean(
        (y_true - compute_weighted_mean(y_true, weights)[..., None]) ** 2, weights
    )
    variance = np.where(
        variance > EPSILON**2 * compute_weighted_mean(y_true**2, weights), variance, 0
    )
    return {
        "mae": compute_mae(y_true, y_pred, weights),
        "r": np.where(variance > 0, compute_correlation(y_true, y_pred, weights), np.nan),
        "r2": 1 - _divide(compute_weighted_mean((y_true - y_pred) ** 2, weights), variance),
    }


def compute_reconstruction_metrics(
    y_true: np.ndarray, y_pred: np.ndarray, training_mean: np.ndarray, participant_ids: np.ndarray
) -> dict[str, np.ndarray]:
    """Compute each scan's metrics of predicted SC.

    Parameters
    ----------
    y_true, y_pred : ndarray of shape (n_scans, n_edges)
        Measured and predicted SC, on one scale.
    training_mean : ndarray of shape (n_edges,)
        The mean SC of the training scans.
    participant_ids : ndarray of shape (n_scans,)

    Returns
    -------
    metrics : dict of ndarray of shape (n_scans,)
        `mae`, `r`, and after subtracting `training_mean`, `demeaned_r`, `top1` and `avgrank`. The
        last two rank a scan's prediction among those of other participants by correlation with
        its measured SC, as in Krakencoder. Ties count fractionally.
    """
    training_mean = training_mean.astype(y_pred.dtype)
    predicted_residuals = y_pred - training_mean
    predicted_residuals[np.abs(predicted_residuals) < 10 * EPSILON] = 0
    candidates = normalize_rows(predicted_residuals)

    def score_chunk(rows: np.ndarray) -> dict[str, np.ndarray]:
        measured, measured_residuals = y_true[rows], y_true[rows] - training_mean
        valid_mask = np.isfinite(measured) & np.isfinite(y_pred[rows])
        similarity = normalize_rows(measured_residuals) @ candidates.T
        self_similarity = np.take_along_axis(similarity, rows[:, None], 1)
        other_mask = participant_ids[rows, None] != participant_ids
        higher_counts = ((similarity > self_similarity) & other_mask).sum(1)
        tie_counts = ((similarity == self_similarity) & other_mask).sum(1)
        return {
            "mae": compute_mae(measured, y_pred[rows], valid_mask),
            "r": compute_correlation(measured, y_pred[rows], valid_mask),
            "demeaned_r": compute_correlation(
                measured_residuals, predicted_residuals[rows], valid_mask
            ),
            "top1": np.where(other_mask.any(1), (higher_counts == 0) / (tie_counts + 1), np.nan),
            "avgrank": 1 - _divide(higher_counts + tie_counts / 2, other_mask.sum(1)),
        }

    chunks = np.split(np.arange(len(y_true)), range(SCAN_CHUNK_SIZE, len(y_true), SCAN_CHUNK_SIZE))
    results = [score_chunk(rows) for rows in chunks]
    return {name: np.concatenate([result[name] for result in results]) for name in results[0]}


def normalize_rows(rows: np.ndarray) -> np.ndarray:
    """Center and scale `rows` so that their dot products are correlations. NaN becomes 0."""
    centered = np.nan_to_num(rows - compute_weighted_mean(rows, np.ones(1, rows.dtype))[:, None])
    return np.nan_to_num(_divide(centered, np.linalg.norm(centered, axis=1, keepdims=True)))


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, np.nan)
