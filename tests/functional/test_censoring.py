"""Outlier detection, respiration filtering and denoising, on arrays with planted artifacts."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import butter, lfilter

from bids_app.functional.acquisition import replace_volumes
from bids_app.functional.censoring import compute_displacement
from bids_app.functional.denoising import DenoisingConfig, denoise_time_series
from bids_app.functional.depth import compute_depth, compute_voxel_weights
from bids_app.functional.outliers import find_outlier_volumes
from bids_app.functional.strategies import MOTION_COLUMNS
from bids_app.imaging.volume import Series

VOLUME_COUNT, VOXEL_COUNT = 200, 900


def simulate_voxels(seed=0):
    """Return autocorrelated noise at a tSNR of about 50, with a global signal and drift."""
    rng = np.random.default_rng(seed)
    noise = lfilter([1], [1, -0.4], rng.normal(size=(VOLUME_COUNT, VOXEL_COUNT)), axis=0)
    global_signal = lfilter([2], [1, -0.8], rng.normal(size=(VOLUME_COUNT, 1)), axis=0)
    drift = np.linspace(0, 30, VOLUME_COUNT)[:, None]
    return (1000 + 18 * noise + global_signal + drift).astype(np.float32)


def simulate_motion(volume_count, seed=0):
    """Return a slow random walk with estimation noise, as fMRIPrep's six columns."""
    walk, noise = np.random.default_rng(seed).normal(0, 0.01, (2, volume_count, 6))
    return pd.DataFrame((walk.cumsum(0) + noise) / np.repeat([1, 50], 3), columns=MOTION_COLUMNS)


def compute_plain_fd(motion):
    return (motion.diff().abs() @ np.repeat([1, 50], 3)).to_numpy()


@pytest.mark.parametrize("seed", range(5))
def test_find_outlier_volumes_clean_data_finds_none(seed):
    assert not find_outlier_volumes(simulate_voxels(seed)).any()


@pytest.mark.parametrize(
    ("volumes", "voxels", "gain"),
    [
        ([0, 75, 199], slice(0, 30), 0.7),  # one slice of 30
        ([60, 61, 62], slice(None), 1.1),
        ([20, 140], slice(None), 1.04),
        ([90], slice(0, 30), 1 + 0.3 * np.cos(np.arange(30))),  # stripes of an RF spike
    ],
)
def test_find_outlier_volumes_planted_artifact_finds_exact_volumes(volumes, voxels, gain):
    time_series = simulate_voxels()
    time_series[volumes, voxels] *= gain
    assert np.flatnonzero(find_outlier_volumes(time_series)).tolist() == volumes


def test_find_outlier_volumes_block_activation_finds_none():
    time_series = simulate_voxels()
    time_series[np.arange(VOLUME_COUNT) % 20 < 10, :90] *= 1.04
    assert not find_outlier_volumes(time_series).any()


@pytest.mark.parametrize(
    ("repetition_time", "frequency_hz"), [(0.4, 0.6), (0.72, 0.22), (0.8, 0.3), (1.5, 0.4)]
)
def test_compute_displacement_respiration_censors_only_true_motion(repetition_time, frequency_hz):
    motion, times = simulate_motion(400), repetition_time * np.arange(400)
    motion.loc[100:, "trans_y"] += 0.7
    motion.loc[200, "trans_y"] += 5
    motion.loc[300:, "rot_x"] += 0.7 / 50
    expected = compute_plain_fd(motion)
    phase = 2 * np.pi * frequency_hz * times + 2 * np.sin(2 * np.pi * times / 100)
    motion["trans_y"] += 0.5 * np.sin(phase)
    assert (compute_plain_fd(motion) > 0.5).mean() > 0.2

    displacement, _ = compute_displacement(motion, np.zeros(400, bool), repetition_time)
    assert np.flatnonzero(displacement > 0.5).tolist() == [100, 200, 201, 300]
    np.testing.assert_allclose(displacement[expected > 0.5], expected[expected > 0.5], atol=0.15)


@pytest.mark.parametrize("nodding_mm", [0, 2])
@pytest.mark.parametrize("seed", range(5))
def test_compute_displacement_no_respiration_equals_plain_fd(seed, nodding_mm):
    motion = simulate_motion(300, seed)
    motion["rot_x"] += nodding_mm / 50 * np.sin(2 * np.pi * 0.3 * 0.8 * np.arange(300))
    displacement, respiration_hz = compute_displacement(motion, np.zeros(300, bool), 0.8)
    assert respiration_hz is None
    np.testing.assert_allclose(displacement, compute_plain_fd(motion))


def test_compute_displacement_slow_true_motion_is_not_filtered():
    motion = simulate_motion(400)
    noise = np.random.default_rng(0).normal(0, 0.5, 400)
    motion["trans_z"] += lfilter(*butter(4, 0.2, fs=1 / 0.8), noise)
    assert compute_displacement(motion, np.zeros(400, bool), 0.8)[1] is None


def test_denoise_time_series_outlier_amplitude_does_not_change_result():
    voxel_indices, results = np.arange(VOXEL_COUNT), []
    for gain in (1.1, 1.5):
        time_series = simulate_voxels()
        time_series[50] *= gain
        denoised, model = denoise_time_series(
            time_series,
            simulate_motion(VOLUME_COUNT),
            DenoisingConfig(repetition_time=2.0, confounds=("36P",)),
            white_matter_mask=voxel_indices < 100,
            csf_mask=voxel_indices >= 800,
        )
        assert np.flatnonzero(~model.sample_mask).tolist() == [50]
        results.append(denoised)
    np.testing.assert_allclose(*results, atol=0.03)


def test_replace_volumes_chunked_reads_return_last_valid_volume():
    series = Series.from_array(np.arange(8).reshape(8, 1, 1, 1), np.eye(4))
    replaced = replace_volumes(series, np.isin(np.arange(8), [0, 3, 4, 7]))
    values = np.concatenate([replaced.read(index, index + 1) for index in range(8)])
    assert values.ravel().tolist() == [1, 1, 2, 2, 2, 5, 6, 6]


def test_compute_voxel_weights_default_drops_only_corrupted_voxels():
    rng = np.random.default_rng(0)
    curves = rng.normal(size=(150, 100)) + rng.normal(size=(150, 1)) * np.linspace(0, 2, 100)
    np.testing.assert_allclose(compute_voxel_weights(curves, compute_depth(curves), None), 0.01)
    curves[:, :10] += rng.normal(0, 5 * curves.std(), (150, 1))
    weights = compute_voxel_weights(curves, compute_depth(curves), None)
    np.testing.assert_allclose(weights, np.r_[np.zeros(10), np.full(90, 1 / 90)])
