"""Tests that phantom BOLD runs with artifacts give the clean result or a specific error."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bids_app.errors import InvalidDatasetError, UnusableDataError
from bids_app.functional.strategies import MOTION_COLUMNS
from bids_app.io.inspection import inspect_scan
from bids_app.io.outputs import OutputSuffix
from bids_app.io.timing import check_bold, get_repetition_time, get_slice_times
from bids_app.qc.checks import QCStatus
from bids_app.reports.step_descriptions import describe_steps
from tests.functional import phantom
from tests.functional.phantom import GRID, SHAPE, make_rigid_matrix
from tests.workflows.bold_runs import make_bold_run, process_run, write_image_file

NO_CONFOUNDS = {"confounds": ("none",)}
SLICE_TIMING = np.linspace(0, 1.9, SHAPE[2]).tolist()


@pytest.fixture(scope="module")
def clean_data():
    return phantom.simulate_series()


@pytest.fixture(scope="module")
def clean_run(clean_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("clean")
    return process_run(
        directory,
        make_bold_run(write_image_file(directory / "bold.nii", clean_data)),
        **NO_CONFOUNDS,
    )


def write_preprocessed_run(directory, data, motion=0.0, events=None, **metadata):
    confounds = pd.DataFrame(motion + np.zeros((data.shape[3], 6)), columns=MOTION_COLUMNS)
    confounds["framewise_displacement"] = confounds.diff().abs() @ np.repeat([1, 50], 3)
    confounds.to_csv(directory / "confounds.tsv", sep="\t", index=False, na_rep="n/a")
    image = write_image_file(directory / "bold.nii", data, **metadata)
    return make_bold_run(image, space="T1w", confounds=directory / "confounds.tsv", events=events)


def write_run(directory, data, is_preprocessed):
    if is_preprocessed:
        return write_preprocessed_run(directory, data)
    return make_bold_run(write_image_file(directory / "bold.nii", data))


def get_censored_indices(processed):
    return np.flatnonzero(np.isnan(processed.signals).all(axis=1)).tolist()


def test_process_bold_default_trim_matches_mean_on_clean_run(clean_run):
    assert get_censored_indices(clean_run) == []
    np.testing.assert_allclose(
        clean_run.signals, clean_run.read_table(OutputSuffix.MEAN_SIGNALS), atol=1e-4
    )


def test_process_bold_bebop_preset_trims_fixed_fraction(clean_data, tmp_path):
    processed = process_run(tmp_path, write_preprocessed_run(tmp_path, clean_data), preset="bebop")
    assert processed.result.plot_data["curves_kept"].mean() == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize(("check", "step"), [("Slice timing", "no_slice_timing"), ("Task", "task")])
def test_process_bold_skipped_step_is_reported_without_pass(clean_run, check, step):
    assert clean_run.get_check(check).status is QCStatus.SKIPPED
    assert " was not " in describe_steps({step: clean_run.result.steps[step]})[0]


@pytest.mark.parametrize("is_preprocessed", [False, True])
def test_process_bold_intensity_outliers_are_censored_and_counted(
    clean_data, clean_run, tmp_path, is_preprocessed
):
    data = clean_data.copy()
    data[:, :, 12, 30] *= 0.7
    data[..., 60:63] *= 1.1
    processed = process_run(tmp_path, write_run(tmp_path, data, is_preprocessed), **NO_CONFOUNDS)
    assert get_censored_indices(processed) == [30, 60, 61, 62]
    assert processed.result.metrics["outlier_volumes"] == 4
    np.testing.assert_allclose(processed.fc, clean_run.fc, atol=0.1)


def test_process_bold_slice_timing_does_not_spread_outlier(clean_data, tmp_path):
    signals = []
    for gain in (1.1, 1.6):
        data = clean_data.copy()
        data[..., 50] *= gain
        run = make_bold_run(write_image_file(tmp_path / "bold.nii", data, SliceTiming=SLICE_TIMING))
        processed = process_run(tmp_path, run, **NO_CONFOUNDS)
        assert get_censored_indices(processed) == [50]
        signals.append(processed.signals)
    np.testing.assert_allclose(*signals, atol=0.01)


def test_process_bold_fd_threshold_zero_retains_outliers_with_warning(clean_data, tmp_path):
    data = clean_data * np.where(np.arange(100) == 50, np.float32(1.1), 1)
    processed = process_run(
        tmp_path, write_run(tmp_path, data, True), fd_threshold=0, **NO_CONFOUNDS
    )
    assert get_censored_indices(processed) == []
    assert processed.get_check("Outlier volumes").status is QCStatus.CHECK


@pytest.mark.parametrize("is_preprocessed", [False, True])
def test_process_bold_trailing_noise_volumes_are_dropped(clean_data, tmp_path, is_preprocessed):
    expected = process_run(
        tmp_path, write_run(tmp_path, clean_data, is_preprocessed), **NO_CONFOUNDS
    )
    expected_signals = expected.signals
    noise = np.random.default_rng(0).rayleigh(15, (*SHAPE, 3)).astype(np.float32)
    run = write_run(tmp_path, np.concatenate([clean_data, noise], axis=3), is_preprocessed)
    processed = process_run(tmp_path, run, **NO_CONFOUNDS)
    assert processed.read_sidecar(OutputSuffix.FC)["NoiseVolumes"] == 3
    assert processed.result.metrics["max_fd"] == pytest.approx(
        expected.result.metrics["max_fd"], abs=1e-3
    )
    np.testing.assert_allclose(processed.signals, expected_signals, atol=1e-3)


def test_process_bold_respiratory_pseudomotion_censors_only_true_motion(tmp_path):
    motion = np.random.default_rng(0).normal(0, 0.01, (200, 6)) / np.repeat([1, 50], 3)
    motion[:, 1] += 0.4 * np.sin(2 * np.pi * 0.3 * 0.8 * np.arange(200))
    motion[120:, 1] += 0.8
    run = write_preprocessed_run(
        tmp_path, phantom.simulate_series(200, 0.8), motion, RepetitionTime=0.8
    )
    processed = process_run(tmp_path, run, **NO_CONFOUNDS)
    assert get_censored_indices(processed) == [120]
    assert processed.read_sidecar(OutputSuffix.FC)["RespirationHz"] == pytest.approx(0.3, abs=0.04)
    assert processed.result.metrics["mean_fd"] < 0.1


@pytest.mark.parametrize(
    ("bold_affine", "sbref_affine"),
    [
        (np.diag([4.0, 4, 4, 1]), GRID),
        (np.diag([-4.0, 4, 4, 1]), GRID),  # the run's header also swaps left and right
        (GRID, np.diag([-4.0, 4, 4, 1])),
    ],
)
def test_process_bold_sbref_affine_mismatch_recovers_regions(
    clean_data, tmp_path, bold_affine, sbref_affine
):
    sbref = write_image_file(tmp_path / "sbref.nii", clean_data[..., :4].mean(axis=3), sbref_affine)
    run = make_bold_run(
        write_image_file(tmp_path / "bold.nii", clean_data, bold_affine), sbref=sbref
    )
    assert process_run(tmp_path, run, **NO_CONFOUNDS).correlate_with_planted().min() > 0.97


def test_process_bold_unrelated_sbref_is_not_used(clean_data, clean_run, tmp_path):
    sbref = write_image_file(
        tmp_path / "sbref.nii", np.random.default_rng(0).uniform(0, 900, SHAPE)
    )
    run = make_bold_run(write_image_file(tmp_path / "bold.nii", clean_data), sbref=sbref)
    processed = process_run(tmp_path, run, **NO_CONFOUNDS)
    assert processed.get_check("Single-band reference").status is QCStatus.CHECK
    np.testing.assert_allclose(processed.fc, clean_run.fc, atol=1e-4)


def test_process_bold_most_regions_missing_fails_without_outputs(clean_data, tmp_path):
    slab_affine = GRID @ make_rigid_matrix([0, 18, 12, 0, 0, 0])
    run = write_preprocessed_run(tmp_path, clean_data[:, 18:, 12:], grid=slab_affine)
    processed = process_run(tmp_path, run, **NO_CONFOUNDS)
    assert processed.result.status is QCStatus.FAIL
    assert "6 of 8 regions" in processed.get_check("Coverage").reason
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("onsets", "duration", "expected_range"),
    [
        ([0, 60_000, 120_000], 12_000, "0 to 132000 s"),
        ([10, 70, 130], 800, "10 to 930 s"),
        ([400, 460], 12, "400 to 472 s"),
        ([-300, -200], 12, "-300 to -188 s"),
    ],
)
def test_process_bold_events_outside_run_raises(
    clean_data, tmp_path, onsets, duration, expected_range
):
    events_path = tmp_path / "events.tsv"
    pd.DataFrame({"onset": onsets, "duration": duration}).to_csv(events_path, sep="\t")
    run = make_bold_run(write_image_file(tmp_path / "bold.nii", clean_data), events=events_path)
    with pytest.raises(InvalidDatasetError, match=f"events.tsv.*{expected_range}.*0 to 200 s"):
        process_run(tmp_path, run, regress_task=True)
    with pytest.raises(InvalidDatasetError, match=expected_range):
        inspect_scan(run, regress_task=True)


@pytest.mark.parametrize("start_time", [0, 1.9])
def test_process_bold_start_time_shifts_task_regressors(clean_data, tmp_path, start_time):
    onsets, events_path = np.arange(10, 190, 30), tmp_path / "events.tsv"
    events = pd.DataFrame({"onset": [*onsets, 205], "trial_type": ["go"] * 6 + ["after_scan"]})
    events.assign(duration=0).to_csv(events_path, sep="\t")
    run = write_preprocessed_run(tmp_path, clean_data, events=events_path, StartTime=start_time)
    processed = process_run(tmp_path, run, regress_task=True, **NO_CONFOUNDS)
    lags = start_time + 2.0 * np.arange(100)[:, None] - onsets
    expected = (stats.gamma.pdf(lags, 6) - stats.gamma.pdf(lags, 16) / 6).sum(axis=1)
    assert (
        np.corrcoef(processed.read_table(OutputSuffix.CONFOUNDS)["task_go"], expected)[0, 1] > 0.995
    )
    assert processed.read_sidecar(OutputSuffix.FC)["Regressors"] == [
        "task_go",
        "task_go_derivative1",
    ]


@pytest.mark.parametrize(
    ("sidecar", "expected_axis"), [({}, 0), ({"SliceEncodingDirection": "j"}, 1)]
)
def test_get_slice_times_header_slice_dim_is_default_axis(tmp_path, sidecar, expected_axis):
    image = write_image_file(
        tmp_path / "bold.nii", np.ones((3, 3, 3, 2)), SliceTiming=[0, 1, 0.5], **sidecar
    )
    nifti = nib.Nifti1Image(np.ones((3, 3, 3, 2)), GRID)
    nifti.header.set_dim_info(slice=0)
    nifti.to_filename(image.path)
    assert get_slice_times(make_bold_run(image))[0] == expected_axis


def test_check_bold_sparse_volume_timing_names_that_field(tmp_path):
    sidecar = {"RepetitionTime": None, "VolumeTiming": [0, 2, 6, 8]}
    with pytest.raises(UnusableDataError, match=r"bold\.nii.*VolumeTiming") as error:
        check_bold(
            make_bold_run(write_image_file(tmp_path / "bold.nii", np.ones((3, 3, 3, 4)), **sidecar))
        )
    assert "RepetitionTime" not in str(error.value)


def test_get_repetition_time_regular_volume_timing_returns_interval(tmp_path):
    sidecar = {"RepetitionTime": None, "VolumeTiming": [1, 4, 7, 10]}
    image = write_image_file(tmp_path / "bold.nii", np.ones((3, 3, 3, 4)), **sidecar)
    assert get_repetition_time(make_bold_run(image)) == 3
