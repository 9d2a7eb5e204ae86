"""Selection of valid voxels, and their aggregation into regional signals."""

import numpy as np
import pytest
import torch

from bids_app.errors import ExcludedError
from bids_app.functional.regions import (
    compute_functional_connectivity,
    extract_regional_signals,
    find_region_members,
)
from bids_app.functional.time_series import VoxelTimeSeries, compute_valid_voxel_mask
from bids_app.imaging.volume import Volume


def make_noise(voxel_count):
    return np.random.default_rng(0).normal(size=(50, voxel_count)).astype(np.float32)


def test_compute_valid_voxel_mask_constant_dark_or_outside_fov_is_invalid():
    values = 1000 + make_noise(9)
    values[:, :2] = 0, 1000
    values[:, 2] /= 10
    values[:, 4] = make_noise(1)[:, 0] + 500
    valid_voxel_mask = compute_valid_voxel_mask(values, np.arange(9) != 3)
    assert np.flatnonzero(~valid_voxel_mask).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("overwrite", [False, True])
def test_compute_percent_change_reversal_operator_matches_formula(overwrite):
    values, reversal = 1000 + make_noise(5000), np.eye(50)[:9:-1]
    expected = 100 * (values / values.mean(0) - 1)[:9:-1]
    actual = VoxelTimeSeries.from_array(values).compute_percent_change(reversal, overwrite)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert np.shares_memory(actual, values) == overwrite


@pytest.mark.parametrize(
    ("values", "cause"), [(make_noise(9), "near zero"), (0 * make_noise(9), "changes")]
)
def test_compute_valid_voxel_mask_demeaned_or_blank_series_raises(values, cause):
    with pytest.raises(ExcludedError, match=cause):
        compute_valid_voxel_mask(values, np.ones(9, bool))


def test_find_region_members_small_region_gets_nearest_point_and_absent_none():
    labels = Volume(np.array([3, 3, 3, 3, 0, 7, 0, 20, 20, 20])[:, None, None], np.eye(4))
    points = torch.tensor([[x, 0.0, 0.0] for x in (0, 3, 6, 9)])
    members = find_region_members(labels, np.array([3, 7, 8, 20]), points)
    assert [indices.tolist() for indices in members] == [[0, 1], [2], [], [3]]


def test_extract_regional_signals_low_coverage_gives_nan():
    valid_voxel_mask, time_series = np.array([1, 1, 1, 0, 0, 1, 0, 1], bool), make_noise(5)
    members = [np.array(indices, int) for indices in ([0, 1], [2, 3, 4], [], [5, 6], [7])]
    signals = extract_regional_signals(
        time_series, valid_voxel_mask, members, depth="modified-band", trim=0.2, min_coverage=0.5
    )
    np.testing.assert_allclose(signals.coverage, [1, 1 / 3, 0, 0.5, 1])
    fc = compute_functional_connectivity(signals.trimmed)
    assert np.isnan(fc[1:3]).all() and np.isnan(fc[:, 1:3]).all()
    expected = np.corrcoef([time_series[:, :2].mean(1), time_series[:, 3], time_series[:, 4]])
    np.testing.assert_allclose(fc[np.ix_([0, 3, 4], [0, 3, 4])], expected, atol=1e-6)
