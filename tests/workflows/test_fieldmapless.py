"""Distortion correction from the T1w, on a phantom with a planted displacement."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.diffusion.files import make_dwi_scan, write_series
from benchmarks.diffusion.phantom import make_gradient_table
from bids_app.imaging.registration.coregistration import coregister
from bids_app.imaging.sampling import transform_points
from bids_app.imaging.volume import Volume
from bids_app.io.scans import FieldMap
from bids_app.qc.checks import QCStatus
from bids_app.qc.coregistration import check_coregistration
from bids_app.qc.distortion import describe_no_correction
from bids_app.qc.fieldmapless import find_rejection
from bids_app.reports.step_descriptions import describe_steps
from bids_app.workflows.participant.dwi_correction import correct_scan
from bids_app.workflows.participant.fieldmapless import correct_without_fieldmap
from bids_app.workflows.participant.fieldmaps import estimate_distortion
from tests.functional import phantom
from tests.functional.phantom import GRID, SHAPE, make_anatomy
from tests.workflows.bold_runs import make_bold_run, process_run, write_image_file

POINTS = phantom.get_world_points(SHAPE, GRID)
BRAIN_MASK = np.linalg.norm(POINTS / [46, 56, 40], axis=-1) < 0.95
NO_FIELDMAP = describe_no_correction("no field map is linked", QCStatus.SKIPPED)


def compute_tissue_positions(axis, amplitude_mm):
    """Return the anatomical position of the tissue that each voxel shows."""
    blob = np.exp(-0.5 * (np.linalg.norm(POINTS - [0, 30, -25], axis=-1) / 25) ** 2)
    return POINTS - amplitude_mm * blob[..., None] * np.eye(3)[axis]


def simulate_distorted(axis, amplitude_mm, anatomy=None):
    positions = compute_tissue_positions(axis, amplitude_mm)
    contrast = np.choose((anatomy or make_anatomy()).tissue.data, phantom.EPI_INTENSITIES)
    jacobian = np.gradient(positions[..., axis], 4.0, axis=axis)
    signal = phantom.sample_with_blur(contrast, positions) * jacobian
    return Volume(signal + np.random.default_rng(0).normal(0, 20, SHAPE), GRID)


def run_correction(directory, image, anatomy=None, fieldmap_result=NO_FIELDMAP, **metadata):
    anatomy = anatomy or make_anatomy()
    scan = write_image_file(directory / "bold.nii", image.data, **metadata)
    coregistration = coregister(image, anatomy)
    return correct_without_fieldmap(scan, image, anatomy, coregistration, fieldmap_result)


@pytest.mark.parametrize(
    ("axis", "metadata"),
    [(1, {"PhaseEncodingDirection": "j-", "TotalReadoutTime": 0.03}), (1, {}), (0, {})],
)
def test_correct_without_fieldmap_planted_shift_is_recovered(tmp_path, axis, metadata):
    fit, coregistration, result = run_correction(tmp_path, simulate_distorted(axis, 7), **metadata)
    assert fit.encoding.axis == axis and result.checks[0].status is QCStatus.PASS
    assert ("inferred" in " ".join(describe_steps(result.steps))) == (not metadata)
    positions = torch.tensor(compute_tissue_positions(axis, 7)[BRAIN_MASK], dtype=torch.float32)
    points = transform_points(coregistration.anatomy_to_reference, positions)
    estimated = points + 4 * fit.distortion.compute_shift(points, fit.encoding)[0]
    planted = POINTS[BRAIN_MASK] - positions.numpy()
    errors = np.linalg.norm(estimated.numpy() - POINTS[BRAIN_MASK], axis=1)
    assert errors.mean() < 0.3 * np.linalg.norm(planted - np.median(planted, 0), axis=1).mean()


def test_correct_without_fieldmap_undistorted_scan_is_unchanged(tmp_path):
    fit, _, result = run_correction(tmp_path, simulate_distorted(1, 0))
    assert fit is None and result.checks[0].status is QCStatus.SKIPPED
    assert "was not corrected" in describe_steps(result.steps)[0]


def test_correct_without_fieldmap_other_participant_is_not_fitted(tmp_path):
    anatomy = make_anatomy()
    other = replace(anatomy, tissue=anatomy.tissue.with_data(anatomy.tissue.data[:, ::-1, ::-1]))
    fit, coregistration, _ = run_correction(tmp_path, simulate_distorted(1, 7, other))
    assert fit is None and check_coregistration(coregistration).status is QCStatus.FAIL


def test_correct_without_fieldmap_faulty_fieldmap_keeps_its_warning(tmp_path):
    faulty = describe_no_correction("PA is a copy of AP", QCStatus.CHECK)
    image = simulate_distorted(1, 7)
    fit, _, result = run_correction(tmp_path, image, None, faulty, PhaseEncodingAxis="j")
    (check,) = result.checks
    assert check.status is QCStatus.CHECK
    assert "copy of AP" in check.reason and "Not corrected" not in check.reason
    assert find_rejection(fit, (0.6, 0.5))[0] is QCStatus.CHECK
    assert find_rejection(replace(fit, amplitude_mm=40), (0.5, 0.6))[0] is QCStatus.CHECK


def test_estimate_distortion_flat_field_is_reported_as_not_corrected(tmp_path):
    image = simulate_distorted(1, 0)
    encoding = {"PhaseEncodingDirection": "j", "TotalReadoutTime": 0.05}
    scan = write_image_file(tmp_path / "bold.nii", image.data, **encoding)
    field_hz = write_image_file(tmp_path / "hz.nii", POINTS[..., 0] / 50, Units="Hz")
    fieldmap = FieldMap("fieldmap", (field_hz,), scan.path)
    distortion, result = estimate_distortion(fieldmap, scan, image)
    assert distortion is None and result.checks[0].status is QCStatus.CHECK
    assert result.checks[0].reason.startswith("Not corrected")
    assert describe_steps(result.steps) == ("Susceptibility distortion was not corrected.",)


def test_process_bold_sheared_run_without_fieldmap_is_corrected(tmp_path):
    shear = np.eye(4)
    shear[1, 0] = 0.15
    data = phantom.simulate_series(grid=shear @ GRID)
    run = make_bold_run(write_image_file(tmp_path / "bold.nii", data, PhaseEncodingAxis="j"))
    processed = process_run(tmp_path, run, confounds=("none",))
    assert "fieldmapless_distortion" in processed.result.steps
    assert "epi_uncorrected" in processed.result.plot_data
    assert processed.result.metrics["coregistration"] > 0.85
    assert processed.correlate_with_planted().min() > 0.97


def test_coregister_noisy_symmetric_head_passes():
    anatomy = make_anatomy()
    tissue, brain = (
        image.with_data(np.concatenate([image.data[:26], image.data[25::-1]]))
        for image in (anatomy.tissue, anatomy.brain)
    )
    symmetric = replace(anatomy, tissue=tissue, brain=brain)
    image = simulate_distorted(1, 0, symmetric)
    noise = np.random.default_rng(1).normal(0, 130, SHAPE) * (image.data > 300)
    coregistration = coregister(image.with_data(image.data + noise), symmetric)
    assert coregistration.quality < 0.55  # so the mirror image is registered
    assert check_coregistration(coregistration).status is QCStatus.PASS


def test_correct_scan_series_of_two_readout_times_are_both_corrected(tmp_path):
    table = make_gradient_table([(1000, 8)], b0_count=1)
    series = []
    for name, amplitude_mm in (("long", 8), ("short", 4)):
        image = simulate_distorted(1, amplitude_mm).data.clip(0)
        data = image * np.where(table.dwi_mask, 0.45, 1)[:, None, None, None]
        metadata = {"PhaseEncodingDirection": "j", "TotalReadoutTime": amplitude_mm / 100}
        series.append(write_series(tmp_path / name, data.astype("f4"), GRID, table, metadata))
    corrected = correct_scan(make_dwi_scan(*series), torch.device("cpu"), make_anatomy())
    points = torch.tensor(POINTS[BRAIN_MASK], dtype=torch.float32)
    points = transform_points(corrected.coregistration.anatomy_to_reference, points)
    expected = phantom.simulate_epi().data[BRAIN_MASK]
    assert len(corrected.acquisitions) == 2
    for acquisition in corrected.acquisitions:
        assert np.corrcoef(next(acquisition.sample_volumes([0], points)), expected)[0, 1] > 0.85
