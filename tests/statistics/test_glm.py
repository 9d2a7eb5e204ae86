import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from nilearn.mass_univariate import permuted_ols
from scipy import stats
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.power import TTestIndPower

from bids_app.statistics.contrasts import permute_observations
from bids_app.statistics.design import build_design
from bids_app.statistics.glm import fit_glm

CLASSES = np.array(["a", "b", "c"])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("is_numeric", [False, True])
def test_fit_glm_missing_values_equals_statsmodels(rng, is_numeric):
    x = rng.uniform(20, 80, 40) if is_numeric else np.arange(40) % 2
    age, features = rng.normal(size=40) + x / x.std(), rng.normal(size=(40, 8))
    features[rng.random(features.shape) < 0.1] = np.nan
    features[:, 6], features[:, 7] = 0.3, np.nan
    design = build_design(x if is_numeric else CLASSES[x], covariates=pd.DataFrame({"age": age}))
    table = fit_glm(features, design, 99).table
    for row in table[:6].itertuples():
        model = np.column_stack([x, age, np.ones(40)])
        fit = sm.OLS(features[:, row.feature], model, missing="drop").fit()
        t = fit.tvalues[0]
        effect = t / np.sqrt(t**2 + fit.df_resid) if is_numeric else fit.params[0] / fit.scale**0.5
        assert (row.estimate, row.t, row.p) == pytest.approx((fit.params[0], t, fit.pvalues[0]))
        assert [row.ci_low, row.ci_high] == pytest.approx(fit.conf_int()[0])
        assert (row.effect_size, row.participant_count) == pytest.approx((effect, fit.nobs))
    assert table[6:][["t", "p", "p_fdr", "p_fwe"]].isna().all(axis=None)
    assert table["p_fdr"][:6].tolist() == pytest.approx(
        multipletests(table["p"][:6], method="fdr_bh")[1]
    )


def test_fit_glm_three_classes_equals_statsmodels_f_and_t(rng):
    x, features = np.arange(30) % 3, rng.normal(size=(30, 1))
    table = fit_glm(features, build_design(CLASSES[x]), 99).table
    fit = sm.OLS(features, sm.add_constant(np.eye(3)[x, 1:])).fit()
    assert table["test"].tolist() == ["F", "t", "t"]
    assert table["target_class"][1:].tolist() == ["b", "c"]
    assert (table["f"][0], table["effect_size"][0]) == pytest.approx((fit.fvalue, fit.rsquared))
    assert table["p"].tolist() == pytest.approx([fit.f_pvalue, *fit.pvalues[1:]])


def test_fit_glm_covariates_agrees_with_permuted_ols(rng):
    x, covariates = rng.normal(size=(60, 1)), rng.normal(size=(60, 2))
    features = rng.normal(size=(60, 30)) + x * np.linspace(0, 0.6, 30)
    expected = permuted_ols(x, features, covariates, n_perm=3000, random_state=0)
    table = fit_glm(
        features, build_design(x[:, 0], covariates=pd.DataFrame(covariates)), 3000
    ).table
    np.testing.assert_allclose(table["t"], expected["t"][0])
    np.testing.assert_allclose(table["p_fwe"], 10 ** -expected["logp_max_t"][0], atol=0.04)


def test_fit_glm_same_permutations_equals_explicit_freedman_lane(rng):
    x, age, features = *rng.normal(size=(2, 15)), rng.normal(size=(15, 5))
    design = build_design(x + age, covariates=pd.DataFrame({"age": age}))
    model = np.column_stack([x + age, age, np.ones(15)])
    residuals = features - model[:, 1:] @ np.linalg.lstsq(model[:, 1:], features)[0]
    orders = [np.arange(15), *np.argsort(permute_observations(design, 49, 0).indices)]
    t = np.abs([[sm.OLS(y, model).fit().tvalues[0] for y in residuals[row].T] for row in orders])
    expected = np.mean(t.max(axis=1)[:, None] >= t[0], axis=0)
    np.testing.assert_allclose(fit_glm(features, design, 49).table["p_fwe"], expected)


def test_fit_glm_pre_post_with_dropout_equals_paired_t_test(rng):
    participants, session = np.arange(25) // 2, np.arange(25) % 2
    values = 5 * rng.normal(size=13)[participants] + rng.normal(size=25) + 3 * session
    row = fit_glm(values[:, None], build_design(CLASSES[session], participants)).table.iloc[0]
    changes = values[1::2] - values[:-1:2]
    expected = stats.ttest_1samp(changes, 0)
    assert (row["t"], row["p"]) == pytest.approx((expected.statistic, expected.pvalue))
    assert row["effect_size"] == pytest.approx(changes.mean() / changes.std(ddof=1))
    assert row["participant_count"] == 12
    assert row["p_fwe"] < 0.01


def test_fit_glm_group_by_time_equals_regression_of_changes(rng):
    participants, session = np.arange(48) // 2, np.arange(48) % 2
    group, age = participants % 2, rng.normal(size=24)
    values = rng.normal(size=48) + 4 * session * group + 3 * session + 3 * group
    covariates = pd.DataFrame({"age": age[participants]})
    design = build_design(
        CLASSES[session], participants, interaction=CLASSES[group], covariates=covariates
    )
    row = fit_glm(values[:, None], design).table.iloc[0]
    fit = sm.OLS(values[1::2] - values[::2], np.column_stack([group[::2], age, np.ones(24)])).fit()
    assert (row["estimate"], row["p"]) == pytest.approx((fit.params[0], fit.pvalues[0]))
    assert row["p_fwe"] < 0.01


def test_fit_glm_duplicated_scans_counts_each_participant_once(rng):
    x, features = np.arange(20) % 2, rng.normal(size=(20, 3))
    participants = np.tile(np.arange(20), 3)
    repeated = fit_glm(features[participants], build_design(CLASSES[x[participants]], participants))
    pd.testing.assert_frame_equal(repeated.table, fit_glm(features, build_design(CLASSES[x])).table)


def test_fit_glm_families_equals_explicit_jackknife(rng):
    families, (x, values) = np.arange(36) // 3, rng.normal(size=(2, 36))
    row = fit_glm(values[:, None], build_design(x, families=families), 0).table.iloc[0]
    slopes = [np.polyfit(x[families != i], values[families != i], 1)[0] for i in range(12)]
    variance = 11 * np.mean((np.array(slopes) - row["estimate"]) ** 2)
    assert (row["t"], row["df"]) == pytest.approx((row["estimate"] / variance**0.5, 11), rel=1e-4)


def test_fit_glm_detectable_effect_equals_power_analysis(rng):
    table = fit_glm(rng.normal(size=(60, 100)), build_design(CLASSES[np.arange(60) % 2])).table
    for column, alpha in [("detectable_effect", 0.05), ("detectable_effect_fwe", 0.05 / 100)]:
        expected = TTestIndPower().solve_power(nobs1=30, alpha=alpha, power=0.8)
        assert table[column][0] == pytest.approx(expected, rel=0.03)


def test_fit_glm_too_few_permutations_keeps_parametric_results(rng):
    result = fit_glm(rng.normal(size=(4, 2)), build_design(["a", "a", "b", "b"]))
    assert "allow 6 distinct" in result.skip_reason
    assert result.table["p_fwe"].isna().all() and result.table["p"].notna().all()


@pytest.mark.parametrize("feature_count", [0, 3])
def test_fit_glm_no_testable_feature_returns_nan(feature_count):
    edges = np.zeros(feature_count, int), 1 + np.arange(feature_count)
    design = build_design(CLASSES[np.arange(12) % 3])
    table = fit_glm(np.ones((12, feature_count)), design, 99, edges=edges).table
    assert len(table) == 3 * feature_count
    assert table[["p", "p_fwe", "p_nbs"]].isna().all(axis=None)


def test_fit_glm_unequal_site_variances_equals_sandwich_formula(rng):
    sites = np.repeat([0, 1], [40, 10])
    x, noise = rng.normal(size=(2, 50)) * (1 + 3 * sites)
    row = fit_glm(noise[:, None], build_design(x, sites=sites), 0).table.iloc[0]
    model = np.column_stack([x, np.eye(2)[sites]])
    fit = sm.OLS(noise, model).fit()
    leverage = fit.get_influence().hat_matrix_diag
    variances = np.bincount(sites, fit.resid**2) / np.bincount(sites, 1 - leverage)
    standard_error = np.sqrt(np.linalg.pinv(model)[0] ** 2 @ variances[sites])
    assert row["t"] == pytest.approx(fit.params[0] / standard_error)
