"""Confounded and longitudinal designs, through the command line."""

import numpy as np
import pandas as pd
import pytest

from bids_app.reports.headlines import build_findings
from bids_app.reports.report_data import ReportData
from tests.io.cohorts import simulate_run, write_description, write_matrix_file
from tests.workflows.test_group import read_score, run_group_analysis

MODEL = "tangent-ridge"


def write_site_cohort(root, prevalences, site_size=20, first_id=0, **columns):
    """Write a cohort in which FC differs between sites, coded 1, 2, ..., and not between groups."""
    sites = np.repeat(np.arange(len(prevalences)), site_size)
    is_case = np.arange(len(sites)) % site_size < site_size * np.array(prevalences)[sites]
    table = pd.DataFrame(
        {
            "participant_id": [f"sub-{first_id + index}" for index in range(len(sites))],
            "group": np.where(is_case, "case", "control"),
            "scanner": sites + 1,
        }
        | columns
    )
    for index, participant_id in enumerate(table["participant_id"]):
        fc = simulate_run(first_id + index, sites[index] % 2)[1]
        write_matrix_file(write_description(root), f"{participant_id}_task-rest", fc)
    table.to_csv(root / "participants.tsv", sep="\t", index=False)
    return root


def write_session_cohort(root, participant_count):
    """Write two sessions for each participant, with a large change in the second."""
    rows = ["participant_id\tsession_id\tstate"]
    for index in range(participant_count):
        for is_post, session in enumerate(["preop", "postop"]):
            fc = simulate_run(2 * index + is_post, is_post)[1]
            write_matrix_file(write_description(root), f"sub-{index}_ses-{session}_task-rest", fc)
            rows.append(f"sub-{index}\tses-{session}\t{'on' if is_post else 'off'}")
    (root / "sessions.tsv").write_text("\n".join(rows))
    return root


def run_analysis(root, output_directory, *options):
    options = ("--models", MODEL, "--analysis-label", "test", "--permutations", 299, *options)
    return run_group_analysis(root, output_directory, "test", *options)


def get_headlines(analysis):
    results = ReportData(analysis.path.parents[1], analysis)
    return " ".join(f"{finding.claim} {finding.detail}" for finding in build_findings(results))


def get_chance_p(analysis, model=MODEL):
    return ReportData(analysis.path.parents[1], analysis).get_chance_p_value(model)


def get_methods_text(analysis):
    return (analysis.path / "CITATION.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def site_cohort(tmp_path_factory):
    return write_site_cohort(tmp_path_factory.mktemp("sites"), [0.15, 0.85, 0.15, 0.85])


def test_group_site_dependent_labels_score_at_chance(site_cohort, tmp_path):
    analysis = run_analysis(site_cohort, tmp_path, "--target", "group")
    assert read_score(analysis, MODEL, "auc")["mean"] == pytest.approx(0.5, abs=0.15)
    assert get_chance_p(analysis) > 0.05
    assert "group is confounded with scanner" in get_headlines(analysis)
    assert analysis.read_table("predictions")["repeat"].nunique() > 1
    assert read_score(analysis, "constant", "auc")[["ci_low", "ci_high"]].tolist() == [0.5, 0.5]
    comparisons = analysis.read_table("comparisons")
    assert (comparisons["p_fwe"] >= comparisons["p"]).all()
    assert "Head motion is unknown" in get_headlines(analysis)
    assert "Head motion was unknown" in get_methods_text(analysis)
    assert "0.55 mm" not in get_methods_text(analysis)


@pytest.mark.parametrize("options", [("--adjust", "none"), ("--preset", "paper")])
def test_group_without_adjustment_scores_the_site(site_cohort, tmp_path, options):
    analysis = run_analysis(site_cohort, tmp_path, "--target", "group", "--repeats", 1, *options)
    assert read_score(analysis, MODEL, "auc")["mean"] > 0.7
    assert "A model may owe some of its score to this" in get_headlines(analysis)


def test_group_leave_site_out_site_check_detects_confounding(site_cohort, tmp_path):
    options = ("--target", "group", "--keep-together", "scanner")
    analysis = run_analysis(site_cohort, tmp_path, *options)
    assert read_score(analysis, "site-only", "auc")["mean"] > 0.7
    assert get_chance_p(analysis, "site-only") < 0.01 < get_chance_p(analysis)
    assert "4-fold leave-site-out" in get_methods_text(analysis)
    assert "stratified" not in get_methods_text(analysis)


def test_group_target_nested_in_site_makes_no_claim(tmp_path):
    root = write_site_cohort(tmp_path / "input", [0, 1], site_size=10, hospital=np.arange(20) // 10)
    analysis = run_analysis(root, tmp_path / "out", "--target", "group", "--site", "hospital")
    assert np.isnan([get_chance_p(analysis), read_score(analysis, MODEL, "auc")["mean"]]).all()
    assert "No claim can be made" in get_headlines(analysis)
    assert "nested in site" in get_headlines(analysis)
    assert "confounded with hospital" in get_headlines(analysis)


def test_apply_unseen_site_and_unknown_motion_predicts_every_scan(tmp_path):
    mean_fd = np.random.default_rng(0).uniform(0.1, 0.3, 20)
    root = write_site_cohort(tmp_path / "input", [0.3, 0.7], site_size=10, mean_fd=mean_fd)
    trained = run_analysis(root, tmp_path / "out", "--target", "group", "--repeats", 1)
    assert "adjusted for site and head motion" in get_headlines(trained)
    new_root = write_site_cohort(tmp_path / "new", [0.5] * 3, site_size=4, first_id=100)
    applied = run_group_analysis(new_root, tmp_path / "applied", "group", "--apply", trained.path)
    assert applied.read_table("predictions")["probability_case"].between(0, 1).sum() == 2 * 12
    assert "adjusted for site." in get_headlines(applied)


@pytest.mark.parametrize(
    "options", [("--target", "session", "--contrast", "postop", "ses-preop"), ("--target", "state")]
)
def test_group_within_participant_target_planted_change_is_significant(tmp_path, options):
    root = write_session_cohort(tmp_path / "input", 12)
    analysis = run_analysis(root, tmp_path / "out", *options)
    assert analysis.read_summary()["classes"] in (["preop", "postop"], ["off", "on"])
    assert get_chance_p(analysis) < 0.01
    assert "permutations of the target's residuals within participants" in get_methods_text(
        analysis
    )


def test_group_too_few_permutations_gives_no_p_and_the_reason(tmp_path):
    root = write_session_cohort(tmp_path / "input", 4)
    analysis = run_analysis(root, tmp_path / "out", "--target", "session", "--folds", 2)
    assert np.isnan(get_chance_p(analysis))
    assert "allow 16 distinct" in get_headlines(analysis)
