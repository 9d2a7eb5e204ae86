from pathlib import Path

import pytest

from bids_app.io.inheritance import find_inherited
from bids_app.io.names import get_common_name, get_suffix, parse_name, split_extension
from bids_app.io.outputs import get_sidecar_path


@pytest.mark.parametrize("label", ["denoiseScrubbing.2", "denoiseScrubbing.5+gsr"])
@pytest.mark.parametrize("ending", ["", "_relmat.tsv", "_timeseries.ptseries.nii", ".nii.gz"])
def test_parse_name_dotted_label_keeps_whole_label(label, ending):
    assert parse_name(f"sub-01_desc-{label}{ending}") == {"sub": "01", "desc": label}


@pytest.mark.parametrize(
    ("name", "suffix", "extension"),
    [
        ("sub-01_desc-a.5_bold.nii.gz", "bold", ".nii.gz"),
        ("sub-01_xfm.h5", "xfm", ".h5"),
        ("dwi.bval", "dwi", ".bval"),
        ("sub-01_task-rest", "", ""),
    ],
)
def test_split_extension_bids_name_returns_suffix_and_extension(name, suffix, extension):
    assert (get_suffix(name), split_extension(name)[1]) == (suffix, extension)


def test_get_common_name_different_entity_order_keeps_shared_entities():
    assert get_common_name(["sub-01_rec-a_dir-AP_run-1", "sub-01_dir-PA_rec-a"]) == "sub-01_rec-a"


def test_find_inherited_several_levels_returns_most_specific_first(tmp_path):
    (tmp_path / "sub-01/func").mkdir(parents=True)
    expected = ["sub-01/func/sub-01_task-rest_bold.json", "task-rest_bold.json", "bold.json"]
    for name in [*expected, "task-other_bold.json", "._task-rest_bold.json", "sbref.json"]:
        (tmp_path / name).touch()
    image = tmp_path / "sub-01/func/sub-01_task-rest_run-1_bold.nii.gz"
    assert find_inherited(tmp_path, image, "bold.json") == [tmp_path / name for name in expected]


def test_get_sidecar_path_dotted_label_keeps_whole_label():
    sidecar = get_sidecar_path(Path("sub-01_desc-a.5_bold.nii.gz"))
    assert sidecar.name == "sub-01_desc-a.5_bold.json"
