"""End-to-end runs on real scans and cohorts."""

import sys

import numpy as np
import pandas as pd
import pytest

from bids_app.cli import main
from tests.commands import run_command


@pytest.fixture
def run_analysis(real_data, tmp_path):
    def run_analysis(cohort, target, *options):
        bids_directory, output_directory = tmp_path / "bids", tmp_path / "out"
        converter = real_data.parent / "tools" / "cohort_to_bids.py"
        run_command(sys.executable, converter, real_data / "cohorts" / cohort, bids_directory)
        directories = str(bids_directory), str(output_directory)
        assert main([*directories, "group", "--target", target, "--repeats", "1", *options]) == 0
        analysis = output_directory / "group" / target
        assert "this figure is missing" not in (analysis / "report.html").read_text()
        return analysis

    return run_analysis


def read_table(analysis, name):
    return pd.read_csv(analysis / f"{name}.tsv", sep="\t")


def read_mean_scores(analysis, name):
    return read_table(analysis, name).set_index(["model", "metric"])["mean"]


def test_participant_level_real_scan_has_strong_homotopic_fc(real_data, tmp_path):
    assert main([str(real_data / "images/bids/studyforrest"), str(tmp_path), "participant"]) == 0
    fc = pd.read_csv(
        next(tmp_path.rglob("*pearsoncorrelation_relmat.tsv")), sep="\t", index_col="Node"
    )
    left = [name for name in fc if name.startswith("L_")]
    interhemispheric = fc.loc[left, [name.replace("L_", "R_") for name in left]].to_numpy()
    homotopic = np.eye(41, dtype=bool)
    assert (
        np.nanmean(interhemispheric[homotopic]) - np.nanmean(interhemispheric[~homotopic]) >= 0.45
    )


def test_group_level_cohort_without_time_series_predicts_age_and_sc(run_analysis):
    analysis = run_analysis("nki196", "age", "--folds", "3")  # half the training of five
    scores, sc_scores = (
        read_mean_scores(analysis, "scores"),
        read_mean_scores(analysis, "reconstruction"),
    )
    assert scores["dsbgm", "mae"] < scores["tangent-ridge", "mae"] < scores["constant", "mae"]
    assert sc_scores["dsbgm", "r"] >= sc_scores["mean-sc", "r"]
    assert (
        read_table(analysis, "predictions").query("model == 'dsbgm'")["prediction"].count() == 196
    )
    assert read_table(analysis, "saliency")["top10"].sum() == 10
    assert not any(analysis.glob("maps/*bebop*"))


def test_group_level_cohort_without_sc_predicts_diagnosis_and_writes_maps(run_analysis):
    analysis = run_analysis("cni_adhd", "diagnosis")
    assert read_mean_scores(analysis, "scores")["dsbgm", "auc"] > 0.55
    assert (
        read_table(analysis, "predictions")
        .groupby("model")
        .size()[["dsbgm", "bebop"]]
        .eq(200)
        .all()
    )
    assert read_table(analysis, "saliency").groupby("class")["top10"].sum().tolist() == [10, 10]
    assert len(list(analysis.glob("maps/*_stat-direction_relmat.tsv"))) == 200
    assert len(read_table(analysis, "edges")) == 10
