from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from benchmarks.validation.evaluation import Design, run_trial
from bids_app.evaluation.chance import ChanceTest
from bids_app.evaluation.confounds import (
    compute_motion_correlation,
    cross_validate_confound,
    get_confound_features,
)
from bids_app.evaluation.folds import make_folds
from bids_app.evaluation.saliency import rank_regions
from bids_app.evaluation.scores import Evaluation
from tests.evaluation.designs import make_cohort, make_labels


def build_evaluation(cohort, repeat_count=1):
    return Evaluation(cohort, make_folds(cohort, 5, repeat_count, seed=0))


def tabulate_scores(evaluation, **results):
    return evaluation.tabulate({"": evaluation.score(results)}).set_index("metric")


def test_compare_independent_cohort_equals_paired_t_test():
    y_true, first, second = np.random.default_rng(0).standard_normal((3, 1, 40))
    evaluation = Evaluation(make_cohort(y_true[0]), np.zeros((1, 40), int))
    errors = [evaluation.score({"prediction": values})["mae"] for values in (first, second)]
    actual = evaluation.compare("mae", *errors)
    expected = stats.ttest_rel(abs(first - y_true)[0], abs(second - y_true)[0])
    assert actual["p"] == pytest.approx(expected.pvalue)
    assert (actual["ci_low"], actual["ci_high"]) == pytest.approx(expected.confidence_interval())


def test_tabulate_cross_validation_gives_fold_mean_and_corrected_interval():
    y_true, y_pred = np.random.default_rng(0).standard_normal((2, 400))
    evaluation = build_evaluation(make_cohort(y_true))
    errors = pd.Series(abs(y_true - y_pred))
    row = tabulate_scores(evaluation, prediction=y_pred[None]).loc["mae"]
    fold_errors = errors.groupby(evaluation.folds[0]).mean()
    assert (row["mean"], row["sd"]) == pytest.approx((fold_errors.mean(), fold_errors.std()))
    assert row["ci_high"] - row["mean"] == pytest.approx(1.97 * 1.5 * errors.sem(), rel=0.15)


def test_tabulate_repeated_scans_of_participants_gives_same_scores():
    y_true, y_pred = np.random.default_rng(0).standard_normal((2, 30))
    single = build_evaluation(make_cohort(y_true))
    rows = np.repeat(np.arange(30), np.arange(30) % 3 + 1)
    repeated = Evaluation(make_cohort(y_true[rows], rows), single.folds[:, rows])
    pd.testing.assert_frame_equal(
        tabulate_scores(repeated, prediction=y_pred[None, rows]),
        tabulate_scores(single, prediction=y_pred[None]),
    )


def test_tabulate_perfect_score_of_small_cohort_has_interval():
    y = np.arange(20) % 2
    row = tabulate_scores(
        build_evaluation(make_cohort(make_labels(y))),
        prediction=y[None],
        probability=np.eye(2)[y][None],
    )
    assert row.loc["accuracy", "mean"] == 1
    assert row.loc["accuracy", "ci_low"] == pytest.approx(stats.beta.ppf(0.025, 20, 1), abs=0.02)


def test_compare_with_chance_perfect_score_of_ten_participants_is_not_decisive():
    y = np.arange(10) % 2
    evaluation = build_evaluation(make_cohort(make_labels(y)))
    results = {"prediction": y[None], "probability": np.eye(2)[y][None]}
    chance_test = ChanceTest.from_cohort(evaluation.cohort, 4000, seed=0)
    test = evaluation.compare_with_chance(results, evaluation.score(results), chance_test)
    assert test["p"] == pytest.approx(2 / 2**5)  # five folds with one participant of each class
    assert test["ci_low"] < 0


def test_compare_with_chance_null_cohorts_rejects_at_most_at_nominal_rate():
    cohort_count = 200
    design = Design(participant_count=60)
    counts = pd.DataFrame(run_trial(design, 0, seed) for seed in range(cohort_count)).sum()
    max_errors = stats.binom.ppf(0.95, cohort_count, 0.05)  # a calibrated test passes 95% of runs
    assert counts["permutation test rejects"] <= max_errors
    assert counts["permutation test rejects, uncorrected"] > 0.05 * cohort_count
    assert counts["permutation test rejects, uncorrected"] > counts["permutation test rejects"]
    assert counts["interval covers"] >= 0.95 * cohort_count
    assert cohort_count - counts["interval covers, uncorrected"] > max_errors


def test_compute_chance_p_only_positive_association_is_significant():
    y_true = np.random.default_rng(0).standard_normal(60)
    evaluation = build_evaluation(make_cohort(y_true), repeat_count=2)

    def compute_p(y_pred):
        results = {"prediction": np.tile(y_pred, (2, 1))}
        chance_test = ChanceTest.from_cohort(evaluation.cohort, 99, seed=0)
        return evaluation.compute_chance_p(results, chance_test)

    assert compute_p(y_true) == 0.01
    assert compute_p(-y_true) > 0.9
    assert compute_p(y_true * 0 + 0.3) == 1


def test_compute_calibration_two_bins_gives_observed_frequencies():
    y = np.array([1, 1, 1, 0] * 5 + [0] * 10)
    probability = np.array([0.72] * 20 + [0.15] * 10)
    results = {"probability": np.stack([1 - probability, probability], 1)[None]}
    table = (
        build_evaluation(make_cohort(make_labels(y)))
        .compute_calibration(results)
        .query("`class` == 'b'")
    )
    assert_allclose(table[["probability", "observed", "people"]], [[0.15, 0, 10], [0.72, 0.75, 20]])


def test_cross_validate_confound_predictive_confound_has_high_auc():
    rng = np.random.default_rng(0)
    y = np.arange(200) % 2
    site = make_labels(np.where(rng.random(200) < 0.9, y, 1 - y))
    cohort = make_cohort(make_labels(y), site=site, mean_fd=rng.random(200))
    evaluation = build_evaluation(cohort)
    cohort = replace(cohort, covariates=pd.DataFrame({"age": y + rng.random(200)}))
    results = {
        name: cross_validate_confound(evaluation, table.to_numpy())
        for name, table in get_confound_features(cohort).items()
    }
    aucs = {
        name: tabulate_scores(evaluation, **values).loc["auc", "mean"]
        for name, values in results.items()
    }
    assert aucs == pytest.approx(
        {"site-only": 0.9, "motion-only": 0.5, "covariates-only": 1}, abs=0.1
    )


def test_compute_motion_correlation_missing_values_equals_pairwise_pearson():
    rng = np.random.default_rng(0)
    fcs, motion = rng.random((20, 3, 3)), rng.random(20)
    fcs[0, 1, 2] = motion[1] = np.nan
    actual = compute_motion_correlation(make_cohort(np.arange(20.0), fcs=fcs, mean_fd=motion))
    assert actual[1, 2] == pytest.approx(stats.pearsonr(motion[2:], fcs[2:, 1, 2])[0])


@pytest.mark.parametrize("has_classes", [True, False])
def test_rank_regions_planted_regions_rank_first_in_every_fold(has_classes):
    y = np.arange(50) % 2
    saliency = np.random.default_rng(0).standard_normal((1, 50, 1, 60))
    saliency[..., [7, 30]] += np.where(y, 3, -3)[:, None, None]
    saliency[..., 5] += 9 * (not has_classes)  # an offset that is equal for all participants
    saliency = np.concatenate([-saliency, saliency], 2) if has_classes else saliency
    cohort = make_cohort(make_labels(y) if has_classes else y * 1.0, fcs=[np.eye(60)] * 50)
    table = rank_regions(build_evaluation(cohort), saliency)
    first = table[table["rank"] <= 2]
    assert set(first["region"]) == {"region7", "region30"}
    assert (first["stability"] == 1).all()
    assert (table.groupby("class")["top10"].sum() == 10).all()
