import numpy as np
import pytest
from scipy import stats

from bids_app.statistics.design import build_design
from bids_app.statistics.glm import fit_glm

IS_CASE = np.arange(60) < 12
DESIGN = build_design(np.where(IS_CASE, "patient", "control"))


def test_fit_glm_small_class_with_larger_variance_controls_error_rates():
    rng, tables = np.random.default_rng(0), []
    for seed in range(30):
        features = rng.normal(size=(60, 200)) * (1 + IS_CASE)[:, None]
        tables.append(fit_glm(features, DESIGN, 39, seed).table)
    expected = (4 / 12 + 1 / 48) / ((11 * 4 + 47) / 58 * (1 / 12 + 1 / 48))  # Welch over Student
    assert tables[0]["variance_inflation"][0] == pytest.approx(expected, rel=0.1)
    assert np.mean([table["p"] <= 0.05 for table in tables]) == pytest.approx(0.05, abs=0.02)
    assert sum(table["p_fwe"].min() <= 0.05 for table in tables) <= 4
    assert tables[0]["resampling"][0] == "sign_flip"


def test_fit_glm_unequal_variances_equals_explicit_wild_bootstrap():
    features = np.random.default_rng(0).normal(size=(60, 20)) * (1 + IS_CASE)[:, None]
    features[IS_CASE, 0] += 2
    residuals, x = features - features.mean(axis=0), IS_CASE - IS_CASE.mean()
    signs = np.random.default_rng(1).choice([-1, 1], (4000, 60))
    null = np.abs(signs * x @ residuals / np.sqrt(1 - 1 / 60)) / features.std(axis=0)
    expected = np.mean(null.max(axis=1)[:, None] >= np.abs(x @ residuals) / features.std(axis=0), 0)
    np.testing.assert_allclose(fit_glm(features, DESIGN, 4000).table["p_fwe"], expected, atol=0.03)
    assert expected[0] < 0.05


@pytest.mark.parametrize("feature_count", [1, 200])
def test_fit_glm_large_effect_with_equal_variances_equals_student(feature_count):
    features = np.random.default_rng(0).normal(size=(60, feature_count)) + 3 * IS_CASE[:, None]
    expected = stats.ttest_ind(features[IS_CASE], features[~IS_CASE]).statistic
    np.testing.assert_allclose(fit_glm(features, DESIGN, 0).table["t"], expected)
