"""Coregistration recovers a known transform for any contrast, and its check detects a mismatch."""

import numpy as np
import pytest
from nibabel.affines import apply_affine
from scipy import ndimage

from bids_app.imaging.registration.coregistration import coregister
from bids_app.imaging.volume import Volume
from bids_app.qc.checks import QCStatus
from bids_app.qc.coregistration import check_coregistration
from tests.functional.phantom import (
    ANATOMY_SHAPE,
    GRID,
    SHAPE,
    get_world_points,
    make_anatomy,
    make_rigid_matrix,
    sample_with_blur,
    simulate_epi,
)

TRANSFORM = make_rigid_matrix([3, -2, 4, 6, -4, 5])
FAR_ORIGIN = make_rigid_matrix([60, -60, 55, 30, 0, -10])


def compute_error_mm(estimated, expected):
    points = get_world_points(ANATOMY_SHAPE, make_anatomy().mask.voxel_to_world)[
        make_anatomy().mask.data
    ]
    return np.linalg.norm(
        apply_affine(estimated, points) - apply_affine(expected, points), axis=1
    ).mean()


@pytest.mark.parametrize(
    "intensities",
    [(0, 1300, 1000, 800), (0, 3000, 1200, 700), (0, 700, 900, 1000)],
    ids=["bold", "b0", "short TR"],
)
def test_coregister_any_contrast_with_bias_field_recovers_transform(intensities):
    image = simulate_epi(TRANSFORM, intensities)
    bias_field = np.exp(get_world_points(SHAPE, GRID)[..., 1] / 100)
    estimated = coregister(image.with_data(image.data * bias_field), make_anatomy())
    assert compute_error_mm(estimated.anatomy_to_reference, TRANSFORM) < 0.4  # a tenth of a voxel
    assert check_coregistration(estimated).status is QCStatus.PASS


def test_coregister_oblique_slab_with_far_origin_recovers_transform():
    slab = Volume(
        simulate_epi(TRANSFORM).data[:, :, 10:],
        FAR_ORIGIN @ GRID @ make_rigid_matrix([0, 0, 10, 0, 0, 0]),
    )
    result = coregister(slab, make_anatomy())
    assert compute_error_mm(result.anatomy_to_reference, FAR_ORIGIN @ TRANSFORM) < 0.4


def test_check_coregistration_different_folding_does_not_pass():
    folds = ndimage.gaussian_filter(np.random.default_rng(1).normal(size=ANATOMY_SHAPE), 2)
    other = sample_with_blur(
        np.where(folds > 0, 800, 1000) * make_anatomy().mask.data, get_world_points(SHAPE, GRID)
    )
    assert (
        check_coregistration(coregister(Volume(other, GRID), make_anatomy())).status
        is not QCStatus.PASS
    )


def test_check_coregistration_noise_fails():
    noise = np.random.default_rng(0).uniform(500, 1000, SHAPE)
    assert (
        check_coregistration(coregister(Volume(noise, GRID), make_anatomy())).status
        is QCStatus.FAIL
    )


@pytest.mark.usefixtures("gpu")
def test_coregister_cuda_matches_cpu():
    estimated = (
        coregister(simulate_epi(TRANSFORM), make_anatomy(), device) for device in ("cpu", "cuda")
    )
    assert compute_error_mm(*(result.anatomy_to_reference for result in estimated)) < 0.05
