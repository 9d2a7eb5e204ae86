"""The participant level recovers the ground truth of two simulated, distorted participants."""

from dataclasses import replace

import nibabel as nib
import nitransforms
import numpy as np
import pandas as pd
import pytest
from nibabel.affines import apply_affine
from scipy.ndimage import map_coordinates
from scipy.signal import butter, sosfiltfilt
from scipy.spatial.transform import Rotation
from scipy.stats import spearmanr

from bids_app.demo.bold import TISSUE_INTENSITIES
from bids_app.demo.cli import STREAMLINE_COUNT
from bids_app.demo.people import REPETITION_TIME, get_planted_indices, get_tract_endpoints
from bids_app.demo.phantom import get_region_indices
from bids_app.demo.scanner import Protocol
from bids_app.demo.study import simulate_study
from bids_app.imaging.volume import Volume
from bids_app.io.records import read_records
from tests.commands import build_command, run_command

BOLD, DWI = "func/{}_task-rest_", "dwi/{}_"
UPPER_TRIANGLE = np.triu_indices(82, 1)
REGIONS_PER_HEMISPHERE = 41


class Result:
    """One participant's ground truth and derivatives."""

    def __init__(self, root, truth):
        self.root, self.truth, self.name = root, truth, truth.person.participant_id

    def get_path(self, pattern):
        return self.root / self.name / pattern.format(self.name)

    def read_table(self, pattern):
        return pd.read_csv(self.get_path(pattern), sep="\t").select_dtypes("number")

    def read_volume(self, pattern):
        image = nib.load(self.get_path(pattern))
        return Volume(image.get_fdata(), image.affine)

    @property
    def fc(self):
        return self.read_table(BOLD + "atlas-DK82_stat-pearsoncorrelation_relmat.tsv").to_numpy()

    @property
    def sc(self):
        return self.read_table(DWI + "atlas-DK82_stat-count_relmat.tsv").to_numpy()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("planted")
    truths = simulate_study(directory / "bids", 2, Protocol(fieldmap="phasediff"), seed=1)
    options = ("--streamlines", STREAMLINE_COUNT, "--nprocs", 1)
    run_command(*build_command(directory / "bids", directory / "out", "participant", *options))
    return [Result(directory / "out", truth) for truth in truths]


@pytest.fixture(params=[0, 1], ids=["control", "patient"])
def result(request, results):
    return results[request.param]


def test_participant_level_simulated_scans_pass_qc_with_distortion_correction(result):
    records = {record.stage: record.result for record in read_records(result.root, result.name)}
    assert [
        check for stage in records.values() for check in stage.checks if check.status != "pass"
    ] == []
    assert "distortion" in records["func"].steps.keys() & records["dwi"].steps.keys()
    assert (result.root / f"{result.name}.html").exists()


def test_parcellation_matches_ground_truth_labels(result):
    estimated = result.read_volume("anat/{}_atlas-DK82_dseg.nii.gz")
    planted = result.truth.head.sample_labels(estimated).data
    overlap = (estimated.data > 0) & (planted > 0)
    assert overlap.sum() > 0.5 * (planted > 0).sum()
    assert (estimated.data == planted)[overlap].mean() > 0.9


def test_motion_parameters_match_ground_truth_within_tolerance(result):
    confounds = result.read_table(BOLD + "desc-confounds_timeseries.tsv")
    motion = result.truth.bold.motion
    degrees = Rotation.from_matrix(motion[:, :3, :3]).as_rotvec(degrees=True)
    errors = np.hstack(
        [
            confounds[["trans_x", "trans_y", "trans_z"]] - motion[:, :3, 3],
            np.degrees(confounds[["rot_x", "rot_y", "rot_z"]]) - degrees,
        ]
    )
    assert abs(errors - errors.mean(0)).max() < 0.1  # the reference pose is arbitrary


def test_boldref_and_transform_correct_distortion(result):
    slab = replace(result.truth.bold.slab, phase_encoding=None)
    points = slab.fine_grid[0]
    points = points[slab.head.compute_field_hz(points).abs() > 40]  # displaced by over 5 mm

    def sample_points(volume, t1w_to_world):
        voxels = apply_affine(np.linalg.inv(volume.voxel_to_world) @ t1w_to_world, points)
        return map_coordinates(volume.data, voxels.T, order=1)

    def simulate_static_image(slab):
        image = slab.acquire(slab.render_image(TISSUE_INTENSITIES)[None], np.eye(4)[None])
        return sample_points(slab.grid.with_data(image[0].numpy()), slab.t1w_to_scanner)

    path = result.get_path(BOLD + "from-boldref_to-T1w_mode-image_xfm.txt")
    transform = nitransforms.linear.load(path, fmt="itk").matrix
    estimated = sample_points(result.read_volume(BOLD + "desc-coreg_boldref.nii.gz"), transform)
    truth, distorted = simulate_static_image(slab), simulate_static_image(result.truth.bold.slab)
    corrected, uncorrected = np.corrcoef([truth, estimated, distorted])[0, 1:]
    assert 1 - corrected < (1 - uncorrected) / 3


def test_regional_time_series_match_ground_truth_region(result):
    estimated = result.read_table(BOLD + "atlas-DK82_stat-trimmedmean_timeseries.tsv")
    band = butter(4, (0.01, 0.16), "bandpass", fs=1 / REPETITION_TIME, output="sos")
    planted = pd.DataFrame(sosfiltfilt(band, result.truth.person.signals, axis=0))
    correlations = pd.concat([estimated, planted], axis=1).corr().to_numpy()[:82, 82:]
    assert np.median(np.diag(correlations)) > 0.6
    assert (correlations.argmax(1) == np.arange(82)).mean() > 0.9


def test_fc_correlates_with_ground_truth(result):
    planted = np.corrcoef(result.truth.person.signals.T)
    assert np.corrcoef(result.fc[UPPER_TRIANGLE], planted[UPPER_TRIANGLE])[0, 1] > 0.6
    assert (
        np.diag(result.fc, REGIONS_PER_HEMISPHERE).mean() > result.fc[UPPER_TRIANGLE].mean() + 0.3
    )


def test_fc_group_difference_is_in_planted_not_contralateral_regions(results):
    difference = results[1].fc - results[0].fc
    planted = np.array(get_planted_indices())
    contralateral = (planted + REGIONS_PER_HEMISPHERE) % 82
    edges = np.triu_indices(len(planted), 1)
    assert difference[np.ix_(planted, planted)][edges].mean() > 0.4
    assert abs(difference[np.ix_(contralateral, contralateral)][edges].mean()) < 0.2


def test_sc_planted_tracts_are_strongest_connections(result):
    counts = result.sc[*get_tract_endpoints().T]
    assert (counts > 0).all()
    assert (counts >= np.sort(result.sc[UPPER_TRIANGLE])[-40]).mean() >= 0.8


def test_sc_arcuate_is_left_lateralized(result):
    left, right = (
        result.sc[*get_region_indices([f"{side}_parsopercularis", f"{side}_middletemporal"])]
        for side in "LR"
    )
    assert left > 100 * (right + 1)


def test_sc_streamline_count_increases_with_tract_strength(results):
    counts = np.divide(*(result.sc[*get_tract_endpoints().T] for result in results))
    strengths = np.divide(*(result.truth.person.strengths for result in results))
    assert spearmanr(counts, strengths, alternative="greater").pvalue < 0.05
