import json
import shutil
import subprocess
import sys

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn.metrics import roc_auc_score

from bids_app.cli import main
from bids_app.io.analyses import AnalysisDirectory
from bids_app.models import ensemble_training
from bids_app.models.references import TangentRidge
from bids_app.reports.figures import prediction
from bids_app.reports.report_data import ReportData
from bids_app.results import AnalysisResults
from bids_app.workflows.group import cross_validation, level
from tests.commands import assert_files_complete, assert_same_results, list_output_files
from tests.io.cohorts import (
    FC,
    NAMES,
    PLANTED,
    SC,
    SIGNALS,
    get_run_path,
    simulate_run,
    write_cohort,
    write_description,
    write_matrix_file,
    write_run,
)

FAST_OPTIONS = (
    "--models",
    "tangent-ridge",
    "--folds",
    "2",
    "--repeats",
    "1",
    "--permutations",
    "20",
)


def run_group(bids_dir, output_dir, *options):
    return main([str(bids_dir), str(output_dir), "group", "--nprocs", "1", *map(str, options)])


def run_group_analysis(bids_dir, output_dir, label, *options):
    assert run_group(bids_dir, output_dir, *options) == 0
    return AnalysisDirectory(output_dir / "group" / label)


def read_score(analysis, model, metric, table="scores"):
    return analysis.read_table(table).set_index(["model", "metric"]).loc[model, metric]


def read_predicted_sc(analysis, participant_id):
    name = f"maps/{participant_id}_task-rest_atlas-Toy_stat-predictedsc_relmat.tsv"
    return pd.read_csv(analysis.path / name, sep="\t", index_col="Node")


@pytest.fixture
def small_dataset(tmp_path):
    write_cohort(tmp_path / "input", participant_count=12, with_signals=False, with_sc=False)
    return tmp_path / "input"


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """24 participants: one lacks SC, one a region, and one has two runs. The atlas has an image."""
    root = tmp_path_factory.mktemp("study")
    write_cohort(root, participant_count=24)
    get_run_path(root, "sub-01", SC).unlink()
    write_run(root, "sub-02_task-rest", np.where(np.arange(12) == 11, np.nan, simulate_run(2)[0]))
    write_run(root, "sub-03_task-rest_acq-again", simulate_run(103, True)[0])
    atlas = pd.DataFrame({"index": range(2, 26, 2), "name": NAMES, "x": range(12), "y": 0, "z": 0})
    atlas.to_csv(root / "atlas-Toy_dseg.tsv", sep="\t", index=False)
    labels = np.arange(0, 26, 2, dtype=np.int16).reshape(13, 1, 1)
    nib.save(nib.Nifti1Image(labels, np.eye(4)), root / "atlas-Toy_dseg.nii.gz")
    return root


@pytest.fixture(scope="module")
def trained(dataset, tmp_path_factory):
    options = ("--target", "group", "--folds", "3", "--repeats", "1", "--permutations", "200")
    return run_group_analysis(dataset, tmp_path_factory.mktemp("trained"), "group", *options)


def test_group_default_models_detect_planted_difference(trained):
    assert trained.read_summary()["models"] == ["dsbgm", "bebop"]
    assert read_score(trained, "dsbgm", "auc")["mean"] > 0.9
    assert read_score(trained, "constant", "auc")["mean"] == 0.5
    tests = (
        trained.read_table("comparisons").set_index(["task", "model", "against"])["p"].sort_index()
    )
    assert tests["classification", "dsbgm", "chance"].item() < 0.05
    assert tests["classification", "site-only", "chance"].item() > 0.05


def test_group_scores_equal_those_of_predictions_on_common_folds(trained):
    predictions = trained.read_table("predictions")
    assert (predictions.groupby("participant_id")["fold"].nunique() == 1).all()
    assert (predictions.groupby("model").size() == 24).all()
    for model, rows in predictions.groupby("model"):
        aucs = [
            roc_auc_score(fold["truth"], fold["probability_patient"], sample_weight=fold["weight"])
            for _, fold in rows.groupby("fold")
        ]
        assert read_score(trained, model, "auc")["mean"] == pytest.approx(np.mean(aucs))


def test_group_saliency_planted_regions_rank_first_and_are_mapped(trained):
    table = trained.read_table("saliency").query("`class` == 'patient'").set_index("region")
    assert set(table.index[:3]) == {NAMES[index] for index in PLANTED}
    image = nib.load(trained.path / "saliency_class-patient.nii.gz")
    assert_allclose(image.get_fdata().ravel(), [0, *table["saliency"][NAMES]], rtol=1e-6)


def test_group_direction_tests_equal_difference_of_written_maps(trained):
    edges = trained.read_table("statistics/edges").query("measure == 'direction'")
    assert len(edges) == 12 * 11 // 2
    assert edges["p_fwe"].notna().all() and edges["p_nbs"].isna().all()
    maps = AnalysisResults(trained.path).read_maps("direction")
    scans = trained.read_table("scans").set_index("participant_id")
    values = pd.Series({name: matrix.iloc[0, 1] for name, matrix in maps.items()})
    values = values.groupby(lambda name: name[:6]).mean()
    terms = scans[["truth", "site"]].join(scans[["mean_fd", "minutes", "missing_regions"]])
    model = pd.get_dummies(terms, drop_first=True).assign(intercept=1).dropna(axis=1).astype(float)
    coefficients = pd.Series(np.linalg.lstsq(model, values)[0], model.columns)
    assert edges["estimate"].iloc[0] == pytest.approx(coefficients["truth_patient"], rel=1e-3)


def test_group_scan_without_sc_gets_prediction_in_input_units(trained):
    predicted, expected = read_predicted_sc(trained, "sub-01"), simulate_run(1, True)[2]
    assert list(predicted) == NAMES
    assert trained.read_table("scans")["has_sc"].tolist() == [False] + [True] * 23
    edges = np.triu_indices(len(NAMES), 1)
    assert np.median(abs(np.log(predicted.to_numpy()[edges] / expected[edges]))) < 0.5
    assert read_score(trained, "dsbgm", "demeaned_r", "reconstruction")["ci_low"] > 0
    assert read_score(trained, "mean-sc", "avgrank", "reconstruction")["mean"] == 0.5


def test_group_stack_contains_all_connectomes_with_ids(trained):
    stack = np.load(trained.path.parent / "atlas-Toy_connectomes.npz")
    assert (stack["participant_id"][3], stack["regions"].tolist()) == ("sub-04", NAMES)
    assert_allclose([stack["fc"][3], stack["sc"][3]], simulate_run(4)[1:], atol=1e-6)
    assert np.isnan(stack["sc"][0]).all()


def test_group_outputs_have_sidecars_and_no_absolute_path(trained, dataset):
    root = trained.path.parents[1]
    assert_files_complete(root)
    for name in list_output_files(root):
        assert str(dataset.parent).encode() not in (root / name).read_bytes(), name
        if name.suffix == ".tsv":
            sidecar = json.loads((root / name).with_suffix(".json").read_text())
            assert sidecar["Settings"]["folds"] == 3


def test_apply_no_sc_and_no_phenotypes_predicts_new_participants(trained, tmp_path):
    table = write_cohort(tmp_path / "new", participant_count=10, first_index=50, with_sc=False)
    (tmp_path / "new" / "participants.tsv").unlink()
    applied = run_group_analysis(
        tmp_path / "new", tmp_path / "out", "group", "--apply", trained.path
    )
    rows = applied.read_table("predictions").query("model == 'dsbgm'")
    assert (rows["prediction"].to_numpy() == table["group"]).mean() >= 0.9
    assert rows["truth"].isna().all()
    assert applied.read_table("scores") is None
    assert read_predicted_sc(applied, "sub-50").shape == (12, 12)
    assert len(list(applied.path.glob("maps/*stat-bebop_relmat.tsv"))) == 10


def test_apply_reordered_regions_scores_labeled_participants(trained, tmp_path):
    table = write_cohort(tmp_path / "new", participant_count=10, first_index=50)
    for path in tmp_path.glob("new/sub-*/*/*.tsv"):
        values = pd.read_csv(path, sep="\t")
        values[[*values.columns.difference(NAMES), *NAMES[::-1]]].to_csv(
            path, sep="\t", index=False
        )
    table["group"] = ["n/a", *table["group"][1:].str.upper()]
    table.to_csv(tmp_path / "new" / "participants.tsv", sep="\t", index=False)
    applied = run_group_analysis(
        tmp_path / "new", tmp_path / "out", "group", "--apply", trained.path
    )
    assert read_score(applied, "dsbgm", "auc")["mean"] > 0.9
    assert applied.read_table("predictions")["participant_id"].nunique() == 10


def test_apply_training_participants_are_predicted_by_held_out_fold(trained, dataset, tmp_path):
    applied = run_group_analysis(dataset, tmp_path, "group", "--apply", trained.path)
    actual, expected = (analysis.read_table("predictions") for analysis in (applied, trained))
    assert_allclose(actual["probability_patient"], expected["probability_patient"], atol=1e-4)
    assert_allclose(
        read_predicted_sc(applied, "sub-05"), read_predicted_sc(trained, "sub-05"), rtol=1e-3
    )
    assert actual["fold"].equals(expected["fold"])
    assert applied.read_table("scores") is None


def test_apply_training_id_with_new_scan_warns(trained, tmp_path):
    write_matrix_file(
        write_description(tmp_path / "new"), "sub-02_ses-2_task-rest", simulate_run(99)[1]
    )
    applied = run_group_analysis(
        tmp_path / "new", tmp_path / "out", "group", "--apply", trained.path
    )
    assert any(
        "sub-02, were in the training" in text for text in applied.read_summary()["warnings"]
    )


def test_apply_figures_show_only_scored_participants(trained, tmp_path):
    table = write_cohort(
        tmp_path / "new", participant_count=12, first_index=21, with_signals=False
    )  # 4 are training participants
    table.loc[11, "group"] = "other"
    table.to_csv(tmp_path / "new" / "participants.tsv", sep="\t", index=False)
    applied = run_group_analysis(
        tmp_path / "new", tmp_path / "out", "group", "--apply", trained.path
    )
    plotted = prediction._select_scored_predictions(ReportData(tmp_path / "out", applied), "dsbgm")
    assert plotted["participant_id"].tolist() == table["participant_id"][4:11].tolist()


@pytest.mark.parametrize(
    ("suffix", "names"), [(FC.replace("Toy", "Other"), NAMES), (FC, [f"n{n}" for n in range(12)])]
)
def test_apply_other_atlas_is_rejected(trained, tmp_path, capsys, suffix, names):
    write_matrix_file(
        write_description(tmp_path / "new"), "sub-01_task-rest", simulate_run(0)[1], suffix, names
    )
    assert run_group(tmp_path / "new", tmp_path / "out", "--apply", trained.path) == 65
    assert "atlas" in capsys.readouterr().err


def test_group_covariates_are_regressed_out_in_training_and_apply(tmp_path):
    write_cohort(tmp_path / "input", participant_count=40, with_signals=False, with_sc=False)
    options = (tmp_path / "input", tmp_path / "out", "age", "--target", "age", *FAST_OPTIONS)
    assert read_score(run_group_analysis(*options), "tangent-ridge", "r")["mean"] > 0.8
    adjusted = run_group_analysis(*options, "--covariates", "group")
    assert read_score(adjusted, "tangent-ridge", "r")["mean"] < 0.4
    assert read_score(adjusted, "covariates-only", "r")["mean"] > 0.95

    only_patients = ("--apply", adjusted.path, "--participant-label", "01", "03")
    applied = run_group_analysis(
        tmp_path / "input", tmp_path / "out", "age-applied", *only_patients
    )
    actual, expected = (analysis.read_table("predictions") for analysis in (applied, adjusted))
    expected = expected[expected["participant_id"].isin(["sub-01", "sub-03"])]
    assert_allclose(actual["prediction"], expected["prediction"], rtol=1e-4)


def test_group_tune_searches_loss_weights_in_every_fold(tmp_path):
    write_cohort(tmp_path / "input", participant_count=8, with_signals=False)
    options = ("--target", "group", "--folds", "2", "--tune", "2", "--repeats", "1")
    options += ("--models", "dsbgm-network", "--permutations", "0")
    analysis = run_group_analysis(tmp_path / "input", tmp_path / "out", "group", *options)
    trials = analysis.read_table("tuning").drop_duplicates(["fold", "eta1", "eta2"])
    assert trials["fold"].tolist() == [1, 1, 2, 2]
    assert set(analysis.read_table("curves")["model"]) == {"dsbgm-network", "dsbgm-network (SC)"}


def test_group_atlas_path_maps_saliency_by_region_name(small_dataset, tmp_path):
    table = pd.DataFrame({"index": range(12, 0, -1), "name": NAMES})
    table.to_csv(tmp_path / "atlas-Toy_dseg.tsv", sep="\t", index=False)
    labels = np.tile(np.arange(13, dtype=np.int16)[:, None, None], (1, 3, 3))
    left_to_right = nib.affines.from_matvec(np.diag([-8.0, 1, 1]), [52, 0, 0])
    nib.save(nib.Nifti1Image(labels, left_to_right), image := tmp_path / "atlas-Toy_dseg.nii.gz")
    options = ("--target", "age", "--folds", "2", "--permutations", "0", "--atlas", image)
    analysis = run_group_analysis(small_dataset, tmp_path / "out", "age", *options)
    saliency = analysis.read_table("saliency").set_index("region")["saliency"]
    saliency_image = nib.as_closest_canonical(nib.load(analysis.path / "saliency_class-age.nii.gz"))
    assert_allclose(saliency_image.get_fdata()[:12, 0, 0], saliency[NAMES], rtol=1e-6)


def test_group_keep_together_site_excludes_test_sites_from_training(
    small_dataset, tmp_path, monkeypatch
):
    fit, training_sets = TangentRidge.prepare_fit, []
    monkeypatch.setattr(
        TangentRidge,
        "prepare_fit",
        lambda model, scans, y: training_sets.append(scans) or fit(model, scans, y),
    )
    options = ("--target", "group", "--keep-together", "site", *FAST_OPTIONS, "--repeats", "2")
    predictions = run_group_analysis(small_dataset, tmp_path / "out", "group", *options).read_table(
        "predictions"
    )
    site = pd.read_csv(small_dataset / "participants.tsv", sep="\t", index_col=0)["site"]
    test_sets = predictions.query("model == 'tangent-ridge'").groupby(["repeat", "fold"])
    assert len(training_sets) == len(test_sets) == 4
    for training, (_, rows) in zip(training_sets, test_sets, strict=True):
        assert not {site[scan.person] for scan in training} & set(site[rows["participant_id"]])


def test_group_interrupted_run_resumes_from_cached_folds(small_dataset, tmp_path, monkeypatch):
    options = ("--target", "group", *FAST_OPTIONS)
    fit_folds = cross_validation.fit_folds
    fitted = []

    def fit_with_interrupt(model, folds, *arguments):
        fitted.append(folds)
        if len(fitted) == 3:
            raise KeyboardInterrupt
        fit_folds(model, folds, *arguments)

    expected = run_group_analysis(small_dataset, tmp_path / "uninterrupted", "group", *options)
    monkeypatch.setattr(cross_validation, "fit_folds", fit_with_interrupt)
    assert run_group(small_dataset, tmp_path / "out", *options) == 130
    assert not (tmp_path / "out" / "group" / "group").exists()
    assert_same_results(
        run_group_analysis(small_dataset, tmp_path / "out", "group", *options).path, expected.path
    )
    assert len(fitted) == 4 + 1


def test_group_batched_folds_equal_single_folds(small_dataset, tmp_path, monkeypatch):
    options = ("--target", "group", "--models", "dsbgm-network", "--folds", "3", "--repeats", "1")
    options += ("--permutations", "20")
    single = run_group_analysis(small_dataset, tmp_path / "alone", "group", *options)
    counts, train_ensembles = [], ensemble_training.train_ensembles
    monkeypatch.setattr(
        ensemble_training,
        "train_ensembles",
        lambda *tasks: counts.append(len(tasks)) or train_ensembles(*tasks),
    )
    # Only the planning of jobs sees this GPU, which has memory for two folds.
    monkeypatch.setattr(cross_validation, "select_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda _: (30 * 2**20, 2**30))
    batched = run_group_analysis(small_dataset, tmp_path / "together", "group", *options)
    assert counts == [2, 1]
    for table in ("predictions", "saliency"):
        pd.testing.assert_frame_equal(
            *(analysis.read_table(table) for analysis in (batched, single)), atol=0.01
        )


def test_group_concurrent_run_with_same_label_is_rejected(small_dataset, tmp_path, monkeypatch):
    options = ("--target", "group", *FAST_OPTIONS)
    write_descriptives = level.write_descriptives
    codes = []

    def write_with_concurrent_run(data, writer):
        write_descriptives(data, writer)
        monkeypatch.undo()
        codes.append(run_group(small_dataset, tmp_path / "out", *options, "--exclude", "01"))

    monkeypatch.setattr(level, "write_descriptives", write_with_concurrent_run)
    analysis = run_group_analysis(small_dataset, tmp_path / "out", "group", *options)
    assert codes == [73]
    assert len(analysis.read_table("scans")) == 12


def test_group_fold_cache_prunes_unused_folds(small_dataset, tmp_path):
    def list_cached_folds(label, seed):
        options = ("--target", "group", "--analysis-label", label, "--random-seed", seed)
        run_group_analysis(small_dataset, tmp_path / "out", label, *options, *FAST_OPTIONS)
        return set(tmp_path.glob("out/.work/folds/*/results.safetensors"))

    first = list_cached_folds("a", 0)
    assert list_cached_folds("b", 0) == first
    both = list_cached_folds("a", 1)
    assert (len(first), len(both)) == (4, 8)
    assert list_cached_folds("b", 1) == both - first


def test_group_rerun_removes_scan_files_of_killed_run(small_dataset, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        patch.setattr(cross_validation, "fit_folds", None)
        assert run_group(small_dataset, tmp_path / "out", "--target", "group", *FAST_OPTIONS) == 1
    assert any(tmp_path.glob("out/.work/scans-*/*"))
    run_group_analysis(small_dataset, tmp_path / "out", "group", "--target", "group", *FAST_OPTIONS)
    assert not any(tmp_path.glob("out/.work/scans-*"))


def test_group_cohort_over_memory_limit_is_rejected(tmp_path, monkeypatch, capsys):
    names = [f"region{number}" for number in range(300)]
    for participant_id in ("sub-01", "sub-02"):
        write_matrix_file(
            write_description(tmp_path / "input"),
            f"{participant_id}_task-rest",
            np.eye(300),
            names=names,
        )
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
    assert run_group(tmp_path / "input", tmp_path / "out") == 65
    assert "2 connectomes of 300 regions" in capsys.readouterr().err


def test_group_bebop_over_memory_limit_is_skipped(tmp_path, monkeypatch, capsys):
    write_cohort(tmp_path / "input", participant_count=4, with_sc=False)
    monkeypatch.setattr("bids_app.workflows.group.plan.get_memory_limit_mb", lambda _: 0.3)
    assert run_group(tmp_path / "input", tmp_path / "out", "--dry-run") == 0
    assert "Skipped bebop: BEBOP needs" in capsys.readouterr().out
    assert run_group(tmp_path / "input", tmp_path / "out", "--models", "bebop") == 65


def test_group_nan_predictions_raise_with_model_name(small_dataset, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(TangentRidge, "predict", lambda _, scans: np.full(len(scans), np.nan))
    assert run_group(small_dataset, tmp_path / "out", "--target", "age", *FAST_OPTIONS) == 65
    assert "tangent-ridge in repeat 1, fold 1" in capsys.readouterr().err


def test_group_rerun_recomputes_only_after_input_change(small_dataset, tmp_path):
    options = (small_dataset, tmp_path / "out", "group", "--target", "group", *FAST_OPTIONS)
    first = run_group_analysis(*options)
    inode, before = (first.path / "scores.tsv").stat().st_ino, first.read_table("predictions")
    assert (run_group_analysis(*options).path / "scores.tsv").stat().st_ino == inode
    (first.path / "predictions.tsv").unlink()
    assert run_group_analysis(*options).read_table("predictions").equals(before)
    assert (
        not run_group_analysis(*options, "--random-seed", "1")
        .read_table("predictions")
        .equals(before)
    )
    write_matrix_file(small_dataset, "sub-01_task-rest", simulate_run(99)[1])
    assert not run_group_analysis(*options).read_table("predictions").equals(before)


def test_group_replaced_analysis_leaves_no_stale_file(small_dataset, tmp_path):
    run_group_analysis(
        small_dataset,
        tmp_path / "out",
        "x",
        "--analysis-label",
        "x",
        "--target",
        "group",
        *FAST_OPTIONS,
    )
    rerun = run_group_analysis(small_dataset, tmp_path / "out", "x", "--analysis-label", "x")
    fresh = run_group_analysis(small_dataset, tmp_path / "fresh", "x", "--analysis-label", "x")
    assert_same_results(rerun.path, fresh.path)


def test_group_replaced_analysis_preserves_user_files(small_dataset, tmp_path):
    notes = (
        run_group_analysis(small_dataset, tmp_path / "out", "unsupervised").path
        / "paper"
        / "report.html"
    )
    notes.parent.mkdir()
    notes.write_text("Mine")
    rerun = run_group_analysis(small_dataset, tmp_path / "out", "unsupervised", "--exclude", "01")
    assert (rerun.read_summary()["people"], notes.read_text()) == (11, "Mine")


def test_group_kill_during_replacement_preserves_user_files(small_dataset, tmp_path):
    path = run_group_analysis(small_dataset, tmp_path / "out", "unsupervised").path
    (path / "notes.txt").write_text("Mine")
    path.rename(path.with_name(".partial-old-unsupervised"))
    run_group_analysis(small_dataset, tmp_path / "out", "unsupervised")
    assert (path / "notes.txt").read_text() == "Mine"


def test_group_directory_without_analysis_is_not_replaced(small_dataset, tmp_path):
    notes = tmp_path / "out" / "group" / "age" / "scores.tsv"
    notes.parent.mkdir(parents=True)
    notes.write_text("Mine")
    assert run_group(small_dataset, tmp_path / "out", "--target", "age", *FAST_OPTIONS) == 2
    assert notes.read_text() == "Mine"


def test_group_bebop_with_missing_time_series_warns_and_predicts(tmp_path):
    write_cohort(tmp_path / "input", participant_count=12, with_sc=False)
    get_run_path(tmp_path / "input", "sub-02_task-rest", SIGNALS).unlink()
    options = ("--target", "group", *FAST_OPTIONS, "--models", "bebop")
    analysis = run_group_analysis(tmp_path / "input", tmp_path / "out", "group", *options)
    assert read_score(analysis, "bebop", "auc")["mean"] > 0.8
    assert "no BEBOP map, such as one of sub-02" in analysis.read_summary()["warnings"][0]


def test_group_numeric_class_labels_are_counted_in_report(small_dataset, tmp_path):
    table = pd.read_csv(small_dataset / "participants.tsv", sep="\t")
    table["cdr"] = table["group"].map({"patient": "0.5", "control": "0"})
    table.to_csv(small_dataset / "participants.tsv", sep="\t", index=False)
    analysis = run_group_analysis(
        small_dataset, tmp_path / "out", "cdr", "--target", "cdr", *FAST_OPTIONS
    )
    assert "by cdr, 0: 6 and 0.5: 6" in (analysis.path / "report.html").read_text()


def test_group_inapplicable_tune_is_reported_as_skipped(small_dataset, tmp_path, capsys):
    assert (
        run_group(small_dataset, tmp_path / "out", "--target", "age", "--tune", "3", "--dry-run")
        == 0
    )
    assert "Skipped tuning" in capsys.readouterr().out


def test_group_plugin_gives_local_results(small_dataset, tmp_path):
    (plugin := tmp_path / "plugin.yml").write_text("plugin: Linear\n")
    options = ("group", "--target", "group", *FAST_OPTIONS)
    distributed = run_group_analysis(
        small_dataset, tmp_path / "plugin", *options, "--use-plugin", plugin
    )
    assert_same_results(
        distributed.path, run_group_analysis(small_dataset, tmp_path / "local", *options).path
    )


@pytest.mark.parametrize("missing_datatype", ["nothing", "func", "dwi"])
def test_group_single_participant_without_target_writes_available_outputs(
    tmp_path, missing_datatype
):
    write_cohort(tmp_path / "input", participant_count=1)
    shutil.rmtree(tmp_path / "input" / "sub-01" / missing_datatype, ignore_errors=True)
    analysis = run_group_analysis(tmp_path / "input", tmp_path / "out", "unsupervised")
    assert {"prediction", "reconstruction"} <= analysis.read_summary()["skipped"].keys()
    assert len(list(analysis.path.glob("maps/*.tsv"))) == (0 if missing_datatype == "func" else 3)
    assert AnalysisDirectory(analysis.path.parent).read_table("quality")["included"].all()
    assert (analysis.path / "report.html").exists()


def test_group_all_runs_excluded_writes_quality_summary(tmp_path):
    write_cohort(tmp_path / "input", participant_count=2, with_sc=False)
    analysis = run_group_analysis(
        tmp_path / "input", tmp_path / "out", "unsupervised", "--min-minutes", "9"
    )
    assert analysis.read_table("excluded")["reason"].str.contains("3.33 minutes").sum() == 2
    assert "--min-minutes 9" in analysis.read_summary()["warnings"][0]


def test_group_several_atlases_write_one_analysis_per_atlas(small_dataset, tmp_path):
    write_matrix_file(
        small_dataset, "sub-01_task-rest", simulate_run(0)[1], FC.replace("Toy", "Other")
    )
    other = run_group_analysis(
        small_dataset, tmp_path / "out", "unsupervised_atlas-Other", "--atlas", "Toy", "Other"
    )
    toy = AnalysisDirectory(other.path.with_name("unsupervised_atlas-Toy"))
    assert [analysis.read_summary()["people"] for analysis in (toy, other)] == [12, 1]


def test_group_markup_and_formulas_in_target_are_escaped(small_dataset, tmp_path):
    table = pd.read_csv(small_dataset / "participants.tsv", sep="\t")
    table["../a b"] = table["group"].map({"patient": "<script>x</script>", "control": "=1+1"})
    table.to_csv(small_dataset / "participants.tsv", sep="\t", index=False)
    analysis = run_group_analysis(
        small_dataset, tmp_path / "out", "a-b", "--target", "../a b", *FAST_OPTIONS
    )
    assert set(analysis.read_table("predictions")["truth"]) == {"<script>x</script>", "=1+1"}
    assert "\t=1+1" not in (analysis.path / "predictions.tsv").read_text()
    assert "<script>x" not in (analysis.path / "report.html").read_text()


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        (("--target", "gruop"), 2, "Did you mean group"),
        (("--target", "group", "--folds", "7"), 65, "control: 6, patient: 6"),
        (("--target", "group", "--models", "bebop"), 65, "time series"),
        (("--target", "age", "--models", "mksvm"), 2, "no model for regression"),
        (("--contrast", "a", "b"), 2, "--target"),
        (("--analysis-label", "../up"), 2, "not safe"),
        (("--participant-label", "99"), 18, "sub-99"),
        (("--reports-only",), 66, "no such analysis"),
    ],
)
def test_group_invalid_options_give_message_and_exit_code(
    small_dataset, tmp_path, capsys, options, code, message
):
    assert run_group(small_dataset, tmp_path / "out", *options) == code
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out" / "group").exists()


def test_group_dry_run_prints_plan_and_writes_nothing(small_dataset, tmp_path, capsys):
    assert (
        run_group(
            small_dataset, tmp_path / "out", "--target", "age", "--exclude", "03", "--dry-run"
        )
        == 0
    )
    output = capsys.readouterr().out
    assert "Regression of age by dsbgm, constant, tangent-ridge" in output
    assert "sub-03_task-rest: Left out by --exclude" in output
    assert not (tmp_path / "out").exists()


def test_group_reports_only_requires_no_connectome(small_dataset, tmp_path):
    report = (
        run_group_analysis(small_dataset, tmp_path / "out", "unsupervised").path / "report.html"
    )
    page = report.read_text()
    report.unlink()
    shutil.rmtree(small_dataset / "sub-01")
    assert run_group(small_dataset, tmp_path / "out", "--reports-only") == 0
    assert report.read_text() == page


def test_group_without_imaging_libraries_writes_report(small_dataset, tmp_path):
    absent = "sys.modules.update(dict.fromkeys(['nibabel', 'nilearn', 'bids', 'nipype', 'dipy']))"
    script = f"import sys; {absent}; from bids_app.cli import main; sys.exit(main())"
    arguments = [
        small_dataset,
        tmp_path / "out",
        "group",
        "--target",
        "group",
        "--nprocs",
        "1",
        *FAST_OPTIONS,
    ]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    assert (tmp_path / "out" / "group" / "group" / "report.html").exists()


def test_group_random_labels_with_repeated_scans_score_at_chance(real_data, tmp_path):
    """FC identifies a participant, so splitting their scans would inflate the score."""
    directory, root = real_data / "cohorts" / "btc_tumour", write_description(tmp_path / "input")
    scans = pd.read_csv(directory / "participants.tsv", sep="\t")
    names = pd.read_csv(directory / "regions.tsv", sep="\t")["name"].tolist()
    for scan, fc in zip(scans.itertuples(), np.load(directory / "data.npz")["fc"], strict=True):
        write_matrix_file(
            root, f"{scan.participant_id}_{scan.session_id}_task-rest", fc, names=names
        )
    participants, rng = scans[["participant_id"]].drop_duplicates(), np.random.default_rng(0)
    draws = {f"draw{n}": rng.permutation(["a", "b"] * 18) for n in range(4)}
    participants.assign(**draws).to_csv(root / "participants.tsv", sep="\t", index=False)
    options = ("--models", "tangent-ridge", "--permutations", "0")
    analyses = (
        run_group_analysis(root, tmp_path / "out", name, "--target", name, *options)
        for name in draws
    )
    aucs = [read_score(analysis, "tangent-ridge", "auc")["mean"] for analysis in analyses]
    assert np.mean(aucs) == pytest.approx(0.5, abs=0.15)
