"""The denoising operator, against nilearn and against null simulations."""

import numpy as np
import pytest
from nilearn.signal import clean

from bids_app.errors import ExcludedError
from bids_app.functional.filtering import (
    BandpassFilter,
    build_denoising_operator,
    compute_degrees_of_freedom,
)

VOLUME_COUNT = 160
BAND = BandpassFilter(0.01, 0.16, 2.0)
FULL_MASK = np.ones(VOLUME_COUNT, bool)
SAMPLE_MASK = ~np.isin(np.arange(VOLUME_COUNT), [0, 17, 50, 51, 52, 53, 90, 158, 159])


def make_noise(column_count, seed=0, volume_count=VOLUME_COUNT):
    return np.random.default_rng(seed).normal(size=(volume_count, column_count))


def clean_with_nilearn(time_series, confounds, band):
    cleaned = clean(
        time_series,
        confounds=confounds,
        standardize=None,
        t_r=band.repetition_time,
        high_pass=band.low_hz or None,
        low_pass=band.high_hz or None,
        butterworth__order=4,
        butterworth__padtype="even",
        butterworth__padlen=len(time_series) - 1,
    )
    return cleaned - cleaned.mean(0)


@pytest.mark.parametrize("cutoffs_hz", [(0.01, 0.16), (0.01, 0), (0, 0.1), (0, 0)])
def test_build_denoising_operator_no_censoring_matches_nilearn(cutoffs_hz):
    time_series, confounds, band = (
        100 + make_noise(5),
        make_noise(9, 1).cumsum(0),
        BandpassFilter(*cutoffs_hz, 2.0),
    )
    cleaned = build_denoising_operator(confounds, FULL_MASK, band) @ time_series
    np.testing.assert_allclose(cleaned, clean_with_nilearn(time_series, confounds, band), atol=1e-8)


def test_build_denoising_operator_censored_volumes_are_interpolated_then_excluded():
    columns, times = make_noise(7), np.arange(VOLUME_COUNT)
    interpolated = np.column_stack(
        [np.interp(times, times[SAMPLE_MASK], column[SAMPLE_MASK]) for column in columns.T]
    )
    filtered = clean_with_nilearn(interpolated, None, BAND)[SAMPLE_MASK]
    design = np.column_stack([filtered[:, 1:], np.ones(SAMPLE_MASK.sum())])
    expected = filtered[:, 0] - design @ np.linalg.lstsq(design, filtered[:, 0])[0]
    columns[~SAMPLE_MASK] = 1e4
    cleaned = build_denoising_operator(columns[:, 1:], SAMPLE_MASK, BAND) @ columns[:, 0]
    np.testing.assert_allclose(cleaned, expected, atol=1e-8)


def test_build_denoising_operator_out_of_band_confound_is_not_reintroduced():
    seconds = 2.0 * np.arange(VOLUME_COUNT)
    slow, fast = np.sin(2 * np.pi * 0.05 * seconds), np.sin(2 * np.pi * 0.23 * seconds)
    cleaned = build_denoising_operator((slow + fast)[:, None], FULL_MASK, BAND) @ slow
    assert cleaned[10:-10].std() < 0.05  # regressing the unfiltered confound would leave 0.5


def test_build_denoising_operator_scaled_or_duplicate_confounds_give_same_result():
    confounds = make_noise(3)
    redundant = np.column_stack(
        [confounds * [1e-9, 1, 1e9], confounds[:, 0], 0.1 * FULL_MASK, 0 * FULL_MASK]
    )
    np.testing.assert_allclose(
        build_denoising_operator(redundant, SAMPLE_MASK, BAND),
        build_denoising_operator(confounds, SAMPLE_MASK, BAND),
        atol=1e-7,
    )


@pytest.mark.parametrize(
    ("volume_count", "repetition_time", "regressor_count"),
    [(120, 2.0, 34), (200, 2.0, 34), (200, 2.0, 0), (400, 0.72, 34), (150, 3.0, 8)],
)
def test_compute_degrees_of_freedom_no_censoring_matches_bandwidth_formula(
    volume_count, repetition_time, regressor_count
):
    confounds, sample_mask = (
        make_noise(regressor_count, volume_count=volume_count),
        np.ones(volume_count, bool),
    )
    operator = build_denoising_operator(
        confounds, sample_mask, BandpassFilter(0.01, 0.16, repetition_time)
    )
    expected = 2 * volume_count * repetition_time * 0.15 - regressor_count
    assert compute_degrees_of_freedom(operator) == pytest.approx(expected, abs=3)


@pytest.mark.parametrize("repetition_time", [1.0, 2.0])
def test_compute_degrees_of_freedom_white_noise_predicts_correlation_std(repetition_time):
    operator = build_denoising_operator(
        make_noise(20), SAMPLE_MASK, BandpassFilter(0.01, 0.16, repetition_time)
    )
    null_correlations = np.corrcoef((operator @ make_noise(300, 1)).T)[np.triu_indices(300, 1)]
    assert null_correlations.std() == pytest.approx(
        compute_degrees_of_freedom(operator) ** -0.5, rel=0.1
    )


def test_compute_degrees_of_freedom_excess_regressors_leave_at_most_one():
    operator = build_denoising_operator(make_noise(50), FULL_MASK, BandpassFilter(0.01, 0.16, 0.72))
    assert compute_degrees_of_freedom(operator) <= 1


def test_limit_to_nyquist_high_cutoff_above_nyquist_is_dropped():
    assert BandpassFilter.limit_to_nyquist(0.01, 0.16, 3.1).filter_type == "bandpass"
    assert BandpassFilter.limit_to_nyquist(0.01, 0.16, 3.125) == BandpassFilter(0.01, 0, 3.125)


def test_limit_to_nyquist_low_cutoff_above_nyquist_raises():
    with pytest.raises(ExcludedError, match="not below the Nyquist frequency"):
        BandpassFilter.limit_to_nyquist(0.2, 0.3, 3.0)
