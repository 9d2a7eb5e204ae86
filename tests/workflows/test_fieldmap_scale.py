"""Field maps and sidecars whose scale or sign is wrong or missing, on planted distortions."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from nibabel.affines import apply_affine

from benchmarks.diffusion import phantom
from benchmarks.diffusion.files import write_series
from benchmarks.validation.fieldmap_cases import simulate_case
from bids_app.demo.scanner import READOUT_SECONDS
from bids_app.diffusion.acquisition import Acquisition, resample_acquisitions
from bids_app.diffusion.correction import correct_acquisitions
from bids_app.imaging.distortion.displacement import Distortion, PhaseEncoding
from bids_app.imaging.distortion.field_registration import MeasuredField
from bids_app.imaging.distortion.pepolar_readout import fit_verified_pair, is_worse_than_uncorrected
from bids_app.imaging.grids import get_mask_coordinates
from bids_app.io.fieldmaps import read_phase_encoding
from bids_app.io.images import read_volume, write_volume
from bids_app.io.scans import ImageFile
from bids_app.qc.checks import QCStatus
from bids_app.reports.step_descriptions import describe_steps
from bids_app.workflows.participant.dwi_correction import correct_scan
from bids_app.workflows.participant.fieldmaps import estimate_distortion
from tests.functional import phantom as folded
from tests.io.test_discovery import find_scans, write_dataset

CPU = torch.device("cpu")
MAX_ERROR_VOXELS = 0.25
TABLE, GRID = (
    phantom.make_gradient_table([(1500, 8)], b0_count=1),
    phantom.make_grid(np.diag([-3.0, 3, 3])),
)
UNSIGNED = {"PhaseEncodingAxis": "j", "EstimatedTotalReadoutTime": 0.05}


@pytest.fixture(scope="module")
def direct_case(tmp_path_factory):
    return simulate_case(tmp_path_factory.mktemp("direct"), "fieldmap")


def assert_corrected(case, expected_status):
    """Compare the shifts, since a wrong readout time is compensated in the field."""
    distortion, check = case.estimate_with_check()
    ratio = -read_phase_encoding(case.scan).voxels_per_hz[1] / READOUT_SECONDS
    field_hz = distortion.field_hz.with_data(ratio * distortion.field_hz.data)
    assert np.percentile(case.compute_errors(Distortion(field_hz)), 99) < MAX_ERROR_VOXELS
    assert check.status is expected_status
    return check.reason


@pytest.mark.parametrize(
    ("stored_per_hz", "units"),
    [(1, "rad/s"), (math.tau, "Hz"), (math.tau * 0.00246, "Hz")],
    ids=["Hz as rad/s", "rad/s as Hz", "radians as Hz"],
)
def test_estimate_distortion_wrong_units_rescales_field(
    direct_case, tmp_path, stored_per_hz, units
):
    (image,) = direct_case.fieldmap.images
    assert image.metadata["Units"] == "Hz"
    field = read_volume(image.path)
    write_volume(tmp_path / "map.nii", field.with_data(field.data * np.float32(stored_per_hz)))
    fieldmap = replace(
        direct_case.fieldmap, images=(ImageFile(tmp_path / "map.nii", {"Units": units}),)
    )
    assert "rescaled" in assert_corrected(replace(direct_case, fieldmap=fieldmap), QCStatus.CHECK)


@pytest.mark.parametrize(("factor", "message"), [(2, "0.5 times"), (1 / 49, "echo spacing")])
def test_estimate_distortion_wrong_readout_time_is_compensated(direct_case, factor, message):
    metadata = {"PhaseEncodingDirection": "j-", "TotalReadoutTime": factor * READOUT_SECONDS}
    case = replace(direct_case, scan=ImageFile(direct_case.scan.path, metadata))
    assert message in assert_corrected(case, QCStatus.CHECK)


def test_estimate_distortion_unsigned_axis_takes_sign_from_images(direct_case):
    metadata = UNSIGNED | {"EstimatedTotalReadoutTime": READOUT_SECONDS}
    case = replace(direct_case, scan=ImageFile(direct_case.scan.path, metadata))
    assert "EstimatedTotalReadoutTime" in assert_corrected(case, QCStatus.PASS)


def test_estimate_distortion_no_fieldmap_reports_not_corrected(direct_case):
    distortion, result = estimate_distortion(None, direct_case.scan, folded.simulate_epi())
    assert distortion is None
    assert result.checks[0].status is QCStatus.SKIPPED
    assert result.checks[0].reason.startswith("Not corrected")
    assert describe_steps(result.steps) == ("Susceptibility distortion was not corrected.",)


def acquire_folded(sign, intensities=(0, 3000, 1200, 700)):
    """Simulate an EPI with the tissue at y displaced by about `sign` * 5 mm * sin(y / 20 mm)."""
    points = folded.get_world_points(folded.SHAPE, folded.GRID)
    points[..., 1] -= sign * 5 * np.sin(points[..., 1] / 20)
    data = folded.sample_with_blur(
        np.choose(folded.make_anatomy().tissue.data, intensities), points
    )
    return folded.simulate_epi().with_data(
        data * np.gradient(points[..., 1], 4.0, axis=1).astype("f4")
    )


@pytest.mark.parametrize(("signs", "is_wrong"), [((1, -1), True), ((1, -0.5), False)])
def test_fit_verified_pair_unequal_readouts_are_checked_against_anatomy(signs, is_wrong):
    encodings = [PhaseEncoding(1, 1, 0.04, folded.GRID), PhaseEncoding(1, -1, 0.02, folded.GRID)]
    fit = fit_verified_pair([*map(acquire_folded, signs)], encodings, folded.make_anatomy())
    assert bool(fit.readout_warning) == is_wrong
    assert fit.encoding.readout_seconds == pytest.approx(0.02 if is_wrong else 0.04)


@pytest.mark.parametrize(("first_sign", "expected"), [(1, False), (0, True)])
def test_is_worse_than_uncorrected_spurious_field_is_detected(first_sign, expected):
    images = [acquire_folded(first_sign), acquire_folded(-1)]
    fit = fit_verified_pair(images, [PhaseEncoding(1, s, 0.03, folded.GRID) for s in (1, -1)])
    assert is_worse_than_uncorrected(fit, images[0], folded.make_anatomy()) == expected


def acquire_dwi(sign, seed):
    """Stretch the phantom along y by `sign` * 15%."""
    points, stretch = phantom.get_world_points(GRID), 1 + sign * 0.15
    points[..., 1] /= stretch
    return phantom.add_rician_noise(phantom.simulate_signal(points, TABLE) / stretch, seed=seed)


def correct_dwi(directory, *series):
    """Write a dataset of (entities, true sign, sidecar) series, discover it and correct it."""
    write_dataset(directory)
    for seed, (entities, sign, metadata) in enumerate(series):
        stem = directory / f"sub-01/dwi/sub-01_{entities}_dwi"
        write_series(stem, acquire_dwi(sign, seed), GRID.voxel_to_world, TABLE)
        stem.with_suffix(".json").write_text(json.dumps(metadata))
    corrected = correct_scan(find_scans(directory).dwis[0], CPU)
    return corrected, next(check for check in corrected.result.checks if check.name == "Distortion")


def correlate_with_truth(acquisition):
    points = get_mask_coordinates(GRID.with_data(np.ones(GRID.data.shape, bool)))
    expected = phantom.simulate_signal(points.numpy(), TABLE)[0]
    return np.corrcoef(resample_acquisitions([acquisition], points)[0][:, 0], expected)[0, 1]


@pytest.mark.parametrize("names", [("dir-AP", "dir-PA"), ("run-1", "run-2")])
def test_correct_scan_unsigned_opposite_series_are_corrected(tmp_path, names):
    corrected, check = correct_dwi(tmp_path, (names[0], -1, UNSIGNED), (names[1], 1, UNSIGNED))
    assert check.status is QCStatus.PASS
    assert "EstimatedTotalReadoutTime" in check.reason
    assert len(corrected.acquisitions) == 2
    assert min(map(correlate_with_truth, corrected.acquisitions)) > 0.97


@pytest.mark.parametrize(
    ("first", "second", "expected_status"),
    [
        (("run-1", 1, UNSIGNED), ("run-2", 1, UNSIGNED), QCStatus.SKIPPED),
        (
            ("dir-AP", 1, {"PhaseEncodingDirection": "j-", "TotalReadoutTime": 0.05}),
            ("dir-PA", 1, {"PhaseEncodingDirection": "j", "TotalReadoutTime": 0.05}),
            QCStatus.CHECK,
        ),
    ],
    ids=["repeated run", "PA is AP"],
)
def test_correct_scan_series_of_one_polarity_stay_uncorrected(
    tmp_path, first, second, expected_status
):
    corrected, check = correct_dwi(tmp_path, first, second)
    assert check.status is expected_status
    assert check.reason.startswith("Not corrected")
    assert "no_distortion_correction" in corrected.result.steps


def test_correct_acquisitions_second_series_with_wrong_sign_is_reversed():
    affine = GRID.voxel_to_world
    field = MeasuredField(GRID.with_data(np.float32(phantom.get_world_points(GRID)[..., 1])))
    encoding = PhaseEncoding(1, 1, 0.05, affine)  # 1 Hz per mm stretches by 3 mm * 0.05 = 15%
    acquisitions = [
        Acquisition.from_array(acquire_dwi(sign, seed), affine, TABLE, encoding)
        for seed, sign in enumerate((1, -1))
    ]
    corrected = correct_acquisitions(acquisitions, field)
    assert corrected.relative_scales == [-1]
    assert min(map(correlate_with_truth, corrected.acquisitions)) > 0.97


def test_correct_acquisitions_array_input_recovers_motion():
    head = np.tile(np.eye(4), (len(TABLE), 1, 1))
    head[4, :3, 3] = [2.0, -1.5, 0]
    data = phantom.simulate_moving_signal(GRID, TABLE, head, np.tile(np.eye(4), (len(TABLE), 1, 1)))
    acquisition = Acquisition.from_array(phantom.add_rician_noise(data), GRID.voxel_to_world, TABLE)
    (corrected,) = correct_acquisitions([acquisition]).acquisitions
    origins = np.array([apply_affine(matrix, [0, 0, 0]) for matrix in corrected.motion])
    np.testing.assert_allclose(origins[4] - origins[3], [2.0, -1.5, 0], atol=0.4)


def test_resample_acquisitions_different_echo_times_are_matched_per_voxel():
    data = phantom.simulate_signal(phantom.get_world_points(GRID), TABLE)
    t2_decay = np.linspace(0.5, 0.9, data.shape[1], dtype=np.float32)[:, None, None]
    short_echo = replace(
        Acquisition.from_array(data, GRID.voxel_to_world, TABLE), echo_seconds=0.06
    )
    long_echo = replace(short_echo, data=short_echo.data * t2_decay, echo_seconds=0.09)
    signal, _ = resample_acquisitions(
        [short_echo, long_echo], get_mask_coordinates(short_echo.mask)
    )
    np.testing.assert_allclose(signal[:, len(TABLE) :], signal[:, : len(TABLE)], rtol=1e-3)
