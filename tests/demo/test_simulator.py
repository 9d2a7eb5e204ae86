"""The simulated files match the returned ground truth, as read by nibabel, SciPy and DIPY."""

import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from bids_validator import BIDSValidator
from dipy.core.gradients import gradient_table
from dipy.reconst.dti import TensorModel
from nibabel.affines import apply_affine
from scipy.ndimage import map_coordinates

from bids_app.demo.people import get_planted_indices, get_tract_endpoints, simulate_cohort
from bids_app.demo.scanner import Protocol
from bids_app.demo.study import simulate_study
from bids_app.imaging.volume import Volume

REGIONS_PER_HEMISPHERE = 41


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    return directory, simulate_study(directory, 1, Protocol(volumes=60, motion=0.5))[0]


@pytest.fixture(scope="module")
def cohort():
    return simulate_cohort(60)


def load_image(directory, name):
    return nib.load(directory / f"sub-01/{name}.nii.gz")


def sample_with_motion(image, scan, points):
    """Sample each volume at (points, 3) T1w coordinates, applying the ground-truth motion."""
    to_voxels = np.linalg.inv(image.affine) @ scan.motion @ scan.slab.t1w_to_scanner
    volumes = np.moveaxis(image.get_fdata(), 3, 0)
    return np.array(
        [
            map_coordinates(volume, apply_affine(affine, points).T, order=1)
            for volume, affine in zip(volumes, to_voxels, strict=True)
        ]
    )


def test_simulate_study_filenames_are_valid_bids(study):
    names = [f"/{path.relative_to(study[0])}" for path in study[0].rglob("*") if path.is_file()]
    assert len(names) == 12
    assert [name for name in names if not BIDSValidator().is_bids(name)] == []


def test_simulate_study_participants_table_has_group_and_age(tmp_path):
    participants = [truth.person for truth in simulate_study(tmp_path, 4, Protocol(modalities=()))]
    table = pd.read_csv(tmp_path / "participants.tsv", sep="\t")
    assert table.to_numpy().tolist() == [
        [participant.participant_id, participant.group, participant.age]
        for participant in participants
    ]
    assert table["group"].tolist() == ["control", "patient"] * 2


def test_simulate_study_scan_depends_only_on_seed(study, tmp_path):
    def simulate_t1w(seed):
        simulate_study(tmp_path, 2, Protocol(modalities=("anat",)), seed=seed)
        return load_image(tmp_path, "anat/sub-01_T1w").get_fdata()

    expected = load_image(study[0], "anat/sub-01_T1w").get_fdata()
    assert np.array_equal(simulate_t1w(0), expected)
    assert not np.array_equal(simulate_t1w(1), expected)


def test_head_forward_and_inverse_transforms_round_trip(study):
    points = torch.tensor(np.random.default_rng(0).uniform(-80, 80, (500, 3))).float()
    head = study[1].head
    assert (head.map_from_template(head.map_to_template(points)) - points).abs().max() < 0.01


def test_simulate_bold_motion_corrected_regions_match_signals(study):
    directory, truth = study
    t1w = load_image(directory, "anat/sub-01_T1w")
    labels = truth.head.sample_labels(Volume(t1w.get_fdata(), t1w.affine)).data[::2, ::2, ::2]
    points = apply_affine(t1w.affine, 2 * np.argwhere(labels))
    values = sample_with_motion(
        load_image(directory, "func/sub-01_task-rest_bold"), truth.bold, points
    )
    means = pd.DataFrame(values.T).groupby(labels[labels > 0]).mean().to_numpy()
    nuisance = np.column_stack([truth.bold.motion[:, :3, 3], np.ones(60), means.mean(0)])
    residualizer = np.eye(60) - nuisance @ np.linalg.pinv(nuisance)
    correlations = np.corrcoef(means @ residualizer, truth.person.signals.T @ residualizer)[
        :82, 82:
    ]
    assert np.median(np.diag(correlations)) > 0.7
    assert (correlations.argmax(1) == np.arange(82)).mean() > 0.9


def test_simulate_bold_slice_timing_is_interleaved_within_tr(study):
    sidecar = json.loads((study[0] / "sub-01/func/sub-01_task-rest_bold.json").read_text())
    assert np.argsort(sidecar["SliceTiming"]).tolist() == [*range(0, 40, 2), *range(1, 40, 2)]
    assert max(sidecar["SliceTiming"]) < sidecar["RepetitionTime"]


def test_simulate_dwi_principal_eigenvector_follows_tracts(study):
    directory, truth = study
    image, stem = load_image(directory, "dwi/sub-01_dwi"), directory / "sub-01/dwi/sub-01_dwi"
    assert np.linalg.det(image.affine) < 0  # so FSL's vectors are along the voxel axes
    vectors = np.loadtxt(f"{stem}.bvec").T @ (image.affine[:3, :3] / 4).T
    model = TensorModel(gradient_table(np.loadtxt(f"{stem}.bval"), bvecs=vectors))
    midpoints = truth.dwi.paths[:, 15:25]
    tangents = (
        np.gradient(midpoints, axis=1).reshape(-1, 3) @ truth.dwi.slab.t1w_to_scanner[:3, :3].T
    )
    fit = model.fit(sample_with_motion(image, truth.dwi, midpoints.reshape(-1, 3)).T)
    cosines = abs((fit.evecs[..., 0] * tangents).sum(1)) / np.linalg.norm(tangents, axis=1)
    assert np.median(np.degrees(np.arccos(cosines))) < 6
    assert np.median(fit.fa) > 0.4


def test_simulate_cohort_signal_covariance_equals_fc():
    (participant,) = simulate_cohort(1, volumes=20_000)
    assert abs(np.cov(participant.signals.T) - participant.fc).max() < 0.07


def test_simulate_cohort_largest_group_differences_are_in_planted_regions(cohort):
    fc = np.array([participant.to_scan().fc for participant in cohort])
    difference = np.triu(fc[1::2].mean(0) - fc[::2].mean(0), 1)
    largest = np.unravel_index(np.argsort(difference, axis=None)[-15:], difference.shape)
    assert set(np.ravel(largest)) == set(get_planted_indices())


def test_simulate_cohort_homotopic_fc_decreases_with_age(cohort):
    homotopic_fc = [
        np.diag(participant.to_scan().fc, REGIONS_PER_HEMISPHERE).mean() for participant in cohort
    ]
    assert min(homotopic_fc) > 0.3
    assert np.corrcoef(homotopic_fc, [participant.age for participant in cohort])[0, 1] < -0.7


def test_simulate_cohort_sc_and_fc_increase_with_tract_strength(cohort):
    strengths = np.log([participant.strengths for participant in cohort])
    for matrices in (
        [participant.sc for participant in cohort],
        [participant.fc for participant in cohort],
    ):
        edges = np.array(matrices)[:, *get_tract_endpoints().T]
        assert (
            np.median([np.corrcoef(*pair)[0, 1] for pair in zip(strengths.T, edges.T, strict=True)])
            > 0.6
        )
