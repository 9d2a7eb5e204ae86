import numpy as np
import pytest
from scipy.special import expit, softmax

from bids_app.models.calibration import fit_median_link, fit_platt_scaling


def test_fit_platt_scaling_logistic_scores_recovers_coefficients():
    rng = np.random.default_rng(0)
    score = rng.normal(size=20000)
    is_case = rng.random(20000) < expit(2 * score - 1.5)
    slope, intercepts = fit_platt_scaling(
        np.c_[0 * score, score], np.c_[~is_case, is_case], np.ones(20000)
    )
    assert (slope, np.diff(intercepts)[0]) == pytest.approx((2, -1.5), abs=0.1)


def test_fit_platt_scaling_six_separable_samples_bounds_probability():
    classes = np.eye(2)[np.arange(6) % 2]
    slope, intercepts = fit_platt_scaling(classes, classes, np.ones(6))
    assert 0.8 < softmax(slope * classes + intercepts, 1).max() < 0.95


def test_fit_median_link_gaussian_target_equals_posterior_mean():
    rng = np.random.default_rng(0)
    values = rng.normal(50, 10, 20000)
    scores = (values - 50) / 10 + rng.normal(size=20000)
    link = fit_median_link(scores, values, np.ones(20000))
    np.testing.assert_allclose(np.interp([-2, 0, 2], *link), [40, 50, 60], atol=0.5)


def test_fit_median_link_uninformative_scores_returns_median():
    rng = np.random.default_rng(0)
    values = 30 - rng.exponential(3, 2000)
    link = fit_median_link(rng.normal(size=2000), values, np.ones(2000))
    np.testing.assert_allclose(np.interp([-1, 1], *link), np.median(values), atol=0.3)
