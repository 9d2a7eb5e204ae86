"""Simulated cohorts with a known effect, for the model tests."""

import numpy as np

from bids_app.models.scans import Run, Scan

N_REGIONS = 12
PLANTED_REGIONS = [2, 5, 9]


def make_scans(levels, seed=0, n_volumes=80):
    """Return a scan for each level in [0, 1], which couples PLANTED_REGIONS in FC and SC."""
    rng = np.random.default_rng(seed)
    mixing = np.eye(N_REGIONS) + 0.2 * np.random.default_rng(0).normal(size=(N_REGIONS, N_REGIONS))
    distance = np.abs(np.subtract.outer(np.arange(N_REGIONS), np.arange(N_REGIONS)))
    scans = []
    for index, level in enumerate(levels):
        signals = rng.normal(size=(n_volumes, N_REGIONS)) @ mixing
        signals[:, PLANTED_REGIONS] += 1.5 * level**0.5 * rng.normal(size=(n_volumes, 1))
        expected = 300 * np.exp(-distance / 2)
        expected[np.ix_(PLANTED_REGIONS, PLANTED_REGIONS)] += 500 * level
        counts = np.triu(rng.poisson(expected), 1).astype(float)
        run = Run(signals, 2.0)
        scans.append(Scan(np.corrcoef(signals.T), counts + counts.T, (run,), f"{seed}-{index}"))
    return scans


def make_classification(n_participants, seed=0):
    """Return scans of alternating controls and patients, and their labels."""
    levels = np.arange(n_participants) % 2
    return make_scans(levels, seed), np.array(["control", "patient"])[levels]


def make_regression(n_participants, seed=0):
    """Return scans whose coupling rises with age, and their ages."""
    levels = np.random.default_rng(seed).random(n_participants)
    return make_scans(levels, seed), 20 + 60 * levels


def predict_task(model, scans):
    """Return the scores or the SC that a fitted model predicts."""
    predict = model.predict_sc if model.task == "reconstruction" else model.predict_scores
    return predict(scans)
