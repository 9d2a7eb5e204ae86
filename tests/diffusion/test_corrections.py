"""Denoising, motion, eddy currents, dropout and fiber coherence, against ground truth."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from benchmarks.diffusion import phantom
from bids_app.diffusion.acquisition import Acquisition, resample_acquisitions
from bids_app.diffusion.coherence import AXIS_TRANSFORMS, check_coherence
from bids_app.diffusion.denoising import denoise_mppca
from bids_app.diffusion.dropout import replace_dropouts
from bids_app.diffusion.motion import estimate_dwi_motion
from bids_app.imaging.grids import get_mask_coordinates
from bids_app.imaging.sampling import transform_points

CPU = torch.device("cpu")
TABLE = phantom.make_gradient_table([(1000, 32)])
GRID = phantom.make_grid()
MASK = GRID.with_data(phantom.make_tissue_and_regions(GRID)[0].data > 0)
CLEAN = phantom.simulate_signal(phantom.get_world_points(GRID), TABLE)
NOISY = phantom.add_rician_noise(CLEAN)
IDENTITIES = np.tile(np.eye(4), (len(TABLE), 1, 1))


def compute_rmse(data):
    return np.sqrt(np.mean((data - CLEAN)[:, MASK.data] ** 2))


def compute_mean_error_mm(estimated, expected):
    points = get_mask_coordinates(MASK)[::50].double()
    estimated = estimated @ np.linalg.inv(estimated[0])
    return (
        (transform_points(estimated, points) - transform_points(expected, points))
        .norm(dim=2)
        .mean()
    )


@pytest.fixture(scope="module")
def moving_scan():
    """A scan with slow drift, one rotation of 6 degrees, and eddy currents along y."""
    rng = np.random.default_rng(0)
    walk = np.cumsum(rng.normal(0, 0.25, (len(TABLE), 6)), axis=0)
    walk[20:, 5] += 6
    walk -= walk[0]
    rotations = Rotation.from_rotvec(walk[:, 3:], degrees=True).as_matrix()
    head = np.array(
        [
            from_matvec(rotation, shift)
            for rotation, shift in zip(rotations, walk[:, :3], strict=True)
        ]
    )
    eddy = IDENTITIES.copy()
    eddy[:, 1] += TABLE.directions @ np.column_stack([0.03 * np.eye(3), [0.5, 1, 0]])
    data = phantom.add_rician_noise(phantom.simulate_moving_signal(GRID, TABLE, head, eddy))
    return Acquisition(data, MASK, TABLE, IDENTITIES), head, eddy


def test_denoise_mppca_noisy_data_halves_error_and_estimates_noise():
    data = NOISY.copy()
    sigma = denoise_mppca(data, MASK.data, CPU)
    assert compute_rmse(data) < 0.5 * compute_rmse(NOISY)
    assert sigma == pytest.approx(phantom.TISSUE_INTENSITIES / 30, rel=0.1)
    np.testing.assert_array_equal(data[:, ~MASK.data], NOISY[:, ~MASK.data])


def test_denoise_mppca_noise_free_data_is_unchanged():
    data = CLEAN.copy()
    denoise_mppca(data, MASK.data, CPU)
    assert compute_rmse(data) < 1e-3 * phantom.TISSUE_INTENSITIES


@pytest.mark.parametrize(("phase_axis", "tolerance_mm"), [(1, 0.3), (None, 0.6)])
def test_estimate_dwi_motion_motion_and_eddy_currents_are_recovered(
    moving_scan, phase_axis, tolerance_mm
):
    acquisition, head, eddy = moving_scan
    assert compute_mean_error_mm(IDENTITIES, eddy @ head) > 2
    result = estimate_dwi_motion(acquisition, phase_axis, CPU)
    assert compute_mean_error_mm(result.matrices, eddy @ head) < tolerance_mm


def test_estimate_dwi_motion_abrupt_rotation_gives_displacement_peak(moving_scan):
    displacement = estimate_dwi_motion(moving_scan[0], 1, CPU).displacement
    assert displacement.argmax() == 20
    assert displacement[20] == pytest.approx(50 * np.radians(6) + 1, abs=1)  # 1 mm of drift


def test_estimate_dwi_motion_no_motion_returns_identity():
    result = estimate_dwi_motion(Acquisition(NOISY, MASK, TABLE, IDENTITIES), 1, CPU)
    assert compute_mean_error_mm(result.matrices, IDENTITIES) < 0.2


def test_resample_acquisitions_head_rotation_rotates_gradients(moving_scan):
    acquisition, head, _ = moving_scan
    signal, table = resample_acquisitions(
        [replace(acquisition, motion=head)], get_mask_coordinates(MASK)
    )
    expected = np.einsum("vji,vj->vi", head[:, :3, :3], TABLE.directions)
    np.testing.assert_allclose(table.directions, expected, atol=1e-6)
    assert signal.shape == (MASK.data.sum(), len(TABLE))


def test_compute_fov_mask_point_outside_one_volume_is_excluded():
    motion = IDENTITIES.copy()
    motion[7, 2, 3] = 4
    points = torch.tensor([[0.0, 0, 35], [0, 0, 38], [0, 0, -38], [0, 0, -41]])
    assert Acquisition(NOISY, MASK, TABLE, motion).compute_fov_mask(points).tolist() == [1, 0, 1, 0]


def test_replace_dropouts_attenuated_slices_only_are_replaced():
    data = NOISY.copy()
    data[5, :, :, 16] *= 0.3
    data[9, :, :, 12] *= 0.6
    assert sum(replace_dropouts(Acquisition(data, MASK, TABLE, IDENTITIES), 2, CPU)) == 2
    assert compute_rmse(data) <= compute_rmse(NOISY)


@pytest.mark.parametrize("index", [1, 2, 3, 4, 9, 14, 16, 23])
def test_check_coherence_flip_or_swap_returns_inverse_transform(index):
    corrupted = TABLE.rotate(AXIS_TRANSFORMS[index])
    result = check_coherence(NOISY, MASK, corrupted, CPU)
    assert result.is_incorrect and result.is_conclusive
    cosines = (corrupted.rotate(result.best_transform).directions * TABLE.directions).sum(axis=1)
    np.testing.assert_allclose(np.abs(cosines), TABLE.dwi_mask, atol=1e-6)


@pytest.mark.parametrize("snr", [3, 8, 30])
@pytest.mark.parametrize("volume_count", [10, 34])
def test_check_coherence_correct_table_is_not_rejected(snr, volume_count):
    data = phantom.add_rician_noise(CLEAN[:volume_count], snr, seed=snr)
    result = check_coherence(data, MASK, TABLE[np.arange(volume_count)], CPU)
    assert not result.is_incorrect
    assert result.is_confirmed or snr < 30


@pytest.mark.parametrize("seed", range(5))
def test_check_coherence_noise_only_is_inconclusive(seed):
    result = check_coherence(phantom.add_rician_noise(CLEAN[[2] * 34], seed=seed), MASK, TABLE, CPU)
    assert not result.is_incorrect and not result.is_conclusive
    assert result.significant_fraction < 0.003


def test_denoise_mppca_batch_size_does_not_change_result(monkeypatch):
    single_batch, many_batches = phantom.add_rician_noise(CLEAN), phantom.add_rician_noise(CLEAN)
    noise = denoise_mppca(single_batch, MASK.data, CPU)
    monkeypatch.setattr("bids_app.device.CPU_BATCH_VALUES", 50_000)
    assert denoise_mppca(many_batches, MASK.data, CPU) == pytest.approx(noise)
    np.testing.assert_allclose(many_batches, single_batch, atol=0.01)


@pytest.mark.usefixtures("gpu")
def test_corrections_cuda_matches_cpu(moving_scan):
    def run_corrections(device):
        acquisition = replace(moving_scan[0], data=moving_scan[0].data.copy())
        assert check_coherence(acquisition.data, MASK, TABLE, device).is_confirmed
        acquisition.data[5, :, :, 16] *= 0.3
        denoise_mppca(acquisition.data, MASK.data, device)
        aligned = replace(acquisition, motion=estimate_dwi_motion(acquisition, 1, device).matrices)
        assert sum(replace_dropouts(aligned, 2, device)) == 1
        assert aligned.compute_fov_mask(get_mask_coordinates(MASK, device)).all()
        return resample_acquisitions([aligned], get_mask_coordinates(MASK, device))[0]

    assert np.abs(run_corrections(CPU) - run_corrections(torch.device("cuda"))).mean() < 1
