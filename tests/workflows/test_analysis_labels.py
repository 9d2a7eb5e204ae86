"""A group run never discards an earlier analysis of the same label."""

import pytest

from bids_app.cli import main
from bids_app.io.analyses import AnalysisDirectory, find_analyses
from bids_app.reports.report_data import ReportData
from tests.io.cohorts import write_cohort

OPTIONS = ("--target", "group", "--models", "tangent-ridge", "--folds", "2", "--repeats", "1")


@pytest.fixture
def run_group(tmp_path):
    write_cohort(tmp_path / "input", participant_count=12, with_signals=False, with_sc=False)
    arguments = [tmp_path / "input", tmp_path / "output", "group", "--nprocs", "1", *OPTIONS]
    return lambda *options: main(list(map(str, [*arguments, "--permutations", "0", *options])))


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory): path.read_bytes() for path in paths}


@pytest.mark.parametrize("options", [("--exclude", "01"), ("--contrast", "control", "patient")])
def test_group_changed_analysis_preserves_earlier_analysis(run_group, tmp_path, capsys, options):
    assert run_group() == 0
    earlier_files = read_files(tmp_path / "output/group/group")
    assert run_group(*options) == 0
    earlier = AnalysisDirectory(tmp_path / "output/group/group-1")
    assert earlier.has_models()
    assert read_files(earlier.path) == earlier_files
    assert f"kept as {earlier.path}" in capsys.readouterr().err


def test_group_changed_analysis_preserves_earlier_quality_table(run_group, tmp_path):
    assert run_group() == run_group("--exclude", "01") == 0
    earlier = ReportData(tmp_path / "output", AnalysisDirectory(tmp_path / "output/group/group-1"))
    assert earlier.quality["included"].tolist() == [True] * 12


def test_group_backup_label_skips_repaired_analysis_and_existing_number(run_group, tmp_path):
    assert run_group() == 0
    (tmp_path / "output/group/group/scores.tsv").unlink()
    assert run_group() == 0
    (tmp_path / "output/group/group-1").mkdir()
    assert run_group("--random-seed", "1") == 0
    assert [path.name for path in find_analyses(tmp_path / "output")] == ["group", "group-2"]
