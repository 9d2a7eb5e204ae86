"""Scores and tests given confounds, and the headline that follows from them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import expit
from statsmodels.stats.multitest import multipletests

from benchmarks.validation import confounding
from bids_app.evaluation.chance import ChanceTest
from bids_app.evaluation.comparisons import correct_comparisons
from bids_app.evaluation.folds import make_folds
from bids_app.evaluation.repeats import build_initial_evaluation, extend_evaluation
from bids_app.evaluation.saliency import rank_regions
from bids_app.evaluation.scores import Evaluation
from bids_app.models.adjustment import CovariateResidualizer
from bids_app.models.scans import Scan
from bids_app.statistics.permutations import DesignError
from tests.evaluation.designs import make_cohort, make_labels


def compare_with_chance(cohort, values):
    """Score fixed predictions of a separate cohort."""
    evaluation = Evaluation(cohort, np.zeros((1, len(values)), int))
    results = {"prediction": values[None]}
    if cohort.classes:
        probability = expit(np.outer(values, [-1, 1]))[None]
        results = {"prediction": probability.argmax(-1), "probability": probability}
    chance_test = ChanceTest.from_cohort(cohort, 199, seed=0)
    return evaluation.compare_with_chance(results, evaluation.score(results), chance_test)


@pytest.mark.parametrize("has_classes", [True, False])
@pytest.mark.parametrize("transform", [np.positive, np.abs])
def test_compare_with_chance_prediction_of_motion_alone_is_at_chance(has_classes, transform):
    latent, noise, prediction_noise = np.random.default_rng(0).standard_normal((3, 600))
    signal = transform(latent) - transform(latent).mean()
    target = signal / signal.std() + 1.5 * noise
    cohort = make_cohort(
        make_labels(target > 0) if has_classes else target, mean_fd=np.exp(latent / 2)
    )
    values = signal + 0.3 * prediction_noise
    assert compare_with_chance(cohort, values)["difference"] > 0.2
    cohort = replace(cohort, confounds=("mean_fd",))
    adjusted = compare_with_chance(cohort, values)
    assert adjusted["difference"] == pytest.approx(0, abs=0.07)
    assert adjusted["p"] > 0.05
    assert compare_with_chance(cohort, values + 0.3 * noise)["p"] <= 0.01


def test_compute_correlations_observed_value_equals_partial_correlation():
    target, values, motion = np.random.default_rng(0).standard_normal((3, 25))
    cohort = replace(make_cohort(target + motion, mean_fd=motion), confounds=("mean_fd",))
    precision = np.linalg.inv(np.cov([target + motion, values, motion]))
    expected = -precision[0, 1] / np.sqrt(precision[0, 0] * precision[1, 1])
    z = ChanceTest.from_cohort(cohort, 19, 0).compute_correlations(values[:, None, None])
    assert np.tanh(z[0]).item() == pytest.approx(expected)


def test_chance_test_classes_separated_by_duration_raises():
    y = np.arange(40) % 2
    minutes = 5 + 3 * y - 0.2 * np.random.default_rng(0).random(40)
    with pytest.raises(DesignError, match="minutes"):
        ChanceTest.from_cohort(
            replace(make_cohort(make_labels(y), minutes=minutes), confounds=("minutes",)), 99, 0
        )


def test_rank_regions_only_regions_that_follow_the_target_are_significant():
    rng = np.random.default_rng(0)
    y = np.arange(80) % 2
    saliency = rng.standard_normal((1, 80, 1, 30))
    saliency[..., [3, 7]] += np.where(y, 1.5, -1.5)[:, None, None]
    saliency[..., 11] += 9  # the largest, but unrelated to the target
    saliency = np.concatenate([-saliency, saliency], axis=2)

    def get_significant_regions(y, beats_chance=True):
        cohort = make_cohort(make_labels(y), fcs=[np.eye(30)] * 80)
        evaluation = Evaluation(cohort, make_folds(cohort, 5, 1, seed=0))
        chance_test = ChanceTest.from_cohort(cohort, 199, seed=0)
        table = rank_regions(evaluation, saliency, chance_test, beats_chance)
        return set(table["region"][table["significant"]])

    assert get_significant_regions(y) == {"region3", "region7"}
    assert not get_significant_regions(rng.permutation(y))
    assert not get_significant_regions(y, beats_chance=False)


def test_extend_evaluation_only_indecisive_evidence_adds_repeats():
    y = np.arange(60.0)
    evaluation = build_initial_evaluation(make_cohort(y), 5, seed=0)
    chance_test = ChanceTest.from_cohort(evaluation.cohort, 999, seed=0)
    noise = np.random.default_rng(0).standard_normal(60)
    noise -= np.polyval(np.polyfit(y, noise, 1), y)

    def extend(slope):
        result = {"prediction": np.tile(slope * y / y.std() + noise / noise.std(), (2, 1))}
        return extend_evaluation(evaluation, [result], chance_test, seed=0).folds

    assert [len(extend(slope)) for slope in (-0.3, 0.35, 3)] == [2, 5, 2]
    assert (extend(0.35)[:2] == evaluation.folds).all()


def test_correct_comparisons_family_of_models_equals_statsmodels_holm():
    p_values = [0.04, 0.01, 0.03, 0.2, np.nan, 0.02]
    table = pd.DataFrame({"model": [*"abcde", "site-only"], "p": p_values})
    table = table.assign(task="classification", against="chance", metric="auc")
    expected = [*multipletests(p_values[:4], method="holm")[1], np.nan, 0.02]
    assert_allclose(correct_comparisons(table, ["site-only"])["p_fwe"], expected)


def test_residualizer_covariate_far_outside_training_range_is_not_extrapolated():
    rng = np.random.default_rng(0)
    features = torch.tensor(rng.standard_normal((41, 50)))
    minutes = np.r_[rng.uniform(5.95, 6, 40), 15]
    scans = [Scan(np.eye(2), covariates=np.array([value])) for value in minutes]
    residualizer = CovariateResidualizer.fit(features[:40], scans[:40])
    assert residualizer(features[40:], scans[40:]).std() < 1.5
    assert replace(residualizer, precision=None)(features[40:], scans[40:]).std() > 10


@pytest.mark.parametrize("name", confounding.DESIGNS)
def test_headline_flawed_design_claims_only_a_planted_effect(name):
    """A reduced form of `benchmarks.validation.confounding`."""
    assert confounding.measure_rates(name, 0, 8)["better than chance"] <= 1 / 8
    assert confounding.measure_rates(name, 0, 1, protected=False)["better than chance"] == 1
    assert confounding.measure_rates(name, 0.4, 1)["better than chance"] == 1
