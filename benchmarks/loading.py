"""Loading a cohort's FC and regional signals, compared with pybids and pandas."""

import json
import logging

import numpy as np
import pandas as pd
from bids import BIDSLayout

from benchmarks.harness import DATA, BenchmarkRow, measure_cost
from bids_app.io.files import write_json
from bids_app.io.tables import write_matrix, write_table
from bids_app.settings import GroupSettings
from bids_app.workflows.group.group_data import load_training_data

STAGE = "Loading connectomes"


def write_dataset(cohort, directory):
    """Write a cohort's signals and FC as XCP-D would."""
    participants = pd.read_csv(cohort / "participants.tsv", sep="\t")
    names = list(pd.read_csv(cohort / "regions.tsv", sep="\t")["name"])
    stored = np.load(cohort / "data.npz")
    series = np.split(stored["ts"].astype(np.float32), np.cumsum(stored["lengths"])[:-1])
    description = {"Name": cohort.name, "BIDSVersion": "1.10.0", "DatasetType": "derivative"}
    write_json(
        directory / "dataset_description.json", description | {"GeneratedBy": [{"Name": "x"}]}
    )
    write_table(directory / "participants.tsv", participants)
    for participant, signals, repetition_time in zip(
        participants["participant_id"], series, stored["tr"], strict=True
    ):
        stem = directory / participant / "func" / f"{participant}_task-rest_atlas-HO"
        with np.errstate(invalid="ignore"):
            fc = np.corrcoef(signals.T)
        write_matrix(stem.with_name(f"{stem.name}_stat-pearsoncorrelation_relmat.tsv"), fc, names)
        path = stem.with_name(f"{stem.name}_stat-mean_timeseries.tsv")
        header = "\t".join(names)
        np.savetxt(path, signals, "%.7g", "\t", header=header, comments="")
        path.with_suffix(".json").write_text(json.dumps({"RepetitionTime": repetition_time}))


def load_with_connectomap(directory):
    settings = GroupSettings(
        bids_dir=directory, output_dir=directory / "none", target="diagnosis", max_mean_fd=np.inf
    )
    return {scan.person: scan.fc for scan in load_training_data(settings, None).cohort.scans}


def load_with_pybids(directory):
    layout = BIDSLayout(
        directory, validate=False, is_derivative=True, config=["bids", "derivatives"]
    )
    pd.read_csv(directory / "participants.tsv", sep="\t")
    signals = [
        (pd.read_csv(file.path, sep="\t").to_numpy(), file.get_metadata()["RepetitionTime"])
        for file in layout.get(suffix="timeseries", extension=".tsv")
    ]
    matrices = {
        f"sub-{file.entities['subject']}": pd.read_csv(file.path, sep="\t", index_col=0).to_numpy()
        for file in layout.get(suffix="relmat", extension=".tsv")
    }
    assert len(signals) == len(matrices)
    return matrices


def run_benchmark(directory):
    logging.getLogger("bids_app").setLevel(logging.ERROR)
    write_dataset(DATA / "cohorts" / "abide1", directory)
    actual, cost = measure_cost(lambda: load_with_connectomap(directory))
    expected, peer_cost = measure_cost(lambda: load_with_pybids(directory))
    error = max(np.nanmax(np.abs(actual[participant] - fc)) for participant, fc in expected.items())
    label = f"abide1, {len(actual)} participants"
    yield BenchmarkRow(
        STAGE, label, "connectomap", cost, f"FC within {error:.0e}; checked and aligned"
    )
    yield BenchmarkRow(STAGE, label, "pybids and pandas", peer_cost)
