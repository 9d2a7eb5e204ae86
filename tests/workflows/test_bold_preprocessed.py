"""Tests of `process_bold` on runs and confounds that fMRIPrep has preprocessed."""

import numpy as np
import pandas as pd
import pytest
from nilearn.signal import clean

from bids_app.functional.strategies import MOTION_COLUMNS
from bids_app.io.outputs import OutputSuffix
from tests.functional import phantom
from tests.functional.phantom import GRID, make_anatomy
from tests.workflows.bold_runs import make_bold_run, process_run, write_image_file

LABELS = np.pad(make_anatomy().regions["Eight"].data, [(2, 2), (1, 1), (1, 1)])[1::2, 1::2, 1::2]
CAMEL_CASE = ["X", "Y", "Z", "RotX", "RotY", "RotZ", "WhiteMatter", "CSF", "FramewiseDisplacement"]


@pytest.fixture(scope="module")
def data():
    return phantom.simulate_series()


@pytest.fixture
def confounds():
    values = np.random.default_rng(0).normal(size=(100, 8))
    table = pd.DataFrame(values, columns=[*MOTION_COLUMNS, "white_matter", "csf"])
    return table.assign(framewise_displacement=np.r_[np.nan, np.full(99, 0.1)])


def write_preprocessed_run(directory, data, confounds, **fields):
    confounds.to_csv(directory / "confounds.tsv", sep="\t", index=False, na_rep="n/a")
    image = write_image_file(
        directory / "bold.nii", data, GRID, SliceTiming=np.linspace(0, 1.9, 24).tolist()
    )
    return make_bold_run(image, space="T1w", confounds=directory / "confounds.tsv", **fields)


def test_process_bold_preprocessed_run_matches_nilearn_clean(data, confounds, tmp_path):
    processed = process_run(
        tmp_path, write_preprocessed_run(tmp_path, data, confounds), confounds=("dsbgm",)
    )
    percent = 100 * data / data.mean(3, keepdims=True)
    expected = clean(
        np.column_stack([percent[label == LABELS].mean(0, dtype=float) for label in range(1, 9)]),
        confounds=confounds.iloc[:, :8],
        standardize=None,
        t_r=2.0,
        high_pass=0.01,
        low_pass=0.16,
        butterworth__order=4,
        butterworth__padtype="even",
        butterworth__padlen=99,
    )
    signals = processed.read_table(OutputSuffix.MEAN_SIGNALS)
    np.testing.assert_allclose(signals, expected - expected.mean(0), atol=1e-3)
    assert not {"motion_correction", "slice_timing", "coregistration"} & set(processed.result.steps)


def test_process_bold_camel_case_confounds_give_same_fc(data, confounds, tmp_path):
    expected = process_run(tmp_path, write_preprocessed_run(tmp_path, data, confounds)).fc
    camel_case_run = write_preprocessed_run(tmp_path, data, confounds.set_axis(CAMEL_CASE, axis=1))
    np.testing.assert_allclose(process_run(tmp_path, camel_case_run).fc, expected, atol=1e-6)


def test_process_bold_preprocessed_run_uses_its_dummy_scans_fd_and_mask(data, confounds, tmp_path):
    confounds[["non_steady_state_outlier00", "non_steady_state_outlier01"]] = np.eye(100, 2)
    confounds.loc[30, "framewise_displacement"] = 0.6
    mask = write_image_file(tmp_path / "mask.nii", (LABELS != 3).astype(np.uint8), GRID).path
    processed = process_run(
        tmp_path, write_preprocessed_run(tmp_path, data, confounds, brain_mask=mask)
    )
    missing = np.isnan(processed.signals)
    assert missing.shape == (98, 8)
    assert np.flatnonzero(missing.all(1)).tolist() == [28]
    assert np.flatnonzero(missing.all(0)).tolist() == [2]
