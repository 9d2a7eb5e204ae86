from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import pearsonr
from sklearn import metrics as sklearn

from bids_app.evaluation import metrics


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("seed", range(3))
def test_compute_classification_metrics_weighted_ties_equals_scikit_learn(class_count, seed):
    rng = np.random.default_rng(seed)
    y_true, weights = rng.permutation(np.arange(40) % class_count), rng.random((2, 40))
    votes = rng.integers(1, 4, (40, class_count))  # many ties
    probability = votes / votes.sum(1, keepdims=True)
    y_pred = probability.argmax(1)
    actual = metrics.compute_classification_metrics(y_true, y_pred, probability, weights)

    weighting, macro = {"sample_weight": weights[1]}, {"average": "macro", "zero_division": 0}
    one_hot = y_true[:, None] == np.arange(class_count)
    positives = [1] if class_count == 2 else range(class_count)
    get_recall = partial(sklearn.recall_score, **weighting)
    expected = {
        "auc": sklearn.roc_auc_score(one_hot, probability, **weighting),
        "accuracy": sklearn.accuracy_score(y_true, y_pred, **weighting),
        "balanced_accuracy": sklearn.balanced_accuracy_score(y_true, y_pred, **weighting),
        "sensitivity": np.mean([get_recall(one_hot[:, k], y_pred == k) for k in positives]),
        "specificity": np.mean([get_recall(~one_hot[:, k], y_pred != k) for k in positives]),
        "precision": sklearn.precision_score(y_true, y_pred, **macro, **weighting),
        "f1": sklearn.f1_score(y_true, y_pred, **macro, **weighting),
        "brier": sklearn.brier_score_loss(y_true, probability, scale_by_half=True, **weighting),
    }
    assert {name: values[1] for name, values in actual.items()} == pytest.approx(expected)


def test_compute_regression_metrics_integer_weights_equals_repeated_samples():
    rng = np.random.default_rng(0)
    y_true, y_pred = 1000 + rng.standard_normal((2, 30))
    weights = rng.integers(0, 3, 30)
    repeated = np.repeat(y_true, weights), np.repeat(y_pred, weights)
    expected = {
        "mae": sklearn.mean_absolute_error(*repeated),
        "r": pearsonr(*repeated)[0],
        "r2": sklearn.r2_score(*repeated),
    }
    actual = metrics.compute_regression_metrics(y_true, y_pred, weights)
    assert {name: float(value) for name, value in actual.items()} == pytest.approx(expected)


def test_metrics_constant_prediction_or_one_class_gives_zero_r_or_nan_auc():
    ones = np.ones(3)
    assert metrics.compute_correlation(np.arange(3.0), ones * 0.1, ones) == 0
    assert np.isnan(metrics.compute_auc(np.zeros(3), np.eye(3, 2), ones))


def test_compute_reconstruction_metrics_several_chunks_equals_loop(monkeypatch):
    monkeypatch.setattr(metrics, "SCAN_CHUNK_SIZE", 4)
    rng = np.random.default_rng(0)
    mean, participants = rng.random(50), np.array([0, 0, 1, 2, 3, 4])
    y_true = mean + 0.1 * rng.standard_normal((6, 50))
    y_pred = y_true + 0.5 * rng.standard_normal((6, 50))
    actual = metrics.compute_reconstruction_metrics(y_true, y_pred, mean, participants)
    for scan in range(6):
        similarity = np.array([pearsonr(y_true[scan] - mean, row - mean)[0] for row in y_pred])
        outranked_mask = similarity[scan] > similarity[participants != participants[scan]]
        expected = {
            "mae": np.abs(y_true[scan] - y_pred[scan]).mean(),
            "r": pearsonr(y_true[scan], y_pred[scan])[0],
            "demeaned_r": similarity[scan],
            "top1": float(outranked_mask.all()),
            "avgrank": outranked_mask.mean(),
        }
        assert {name: values[scan] for name, values in actual.items()} == pytest.approx(expected)


def test_compute_reconstruction_metrics_training_mean_scores_at_chance():
    rng = np.random.default_rng(0)
    mean = rng.random(50)
    y_true = mean + 0.1 * rng.standard_normal((4, 50))
    y_true[0, :10] = np.nan
    y_pred = np.tile(mean.astype(np.float32), (4, 1))
    actual = metrics.compute_reconstruction_metrics(y_true, y_pred, mean, np.arange(4))
    assert_allclose(
        [actual[name] for name in ("demeaned_r", "top1", "avgrank")],
        [[0] * 4, [0.25] * 4, [0.5] * 4],
    )
    assert actual["r"][0] == pytest.approx(pearsonr(y_true[0, 10:], mean[10:])[0])
