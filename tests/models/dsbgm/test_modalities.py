from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from bids_app.models.dsbgm.estimator import DSBGM
from bids_app.models.serialization import deserialize_model, serialize_model
from tests.models.cohorts import PLANTED_REGIONS, make_scans

BOTH = ("fc", "sc")
LABELS = np.arange(80) % 2


def make_cohort(fc_effect, sc_effect, seed):
    """Return scans whose FC and SC have separate effects of LABELS, and independent noise."""
    fc_scans = make_scans(fc_effect * LABELS, seed)
    sc_scans = make_scans(sc_effect * LABELS, seed + 100)
    return [replace(scan, sc=other.sc) for scan, other in zip(fc_scans, sc_scans, strict=True)]


def remove_sc(scans, mask):
    return [
        replace(scan, sc=None) if is_removed else scan
        for scan, is_removed in zip(scans, mask, strict=True)
    ]


def compute_auc(model, scans):
    return roc_auc_score(LABELS, model.predict_proba(scans)[:, 1])


def test_fit_effect_only_in_sc_needs_sc_modality():
    training, test = make_cohort(0, 0.1, 0), make_cohort(0, 0.1, 1)
    model = deserialize_model(*serialize_model(DSBGM(modalities=BOTH).fit(training, LABELS)))
    assert compute_auc(model, test) > 0.9
    assert compute_auc(DSBGM().fit(training, LABELS), test) < 0.7


def test_predict_scans_without_sc_uses_their_fc():
    training = remove_sc(make_cohort(0.5, 0.1, 0), np.arange(80) % 3 == 0)
    model = DSBGM(modalities=BOTH).fit(training, LABELS)
    assert compute_auc(model, remove_sc(make_cohort(0.5, 0.1, 1), np.ones(80))) > 0.9


def test_fit_sc_missing_mostly_in_one_class_does_not_predict_class():
    mask = np.random.default_rng(0).random(80) < 0.1 + 0.8 * LABELS
    model = DSBGM(modalities=BOTH).fit(remove_sc(make_cohort(0, 0, 0), mask), LABELS)
    aucs = [compute_auc(model, remove_sc(make_cohort(0, 0, seed), mask)) for seed in range(1, 5)]
    assert np.mean(aucs) == pytest.approx(0.5, abs=0.1)


def test_predict_is_invariant_to_sc_units():
    scans = make_cohort(0.1, 0.05, 0)
    rescaled = [replace(scan, sc=scan.sc * 1e-6) for scan in scans]
    expected, actual = (
        DSBGM(modalities=BOTH).fit(cohort, LABELS).predict_proba(cohort)
        for cohort in (scans, rescaled)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_saliency_by_modality_sums_to_total_and_finds_planted_regions(task):
    model = DSBGM(task, modalities=BOTH).fit(make_cohort(0, 0.2, 0), LABELS)
    cases = make_cohort(0, 0.2, 1)[1::2]
    fc, sc = (model.saliency(cases, modality) for modality in BOTH)
    np.testing.assert_allclose((fc + sc).sum(-1) + model.intercept_, model.predict_scores(cases))
    assert set(np.argsort(-sc[:, -1].mean(0))[:3]) == set(PLANTED_REGIONS)
    assert sc[:, -1].sum() > 5 * abs(fc[:, -1].sum())


@pytest.mark.parametrize(
    "parameters",
    [
        {"modalities": ("sc",)},
        {"modalities": BOTH, "task": "reconstruction"},
        {"modalities": BOTH, "preset": "paper"},
    ],
)
def test_fit_unsupported_modalities_raises(parameters):
    with pytest.raises(ValueError, match="modalities"):
        DSBGM(**parameters).fit(make_scans(LABELS[:4]), LABELS[:4])
