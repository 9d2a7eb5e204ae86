"""Distortion correction, phase unwrapping and PEPOLAR estimation on analytic images."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from bids_app.imaging.distortion.displacement import Distortion, PhaseEncoding
from bids_app.imaging.distortion.pepolar import estimate_pepolar_field
from bids_app.imaging.distortion.phase import smooth_field, unwrap_phase
from bids_app.imaging.volume import Volume

SHAPE, READOUT = (36, 44, 32), 0.04
GRID = np.diag([4.0, 4.0, 4.0, 1.0])
VOXELS = np.moveaxis(np.indices(SHAPE, float), 0, -1)
CENTER = (np.array(SHAPE) - 1) / 2


def evaluate_phantom(voxels):
    """Return the intensity of a textured sphere with a smooth edge."""
    texture = 1 + 0.3 * np.sin(voxels * [0.7, 0.6, 0.8]).prod(-1)
    return texture / (1 + np.exp(2 * (np.linalg.norm(voxels - CENTER, axis=-1) - 12)))


def evaluate_field(voxels):
    return 60 * np.exp(-((voxels - CENTER - [0, 6, -5]) ** 2).sum(-1) / 72)


def simulate_epi(encoding, rotation_degrees=0, shift=0):
    """Simulate distortion after head motion, by solving observed = true + shift(true)."""
    rotation = Rotation.from_euler("x", rotation_degrees, degrees=True).as_matrix()
    step = np.eye(3)[encoding.axis] * encoding.sign * encoding.readout_seconds
    moved = VOXELS
    for _ in range(20):
        undistorted = (moved - CENTER - shift) @ rotation + CENTER
        moved = VOXELS - evaluate_field(undistorted)[..., None] * step
    density = np.gradient(moved[..., encoding.axis], axis=encoding.axis)
    return Volume(np.float32(evaluate_phantom(undistorted) * density), GRID)


def make_encoding(axis, sign, readout=READOUT):
    return PhaseEncoding(axis, sign, readout, GRID)


def compute_error_voxels(fit):
    to_voxels = np.linalg.inv(GRID) @ fit.field_hz.voxel_to_world
    voxels = np.moveaxis(np.indices(fit.field_hz.data.shape), 0, -1) @ to_voxels[:3, :3].T
    voxels += to_voxels[:3, 3]
    return (
        READOUT
        * abs(fit.field_hz.data - evaluate_field(voxels))[evaluate_phantom(voxels) > 0.5].max()
    )


def test_compute_shift_positive_offset_follows_encoding():
    distortion = Distortion(Volume(np.full(SHAPE, 50.0), GRID))
    shift, jacobian = distortion.compute_shift(torch.tensor([[40.0, 50, 60]]), make_encoding(1, -1))
    assert shift[0].tolist() == pytest.approx([0, -2, 0])
    assert jacobian.item() == pytest.approx(1)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("sign", [1, -1])
def test_correct_known_field_restores_position_and_intensity(axis, sign):
    encoding = make_encoding(axis, sign)
    distorted = simulate_epi(encoding)
    corrected = Distortion(Volume(evaluate_field(VOXELS), GRID)).correct(distorted, encoding)
    assert np.std(corrected.data - evaluate_phantom(VOXELS)) < 0.15 * np.std(
        distorted.data - evaluate_phantom(VOXELS)
    )
    assert corrected.data.sum() == pytest.approx(evaluate_phantom(VOXELS).sum(), rel=0.002)


@pytest.mark.parametrize("seed", range(3))
def test_unwrap_phase_multiple_wraps_and_dropout_recovers_phase(seed):
    rng = np.random.default_rng(seed)
    expected = evaluate_field(VOXELS) / 4 + VOXELS @ rng.normal(0, 0.5, 3)
    dropout = np.linalg.norm(VOXELS - CENTER - rng.normal(0, 3, 3), axis=-1) < 5
    noise = rng.normal(0, 0.1, (*SHAPE, 2)) @ [1, 1j]
    signal = ~dropout * np.exp(1j * expected) + noise
    errors = (unwrap_phase(np.angle(signal), 2 * np.pi, abs(signal)) - expected)[~dropout]
    assert np.ptp(errors) < 1.5


def test_smooth_field_spikes_are_removed_and_field_is_extrapolated():
    expected, distance = evaluate_field(VOXELS), np.linalg.norm(VOXELS - CENTER, axis=-1)
    mask = distance < 12
    spiked = np.where(mask, expected + 300 * (np.random.default_rng(0).random(SHAPE) < 0.02), -500)
    errors = smooth_field(Volume(spiked, GRID), mask).data - expected + np.median(spiked[mask])
    assert abs(errors[mask]).max() < 5
    assert abs(errors[distance < 13]).max() < 15


@pytest.mark.parametrize(
    ("second", "rotation_degrees", "shift"),
    [
        (make_encoding(1, 1), 0, 0),
        (make_encoding(1, 1), 4, (1.5, 0, -1)),
        (make_encoding(1, 1, READOUT / 2), 0, 0),
        (make_encoding(0, 1), 0, 0),
    ],
    ids=["opposite", "head moved", "shorter readout", "at right angles"],
)
def test_estimate_pepolar_field_pair_is_within_quarter_voxel(second, rotation_degrees, shift):
    first, second_image = (
        make_encoding(1, -1),
        simulate_epi(second, rotation_degrees, np.array(shift)),
    )
    fit = estimate_pepolar_field(
        [simulate_epi(first), second_image.with_data(3 * second_image.data)], [first, second]
    )
    assert compute_error_voxels(fit) < 0.25
    assert fit.correlation > 0.98


@pytest.mark.usefixtures("gpu")
def test_estimate_pepolar_field_cuda_matches_cpu():
    encodings = [make_encoding(1, -1), make_encoding(1, 1)]
    images, mask = list(map(simulate_epi, encodings)), evaluate_phantom(VOXELS) > 0.5

    def run_correction(device):
        fitted = estimate_pepolar_field(images, encodings, device).field_hz
        corrected = Distortion(fitted).correct(images[0], encodings[0], device)
        smoothed = smooth_field(Volume(evaluate_field(VOXELS), GRID), mask, device)
        return 50 * corrected.data, smoothed.data

    for on_cuda, on_cpu in zip(run_correction("cuda"), run_correction("cpu"), strict=True):
        np.testing.assert_allclose(on_cuda, on_cpu, atol=0.5)
