"""Filters, sampling, grids and views, against scipy and nibabel."""

from itertools import permutations, product

import nibabel as nib
import numpy as np
import pytest
import torch
from scipy import ndimage

from bids_app.imaging.filters import box_filter, gaussian_filter
from bids_app.imaging.grids import (
    compute_volume_ml,
    crop_to_mask,
    get_mask_coordinates,
    reorient_to_ras,
    resample_to_voxel_size,
    restore_grid,
)
from bids_app.imaging.sampling import build_world_grid, sample_image, sample_volume
from bids_app.imaging.views import compute_slice_coordinates
from bids_app.imaging.volume import Volume
from tests.imaging import brains

DATA = np.random.default_rng(0).random((21, 24, 27), np.float32)
VOLUME = Volume(DATA, brains.make_affine((10, -20, 15), (-9, -20, -40), (1, 2, 3)))


def test_filters_at_border_match_renormalized_scipy():
    pairs = [
        (gaussian_filter, ndimage.gaussian_filter, [1.0, 2.0, 0.0], [1.0, 2.0, 0.0]),
        (box_filter, ndimage.uniform_filter, 2, 5),
    ]
    for apply_filter, scipy_filter, width, scipy_width in pairs:
        sums, weights = (
            scipy_filter(data, scipy_width, mode="constant") for data in (DATA, DATA**0)
        )
        np.testing.assert_allclose(
            apply_filter(torch.as_tensor(DATA), width), sums / weights, atol=1e-5
        )


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize(("mode", "order"), [("bilinear", 1), ("nearest", 0)])
@pytest.mark.parametrize(
    ("outside", "scipy_mode"), [("zeros", "grid-constant"), ("border", "nearest")]
)
def test_sample_image_any_mode_matches_scipy(
    monkeypatch, thread_count, mode, order, outside, scipy_mode
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    voxels = np.random.default_rng(1).uniform(-3, 28, (10, 10, 3)).astype(np.float32)
    actual = sample_image(torch.as_tensor(DATA)[None], torch.as_tensor(voxels), mode, outside)[0]
    expected = ndimage.map_coordinates(
        DATA, np.moveaxis(voxels, -1, 0), order=order, mode=scipy_mode
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_restore_grid_any_orientation_inverts_reorient_and_crop():
    interior = np.zeros(DATA.shape, bool)
    interior[3:9, 5:20, 1:26] = True
    image = nib.Nifti1Image(DATA * interior, VOLUME.voxel_to_world)
    for axes, signs in product(permutations(range(3)), product([1, -1], repeat=3)):
        permuted = image.as_reoriented(np.column_stack([axes, signs]))
        stored = Volume(np.asarray(permuted.dataobj), permuted.affine)
        reoriented = reorient_to_ras(stored)
        np.testing.assert_array_equal(reoriented.data, DATA * interior)
        np.testing.assert_allclose(reoriented.voxel_to_world, VOLUME.voxel_to_world, atol=1e-9)
        cropped = crop_to_mask(reoriented, interior, margin_mm=4)
        assert cropped.data.shape == (13, 19, 27)
        np.testing.assert_array_equal(restore_grid(cropped, stored).data, stored.data)


@pytest.mark.parametrize("voxel_mm", [1.5, 4.0])
def test_resample_to_voxel_size_oblique_grid_preserves_coordinates(voxel_mm):
    height = VOLUME.with_data(build_world_grid(VOLUME)[..., 2].numpy())
    rescaled, interior = resample_to_voxel_size(height, voxel_mm), (slice(2, -2),) * 3
    np.testing.assert_allclose(
        rescaled.data[interior], build_world_grid(rescaled)[interior][..., 2], atol=0.1
    )
    assert rescaled.voxel_mm == pytest.approx([voxel_mm] * 3, rel=0.06)
    assert compute_volume_ml(rescaled) == pytest.approx(DATA.size * 6 / 1000)


def test_get_mask_coordinates_fortran_order_matches_boolean_indexing():
    mask = VOLUME.with_data(np.asfortranarray(DATA > 0.9))
    np.testing.assert_allclose(
        sample_volume(VOLUME, get_mask_coordinates(mask)), DATA[mask.data], atol=1e-4
    )


def test_compute_slice_coordinates_flipped_grid_uses_neurological_orientation():
    mask = brains.transform_header(brains.make_brain(), np.diag([-1, 1, -1, 1]))
    points = compute_slice_coordinates(mask)
    axial, coronal = points[0], points[7]
    assert axial[0, 0, 0] < -66 and axial[0, 0, 1] > 80
    assert coronal[0, 0, 0] < -66 and coronal[0, 0, 2] > 58
    assert (sample_volume(mask, points) > 0).flatten(1).float().mean(1).min() > 0.2
