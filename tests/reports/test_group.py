"""Tests of the group report: findings, SVG files, tables and file size."""

import re
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from bids_app.io.analyses import AnalysisDirectory
from bids_app.qc.checks import StageResult
from bids_app.reports.figures.prediction import FALSE_POSITIVE_RATES, compute_mean_roc
from bids_app.reports.group import write_group_report
from bids_app.reports.headlines import build_findings
from bids_app.reports.report_data import ReportData
from bids_app.reports.tables import build_results_table, flag_outliers
from tests.reports.derivatives import MARKUP, add_analysis, add_record, make_atlas_table

COMMON_FIGURES = {
    *("quality-measures", "motion-and-fc", "scores", "learning-curves", "mean-connectomes"),
    *("sc-predicted-from-fc", "structural-balance", "salient-regions", "group-maps"),
    *("mean-direction", "selected-edges"),
}


def get_findings_text(root, **analysis_options):
    results = ReportData(
        root, AnalysisDirectory(add_analysis(root, make_atlas_table(), **analysis_options))
    )
    return " ".join(f"{finding.claim} {finding.detail}" for finding in build_findings(results))


@pytest.mark.parametrize(
    ("analysis_options", "expected"),
    [
        ({}, "DSBGM predicts diagnosis better than chance and the references."),
        ({"chance_p": 0.014}, "The evidence that DSBGM predicts diagnosis is borderline."),
        ({"chance_p": 0.054}, "The evidence that DSBGM predicts diagnosis is borderline."),
        ({"chance_p": 0.1}, "DSBGM predicts diagnosis no better than chance."),
        ({"chance_p": 0.2, "chance_low": 0.1}, "but the permutation test is inconclusive."),
        ({"chance_p": np.nan}, "but not tested against chance."),
        ({"ridge": (0.05, 0.2)}, "better than chance, but no better than the tangent ridge."),
        ({"ridge": (-0.05, 0.01)}, "worse than the tangent ridge"),
        ({"classes": (), "ridge": (2, 0.01)}, "worse than the tangent ridge"),
        ({"classes": (), "ridge": (-2, 0.01)}, "better than chance and the references."),
        ({"site_p": 0.01}, "diagnosis is confounded with site."),
        ({}, "its AUC is 0.712 (95% CI 0.601 to 0.823)"),
        ({}, "Not checked (unknown or constant): head motion alone."),
        ({}, "Excluded: 1 participant (sub-x)"),
        ({}, "1 of BEBOP's 4 selected edges is significant"),
        ({}, "no proof of cause"),
    ],
)
def test_build_findings_claim_matches_test_result(tmp_path, analysis_options, expected):
    assert expected in get_findings_text(tmp_path, **analysis_options)


@pytest.mark.parametrize(("rank_low", "verb"), [(0.1, "recovers some"), (-0.1, "was not shown")])
def test_build_findings_individual_sc_requires_identification(tmp_path, rank_low, verb):
    analysis = AnalysisDirectory(add_analysis(tmp_path, make_atlas_table()))
    tests = analysis.read_table("comparisons")
    rank = tests[:1].assign(task="reconstruction", metric="avgrank", ci_low=rank_low)
    analysis.write_table("comparisons", pd.concat([tests, rank]), "")
    claims = [finding.claim for finding in build_findings(ReportData(tmp_path, analysis))]
    assert any(claim.startswith(f"From FC, DSBGM {verb}") for claim in claims)


def test_build_results_table_class_name_containing_ci_is_formatted():
    (table,) = build_results_table("", pd.DataFrame({"probability_mci_stable": [0.25]}))
    assert table.rows[0][0].text == "0.250"


def test_build_findings_best_of_three_warns_of_selection_bias(tmp_path):
    analysis = AnalysisDirectory(add_analysis(tmp_path, make_atlas_table(), classes=()))
    scores = analysis.read_table("scores").assign(mean=[9.0, 8.0, 7.0, 6.0])
    analysis.write_table("scores", scores, "")
    analysis.write_summary(analysis.read_summary() | {"models": scores["model"][:3].tolist()})
    (best,) = (
        finding
        for finding in build_findings(ReportData(tmp_path, analysis))
        if "Of 3" in finding.claim
    )
    assert best.claim == "Of 3 models, the tangent ridge scored best."
    assert "selection bias" in best.detail


@pytest.mark.parametrize(
    ("classes", "coordinates", "task_figure"),
    [
        (("control", MARKUP + "\x07"), True, "roc-and-confusion"),
        (("1", "2", "NA"), False, "roc-and-confusion"),
        ((), False, "predicted-against-true"),
    ],
)
def test_write_group_report_saves_every_figure_as_svg(tmp_path, classes, coordinates, task_figure):
    analysis = add_analysis(
        tmp_path, make_atlas_table(coordinates=coordinates, first="<b>&"), classes=classes
    )
    page = write_group_report(tmp_path, analysis).read_text(encoding="utf-8")
    figures = {path.stem: ElementTree.parse(path) for path in analysis.glob("figures/*.svg")}
    assert set(figures) == COMMON_FIGURES | {task_figure}
    assert page.count("<figure>") == len(figures)
    assert "1. <b>&" in figures["salient-regions"].getroot().itertext()
    assert str(tmp_path) not in page


def test_write_group_report_model_at_chance_warns_on_saliency(tmp_path):
    analysis = add_analysis(tmp_path, make_atlas_table(), chance_p=0.4)
    assert "should not be interpreted" in write_group_report(tmp_path, analysis).read_text("utf-8")


def test_write_group_report_reprocessed_scans_keep_original_methods(tmp_path):
    def add_smoothed_run(name, fwhm_mm):
        add_record(
            tmp_path, "func", name, StageResult([], steps={"smoothing": {"fwhm_mm": fwhm_mm}})
        )

    analysis = add_analysis(tmp_path, make_atlas_table())
    for name, fwhm_mm in {
        "sub-01_task-rest": 6,
        "sub-01_task-other": 4,
        "sub-x_task-rest": 5,
    }.items():
        add_smoothed_run(name, fwhm_mm)
    for _ in range(2):
        write_group_report(tmp_path, analysis)
        assert "kernel of 6 mm" in (analysis / "CITATION.md").read_text(encoding="utf-8")
        add_smoothed_run("sub-01_task-rest", 8)


def test_write_group_report_corrupt_file_omits_only_its_figures(tmp_path):
    analysis = add_analysis(tmp_path, make_atlas_table())
    (analysis / "bebop.npz").write_bytes(b"truncated")
    page = write_group_report(tmp_path, analysis).read_text(encoding="utf-8")
    assert re.findall(r"<strong>(.*):</strong> this figure is missing", page) == [
        "Group maps",
        "Mean direction",
    ]


def test_compute_mean_roc_area_equals_mean_fold_auc():
    rng = np.random.default_rng(1)
    table = pd.DataFrame({"participant_id": range(200), "repeat": 0, "fold": np.arange(200) % 5})
    table["truth"] = rng.choice(["a", "b"], 200)
    table["probability_b"] = (rng.random(200) + 0.3 * (table["truth"] == "b")).round(1)
    folds = [roc_auc_score(f["truth"], f["probability_b"]) for _, f in table.groupby("fold")]
    assert np.trapezoid(compute_mean_roc(table, "b"), FALSE_POSITIVE_RATES) == pytest.approx(
        np.mean(folds), abs=0.003
    )


@pytest.mark.parametrize(
    ("values", "expected_indices"),
    [
        ([10, 11, 12, 11, 10, 30, np.nan], [5]),
        ([0] * 19 + [0.4], [19]),
        ([1.0] * 9, []),
        ([1, 1.1, 50], []),
    ],
)
def test_flag_outliers_unknown_metric_flags_extreme_values(values, expected_indices):
    assert np.flatnonzero(flag_outliers(pd.Series(values))).tolist() == expected_indices


def test_flag_outliers_one_sided_metric_ignores_better_side():
    assert (
        flag_outliers(pd.Series([1, 60, 61, 62, 63, 200], name="tsnr")).tolist()
        == [True] + [False] * 5
    )


def test_write_group_report_10000_participants_without_nibabel_is_under_8_mb(tmp_path):
    analysis = add_analysis(tmp_path, make_atlas_table(200), participant_count=10_000)
    script = """
import sys
from pathlib import Path
sys.modules.update(dict.fromkeys(["nibabel", "nilearn", "bids", "nipype",  "contourpy"]))
from bids_app.reports.group import write_group_report
write_group_report(*map(Path, sys.argv[1:]))
"""
    subprocess.run([sys.executable, "-c", script, tmp_path, analysis], check=True)
    page = (analysis / "report.html").read_bytes()
    assert page.count(b"<figure>") == len(COMMON_FIGURES) + 1
    assert len(page) < 8_000_000
    assert b"the first 2,000 of 10,000 rows" in page
