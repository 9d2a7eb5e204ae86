"""Gradient tables and field map links as scanners and other pipelines write them."""

import json

import numpy as np
import pytest

from benchmarks.diffusion import phantom
from benchmarks.diffusion.files import make_dwi_scan, write_series
from bids_app.diffusion.gradients import GradientTable
from bids_app.errors import ConnectomapError, MissingInputError
from bids_app.imaging.volume import Volume
from bids_app.io.gradients import check_dwi, read_run
from bids_app.io.images import write_volume
from bids_app.io.inspection import inspect_scan
from bids_app.io.scans import BoldRun, FieldMap, ImageFile
from tests.io.test_discovery import BOLD, PHASEDIFF, find_scans, get_sidecar_name, write_dataset

TABLE = phantom.make_gradient_table([(1000, 8), (2500, 8)])
LPS = np.diag([-2.0, -2, 2, 1])
ENCODING = {"PhaseEncodingDirection": "j", "TotalReadoutTime": 0.05}


def simulate_signal(bvals):
    return np.exp(-8e-4 * bvals)[:, None, None, None] * np.ones((4, 4, 4), np.float32)


def test_check_dwi_zero_vector_b0_is_recognized_by_signal(tmp_path):
    stored_table = GradientTable(np.where(TABLE.dwi_mask, TABLE.bvals, 2500), TABLE.directions)
    series = write_series(tmp_path / "dwi", simulate_signal(TABLE.bvals), LPS, stored_table)
    (run,) = check_dwi(make_dwi_scan(series))
    np.testing.assert_array_equal(run.gradients.bvals, TABLE.bvals)


@pytest.mark.parametrize("intensity", [np.exp(-0.8), 50], ids=["trace", "ADC"])
def test_read_run_derived_zero_vector_volume_is_excluded(tmp_path, intensity):
    table = GradientTable.concatenate([TABLE, GradientTable(np.array([2500.0]), np.zeros((1, 3)))])
    data = simulate_signal(table.bvals)
    data[-1] = intensity
    run = read_run(write_series(tmp_path / "dwi", data, LPS, table))
    assert run.volumes.tolist() == list(range(len(TABLE)))


@pytest.mark.parametrize(("pipeline", "signs"), [("qsiprep", [-1, -1, 1]), ("other", [1, -1, 1])])
def test_read_run_preprocessed_bvec_follows_pipeline_convention(tmp_path, pipeline, signs):
    write_dataset(tmp_path, pipeline=pipeline)
    stem = tmp_path / "sub-01/dwi/sub-01_space-ACPC_desc-preproc_dwi"
    series = write_series(stem, simulate_signal(TABLE.bvals), LPS, TABLE)
    np.savetxt(series.bvec, (TABLE.directions * signs).T)
    directions = read_run(find_scans(tmp_path).dwis[0].series[0]).gradients.directions
    np.testing.assert_allclose(directions, TABLE.directions, atol=1e-6)


@pytest.mark.parametrize(
    "target",
    ["func/sub-01_task-other_part-phase_bold.nii.gz", "perf/sub-01_asl.nii.gz"],
    ids=["phase", "perf"],
)
def test_find_fieldmap_link_to_existing_unused_file_is_accepted(tmp_path, caplog, target):
    sidecars = {get_sidecar_name(PHASEDIFF[0]): {"IntendedFor": target}}
    write_dataset(tmp_path, BOLD, *PHASEDIFF, f"sub-01/{target}", sidecars=sidecars)
    assert find_scans(tmp_path).runs[0].fieldmap is None
    assert "does not exist" not in caplog.text


def test_find_fieldmap_link_to_phase_applies_to_magnitude(tmp_path):
    runs = [BOLD.replace("_bold", f"_part-{part}_bold") for part in ("mag", "phase")]
    sidecars = {get_sidecar_name(PHASEDIFF[0]): {"IntendedFor": f"bids::{runs[1]}"}}
    write_dataset(tmp_path, *runs, *PHASEDIFF, sidecars=sidecars)
    assert find_scans(tmp_path).runs[0].fieldmap.kind == "phasediff"


def test_find_fieldmap_reordered_entities_in_link_are_matched(tmp_path):
    run = BOLD.replace("_bold", "_rec-a_dir-AP_bold")
    link = {"IntendedFor": "func/sub-01_task-rest_dir-AP_rec-a_bold.nii.gz"}
    write_dataset(tmp_path, run, *PHASEDIFF, sidecars={get_sidecar_name(PHASEDIFF[0]): link})
    assert find_scans(tmp_path).runs[0].fieldmap.kind == "phasediff"


def test_find_fieldmap_link_to_missing_phase_file_raises(tmp_path):
    link = {"IntendedFor": "func/sub-01_task-other_part-phase_bold.nii.gz"}
    with pytest.raises(MissingInputError, match="task-other"):
        find_scans(
            write_dataset(
                tmp_path, BOLD, *PHASEDIFF, sidecars={get_sidecar_name(PHASEDIFF[0]): link}
            )
        )


def test_inspect_scan_opposite_series_without_readout_time_are_paired(tmp_path):
    write_dataset(tmp_path)
    for label, direction in (("AP", "j-"), ("PA", "j")):
        stem = tmp_path / f"sub-01/dwi/sub-01_dir-{label}_dwi"
        write_series(stem, simulate_signal(TABLE.bvals), LPS, TABLE)
        stem.with_suffix(".json").write_text(json.dumps({"PhaseEncodingDirection": direction}))
    assert "epi field map" in inspect_scan(find_scans(tmp_path).dwis[0])


@pytest.mark.parametrize("modality", ["bold", "dwi"])
@pytest.mark.parametrize(
    ("kind", "metadata", "message"),
    [
        ("fieldmap", {}, "Units"),
        ("phasediff", {"EchoTime2": 0.007}, "EchoTime1"),
        ("phasediff", {"EchoTime1": 4.92, "EchoTime2": 7.38}, "milliseconds"),
        ("epi", {"PhaseEncodingDirection": "j-"}, "TotalReadoutTime"),
        ("epi", ENCODING, "same phase-encoding"),
    ],
)
def test_inspect_scan_invalid_fieldmap_sidecar_raises(tmp_path, modality, kind, metadata, message):
    write_volume(tmp_path / "map.nii", Volume(np.ones((4, 4, 4), np.float32), LPS))
    fieldmap = FieldMap(kind, (ImageFile(tmp_path / "map.nii", metadata),))
    data, scan_metadata = simulate_signal(TABLE.bvals), ENCODING | {"RepetitionTime": 2.0}
    series = write_series(tmp_path / f"x_{modality}", data, LPS, TABLE, scan_metadata, fieldmap)
    run = BoldRun(name="sub-01", echoes=(series.image,), fieldmap=fieldmap)
    with pytest.raises(ConnectomapError, match=message):
        inspect_scan(run if modality == "bold" else make_dwi_scan(series))
