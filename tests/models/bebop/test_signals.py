import numpy as np
import pytest
from sklearn.preprocessing import RobustScaler

from bids_app.models.bebop.signals import preprocess_run, robust_scale
from bids_app.models.scans import Run


def make_sinusoids(seconds):
    return np.sin(2 * np.pi * seconds[:, None] * [0.02, 0.05, 0.11])


def test_robust_scale_equals_sklearn_robust_scaler():
    signals = np.random.default_rng(0).standard_t(2, (50, 4))
    np.testing.assert_allclose(robust_scale(signals), RobustScaler().fit_transform(signals))


@pytest.mark.parametrize("repetition_time", [0.72, 1.5, 2.0, 2.4, 3.0])
def test_preprocess_run_any_repetition_time_resamples_to_two_seconds(repetition_time):
    signals = preprocess_run(
        Run(make_sinusoids(np.arange(0, 300, repetition_time)), repetition_time)
    )
    expected = make_sinusoids(np.arange(10, 140) * 2.0)
    for actual, wave in zip(signals.values[:, 10:140], expected.T, strict=True):
        assert np.corrcoef(actual, wave)[0, 1] > 0.995


def test_preprocess_run_censored_volumes_are_masked_in_place():
    signals = make_sinusoids(np.arange(200.0))
    signals[40:60] = np.nan
    prepared = preprocess_run(Run(signals, 1.0))
    assert list(np.flatnonzero(~prepared.observed_mask)) == list(range(20, 30))
    assert (
        np.corrcoef(prepared.values[2, 40:90], make_sinusoids(np.arange(40, 90) * 2.0)[:, 2])[0, 1]
        > 0.99
    )


def test_preprocess_run_missing_or_constant_regions_are_masked():
    signals = np.random.default_rng(0).normal(size=(40, 6))
    signals[:, 0], signals[:, 2], signals[3, 4] = np.nan, 7.0, np.inf
    prepared = preprocess_run(Run(signals, 2.0))
    assert list(prepared.region_mask) == [False, True, False, True, False, True]
    assert prepared.observed_mask.all()
