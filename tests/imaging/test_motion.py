"""Motion estimation recovers known rigid transforms."""

import numpy as np
import pytest
from nibabel import orientations
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from bids_app.errors import UnusableDataError
from bids_app.imaging.registration.motion import (
    build_reference,
    compute_framewise_displacement,
    compute_motion_parameters,
    estimate_motion,
)
from bids_app.imaging.volume import Series, Volume
from bids_app.io.images import open_series
from tests.functional.phantom import GRID, make_rigid_matrix, simulate_epi

TRUE_PARAMETERS = np.random.default_rng(0).uniform(-1, 1, (6, 6)) * np.c_[[0, 0.2, 0.5, 1, 3, 8]]


@pytest.fixture(scope="module")
def volumes():
    return np.array(
        [simulate_epi(make_rigid_matrix(parameters)).data for parameters in TRUE_PARAMETERS]
    )


def estimate_parameters(volumes, grid=GRID, center=(0, 0, 0), device="cpu"):
    motion = estimate_motion(Series.from_array(volumes, grid), Volume(volumes[0], grid), device)
    return compute_motion_parameters(motion, np.array(center)) * np.repeat([1, 180 / np.pi], 3)


def test_estimate_motion_phantom_is_within_tenth_of_mm_and_degree(volumes):
    np.testing.assert_allclose(estimate_parameters(volumes), TRUE_PARAMETERS, atol=0.1)


def test_estimate_motion_real_slab_recovers_parameters(real_data):
    path = next((real_data / "images/bids/studyforrest").rglob("*_bold.nii.gz"))
    series = open_series(path)
    first, grid = series.read(0, 1)[0], series.voxel_to_world
    center = apply_affine(grid, np.divide(series.shape, 2))
    centered_grid = from_matvec(np.eye(3), -center) @ grid
    transforms = [
        np.linalg.inv(make_rigid_matrix(parameters) @ centered_grid) @ centered_grid
        for parameters in TRUE_PARAMETERS
    ]
    moved = np.array(
        [ndimage.affine_transform(first, matrix, mode="nearest") for matrix in transforms]
    )
    moved += np.random.default_rng(0).normal(0, 0.05 * first.mean(), moved.shape)
    np.testing.assert_allclose(estimate_parameters(moved, grid, center), TRUE_PARAMETERS, atol=0.1)


def test_estimate_motion_gain_and_activation_cause_no_bias(volumes):
    changed = volumes * np.linspace(1, 1.5, 6)[:, None, None, None]
    changed[1:4, 4:9, 10:16, 8:14] *= 1.1
    np.testing.assert_allclose(estimate_parameters(changed), TRUE_PARAMETERS, atol=0.1)


def test_estimate_motion_other_orientation_and_origin_give_same_result(volumes):
    order = np.array([[2, -1], [0, -1], [1, -1]])
    reoriented = np.array([orientations.apply_orientation(volume, order) for volume in volumes])
    grid = (
        make_rigid_matrix([100, 0, 0, 0, 0, 0])
        @ GRID
        @ orientations.inv_ornt_aff(order, volumes.shape[1:])
    )
    np.testing.assert_allclose(
        estimate_parameters(reoriented, grid, (100, 0, 0)), estimate_parameters(volumes), atol=0.005
    )


def test_estimate_motion_blank_volume_does_not_affect_others(volumes):
    estimated = estimate_parameters(np.concatenate([volumes, 0 * volumes[:1]]))
    np.testing.assert_allclose(estimated, [*TRUE_PARAMETERS, np.zeros(6)], atol=0.1)


def test_estimate_motion_batch_size_one_gives_same_result(volumes, monkeypatch):
    batched = estimate_parameters(volumes)
    monkeypatch.setattr("bids_app.device.CPU_BATCH_VALUES", 1)
    np.testing.assert_allclose(estimate_parameters(volumes), batched, atol=1e-4)


def test_estimate_motion_blank_run_raises(volumes):
    with pytest.raises(UnusableDataError, match="blank"):
        estimate_parameters(0 * volumes)


def test_build_reference_moving_volumes_cause_no_blur(volumes):
    reference = build_reference(Series.from_array(volumes[[5, 4, 0, 0, 0, 5, 0]], GRID))
    assert np.abs(reference.data - volumes[0]).max() < 5


def test_compute_framewise_displacement_known_motion_matches_power_formula():
    parameters = np.array([[0, 0, 0, 0, 0, 0], [0.1, -0.2, 0, 0.01, 0, -0.002]])
    np.testing.assert_allclose(
        compute_framewise_displacement(parameters), [np.nan, 0.3 + 50 * 0.012]
    )


@pytest.mark.usefixtures("gpu")
def test_estimate_motion_cuda_matches_cpu(volumes):
    np.testing.assert_allclose(
        estimate_parameters(volumes, device="cuda"), estimate_parameters(volumes), atol=0.01
    )
