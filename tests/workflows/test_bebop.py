from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import cross_val_score

from bids_app.errors import UnusableDataError
from bids_app.io.analyses import AnalysisDirectory
from bids_app.models.bebop.readout import BEBOPReadout
from bids_app.models.serialization import deserialize_model, serialize_model
from bids_app.settings import GroupSettings
from bids_app.workflows.group.bebop import run_bebop
from tests.models.bebop.samples import make_cohort, make_modular_signals, make_scan

CLASSES = ("control", "case")
LABELS = CLASSES * 12


def run_analysis(cohort, directory, model=None):
    settings = GroupSettings(
        bids_dir=directory, output_dir=directory, device="cpu", permutations=199
    )
    return run_bebop(cohort, settings, AnalysisDirectory(directory), model), AnalysisDirectory(
        directory
    )


def read_map(analysis, run, stat="bebop"):
    path = analysis.path / "maps" / f"{run}_atlas-Test_stat-{stat}_relmat.tsv"
    return pd.read_csv(path, sep="\t", index_col="Node").to_numpy()


@pytest.fixture(scope="module")
def cohort():
    """In the cases, region 1 follows the source of region 0 instead of that of region 4."""
    rng, scans = np.random.default_rng(0), []
    for index, label in enumerate(LABELS):
        signals = make_modular_signals(rng, 150, regions=7, noise=0.6)
        signals = signals[:, [0, 6 if label == "case" else 1, 2, 3, 4, 5]]
        scans.append(make_scan(signals, f"sub-{index}"))
    return make_cohort(scans, LABELS, CLASSES)


@pytest.fixture(scope="module")
def results(cohort, tmp_path_factory):
    return run_analysis(cohort, tmp_path_factory.mktemp("analysis"))


def test_run_bebop_group_means_equal_mean_of_written_maps(results):
    _, analysis = results
    maps = np.array([read_map(analysis, f"sub-{index}_task-rest") for index in range(24)])
    arrays = analysis.read_arrays("bebop")
    assert tuple(arrays["groups"]) == CLASSES
    np.testing.assert_allclose(arrays["maps"][0], maps[::2].mean(axis=0), atol=1e-6)
    np.testing.assert_allclose(arrays["difference"], (maps[1::2] - maps[::2]).mean(0), atol=1e-6)


def test_run_bebop_planted_edges_are_selected_and_predict_class(results, cohort):
    result, analysis = results
    edges = analysis.read_table("edges")
    assert {edges["from"][0], edges["to"][0]} in ({"r1", "r0"}, {"r1", "r3"})
    assert {edges["from"][9], edges["to"][9]} == {"r1", "r4"}
    assert edges["p"][[0, 9]].max() < 0.05
    assert cross_val_score(BEBOPReadout("classification"), result.scans, cohort.y).mean() > 0.9


def test_run_bebop_deserialized_network_reproduces_maps(results, cohort, tmp_path):
    result, _ = results
    readout = BEBOPReadout("classification").fit(result.scans[4:], cohort.y[4:])
    network, readout = (
        deserialize_model(*serialize_model(model)) for model in (result.model, readout)
    )
    applied, analysis = run_analysis(make_cohort(cohort.scans[:4]), tmp_path, network)
    np.testing.assert_array_equal(applied.scans[3].fc, result.scans[3].fc)
    assert list(readout.predict(applied.scans)) == [0, 1, 0, 1]
    assert analysis.read_table("edges") is None


def test_run_bebop_classes_differing_only_in_duration_gives_no_edges(tmp_path):
    rng = np.random.default_rng(0)
    lengths = [60 if label == "case" else 400 for label in LABELS * 2]
    signals = [make_modular_signals(rng, volume_count, noise=1.5) for volume_count in lengths]
    scans = [make_scan(values, f"sub-{index}") for index, values in enumerate(signals)]
    result, analysis = run_analysis(cohort := make_cohort(scans, LABELS * 2, CLASSES), tmp_path)
    assert analysis.read_table("edges").empty
    assert "collinear with scan length" in result.steps["bebop_edges"]["skip_reason"]
    assert cross_val_score(BEBOPReadout("classification"), result.scans, cohort.y).mean() < 0.7


def test_run_bebop_several_runs_gives_mean_map(cohort, tmp_path):
    first, second, third = cohort.scans[:3]
    scans = [replace(first, runs=first.runs + second.runs), replace(third, runs=())]
    result, analysis = run_analysis(make_cohort(scans), tmp_path)
    runs = [read_map(analysis, run.name) for run in scans[0].runs]
    np.testing.assert_allclose(result.scans[0].fc, np.mean(runs, axis=0), atol=1e-6)
    assert np.isnan(result.scans[1].fc).all()


def test_run_bebop_short_runs_raises(tmp_path):
    with pytest.raises(UnusableDataError, match="30 s"):
        run_analysis(make_cohort([make_scan(np.eye(5), "sub-1")]), tmp_path)
