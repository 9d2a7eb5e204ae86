"""The group level recovers the effects planted in a simulated cohort."""

import pandas as pd
import pytest

from bids_app.demo.people import PLANTED_REGIONS, REPETITION_TIME, simulate_cohort
from bids_app.demo.phantom import load_dk82
from bids_app.io.files import write_json
from bids_app.io.outputs import DerivativeWriter, OutputSuffix
from bids_app.io.tables import write_table
from tests.commands import build_command, run_command

PARTICIPANT_COUNT = 20  # as in the demo


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """A derivatives dataset of the cohort's signals and connectomes."""
    study_directory = tmp_path_factory.mktemp("cohort")
    root, names, cohort = (
        study_directory / "bids",
        load_dk82().names,
        simulate_cohort(PARTICIPANT_COUNT),
    )
    write_json(
        root / "dataset_description.json",
        {"Name": "Cohort", "DatasetType": "derivative", "GeneratedBy": [{"Name": "simulation"}]},
    )
    rows = [
        {
            "participant_id": participant.participant_id,
            "group": participant.group,
            "age": participant.age,
        }
        for participant in cohort
    ]
    write_table(root / "participants.tsv", pd.DataFrame(rows))
    for participant in cohort:
        func = DerivativeWriter(root, "func", f"{participant.participant_id}_task-rest")
        signals = pd.DataFrame(participant.signals, columns=names)
        timing = {"RepetitionTime": REPETITION_TIME}
        func.write_table(OutputSuffix.MEAN_SIGNALS, signals, timing, atlas="DK82")
        func.write_matrix(OutputSuffix.FC, participant.to_scan().fc, names, timing, atlas="DK82")
        dwi = DerivativeWriter(root, "dwi", participant.participant_id)
        dwi.write_matrix(OutputSuffix.SC_COUNT, participant.sc, names, atlas="DK82")
    return study_directory


def run_analysis(study_directory, target, *options):
    run_command(
        *build_command(
            study_directory / "bids",
            study_directory / "out",
            "group",
            "--target",
            target,
            "--nprocs",
            1,
            *options,
        )
    )
    tables = (study_directory / "out/group" / target).glob("*.tsv")
    return {path.stem: pd.read_csv(path, sep="\t") for path in tables}


@pytest.fixture(scope="module")
def tables(study_directory):
    return run_analysis(study_directory, "group")


def get_score(table, model, metric):
    return table.set_index(["model", "metric"]).loc[(model, metric), "mean"]


@pytest.mark.parametrize("model", ["dsbgm", "bebop", "tangent-ridge"])
def test_group_level_planted_effect_classifies_above_chance(tables, model):
    assert get_score(tables["scores"], model, "auc") > 0.95
    against_chance = tables["comparisons"].query("against == 'chance' and metric == 'auc'")
    assert against_chance.set_index("model").loc[model, "p"] < 0.05


def test_saliency_top_ten_contains_planted_regions(tables):
    top = tables["saliency"].query("`class` == 'patient' and top10")
    assert len(top) == 10
    assert set(PLANTED_REGIONS) <= set(top["region"])


def test_edges_positive_for_patients_connect_planted_regions(tables):
    edges = tables["edges"].query("`class` == 'patient' and weight > 0")
    assert len(edges) == 5
    assert {*edges["from"], *edges["to"]} <= set(PLANTED_REGIONS)


def test_group_level_age_target_outperforms_constant(study_directory):
    scores = run_analysis(study_directory, "age", "--models", "dsbgm")["scores"]
    assert get_score(scores, "dsbgm", "mae") < 0.75 * get_score(scores, "constant", "mae")
