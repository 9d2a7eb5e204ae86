"""`load_model` predicts from arrays what `--apply` predicts from files."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from bids_app.cli import main
from bids_app.io.analyses import AnalysisDirectory
from bids_app.io.saved_models import load_model
from tests.io.cohorts import NAMES, simulate_run, write_cohort, write_run

MODEL = "tangent-ridge"


def run_analysis(root, *options):
    arguments = [root, root.parent / "output", "group", "--nprocs", 1, "--permutations", 0]
    assert main(list(map(str, [*arguments, "--analysis-label", "test", *options]))) == 0
    return AnalysisDirectory(root.parent / "output/group/test")


def read_inputs(analysis, phenotypes):
    """Return the FC on the full atlas and the covariates of the analyzed scans."""
    fc = np.load(analysis.path.parent / "atlas-Toy_connectomes.npz")["fc"]
    scans = analysis.read_table("scans")[["participant_id", "mean_fd", "minutes"]]
    return fc, scans.merge(phenotypes, on="participant_id")


def read_predictions(analysis):
    return analysis.read_table("predictions").query(f"model == '{MODEL}'")


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    """An analysis adjusted for age and site, whose last region is dropped; and its phenotypes."""
    root = tmp_path_factory.mktemp("training") / "input"
    phenotypes = write_cohort(root, participant_count=16)
    for number in range(1, 5):
        signals = simulate_run(number, number % 2)[0]
        signals[:, -1] = np.nan
        write_run(root, f"sub-{number:02d}_task-rest", signals)
    options = ("--target", "group", "--covariates", "age", "--folds", 2, "--repeats", 1)
    return run_analysis(root, "--models", MODEL, "mean-sc", *options), phenotypes


def test_load_model_new_scans_equals_apply(training, tmp_path):
    phenotypes = write_cohort(tmp_path / "new", participant_count=4, first_index=50)
    applied = run_analysis(tmp_path / "new", "--apply", training[0].path)
    fc, covariates = read_inputs(applied, phenotypes)
    model, expected = load_model(training[0].path), read_predictions(applied)

    assert (model.region_names, model.region_mask.sum()) == (NAMES, 11)
    assert model.predict(fc, covariates).tolist() == expected["prediction"].tolist()
    columns = [f"probability_{label}" for label in model.classes]
    assert_allclose(model.predict_proba(fc, covariates), expected[columns], atol=1e-4)
    sc_path = applied.path / "maps/sub-50_task-rest_atlas-Toy_stat-predictedsc_relmat.tsv"
    expected_sc = pd.read_csv(sc_path, sep="\t", index_col="Node")
    assert_allclose(model.predict_sc(fc, covariates)[0], expected_sc, rtol=1e-3)


def test_load_model_training_scans_equals_out_of_fold_predictions(training):
    probability = load_model(training[0].path, MODEL).predict_proba(*read_inputs(*training))
    expected = read_predictions(training[0])["probability_patient"]
    assert_allclose(probability[:, 1], expected, atol=1e-4)


def test_group_covariates_are_written_to_scans_table(training):
    assert_allclose(training[0].read_table("scans")["age"], training[1]["age"], rtol=1e-5)


def test_load_model_invalid_arguments_raise(training):
    fc, covariates = read_inputs(*training)
    model = load_model(training[0].path)
    with pytest.raises(ValueError, match="value of age"):
        model.predict(fc)
    with pytest.raises(ValueError, match="3 rows"):
        model.predict(fc, covariates[:3])
    with pytest.raises(ValueError, match="Expected 12 regions"):
        model.predict(fc[:, :11, :11], covariates)
    with pytest.raises(ValueError, match="got 'dsbgm'"):
        load_model(training[0].path, "dsbgm")
    with pytest.raises(ValueError, match="not for classification"):
        load_model(training[0].path, "mean-sc").predict(fc, covariates)
