import numpy as np
import pandas as pd
import pytest

from bids_app.evaluation.duplicates import (
    CHUNK_SIZE,
    are_same_participants,
    build_signature_index,
    find_duplicate_pairs,
    match_scans,
)


def simulate_signals(scan_count, region_count=30, volume_count=120):
    """Return (scans, volumes, regions) signals with shared and individual structure."""
    rng = np.random.default_rng(0)
    mixing = rng.standard_normal((region_count, region_count))
    mixing = mixing + 0.4 * rng.standard_normal((scan_count, region_count, region_count))
    return rng.standard_normal((scan_count, volume_count, region_count)) @ mixing


def compute_fc(runs):
    return [pd.DataFrame(signals).corr().to_numpy() for signals in runs]


def find_pairs(matrices):
    return find_duplicate_pairs(build_signature_index(matrices)).tolist()


def read_signals(directory):
    arrays = np.load(directory / "data.npz")
    return np.split(arrays["ts"].astype(float), np.cumsum(arrays["lengths"])[:-1])


@pytest.mark.parametrize("scan_count", [6, CHUNK_SIZE + 20])
def test_find_duplicate_pairs_altered_copies_returns_exactly_those(scan_count):
    runs = list(simulate_signals(scan_count))
    incomplete_copy = np.where(np.arange(30) == 3, np.nan, runs[1])
    copies = [runs[0][4:], incomplete_copy, runs[-1]]
    expected = [[0, scan_count], [1, scan_count + 1], [scan_count - 1, scan_count + 2]]
    assert find_pairs(compute_fc(runs + copies)) == expected


@pytest.mark.parametrize("region_count", [3, 5, 12, 30])
def test_find_duplicate_pairs_large_class_effect_returns_none(region_count):
    runs = simulate_signals(60, region_count)
    runs[::2, :, :2] += 3 * runs[::2, :, 2:3]
    assert find_pairs(compute_fc(runs)) == []


def test_match_scans_truncated_copy_matches_only_its_original():
    runs = simulate_signals(40)
    index = build_signature_index(compute_fc(runs[:30]))
    rows, is_duplicate = match_scans(index, compute_fc([runs[7][12:], *runs[30:]]))
    assert (rows[0], is_duplicate.tolist()) == (7, [True] + [False] * 10)


@pytest.mark.parametrize("name", ["nki196", "cnp_adhd", "btc_tumour"])
def test_find_duplicate_pairs_real_cohort_returns_none(real_data, name):
    """`btc_tumour` has two sessions of 27 participants."""
    assert find_pairs(np.load(real_data / "cohorts" / name / "data.npz")["fc"]) == []


def test_are_same_participants_real_follow_up_is_distinguished_from_coinciding_ids(real_data):
    directory = real_data / "cohorts" / "btc_tumour"
    table = pd.read_csv(directory / "participants.tsv", sep="\t")
    fc, is_baseline = np.load(directory / "data.npz")["fc"], table["session_id"] == "ses-preop"
    training_ids, ids = (table["participant_id"][mask] for mask in (is_baseline, ~is_baseline))
    rows, is_duplicate = match_scans(build_signature_index(fc[is_baseline]), fc[~is_baseline])
    nearest_ids = training_ids.iloc[rows].set_axis(ids.index)
    assert not is_duplicate.any()
    assert are_same_participants(ids, nearest_ids, training_ids)
    for seed in range(20):
        shuffled_ids = ids.sample(frac=1, random_state=seed).set_axis(ids.index)
        assert not are_same_participants(shuffled_ids, nearest_ids, training_ids)


def test_find_duplicate_pairs_real_copies_lacking_a_fifth_returns_all(real_data):
    runs = read_signals(real_data / "cohorts" / "cni_adhd")
    copies = [signals[len(signals) // 5 :] for signals in runs[:50]]
    pairs = find_pairs([np.corrcoef(signals.T) for signals in runs + copies])
    assert pairs == [[index, len(runs) + index] for index in range(50)]


def test_find_duplicate_pairs_abide_returns_only_scans_with_matching_time_series(real_data):
    """Two ids of the Yale sample share one acquisition, which their time series confirm."""
    runs = read_signals(real_data / "cohorts" / "abide1")
    with np.errstate(invalid="ignore"):
        ((first, second),) = find_pairs([np.corrcoef(signals.T) for signals in runs])
    assert pd.DataFrame(runs[first]).corrwith(pd.DataFrame(runs[second])).median() > 0.9
