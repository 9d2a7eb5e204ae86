"""fMRIPrep's confounds of every version, against nilearn's reading of them."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from nilearn.interfaces import fmriprep

from bids_app.errors import InvalidDatasetError, MissingInputError
from bids_app.functional.confounds import expand_confounds, select_confounds
from bids_app.functional.strategies import resolve_confound_groups
from bids_app.io.confounds import read_confounds
from bids_app.io.scans import BoldRun, ImageFile

EXAMPLES = Path(fmriprep.__file__).parent / "data"
HEADER = "X\tY\tZ\tRotX\tRotY\tRotZ\tnon-stdDVARS\taCompCor00\tNonSteadyStateOutlier00\n"
ROWS = ["1\t2\t3\t4\t5\t6\tn/a\t8\t1\n", "1\t2\t3\t4\t5\t6\t7\t8\t0\n"]


def make_run(path):
    return BoldRun(name="sub-01", echoes=(ImageFile(Path("bold.nii"), {}),), confounds=path)


@pytest.mark.parametrize(
    "example", ["test_desc-confounds_regressors", "test-v21_desc-confounds_timeseries"]
)
@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        (
            "36P",
            {
                "strategy": ["motion", "wm_csf", "global_signal"],
                "wm_csf": "full",
                "global_signal": "full",
            },
        ),
        (
            "default",
            {
                "strategy": ["motion", "compcor", "high_pass"],
                "compcor": "anat_separated",
                "n_compcor": 5,
            },
        ),
        ("compcor", {"strategy": ["motion", "compcor", "high_pass"]}),
    ],
)
def test_read_confounds_each_strategy_matches_nilearn(tmp_path, example, strategy, options):
    table = tmp_path / f"sub-01_{example.split('_', 1)[1]}.tsv"
    for suffix in (".tsv", ".json"):
        shutil.copy(EXAMPLES / f"{example}{suffix}", table.with_suffix(suffix))
    image = tmp_path / "sub-01_space-T1w_desc-preproc_bold.nii.gz"
    image.touch()
    expected = fmriprep.load_confounds(str(image), demean=False, **options)[0]
    expected = expected.drop(columns=expected.filter(like="cosine").columns)
    confounds = expand_confounds(read_confounds(make_run(table), 30))
    selected = select_confounds(confounds, resolve_confound_groups([strategy]), 0.01)
    # Columns may be named and ordered differently, so compare each volume's set of values.
    # One example's first row does not agree with its own derivatives.
    np.testing.assert_allclose(np.sort(selected)[2:], np.sort(expected)[2:], rtol=1e-4, atol=1e-9)


def test_read_confounds_camel_case_columns_are_renamed(tmp_path):
    (tmp_path / "confounds.tsv").write_text(HEADER + "".join(ROWS))
    table = read_confounds(make_run(tmp_path / "confounds.tsv"), 2)
    names = [f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"]
    names += ["dvars", "a_comp_cor_00", "non_steady_state_outlier00"]
    expected = pd.Series([1.0, 2, 3, 4, 5, 6, 7, 8, 0], names, name=1)
    pd.testing.assert_series_equal(table.loc[1], expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEADER + ROWS[0] + 2 * ROWS[1], "has 3 rows, but bold.nii has 2 volumes"),
        (HEADER.replace("RotZ", "Other") + "".join(ROWS), "lacks values of rot_z"),
        (HEADER + ROWS[1] + ROWS[1].replace("2", "n/a"), "lacks values of trans_y"),
    ],
)
def test_read_confounds_mismatched_table_raises(tmp_path, text, cause):
    (tmp_path / "confounds.tsv").write_text(text)
    with pytest.raises(InvalidDatasetError, match=f"confounds.tsv {cause}"):
        read_confounds(make_run(tmp_path / "confounds.tsv"), 2)


def test_read_confounds_missing_table_raises():
    with pytest.raises(MissingInputError, match="head motion is unknown"):
        read_confounds(make_run(None), 2)
