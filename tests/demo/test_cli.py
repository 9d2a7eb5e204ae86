"""The demo command, with both analysis levels replaced by mocks that record their calls."""

import pytest

from bids_app.demo import cli, study
from bids_app.demo.scanner import Protocol


@pytest.fixture
def calls(monkeypatch):
    calls = []
    simulate = study.simulate_study

    def simulate_without_images(directory, participant_count):
        calls.append("simulate")
        simulate(directory, participant_count, Protocol(modalities=()))

    monkeypatch.setattr(study, "simulate_study", simulate_without_images)
    monkeypatch.setattr("bids_app.cli.main", lambda arguments: calls.append(arguments[2]) or 0)
    return calls


def test_main_new_directory_runs_both_levels_and_prints_report(tmp_path, calls, capsys):
    assert cli.main([str(tmp_path / "a démo")]) == 0
    assert calls == ["simulate", "participant", "group"]
    assert str(tmp_path / "a démo/derivatives/group/group/report.html") in capsys.readouterr().out


def test_main_rerun_simulates_only_incomplete_study(tmp_path, calls):
    assert cli.main([str(tmp_path)]) == cli.main([str(tmp_path)]) == 0
    assert calls.count("simulate") == 1
    (tmp_path / "bids/participants.tsv").unlink()
    assert cli.main([str(tmp_path)]) == 0
    assert calls.count("simulate") == 2


@pytest.mark.parametrize("target", ["", "notes.txt"])
def test_main_unrelated_files_are_preserved(tmp_path, calls, capsys, target):
    (tmp_path / "notes.txt").write_text("user data")
    assert cli.main([str(tmp_path / target)]) == 73
    assert "Use a new directory" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user data"]
    assert calls == []


def test_main_failed_level_returns_its_exit_code(tmp_path, calls, capsys, monkeypatch):
    monkeypatch.setattr("bids_app.cli.main", lambda arguments: 65)
    assert cli.main([str(tmp_path)]) == 65
    assert capsys.readouterr().out == ""
