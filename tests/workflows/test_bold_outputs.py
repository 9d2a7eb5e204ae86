"""The outputs of `process_bold` for other tools: `--save preproc`, partial FC, ALFF and ReHo."""

import json

import nibabel as nib
import numpy as np
import pytest
from nibabel.affines import apply_affine
from nilearn.connectome import ConnectivityMeasure
from nilearn.interfaces.fmriprep import load_confounds, load_confounds_strategy
from nilearn.maskers import NiftiLabelsMasker
from scipy import ndimage

from bids_app.io.connectomes.runs import find_runs
from bids_app.io.outputs import OutputSuffix, get_sidecar_path
from bids_app.settings import ParticipantSettings
from bids_app.workflows.participant import bold_series
from bids_app.workflows.participant.bold_alignment import align_raw
from bids_app.workflows.participant.bold_denoising import denoise_run
from tests.functional import phantom
from tests.functional.test_local_activity import compute_reference_alff, compute_reference_reho
from tests.workflows.bold_runs import make_bold_run, process_run, write_image_file

SPACE = "MNI152NLin2009cAsym"
DUMMY_SCANS, MOVED_VOLUME, VOLUME_COUNT = 2, 60, 100
OPTIONS = {"dummy_scans": DUMMY_SCANS, "confounds": ("none",), "device": "cpu"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run with a head movement of 4 mm."""
    directory, data = tmp_path_factory.mktemp("saved"), phantom.simulate_series(102)
    data[..., DUMMY_SCANS + MOVED_VOLUME :] = np.roll(data[..., DUMMY_SCANS + MOVED_VOLUME :], 1, 1)
    return make_bold_run(write_image_file(directory / "bold.nii", data))


@pytest.fixture(scope="module")
def saved_run(run):
    """The run, saved in several chunks, with the phantom as the template."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bold_series, "CHUNK_VOXELS", 300_000)
        patch.setattr(bold_series, "load_template", lambda _: phantom.make_anatomy().brain)
        return process_run(
            run.echoes[0].path.parent, run, save=("preproc",), smoothing=6, **OPTIONS
        )


@pytest.fixture
def bold_path(saved_run):
    return saved_run.writer.get_path(OutputSuffix.PREPROC_BOLD, space=SPACE)


def test_process_bold_save_preproc_writes_corrected_series_in_scanner_units(saved_run, bold_path):
    assert bold_path.name == f"sub-01_task-test_space-{SPACE}_desc-preproc_bold.nii.gz"
    image = nib.load(bold_path)
    assert image.shape[3] == VOLUME_COUNT and image.header.get_zooms()[3] == 2
    mask = nib.load(saved_run.writer.get_path(OutputSuffix.PREPROC_BOLD_MASK, space=SPACE))
    is_brain = mask.get_fdata() > 0
    assert is_brain.sum() * 4**3 == pytest.approx(4 / 3 * np.pi * 46 * 56 * 40, rel=0.05)
    points = apply_affine(image.affine, np.argwhere(is_brain))
    voxels = apply_affine(np.linalg.inv(phantom.GRID), points)
    expected = ndimage.map_coordinates(phantom.simulate_epi().data, voxels.T, order=1)
    errors = image.get_fdata()[is_brain] / expected[:, None] - 1
    assert np.sqrt((errors**2).mean(0)).max() < 0.02
    sidecar = json.loads(get_sidecar_path(bold_path).read_text())
    assert (sidecar["StartTime"], sidecar["SliceTimingCorrected"]) == (5, False)


@pytest.mark.parametrize(
    ("strategy", "column"),
    [("simple", "csf"), ("scrubbing", "csf_derivative1_power2"), ("compcor", "a_comp_cor_00")],
)
def test_load_confounds_strategy_saved_series_returns_regressors(bold_path, strategy, column):
    confounds, sample_mask = load_confounds_strategy(str(bold_path), strategy)
    assert {column, "cosine00", "rot_z_derivative1_power2"} <= set(confounds)
    assert len(confounds) == VOLUME_COUNT and np.isfinite(confounds.to_numpy()).all()
    if strategy == "scrubbing":
        assert 0 in sample_mask and MOVED_VOLUME not in sample_mask


def test_load_confounds_separated_compcor_returns_both_tissues(bold_path):
    confounds, _ = load_confounds(
        str(bold_path), ("high_pass", "compcor"), compcor="anat_separated", n_compcor=2
    )
    expected = [f"{tissue}_comp_cor_0{index}" for tissue in "cw" for index in (0, 1)]
    assert list(confounds.filter(like="comp_cor")) == expected


def test_nilearn_masker_saved_series_recovers_planted_signals(bold_path):
    labels = phantom.make_anatomy().regions["Eight"]
    masker = NiftiLabelsMasker(
        nib.Nifti1Image(labels.data, labels.voxel_to_world), standardize=None
    )
    confounds, _ = load_confounds(str(bold_path), ("high_pass",))
    signals = masker.fit_transform(bold_path, confounds=confounds)
    planted = phantom.compute_planted_signals(2.0 * (DUMMY_SCANS + np.arange(VOLUME_COUNT)))
    assert np.corrcoef(signals.T, planted.T).diagonal(8).min() > 0.9


def test_process_bold_censored_run_partial_correlation_matches_nilearn(saved_run):
    signals = saved_run.read_table(OutputSuffix.TRIMMED_SIGNALS).dropna().to_numpy()
    assert len(signals) < VOLUME_COUNT
    expected = ConnectivityMeasure(kind="partial correlation").fit_transform([signals])[0]
    actual = saved_run.read_table(OutputSuffix.PARTIAL_FC).set_index("Node")
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_find_runs_additional_outputs_selects_pearson_matrix(saved_run):
    (run,) = find_runs(saved_run.writer.root, ["sub-01"])
    assert run.path == saved_run.writer.get_path(OutputSuffix.FC, atlas="Eight")
    assert set(run.paths) == {"matrix", "mean", "trimmedmean"}


def test_process_bold_smoothing_alff_and_reho_match_unsmoothed_references(saved_run, run, tmp_path):
    settings = ParticipantSettings(bids_dir=tmp_path, output_dir=tmp_path / "out", **OPTIONS)
    denoised = denoise_run(
        run, align_raw(run, phantom.make_anatomy(), [], settings), None, settings
    )
    points = denoised.points[denoised.valid_voxel_mask].numpy()
    labels = phantom.make_anatomy().regions["Eight"]
    voxels = apply_affine(np.linalg.inv(labels.voxel_to_world), points).round().astype(int)
    alff, reho = [], []
    for index in np.flatnonzero(labels.data[tuple(voxels.T)] == 1):
        values = denoised.time_series[:, index]
        alff.append(compute_reference_alff(values, denoised.model.sample_mask, 0.01, 0.16, 2.0))
        is_neighbor = abs(points - points[index]).max(1) < 6
        reho.append(compute_reference_reho(denoised.time_series[:, is_neighbor]))
    assert saved_run.read_table(OutputSuffix.ALFF)["alff"][0] == pytest.approx(np.mean(alff), 1e-4)
    assert saved_run.read_table(OutputSuffix.REHO)["reho"][0] == pytest.approx(np.mean(reho), 1e-4)
