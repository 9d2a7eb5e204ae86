"""Non-steady volumes, slice timing and echoes, against simulated ground truth."""

from dataclasses import replace

import numpy as np
import pytest

from bids_app.functional.acquisition import (
    SliceTiming,
    compute_echo_weights,
    correct_slice_timing,
    count_non_steady_volumes,
)
from bids_app.imaging import volume
from bids_app.imaging.volume import Series

PHASES = np.array([0, 3, 1, 4, 2, 5]) / 6


def make_series(global_signal):
    return Series.from_array(np.multiply.outer(global_signal, np.ones((2, 2, 2))), np.eye(4))


@pytest.mark.parametrize("excess", [[], [30], [30, 12, 4], [-100]])
def test_count_non_steady_volumes_initial_outliers_are_counted(excess):
    global_signal = 100 + 0.2 * np.random.default_rng(0).normal(size=60)
    global_signal[: len(excess)] += excess
    global_signal[10] += 20  # a later spike is not a dummy scan
    assert count_non_steady_volumes(make_series(global_signal)) == len(excess)


def test_count_non_steady_volumes_small_change_returns_zero():
    assert count_non_steady_volumes(make_series(np.r_[100.3, np.full(50, 100.0)])) == 0


def compute_sinusoid(volumes):
    return 100 + np.sin(2 * np.pi * 0.1 * 2.0 * volumes)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_correct_slice_timing_any_axis_interpolates_to_middle_slice(axis):
    acquired = compute_sinusoid(np.arange(40)[:, None] + PHASES)[:, :, None, None] * np.ones((3, 4))
    series = Series.from_array(np.moveaxis(acquired, 1, axis + 1), np.eye(4))
    shifted = correct_slice_timing(series, SliceTiming(axis, PHASES)).read(0, 40)
    errors = shifted - compute_sinusoid(np.arange(40) + 5 / 12)[:, None, None, None]
    assert np.abs(errors[4:-4]).max() < 0.02  # uncorrected, 0.5


def test_correct_slice_timing_chunked_matches_and_reads_each_volume_once(monkeypatch):
    data, read_indices = np.random.default_rng(0).random((30, 2, 2, 6), np.float32), []
    series, timing = Series.from_array(data, np.eye(4)), SliceTiming(2, PHASES)
    recording_series = replace(
        series, read=lambda a, b: read_indices.extend(range(a, b)) or data[a:b]
    )
    monkeypatch.setattr(volume, "CHUNK_VOXELS", 3 * data[0].size)
    chunks = [chunk for _, chunk in correct_slice_timing(recording_series, timing).iterate_chunks()]
    np.testing.assert_array_equal(
        np.vstack(chunks), correct_slice_timing(series, timing).read(0, 30)
    )
    assert read_indices == list(range(30))


def test_compute_echo_weights_exponential_decay_matches_bold_contrast():
    times, t2star = np.array([[0.012], [0.028], [0.044]]), np.array([0.01, 0.03, 0.08])
    contrast = times * np.exp(-times / t2star)
    weights = compute_echo_weights(900 * np.exp(-times / t2star), times[:, 0])
    np.testing.assert_allclose(weights, contrast / contrast.sum(0), rtol=1e-4)


def test_compute_echo_weights_noise_floor_gives_valid_weights():
    weights = compute_echo_weights(np.array([[0, 300.0], [0, 12], [0, 11]]), [0.012, 0.028, 0.044])
    np.testing.assert_allclose(weights.sum(0), 1, rtol=1e-6)
    assert weights[0, 1] > 0.7  # a plain fit to the logarithms gives it 0.63
