"""Single-step resampling of a series, compared with SciPy."""

import numpy as np
import pytest
import torch
from nibabel.affines import apply_affine
from scipy import ndimage

from bids_app.imaging import volume
from bids_app.imaging.resampling import SeriesResampler, get_grid_points_in_mask
from bids_app.imaging.volume import Series, Volume
from tests.functional.phantom import GRID, SHAPE, make_anatomy, make_rigid_matrix

RNG = np.random.default_rng(0)
DATA = RNG.random((20, *SHAPE), np.float32)
POINTS, SHIFT = RNG.uniform(-15, 15, (50, 3)), RNG.uniform(-1, 1, (50, 3))
TO_VOXELS = np.linalg.inv(GRID) @ [
    make_rigid_matrix(parameters) for parameters in RNG.uniform(-3, 3, (20, 6))
]


def resample_series(fwhm_mm, device="cpu"):
    points, shift = (torch.tensor(array, device=device).float() for array in (POINTS, SHIFT))
    return SeriesResampler(points, TO_VOXELS, shift, 2.0).resample(
        Series.from_array(DATA, GRID), fwhm_mm
    )


@pytest.mark.parametrize("fwhm_mm", [0, 8])
def test_resample_motion_shift_and_smoothing_match_scipy(fwhm_mm, monkeypatch):
    monkeypatch.setattr(volume, "CHUNK_VOXELS", 11 * DATA[0].size)
    smoothed = ndimage.gaussian_filter(DATA, fwhm_mm / 2.3548 / 4, axes=(1, 2, 3))
    expected = [
        2 * ndimage.map_coordinates(image, (apply_affine(matrix, POINTS) + SHIFT).T, order=1)
        for image, matrix in zip(smoothed, TO_VOXELS, strict=True)
    ]
    np.testing.assert_allclose(resample_series(fwhm_mm), expected, atol=1e-4)


def test_compute_fov_mask_unselected_volume_is_ignored():
    translations = np.array([make_rigid_matrix([0, 0, height, 0, 0, 0]) for height in (0, 0.4, 3)])
    resampler = SeriesResampler(torch.tensor([[1.0, 1, 2], [1, 1, 9], [1, 1, 10]]), translations)
    assert resampler.compute_fov_mask((10, 10, 10), np.array([1, 1, 0], bool)).tolist() == [1, 1, 0]
    assert resampler.compute_fov_mask((10, 10, 10), np.array([1, 1, 1], bool)).tolist() == [1, 0, 0]


def test_compute_fov_mask_random_points_match_exhaustive_search(monkeypatch):
    monkeypatch.setattr("bids_app.device.CPU_BATCH_VALUES", 10_000)
    points = np.random.default_rng(1).uniform(-70, 70, (3000, 3))
    voxels = np.array([apply_affine(matrix, points) + 0.7 for matrix in TO_VOXELS])
    expected = ((voxels > -0.5) & (voxels < np.subtract(SHAPE, 0.5))).all(axis=(0, 2))
    resampler = SeriesResampler(torch.tensor(points), TO_VOXELS, 0.7)
    np.testing.assert_array_equal(resampler.compute_fov_mask(SHAPE, slice(None)), expected)
    assert (
        SeriesResampler(torch.empty(0, 3), TO_VOXELS).compute_fov_mask(SHAPE, slice(None)).size == 0
    )


def test_get_grid_points_in_mask_slab_covers_whole_brain():
    mask, slab = make_anatomy().mask, Volume(np.zeros((28, 32, 3)), GRID)
    points = get_grid_points_in_mask(mask, slab, make_rigid_matrix([4.3, 0, 0, 20, 0, 0]))
    assert len(points) * 4**3 == pytest.approx(mask.data.sum() * 2**3, rel=0.01)


@pytest.mark.usefixtures("gpu")
def test_resample_cuda_matches_cpu():
    np.testing.assert_allclose(resample_series(8, "cuda"), resample_series(8), atol=1e-3)
