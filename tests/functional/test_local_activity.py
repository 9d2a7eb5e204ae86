"""ALFF, ReHo and partial correlation, against XCP-D's and AFNI's definitions and nilearn."""

import numpy as np
import pytest
from nilearn.connectome import ConnectivityMeasure
from scipy import signal, stats

from bids_app.functional.alff import compute_alff
from bids_app.functional.filtering import BandpassFilter
from bids_app.functional.regions import compute_partial_correlation
from bids_app.functional.reho import compute_reho
from bids_app.qc.bold import check_alff
from bids_app.qc.checks import QCStatus


def compute_reference_alff(values, sample_mask, low_hz, high_hz, repetition_time):
    """XCP-D's definition, for the retained `values` of one voxel."""
    standardized = stats.zscore(values.astype(float))
    if sample_mask.all():
        frequencies, power = signal.periodogram(
            standardized, 1 / repetition_time, scaling="spectrum"
        )
    else:
        frequencies = np.linspace(0, 0.5 / repetition_time, len(sample_mask) // 2 + 1)[1:]
        seconds = repetition_time * np.flatnonzero(sample_mask)
        power = signal.lombscargle(seconds, standardized, 2 * np.pi * frequencies, normalize=True)
    start, stop = (np.argmin(abs(frequencies - hz)) for hz in (low_hz, high_hz or frequencies[-1]))
    return 2 * values.std() * np.sqrt(power[start:stop]).mean()


def compute_reference_reho(neighborhood):
    """Kendall's W with the correction for ties, as in 3dReHo, of (volumes, voxels) values."""
    n, m = neighborhood.shape
    rank_sums = stats.rankdata(neighborhood, axis=0).sum(1)
    tie_sizes = np.hstack([np.unique(voxel, return_counts=True)[1] for voxel in neighborhood.T])
    numerator = 12 * (rank_sums**2).sum() - 3 * m**2 * n * (n + 1) ** 2
    return numerator / (m**2 * (n**3 - n) - m * (tie_sizes**3 - tie_sizes).sum())


@pytest.mark.parametrize("volume_count", [120, 121])
@pytest.mark.parametrize("censored_fraction", [0, 0.3])
@pytest.mark.parametrize("high_hz", [0.08, 0])
def test_compute_alff_any_censoring_matches_xcpd_definition(
    volume_count, censored_fraction, high_hz
):
    rng = np.random.default_rng(0)
    sample_mask = rng.random(volume_count) >= censored_fraction
    time_series = rng.normal(size=(volume_count, 5)).cumsum(0)[sample_mask].astype(np.float32)
    time_series -= time_series.mean(0)
    expected = [
        compute_reference_alff(voxel, sample_mask, 0.01, high_hz, 2.0) for voxel in time_series.T
    ]
    actual = compute_alff(time_series, sample_mask, BandpassFilter(0.01, high_hz, 2.0))
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize("decimals", [0, 6])
def test_compute_reho_irregular_mask_matches_afni_definition(decimals):
    rng = np.random.default_rng(0)
    voxels = rng.permutation(np.argwhere(rng.random((5, 6, 7)) < 0.7)) - 3
    shared = rng.normal(size=(75, 1)) * (voxels[:, 0] > -2)
    time_series = (shared + rng.normal(size=(75, len(voxels)))).round(decimals).astype(np.float32)
    expected = [
        compute_reference_reho(time_series[:, abs(voxels - voxel).max(1) <= 1]) for voxel in voxels
    ]
    np.testing.assert_allclose(compute_reho(time_series, voxels), expected, rtol=1e-5)


def test_compute_reho_longest_supported_run_does_not_overflow():
    time_series = np.random.default_rng(0).normal(size=(10_000, 1)).repeat(27, axis=1)
    reho = compute_reho(time_series, np.argwhere(np.ones((3, 3, 3))))
    np.testing.assert_allclose(reho, 1, rtol=1e-5)


@pytest.mark.parametrize(("volume_count", "region_count"), [(200, 12), (30, 60), (50, 4)])
def test_compute_partial_correlation_missing_regions_matches_nilearn(volume_count, region_count):
    rng = np.random.default_rng(0)
    signals = rng.normal(3, size=(volume_count, region_count)).cumsum(1)
    signals[:, 0], signals[:, 1] = np.nan, 2
    measure = ConnectivityMeasure(kind="partial correlation")
    correlations, shrinkage = compute_partial_correlation(signals)
    np.testing.assert_allclose(correlations[2:, 2:], measure.fit_transform([signals[:, 2:]])[0])
    assert shrinkage == pytest.approx(measure.cov_estimator_.shrinkage_)
    assert np.isnan(correlations[:2]).all() and np.isnan(correlations[:, :2]).all()


def test_compute_partial_correlation_no_valid_region_returns_nan():
    assert np.isnan(compute_partial_correlation(np.full((20, 3), np.nan))[0]).all()


@pytest.mark.parametrize(("last", "status"), [(3, QCStatus.PASS), (9, QCStatus.CHECK)])
def test_check_alff_outlying_region_warns_and_names_it(last, status):
    check = check_alff("Five", list("abcde"), np.array([1, np.nan, 1.2, 0.8, last]))
    assert check.status is status
    assert check.reason.endswith(": e.") == (status is QCStatus.CHECK)
