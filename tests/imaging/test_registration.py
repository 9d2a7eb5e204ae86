"""Registration recovers known affines and warps, and its check detects failures."""

import numpy as np
import pytest
import torch

from bids_app.imaging.grids import get_mask_coordinates
from bids_app.imaging.registration import warp
from bids_app.imaging.registration.affine import register_affine
from bids_app.imaging.registration.metrics import compute_registration_metrics
from bids_app.imaging.registration.normalization import (
    T1W_LEVELS,
    Normalization,
    register_linear,
    register_nonlinear,
)
from bids_app.imaging.sampling import build_voxel_grid, build_world_grid
from bids_app.qc.checks import QCStatus
from bids_app.qc.normalization import T1W_NONLINEAR_THRESHOLDS, check_registration
from tests.imaging import brains

BRAIN = brains.make_brain()
OTHER_CONTRAST = brains.make_brain([0, 100, 40, 60])
POINTS = get_mask_coordinates(BRAIN.with_data(BRAIN.data > 0))[::20]
LEVELS = (warp.WarpLevel(8, 15), warp.WarpLevel(4, 20))
IDENTITY = Normalization(np.eye(4))


@pytest.mark.parametrize(
    ("dof", "expected"),
    [
        (6, brains.make_affine((4, -3, 2), (3, 1, -2))),
        (6, brains.make_affine((35, -10, 20), (100, -60, 40))),
        (12, brains.make_affine((-30, 5, 10), (0, 100, 0), (0.85, 0.95, 1.1))),
    ],
)
def test_register_affine_different_contrasts_recovers_transform(dof, expected):
    result = register_affine(BRAIN, brains.transform_header(OTHER_CONTRAST, expected), dof=dof)
    assert brains.compute_error_mm(result.fixed_to_moving, expected) < 0.3
    if dof == 6:
        assert np.linalg.svdvals(result.fixed_to_moving[:3, :3]) == pytest.approx([1, 1, 1])


def test_register_affine_fixed_or_moving_slab_recovers_transform():
    expected = brains.make_affine((8, 0, -5), (2, 6, -9))
    slab = brains.transform_header(
        OTHER_CONTRAST.with_data(OTHER_CONTRAST.data[..., :26]), expected
    )
    forward, inverse = register_affine(BRAIN, slab, dof=6), register_affine(slab, BRAIN, dof=6)
    assert brains.compute_error_mm(forward.fixed_to_moving, expected) < 0.4
    assert brains.compute_error_mm(np.linalg.inv(inverse.fixed_to_moving), expected) < 0.4


def test_register_nonlinear_known_warp_recovers_warp_and_inverse():
    result = register_nonlinear(brains.warp_volume(BRAIN), BRAIN, IDENTITY, levels=LEVELS)
    assert (brains.warp_points(POINTS) - POINTS).norm(dim=1).mean() > 4
    assert (result.map_to_template(POINTS) - brains.warp_points(POINTS)).norm(dim=1).mean() < 0.8
    assert (result.map_from_template(result.map_to_template(POINTS)) - POINTS).norm(
        dim=1
    ).mean() < 0.1


def test_register_nonlinear_field_coarser_than_images_reduces_error():
    coarse, fine = (
        register_nonlinear(
            brains.warp_volume(BRAIN), BRAIN, IDENTITY, levels=levels
        ).map_to_template(POINTS)
        for levels in (T1W_LEVELS[:2], T1W_LEVELS)
    )
    errors = [(points - brains.warp_points(POINTS)).norm(dim=1).mean() for points in (fine, coarse)]
    assert errors[0] < errors[1] < 0.8


def test_register_nonlinear_excluded_lesion_is_not_displaced():
    lesion = (build_world_grid(BRAIN) - torch.tensor([25, 0, 0])).norm(dim=-1).numpy() < 24
    lesioned = BRAIN.with_data(np.where(lesion, np.roll(BRAIN.data, 2, axis=1), BRAIN.data))
    lesion_points = get_mask_coordinates(BRAIN.with_data(lesion))
    unmasked_shift, masked_shift = (
        (
            register_nonlinear(lesioned, BRAIN, IDENTITY, exclusion_mask, LEVELS).map_to_template(
                lesion_points
            )
            - lesion_points
        ).norm(dim=1)
        for exclusion_mask in (None, BRAIN.with_data(lesion))
    )
    assert masked_shift.mean() < 1 < 3 < unmasked_shift.mean()


def test_compute_min_jacobian_linear_map_equals_determinant():
    matrix = torch.tensor([[1.2, 0.3, 0], [-0.1, 0.8, 0.2], [0.4, 0, 0.9]])
    grid = build_voxel_grid((4, 5, 6))
    result = warp.compute_min_jacobian((grid @ matrix.T - grid).movedim(-1, 0))
    torch.testing.assert_close(result, torch.det(matrix).expand(3, 4, 5))


def test_remove_folding_local_fold_is_smoothed_locally():
    grid = build_voxel_grid((40, 40, 40))
    field = 0.5 * torch.sin(grid / 3).movedim(-1, 0)
    field[0, 8, 8, 8] += 3
    unfolded = warp.remove_folding(field)
    assert warp.compute_min_jacobian(field).min() < 0 < warp.compute_min_jacobian(unfolded).min()
    assert torch.equal(unfolded[:, 25:], field[:, 25:])


@pytest.mark.parametrize(
    ("image", "affine", "expected_status", "expected_text"),
    [
        (BRAIN, brains.make_affine((30, 0, 0), (9, 9, 9)), QCStatus.PASS, "correlation 1.00"),
        (BRAIN.with_data(BRAIN.data[..., :38]), np.eye(4), QCStatus.CHECK, "overlay"),
        (BRAIN.with_data(BRAIN.data[:28]), np.eye(4), QCStatus.FAIL, "coverage 0."),
        (brains.make_brain(seed=1), np.eye(4), QCStatus.FAIL, "correlation"),
        (BRAIN, brains.make_affine((180, 0, 0)), QCStatus.FAIL, "180 degrees"),
        (BRAIN, brains.make_affine(scales=(1, 1, 0.5)), QCStatus.FAIL, "0.50 times"),
    ],
)
def test_check_registration_known_defect_returns_expected_status(
    image, affine, expected_status, expected_text
):
    metrics = compute_registration_metrics(
        brains.transform_header(image, affine), BRAIN, Normalization(affine)
    )
    check = check_registration(metrics, T1W_NONLINEAR_THRESHOLDS)
    assert check.status == expected_status
    assert expected_text in check.reason


def test_refine_displacement_meta_tensors_stay_on_device():
    image, initial = torch.empty(8, 9, 10, device="meta"), torch.empty(3, 4, 4, 4, device="meta")
    result = warp.refine_displacement(initial, image, image, image, warp.WarpLevel(2, 1))
    assert warp.compute_min_jacobian(warp.invert_displacement(result)).is_meta


@pytest.mark.usefixtures("gpu")
def test_register_nonlinear_cuda_matches_cpu():
    moved = brains.transform_header(
        brains.warp_volume(BRAIN), brains.make_affine((10, 0, -5), (4, 0, 2))
    )
    cpu, cuda = (
        register_nonlinear(
            moved, BRAIN, register_linear(moved, BRAIN, device=device), None, LEVELS, device
        )
        for device in ("cpu", "cuda")
    )
    assert (cpu.map_to_template(POINTS) - cuda.map_to_template(POINTS.cuda()).cpu()).norm(
        dim=1
    ).mean() < 0.3
