from dataclasses import replace
from itertools import pairwise, permutations

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bids_app.evaluation.balance import MEASURES, compare_balance, compute_balance, count_paths
from tests.evaluation.designs import make_cohort, make_labels


def compare_values(cohort, values):
    balance = pd.DataFrame(dict.fromkeys(MEASURES, values))
    table = compare_balance(cohort, balance, 199, 0, adjust_mean_fc=False)
    return table[table["order"] == 1].set_index("measure")


def simulate_fc(rng, offsets):
    noise = rng.normal(0, 0.14, (len(offsets), 30, 30))
    return noise + noise.transpose(0, 2, 1) + offsets[:, None, None]


@pytest.mark.parametrize("seed", range(4))
def test_count_paths_missing_region_equals_enumeration(seed):
    upper = np.triu(np.random.default_rng(seed).choice([-0.4, 0, 0.2, 0.7], (8, 8)), 1)
    fc = upper + upper.T + np.eye(8)
    fc[seed] = fc[:, seed] = np.nan
    for order, counts in enumerate(zip(*count_paths(fc), strict=True), 1):
        paths = (path for path in permutations(range(8), order + 1) if path[0] < path[-1])
        products = np.array([np.prod([fc[edge] for edge in pairwise(path)]) for path in paths])
        assert counts == ((products > 0).sum(), (products < 0).sum())


def test_compute_balance_no_negative_edge_gives_infinite_ratio():
    signed = np.array([[1, 0.5, -0.2], [0.5, 1, 0.3], [-0.2, 0.3, 1]])
    balance = compute_balance(make_cohort([0.0, 1], fcs=[signed, abs(signed)]))
    assert balance["ratio_pn"].tolist() == [2, np.inf]
    assert balance["share_2"].tolist() == [1 / 3, 1]


def test_compare_balance_infinite_values_equals_t_test_of_other_participants():
    participants = np.repeat(np.arange(20), 2)
    values = np.random.default_rng(0).standard_normal(40) + participants % 2
    means = values.reshape(20, 2).mean(1)
    values[:2] = np.inf
    row = compare_values(make_cohort(make_labels(participants % 2), participants), values).loc[
        "ratio"
    ]
    expected = stats.ttest_ind(means[1::2], means[2::2])
    assert (row["t"], row["p"]) == pytest.approx((expected.statistic, expected.pvalue))
    assert (row["class"], row["against"], row["people"]) == ("b", "a", 19)
    assert (row["mean"], row["mean_against"]) == pytest.approx(
        (means[1::2].mean(), means[2::2].mean())
    )


def test_compare_balance_numeric_target_gives_slope():
    age, values = np.random.default_rng(0).standard_normal((2, 30))
    row = compare_values(make_cohort(age), values).loc["share"]
    expected = stats.linregress(age, values)
    assert (row["estimate"], row["p"]) == pytest.approx((expected.slope, expected.pvalue))


@pytest.mark.parametrize("confound", ["mean_fd", "site"])
def test_compare_balance_confounded_difference_is_not_significant(confound):
    rng, y = np.random.default_rng(0), np.arange(200) % 2
    confound_values = np.where(rng.random(200) < 0.8, y, 1 - y)
    cohort = make_cohort(make_labels(y), **{confound: confound_values})
    values = confound_values + rng.normal(0, 0.3, 200)
    assert (compare_values(cohort, values)["p"] < 1e-6).all()
    table = compare_values(replace(cohort, confounds=(confound,)), values)
    assert (table[["p", "p_fwe"]] > 0.05).all(axis=None)
    assert (table["adjusted_for"] == confound).all()


def test_compare_balance_difference_in_mean_fc_alone_is_not_significant():
    rng, y = np.random.default_rng(0), np.arange(120) % 2
    cohort = make_cohort(make_labels(y), fcs=simulate_fc(rng, rng.uniform(0, 0.2, 120) + 0.1 * y))
    balance = compute_balance(cohort)
    assert (compare_balance(cohort, balance, 199, 0, adjust_mean_fc=False)["p_fwe"] < 0.01).all()
    assert (compare_balance(cohort, balance, 199, 0)["p_fwe"] > 0.05).all()


def test_compare_balance_three_classes_corrects_without_counting_ratio_pn():
    rng, y = np.random.default_rng(0), np.arange(45) % 3
    balance = pd.DataFrame(rng.normal(size=(45, 6)), columns=list(MEASURES))
    balance["ratio_1"] += 3 * (y == 2)
    table = compare_balance(make_cohort(make_labels(y)), balance, 199, 0)
    significant = table.query("p_fwe < 0.01")[["measure", "order", "class"]]
    assert significant.to_numpy().tolist() == [["ratio", 1, "c"], ["ratio_pn", 1, "c"]]
    distinct = table.query("measure != 'ratio_pn'")
    np.testing.assert_allclose(distinct["p_fdr"], stats.false_discovery_control(distinct["p"]))


def test_compare_balance_target_nested_in_site_gives_means_and_cause():
    y = np.arange(20) % 2
    row = compare_values(replace(make_cohort(make_labels(y), site=y), confounds=("site",)), y).loc[
        "share"
    ]
    assert (row["mean"], row["mean_against"]) == (1, 0)
    assert np.isnan(row["p"]) and "nested in site" in row["note"]


def test_compare_balance_identical_relatives_count_once():
    families, values = np.repeat(np.arange(20), 10), np.random.default_rng(0).standard_normal(20)
    table = compare_values(
        make_cohort(make_labels(families % 2), groups=families), values[families]
    )
    expected = stats.ttest_ind(values[1::2], values[::2]).statistic
    assert table.loc["share", "t"] == pytest.approx(expected, rel=0.06)
