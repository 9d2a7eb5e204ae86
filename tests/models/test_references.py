from dataclasses import replace

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

from benchmarks.models.real_cohorts import load_real_cohort
from bids_app.errors import UnusableDataError
from bids_app.models.references import Constant, TangentRidge
from bids_app.models.sc_scaling import SCScaler
from tests.models.cohorts import make_classification, make_regression

SCANS, LABELS = make_classification(20)


def test_constant_repeated_scans_weights_participants_equally():
    scans = [replace(scan, person=name) for scan, name in zip(SCANS[:6], "aaaabc", strict=True)]
    model = Constant().fit(scans, list("xxxxyy"))
    np.testing.assert_allclose(model.predict_proba(scans[:1]), [[1 / 3, 2 / 3]])
    assert model.predict(scans[:1]) == "y"
    median = Constant("regression").fit(scans, [1, 1, 1, 1, 5, 100]).predict(scans[:1])
    assert median == pytest.approx(5, abs=1e-4)


def test_constant_reconstruction_predicts_mean_log_sc():
    expected = np.expm1(np.log1p([scan.sc for scan in SCANS]).mean(0))
    predicted = Constant("reconstruction").fit(SCANS).predict_sc(SCANS[:1])[0]
    np.testing.assert_allclose(predicted, expected, rtol=1e-4)


@pytest.mark.parametrize("logarithmic", [True, False])
def test_sc_scaler_any_units_round_trips(logarithmic):
    sc = SCANS[0].sc
    scale, other = (SCScaler.fit([gain * sc], logarithmic) for gain in (1, 1e-5))
    np.testing.assert_allclose(scale.scale(sc), other.scale(1e-5 * sc))
    np.testing.assert_allclose(scale.unscale(scale.scale(sc)), sc)
    assert scale.scale(sc).max() == pytest.approx(1)


def test_tangent_ridge_simulated_effect_predicts_class_and_age():
    assert cross_val_score(TangentRidge(), SCANS, LABELS, cv=2, scoring="roc_auc").min() > 0.9
    assert cross_val_score(TangentRidge("regression"), *make_regression(60), cv=3).mean() > 0.4


def test_tangent_ridge_later_session_predicts_training_labels(real_data):
    scans, table = load_real_cohort(real_data, "btc_tumour")
    first = np.flatnonzero(table["session_id"] == "ses-preop")
    model = TangentRidge().fit([scans[index] for index in first], table["sex"][first])
    later = np.flatnonzero(table["session_id"] == "ses-postop")
    assert model.score([scans[index] for index in later], table["sex"][later]) > 0.7


@pytest.mark.parametrize("y", [["a"] * 20, [np.nan, *range(19)], [0, 1], None])
def test_fit_invalid_target_raises(y):
    with pytest.raises(UnusableDataError, match="target"):
        TangentRidge().fit(SCANS, y)


def test_estimator_invalid_call_raises_named_error():
    model = TangentRidge().fit(SCANS, LABELS)
    with pytest.raises(UnusableDataError, match="12 regions"):
        model.predict(np.eye(5)[None])
    with pytest.raises(ValueError, match="no SC"):
        model.predict_sc(SCANS)
    with pytest.raises(UnusableDataError, match="FC and SC"):
        TangentRidge("reconstruction").fit([replace(scan, sc=None) for scan in SCANS])
    with pytest.raises(NotFittedError):
        TangentRidge().predict(SCANS)
