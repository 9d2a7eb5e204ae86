"""Tests of the participant report: status, figures, failures and file size."""

import html
import re

import numpy as np
import pytest

from bids_app.io.records import get_record_path
from bids_app.qc.checks import QCCheck, QCStatus, StageResult
from bids_app.reports.participant import write_participant_report
from tests.reports import derivatives
from tests.reports.derivatives import add_record, add_scan

REGIONS = derivatives.make_atlas_table()


def render_report(root):
    return write_participant_report(root, "sub-01").read_text(encoding="utf-8")


def get_figure_titles(page):
    return re.findall(r"<h3>(.*?)</h3>", page)


def get_status(page):
    return re.search(r'<h1>sub-01 <span class="badge (\w+)"', page)[1]


def test_write_participant_report_all_stages_draws_every_figure(tmp_path):
    derivatives.add_participant(tmp_path, REGIONS)
    page = render_report(tmp_path)
    alignment = ["Alignment with the anatomy", "Distortion correction"]
    assert get_figure_titles(page) == [
        *("Brain mask and tissue", "Alignment with the template", "Atlas regions"),
        *(*alignment, "Motion and signal", "Depth trimming", "Functional connectome, A"),
        *(*alignment, "Fiber directions", "Streamlines", "Head motion", "Structural connectome, A"),
    ]
    assert get_status(page) == "pass"
    assert page.index("Mean FD is 0.11 mm.") < page.index("<figure>")
    assert "FC tends to rise with SC" in page
    assert str(tmp_path) not in page
    assert render_report(tmp_path) == page


@pytest.mark.parametrize(
    ("status", "has_other_run", "expected"),
    [("failed", True, "fail"), ("excluded", True, "check"), ("excluded", False, "fail")],
)
def test_write_participant_report_scan_without_results_shows_cause(
    tmp_path, status, has_other_run, expected
):
    cause = QCCheck("Run", QCStatus.FAIL, "Only 12 volumes are left.")
    add_record(tmp_path, "func", "sub-01_run-1", StageResult([cause]), status)
    if has_other_run:
        add_scan(tmp_path, "func", "sub-01_run-2", REGIONS, arrays={})
    page = render_report(tmp_path)
    assert get_status(page) == expected
    assert "has no results.</strong> Only 12 volumes are left." in page
    assert "could\n  not be drawn" not in page


def test_write_participant_report_failed_registration_shows_figures(tmp_path):
    failed = StageResult([QCCheck("Normalisation", QCStatus.FAIL, "r is 0.2.")], {}, {})
    failed.plot_data.update(derivatives.make_plot_data("anat"))
    add_record(tmp_path, "anat", "sub-01", failed, "failed")
    assert "Alignment with the template" in get_figure_titles(render_report(tmp_path))


def test_write_participant_report_failing_figure_is_replaced_by_note(tmp_path, caplog):
    arrays = derivatives.make_plot_data("func") | {"curves_kept": np.ones(3, bool)}
    add_scan(tmp_path, "func", "sub-01", REGIONS, arrays=arrays)
    page = render_report(tmp_path)
    assert "<strong>Depth trimming:</strong> this figure is missing" in page
    assert {"Motion and signal", "Functional connectome, A"} < set(get_figure_titles(page))
    assert get_status(page) == "pass"
    assert "Depth trimming" in caplog.text


def test_write_participant_report_missing_plot_data_keeps_connectome_and_hides_path(tmp_path):
    add_scan(tmp_path, "func", "sub-01", REGIONS)
    get_record_path(tmp_path, "func", "sub-01").with_suffix(".npz").unlink()
    page = render_report(tmp_path)
    assert get_figure_titles(page) == ["Functional connectome, A"]
    assert str(tmp_path) not in page


def test_plot_fc_sc_of_other_session_is_not_compared(tmp_path):
    add_scan(tmp_path, "func", "sub-01_ses-1", REGIONS, arrays={})
    add_scan(tmp_path, "dwi", "sub-01_ses-2", REGIONS, arrays={})
    assert "FC tends to rise with SC" not in render_report(tmp_path)


@pytest.mark.parametrize("name", ["NA", "007", "=1+1", "a 'b' \"c\""])
def test_plot_fc_unusual_region_name_is_preserved(tmp_path, name):
    add_scan(tmp_path, "func", "sub-01", derivatives.make_atlas_table(first=name), arrays={})
    assert f"{name}: 0.9" in html.unescape(render_report(tmp_path))


def test_write_participant_report_many_runs_is_under_5_mb_with_flagged_run_first(tmp_path):
    regions = derivatives.make_atlas_table(82)
    arrays = derivatives.make_plot_data("func", volumes=1200)
    add_scan(tmp_path, "anat", "sub-01", regions)
    for run in range(10, 40):
        checks = [QCCheck("Head motion", QCStatus.CHECK if run == 39 else QCStatus.PASS, "Moved.")]
        add_scan(tmp_path, "func", f"sub-01_run-{run}", regions, checks, arrays)
    page = render_report(tmp_path)
    sections = dict(re.findall(r'<section id="(.*?)">(.*?)</section>', page, re.DOTALL))
    assert len(page.encode()) < 5_000_000
    assert len(get_figure_titles(sections["sub-01_anat"])) >= 2
    assert "Alignment with the anatomy" in get_figure_titles(sections["sub-01_run-39_func"])
    assert "Omitted to limit the file size" in sections["sub-01_run-38_func"]
