import numpy as np
import pytest

from bids_app.evaluation.reliability import compute_agreement, compute_reliability, split_halves
from bids_app.evaluation.sessions import correlate_time_series
from bids_app.models.scans import Run


def test_split_halves_censored_run_gives_equal_uncensored_counts():
    signals = np.ones((100, 2))
    signals[:40] = np.nan
    assert [len(half.signals) for half in split_halves(Run(signals, 2.0))] == [70, 30]


def test_compute_agreement_equal_signal_and_noise_gives_one_half():
    trait, *noise = np.random.default_rng(0).normal(size=(3, 10, 30, 30))
    trait[0, 3] = np.nan
    first, second = trait + noise
    assert compute_agreement(first, second) == pytest.approx((0.5, 1.0), abs=0.03)
    assert compute_agreement(first, np.roll(second, 1, axis=0)) == pytest.approx((0, 0), abs=0.03)


def test_compute_reliability_mixed_session_counts_compares_only_repeated_participants():
    rng, participants = np.random.default_rng(0), np.array([0, 1, 2, 3, 1, 0, 2])
    mixing = rng.normal(size=(4, 8, 8))
    runs = [
        Run(rng.normal(size=(400, 8)) @ mixing[participant], 2.0) for participant in participants
    ]

    def compute_measures(runs):
        return {"pearson": np.array([correlate_time_series(run.signals) for run in runs])}

    row = compute_reliability(participants, runs, compute_measures(runs), compute_measures).iloc[0]
    assert (row["people"], row["people_with_sessions"]) == (4, 3)
    assert row["split_half_identification"] == row["between_session_identification"] == 1
    assert 0.9 < row["split_half_r"] < row["between_session_r"] < 1
