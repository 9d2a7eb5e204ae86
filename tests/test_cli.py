import json
import resource

import nibabel as nib
import numpy as np
import pytest

from bids_app.cli import main
from tests.commands import build_command, list_output_files, run_command


@pytest.fixture
def bids(tmp_path):
    directory = tmp_path / "bids"
    (directory / "sub-01/anat").mkdir(parents=True)
    (directory / "sub-01/anat/sub-01_T1w.nii").touch()
    (directory / "dataset_description.json").write_text('{"Name": "test"}')
    return directory


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("nowhere out participant", 66, "nowhere is not a"),
        ("bids out everyone", 2, "invalid choice"),
        ("bids out participant --atlas DK82 dk82", 2, "one name"),
        ("bids out participant --confounds nonsense", 2, "nonsense"),
        ("bids out participant --participant-label 02", 18, "no sub-02"),
        ("bids out participant --task-id rest", 18, "task-rest"),
        ("bids out participant --session-label 1", 18, "ses-1"),
        ("bids out participant --reports-only", 18, "no results"),
        ("bids out participant --dry-run", 65, "sub-01_T1w.nii is empty"),
        ("bids/sub-01 out participant", 16, "dataset_description.json"),
        ("bids bids participant", 73, "into the input dataset"),
        ("bids bids/sub-01/out group", 73, "into the input dataset"),
        ("bids out participant -w bids/work", 73, "into the input dataset"),
        ("bids fmriprep participant", 73, "contains fMRIPrep data"),
        ("bids fmriprep/dataset_description.json participant", 73, "is a file"),
    ],
)
def test_main_invalid_input_prints_one_error_and_writes_nothing(
    bids, tmp_path, monkeypatch, capsys, arguments, code, cause
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fmriprep").mkdir()
    description = json.dumps({"GeneratedBy": [{"Name": "fMRIPrep"}]})
    (tmp_path / "fmriprep/dataset_description.json").write_text(description)
    expected_files = list_output_files(tmp_path)
    assert main(arguments.split()) == code
    message = capsys.readouterr().err
    assert (message.count("error:"), cause in message, "Traceback" in message) == (1, True, False)
    assert list_output_files(tmp_path) == expected_files


def test_main_verbose_prints_traceback(tmp_path, capsys):
    assert main([str(tmp_path / "nowhere"), str(tmp_path), "participant", "-v"]) == 66
    assert "Traceback" in capsys.readouterr().err


def test_main_oversized_header_is_rejected_under_memory_limit(bids, tmp_path):
    header = nib.Nifti1Header()
    header.set_data_shape((3000, 3000, 3000))
    header.set_sform(header.get_base_affine(), code=1)
    (bids / "sub-01/anat/sub-01_T1w.nii").write_bytes(header.binaryblock + bytes(1000))
    result = run_command(
        *build_command(bids, tmp_path / "out", "participant"),
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31)),
    )
    assert (result.returncode, "exceeds the limits" in result.stderr) == (65, True)


def test_main_dry_run_inspects_only_selected_participant(bids, tmp_path, capsys):
    (bids / "sub-02/anat").mkdir(parents=True)
    nib.save(nib.Nifti1Image(np.ones((4, 5, 6)), np.eye(4)), bids / "sub-02/anat/sub-02_T1w.nii")
    options = ["--dry-run", "--participant-label", "02"]
    assert main([str(bids), str(tmp_path / "out"), "participant", *options]) == 0
    assert capsys.readouterr().out == "sub-02 (anat): to do; sub-02_T1w.nii (4 x 5 x 6)\n"
    assert not (tmp_path / "out").exists()


def test_main_invalid_sidecar_fails_only_its_participant(bids, tmp_path, capsys):
    (bids / "sub-01/dwi").mkdir()
    (bids / "sub-01/dwi/sub-01_dwi.nii").touch()
    (bids / "sub-01/dwi/sub-01_dwi.json").write_text('{"ImageType": 3}')
    (bids / "sub-02/anat").mkdir(parents=True)
    nib.save(nib.Nifti1Image(np.ones((4, 5, 6)), np.eye(4)), bids / "sub-02/anat/sub-02_T1w.nii")
    assert main([str(bids), str(tmp_path / "out"), "participant", "--dry-run"]) == 1
    captured = capsys.readouterr()
    assert ("sub-02 (anat): to do" in captured.out, "1 of 2" in captured.err) == (True, True)


def test_main_unavailable_gpu_is_rejected_before_processing(bids, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert main([str(bids), str(tmp_path / "out"), "participant", "--device", "cuda"]) == 2
    assert not (tmp_path / "out").exists()
