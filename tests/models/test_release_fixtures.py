"""Models and a group analysis that earlier releases saved still load and give the same numbers."""

import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

from bids_app.cli import main
from bids_app.io.model_io import read_model
from bids_app.models.scans import Run, Scan

FIXTURES = Path(__file__).with_name("fixtures")
MODEL_COUNTS = {"0.2.1": 34, "0.3.0": 10}


@pytest.fixture(scope="module", params=MODEL_COUNTS)
def release(tmp_path_factory, request):
    directory = tmp_path_factory.mktemp("release") / request.param
    with tarfile.open(FIXTURES / f"release-{request.param}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory


def run_group(bids_directory, output_directory, *options):
    arguments = [bids_directory, output_directory, "group", "--nprocs", "1", *options]
    assert main(list(map(str, arguments))) == 0


def assert_same_values(path, expected_path):
    actual, expected = (pd.read_csv(file, sep="\t") for file in (path, expected_path))
    pd.testing.assert_frame_equal(actual[expected.columns], expected, rtol=1e-3, atol=1e-4)


def test_read_model_saved_by_release_predicts_same_values(release):
    inputs = load_file(release / "models/inputs.safetensors")
    expected = load_file(release / "models/expected.safetensors")
    assert len({key.split(".")[0] for key in expected}) == MODEL_COUNTS[release.name]
    scans = [
        Scan(fc, runs=(Run(signals, 2.0),), covariates=covariates)
        for fc, signals, covariates in zip(
            inputs["fc"], inputs["signals"], inputs["covariates"], strict=True
        )
    ]
    for key in expected:
        name, method = key.split(".")
        model = read_model(release / "models" / f"{name}.safetensors", "cpu")
        if method == "map_runs":
            actual = list(model.map_runs(scan.runs[0] for scan in scans))
        else:
            actual = getattr(model, method)(scans)
        np.testing.assert_allclose(actual, expected[key], rtol=1e-3, atol=1e-4, err_msg=key)


@pytest.mark.parametrize(("source", "output"), [("training", "output"), ("new", "applied")])
def test_reports_only_analysis_saved_by_release_redraws_report(release, source, output):
    analysis = release / "analysis" / output / "group/group"
    (analysis / "report.html").unlink()
    run_group(release / "analysis" / source, release / "analysis" / output, "--reports-only")
    report = (analysis / "report.html").read_text()
    assert all(label in report for label in ("DSBGM", "BEBOP", "<svg"))


def test_apply_analysis_saved_by_release_to_new_participants_gives_same_values(release, tmp_path):
    run_group(
        release / "analysis/new", tmp_path, "--apply", release / "analysis/output/group/group"
    )
    expected = release / "analysis/applied/group/group"
    maps = sorted(expected.glob("maps/*.tsv"))
    assert len(maps) == 6 * 4  # strength, direction, confidence and predicted SC
    for path in [expected / "predictions.tsv", *maps]:
        assert_same_values(tmp_path / "group/group" / path.relative_to(expected), path)


def test_apply_analysis_saved_by_release_to_training_set_uses_held_out_fold(release, tmp_path):
    source = release / "analysis/output/group/group"
    run_group(release / "analysis/training", tmp_path, "--apply", source)
    actual, expected = (
        pd.read_csv(path / "predictions.tsv", sep="\t").set_index(["model", "participant_id"])
        for path in (tmp_path / "group/group", source)
    )
    columns = ["fold", "probability_patient"]
    np.testing.assert_allclose(actual.loc[expected.index, columns], expected[columns], atol=1e-4)
