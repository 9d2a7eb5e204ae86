from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.model_selection import cross_validate

from benchmarks.models.real_cohorts import load_real_cohort
from bids_app.demo.people import get_planted_indices, simulate_cohort
from bids_app.errors import UnusableDataError
from bids_app.models.dsbgm.estimator import DSBGM
from bids_app.models.ensemble_training import TRAINING_CONFIGS
from bids_app.models.references import Constant
from bids_app.models.registry import build_model
from bids_app.models.scans import Run
from bids_app.models.training import Schedule
from tests.models.cohorts import (
    PLANTED_REGIONS,
    make_classification,
    make_regression,
    make_scans,
    predict_task,
)

SCANS, LABELS = make_classification(24)
NEW_SCANS, NEW_LABELS = make_classification(40, seed=1)
NETWORK = ("linear",)


@pytest.fixture(autouse=True)
def short_training(monkeypatch):
    for preset, epochs in (("paper", 10), ("default", 4)):
        config = replace(TRAINING_CONFIGS[preset], schedule=Schedule(epochs, 3e-3, epochs))
        monkeypatch.setitem(TRAINING_CONFIGS, preset, config)


def compute_auc(model, scans=NEW_SCANS):
    return roc_auc_score(NEW_LABELS, model.predict_proba(scans)[:, 1])


def compute_log_error(model, scans):
    return np.abs(np.log1p(model.predict_sc(scans)) - np.log1p([scan.sc for scan in scans])).mean()


@pytest.mark.parametrize("without", ["", "bue", "pne", "reconstruction", "graph", "linear"])
def test_fit_default_preset_and_ablations_detect_simulated_difference(without):
    model = DSBGM(without=tuple(without.split())).fit(SCANS, LABELS)
    assert compute_auc(model) > 0.9
    assert (model.sc_scaler_ is None) == (without in ("", "reconstruction", "graph"))
    assert bool(model.weights_) == (without not in ("", "graph"))
    assert not any(f"heads.{without}." in name for name in model.weights_)


def test_fit_paper_preset_learns_classes():
    model = DSBGM(preset="paper").fit(SCANS, LABELS)
    assert compute_auc(model) > 0.8


@pytest.mark.parametrize("name", ["dsbgm", "vgae-absolute"])
def test_predict_sc_paper_preset_reproduces_mean_sc(name):
    predicted = build_model(name, "reconstruction", preset="paper").fit(SCANS).predict_sc(NEW_SCANS)
    edges = np.triu_indices(predicted.shape[1], 1)
    expected = np.mean([scan.sc for scan in NEW_SCANS], 0)
    assert np.corrcoef(predicted.mean(0)[edges], expected[edges])[0, 1] > 0.92
    assert predicted.min() >= 0


def test_predict_paper_preset_depends_only_on_fc_signs():
    model = DSBGM(preset="paper").fit(SCANS, LABELS)
    signs = [replace(scan, fc=np.sign(scan.fc)) for scan in NEW_SCANS]
    np.testing.assert_allclose(model.predict_proba(signs), model.predict_proba(NEW_SCANS))


def test_predict_regression_halves_constant_error():
    training, (scans, ages) = make_regression(60), make_regression(40, seed=1)
    errors = [
        np.abs(model.fit(*training).predict(scans) - ages).mean()
        for model in (DSBGM("regression"), Constant("regression"))
    ]
    assert errors[0] < 0.55 * errors[1]


def test_predict_three_classes_returns_labels():
    levels = np.arange(60) % 3
    names = np.array(["none", "mild", "severe"])[levels]
    model = DSBGM().fit(make_scans(levels**2 / 2), names)
    assert model.score(make_scans(levels**2 / 2, seed=1), names) > 0.7


def test_predict_proba_rare_class_is_calibrated():
    rare = np.arange(150) % 8 == 0
    model = DSBGM().fit(make_scans(0.25 * rare), rare)
    scans = make_scans(0.25 * rare, seed=1)
    assert model.predict_proba(scans)[:, 1].mean() == pytest.approx(rare.mean(), abs=0.04)
    assert balanced_accuracy_score(rare, model.predict(scans)) > 0.7


def test_predict_sc_recovers_individual_differences():
    training, scans = make_regression(40)[0], make_regression(20, seed=1)[0]
    model = DSBGM("reconstruction").fit([*training, replace(training[0], sc=None, person="x")])
    predicted = model.predict_sc([replace(scan, sc=None) for scan in scans])
    y_true = [scan.sc[PLANTED_REGIONS[0], PLANTED_REGIONS[1]] for scan in scans]
    assert np.corrcoef(predicted[:, PLANTED_REGIONS[0], PLANTED_REGIONS[1]], y_true)[0, 1] > 0.7
    assert compute_log_error(model, scans) < compute_log_error(
        Constant("reconstruction").fit(training), scans
    )
    np.testing.assert_array_equal(predicted, predicted.swapaxes(1, 2))


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_saliency_is_centered_and_sums_to_scores(preset):
    model = DSBGM(preset=preset).fit(SCANS, LABELS)
    inputs, head = model.backbone_.transform(SCANS), model.head_
    if preset == "default":
        linear = sum(inputs.blocks[name] @ weights for name, weights in head.linear_weights.items())
        scores = (head.blend_weights[0] * linear).numpy()
    else:
        scores = model._run_network(inputs, "scores").numpy()
    saliency = model.saliency(SCANS)
    expected = model.slope_ * (scores - scores.mean(0))
    np.testing.assert_allclose(saliency.sum(-1), expected, atol=1e-3)
    np.testing.assert_allclose(saliency.mean(0), 0, atol=1e-3)
    if preset == "paper":
        np.testing.assert_allclose(model.predict_scores(SCANS), scores, atol=1e-3)


def test_saliency_ten_participants_ranks_planted_regions_first():
    participants = simulate_cohort(16)
    scans, groups = (
        [participant.to_scan() for participant in participants],
        [participant.group for participant in participants],
    )
    model = DSBGM().fit(scans[:10], groups[:10])
    patients = model.saliency(scans[11::2])[:, 1].mean(0)
    assert set(get_planted_indices()) <= set(np.argsort(-patients)[:10])
    assert list(model.predict(scans[10:])) == groups[10:]


def transform_signals(scan, transform):
    signals = transform(scan.runs[0].signals.copy())
    return replace(scan, runs=(Run(signals, 2.0),))


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_predict_is_invariant_to_gain_offset_censoring_and_batch(preset):
    model = DSBGM(preset=preset).fit(SCANS, LABELS)
    gap = np.full((5, 12), np.nan)
    changed = [transform_signals(s, lambda x: np.r_[gap, 1000 * x + 500]) for s in NEW_SCANS[:3]]
    expected = model.predict_proba(NEW_SCANS)[:3]
    np.testing.assert_allclose(model.predict_proba(changed), expected, atol=1e-4)


@pytest.mark.parametrize("task", ["classification", "reconstruction"])
def test_predict_is_invariant_to_chunk_size(monkeypatch, task):
    whole = predict_task(DSBGM(task).fit(SCANS, LABELS), NEW_SCANS[:5])
    monkeypatch.setattr("bids_app.device.CPU_BATCH_VALUES", 500)
    chunked = predict_task(DSBGM(task).fit(SCANS, LABELS), NEW_SCANS[:5])
    np.testing.assert_allclose(chunked, whole, rtol=0.01, atol=0.01)


def test_fit_missing_regions_and_sc_still_classifies():
    def drop_regions(index, scan):
        fc, sc, missing = scan.fc.copy(), scan.sc.copy(), [0, index % 12]
        fc[missing], fc[:, missing], sc[missing], sc[:, missing] = [np.nan] * 4
        scan = transform_signals(
            scan, lambda x: np.where(np.isin(np.arange(12), missing), np.nan, x)
        )
        return replace(scan, fc=fc, sc=sc if index % 3 else None)

    incomplete = [drop_regions(index, scan) for index, scan in enumerate(SCANS)]
    model = DSBGM().fit(incomplete, LABELS)
    assert compute_auc(model) > 0.9
    assert (
        compute_auc(model, [drop_regions(index, scan) for index, scan in enumerate(NEW_SCANS)])
        > 0.9
    )
    assert np.isfinite(DSBGM("reconstruction").fit(incomplete).predict_sc(NEW_SCANS)).all()


def test_fit_covariate_equal_to_target_learns_no_difference():
    def add_covariate(scans, labels):
        return [
            replace(s, covariates=np.array([y == "patient"]))
            for s, y in zip(scans, labels, strict=True)
        ]

    model = DSBGM().fit(add_covariate(SCANS, LABELS), LABELS)
    probabilities = model.predict_proba(add_covariate(NEW_SCANS, NEW_LABELS))[:, 1]
    assert abs(probabilities[1::2].mean() - probabilities[::2].mean()) < 0.1
    with pytest.raises(UnusableDataError, match="covariate"):
        model.predict(NEW_SCANS)


def test_cross_validate_fc_array_scores_above_chance():
    fc = np.stack([scan.fc for scan in NEW_SCANS])
    result = cross_validate(DSBGM(), fc, NEW_LABELS, cv=2, scoring=["roc_auc", "accuracy"])
    assert result["test_roc_auc"].min() > 0.9
    assert result["test_accuracy"].min() > 0.8


def test_cross_validate_scan_list_scores_above_chance():
    result = cross_validate(DSBGM("regression"), *make_regression(60), cv=3)
    assert result["test_score"].mean() > 0.4


def test_fit_tune_selects_lowest_validation_loss():
    model = DSBGM(without=NETWORK, tune=3).fit(SCANS, LABELS)
    best = min(model.search_, key=lambda trial: trial["validation_loss"])
    assert len({trial["validation_loss"] for trial in model.search_}) == 3
    assert model.loss_weights_ == (best["eta1"], best["eta2"])


def test_fit_random_state_determines_result():
    state = torch.get_rng_state()
    first, again, other = (
        DSBGM(without=NETWORK, random_state=seed).fit(SCANS, LABELS).predict_proba(NEW_SCANS)
        for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("participants", [2, 3])
def test_predict_sc_few_participants_stays_near_mean(participants):
    model, mean = (
        estimator("reconstruction").fit(SCANS[:participants]) for estimator in (DSBGM, Constant)
    )
    assert compute_log_error(model, NEW_SCANS) < 1.3 * compute_log_error(mean, NEW_SCANS)


def test_predict_proba_two_participants_is_uncertain():
    probabilities = DSBGM().fit(SCANS[:2], LABELS[:2]).predict_proba(NEW_SCANS)
    assert probabilities.max() < 0.8


def test_fit_unknown_ablation_raises():
    with pytest.raises(ValueError, match="bue, pne"):
        DSBGM(without=("attention",)).fit(SCANS, LABELS)


def test_predict_real_age_beats_constant(real_data):
    scans, table = load_real_cohort(real_data, "nki196")
    ages = table["age"].to_numpy()
    model = DSBGM("regression").fit(scans[::2], ages[::2])
    constant = np.abs(ages[1::2] - np.median(ages[::2])).mean()
    assert np.abs(model.predict(scans[1::2]) - ages[1::2]).mean() < 0.85 * constant
