"""Tests of `estimate_distortion` on simulated and real field maps."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import pytest

from benchmarks.validation.fieldmap_cases import Xa30, simulate_case
from bids_app.errors import InvalidDatasetError, UnusableDataError
from bids_app.imaging.sampling import build_world_grid, sample_volume
from bids_app.io.fieldmaps import read_phase_encoding, read_unweighted
from bids_app.io.images import read_volume, write_volume
from bids_app.io.scans import FieldMap, ImageFile
from bids_app.qc.checks import QCStatus
from bids_app.workflows.participant.fieldmaps import estimate_distortion

MAX_ERROR_VOXELS = 0.25


@pytest.fixture(scope="module")
def phasediff(tmp_path_factory):
    return simulate_case(tmp_path_factory.mktemp("phasediff"), "phasediff")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return simulate_case(tmp_path_factory.mktemp("pair"), "epi")


@pytest.fixture(scope="module")
def direct(tmp_path_factory):
    return simulate_case(tmp_path_factory.mktemp("direct"), "fieldmap", "k")


@pytest.fixture(scope="module")
def xa30(real_data):
    return Xa30(real_data)


def replace_metadata(image_file, **changes):
    return ImageFile(image_file.path, image_file.metadata | changes)


def replace_images(case, *images):
    return replace(case, fieldmap=replace(case.fieldmap, images=images))


def write_sagittal(image_file, directory):
    """Save an image with its `j` axis first and reversed, so that `j-` encoding becomes `i`."""
    path = directory / image_file.path.name
    nib.load(image_file.path).as_reoriented(np.array([[2, 1], [0, -1], [1, 1]])).to_filename(path)
    direction = {"j-": "i", "j": "i-"}[image_file.metadata["PhaseEncodingDirection"]]
    return ImageFile(path, image_file.metadata | {"PhaseEncodingDirection": direction})


@pytest.mark.parametrize(
    ("kind", "direction"),
    [("phasediff", "j"), ("phases", "i-"), ("fieldmap", "k-"), ("epi", "i"), ("epi", "j-")],
)
def test_estimate_distortion_planted_field_error_is_under_quarter_voxel(tmp_path, kind, direction):
    case = simulate_case(tmp_path, kind, direction, seed=1)
    distortion, check = case.estimate_with_check()
    assert case.compute_errors(distortion).max() < MAX_ERROR_VOXELS
    assert check.status == QCStatus.PASS


def test_distortion_correct_restores_undistorted_image(pair):
    undistorted = replace(pair.slab, phase_encoding=None)
    expected, distorted = (
        slab.acquire(slab.render_image((2, 1, 0.7))[None], np.eye(4)[None])[0].numpy()
        for slab in (undistorted, pair.slab)
    )
    corrected = pair.estimate().correct(
        undistorted.grid.with_data(distorted), read_phase_encoding(pair.scan)
    )
    assert np.std(corrected.data - expected) < np.std(distorted - expected) / 3


def test_estimate_distortion_sagittal_scan_recovers_field(phasediff, tmp_path):
    distortion, check = replace(
        phasediff, scan=write_sagittal(phasediff.scan, tmp_path)
    ).estimate_with_check()
    grid = phasediff.slab.grid
    field = grid.with_data(sample_volume(distortion.field_hz, build_world_grid(grid)).numpy())
    assert phasediff.compute_errors(replace(distortion, field_hz=field)).max() < MAX_ERROR_VOXELS
    assert check.status == QCStatus.PASS


def test_estimate_distortion_pair_with_different_voxel_orders_recovers_field(pair, tmp_path):
    first, second = pair.fieldmap.images
    distortion = replace_images(pair, first, write_sagittal(second, tmp_path)).estimate()
    assert pair.compute_errors(distortion).max() < MAX_ERROR_VOXELS


def test_estimate_distortion_single_opposite_image_is_paired_with_scan(pair):
    opposite, same = pair.fieldmap.images
    single = replace(replace_images(pair, opposite), scan=same).estimate()
    both = replace(pair, scan=same).estimate()
    brain = read_volume(same.path).data > 500
    assert np.corrcoef(single.field_hz.data[brain], both.field_hz.data[brain])[0, 1] > 0.99


def test_estimate_distortion_pair_with_different_echo_times_raises(pair):
    single = replace_images(pair, replace_metadata(pair.fieldmap.images[0], EchoTime=0.06))
    with pytest.raises(UnusableDataError, match=r"differ in contrast.*--ignore fieldmaps"):
        replace(single, scan=replace_metadata(pair.scan, EchoTime=0.03)).estimate()


def test_estimate_distortion_pair_with_same_encoding_raises(pair):
    with pytest.raises(InvalidDatasetError, match=r"same phase-encoding.*--ignore fieldmaps"):
        replace_images(pair, pair.fieldmap.images[1]).estimate()


def test_estimate_distortion_dissimilar_pair_is_flagged(pair, tmp_path):
    opposite, same = pair.fieldmap.images
    image = read_volume(opposite.path)
    noise = np.random.default_rng(0).lognormal(0, 0.3, image.data.shape)
    write_volume(tmp_path / "epi.nii", image.with_data(image.data * noise))
    noisy = replace_images(pair, same, replace(opposite, path=tmp_path / "epi.nii"))
    _, check = noisy.estimate_with_check()
    assert check.status == QCStatus.CHECK
    assert "agrees at only" in check.reason


def test_estimate_distortion_wrong_sign_is_reversed_and_flagged(phasediff):
    (image,) = phasediff.fieldmap.images
    times = {"EchoTime1": image.metadata["EchoTime2"], "EchoTime2": image.metadata["EchoTime1"]}
    distortion, check = replace_images(
        phasediff, replace_metadata(image, **times)
    ).estimate_with_check()
    assert phasediff.compute_errors(distortion).max() < MAX_ERROR_VOXELS
    assert check.status == QCStatus.CHECK


def test_estimate_distortion_already_corrected_scan_raises(phasediff):
    reference = read_unweighted(phasediff.scan)
    corrected = phasediff.estimate().correct(reference, read_phase_encoding(phasediff.scan))
    with pytest.raises(UnusableDataError, match=r"better before correction.*--ignore fieldmaps"):
        estimate_distortion(phasediff.fieldmap, phasediff.scan, corrected)


def test_estimate_distortion_repositioned_head_recovers_field(direct, tmp_path):
    moved = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.1, 0, 0.15), [10, -25, 15])
    (image,) = direct.fieldmap.images
    for path in (image.path, direct.fieldmap.magnitude):
        volume = read_volume(path)
        write_volume(
            tmp_path / path.name, replace(volume, voxel_to_world=moved @ volume.voxel_to_world)
        )
    images = (replace(image, path=tmp_path / image.path.name),)
    fieldmap = FieldMap("fieldmap", images, tmp_path / direct.fieldmap.magnitude.name)
    assert (
        direct.compute_errors(replace(direct, fieldmap=fieldmap).estimate()).max()
        < MAX_ERROR_VOXELS
    )


def test_estimate_distortion_no_magnitude_uses_header_and_is_flagged(direct):
    distortion, check = replace(
        direct, fieldmap=replace(direct.fieldmap, magnitude=None)
    ).estimate_with_check()
    assert np.percentile(direct.compute_errors(distortion), 95) < MAX_ERROR_VOXELS
    assert check.status == QCStatus.CHECK


def test_estimate_distortion_real_phasediff_and_pair_agree(xa30):
    from_phase, from_pair = xa30.estimate_both_fields()
    assert np.corrcoef(from_phase, from_pair)[0, 1] > 0.85
    assert np.polyfit(from_phase, from_pair, 1)[0] == pytest.approx(1, abs=0.2)


def test_estimate_distortion_real_scans_improves_t1w_similarity(xa30):
    for fieldmap, scan in ((xa30.phasediff, xa30.bold), (xa30.pair, xa30.pa)):
        corrected, uncorrected, reversed_ = xa30.compute_t1w_similarities(fieldmap, scan)
        assert corrected > uncorrected > reversed_
