"""Small simulated cohorts with a known group effect, in each pipeline's file format."""

import json

import numpy as np
import pandas as pd

from bids_app.io.description import PIPELINE_NAME
from bids_app.io.records import ProvenanceRecord, write_record
from bids_app.qc.checks import QCCheck, QCStatus, StageResult
from bids_app.settings import GroupSettings
from bids_app.workflows.group.group_data import load_training_data

NAMES = [f"{side}_region{number}" for side in "LR" for number in range(6)]
PLANTED = [0, 1, 2]  # coupled in patients only
FC = "atlas-Toy_stat-pearsoncorrelation_relmat.tsv"
SIGNALS = "atlas-Toy_stat-mean_timeseries.tsv"
SC = "atlas-Toy_stat-count_relmat.tsv"


def simulate_run(seed, is_patient=False, volumes=100):
    """Return one run's signals, their correlation, and SC that follows it."""
    rng = np.random.default_rng(seed)
    signals = rng.standard_normal((volumes, len(NAMES)))
    signals[:, PLANTED] += is_patient * rng.standard_normal((volumes, 1))
    signals[:, 7] += 2 * signals[:, 6]
    fc = np.corrcoef(signals.T)
    sc = np.round(np.exp(3 + 4 * fc))
    np.fill_diagonal(sc, 0)
    return signals, fc, sc


def write_description(root, pipeline="xcp_d"):
    root.mkdir(parents=True, exist_ok=True)
    description = {"Name": "Toy", "DatasetType": "derivative", "GeneratedBy": [{"Name": pipeline}]}
    if pipeline == PIPELINE_NAME:
        description["FormatVersion"] = 1
    (root / "dataset_description.json").write_text(json.dumps(description))
    return root


def get_run_path(root, name, ending):
    directories = [part for part in name.split("_") if part.startswith(("sub-", "ses-"))]
    path = root.joinpath(*directories, "func" if "task-" in name else "dwi", f"{name}_{ending}")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_matrix_file(root, name, matrix, ending=FC, names=NAMES):
    path = get_run_path(root, name, ending)
    pd.DataFrame(matrix, names, names).to_csv(path, sep="\t", index_label="Node", na_rep="n/a")
    return path


def write_table_file(root, name, ending, values, columns=None):
    path = get_run_path(root, name, ending)
    pd.DataFrame(values, columns=columns).to_csv(path, sep="\t", index=False, na_rep="n/a")
    return path


def write_json_file(root, name, ending, **content):
    get_run_path(root, name, ending).write_text(json.dumps(content))


def write_run(root, name, signals, **metadata):
    write_matrix_file(root, name, pd.DataFrame(signals).corr().to_numpy())
    write_table_file(root, name, SIGNALS, signals, NAMES)
    write_json_file(root, name, SIGNALS.replace("tsv", "json"), **{"RepetitionTime": 2} | metadata)


def write_run_record(
    root, name, paths, status="done", reason="", settings=None, steps=(), **metrics
):
    """Write the record that lists `paths` as connectomap's results."""
    checks = [QCCheck("Quality", QCStatus.FAIL, reason)] if reason else []
    record = ProvenanceRecord(
        stage="func" if "task-" in name else "dwi",
        name=name,
        status=status,
        result=StageResult(checks, metrics, steps={step: {} for step in steps}),
        settings=settings or {},
        atlases=["Toy"],
        sources=[],
        outputs=[path.relative_to(root).as_posix() for path in paths],
        software={},
        seconds=0,
    )
    write_record(write_description(root, PIPELINE_NAME), record)


def write_cohort(root, participant_count=20, first_index=1, with_signals=True, with_sc=True):
    """Write alternating patients and controls, and return the participants table."""
    write_description(root)
    numbers = np.arange(first_index, first_index + participant_count)
    table = pd.DataFrame({"participant_id": [f"sub-{number:02d}" for number in numbers]})
    table["group"] = np.where(numbers % 2, "patient", "control")
    table["age"] = 20.5 + 30 * (numbers % 2) + numbers % 7
    table["site"] = [f"site{number // 2 % 5}" for number in numbers]
    for number, participant_id in zip(numbers, table["participant_id"], strict=True):
        signals, fc, sc = simulate_run(number, number % 2)
        if with_signals:
            write_run(root, f"{participant_id}_task-rest", signals)
        else:
            write_matrix_file(root, f"{participant_id}_task-rest", fc)
        if with_sc:
            write_matrix_file(root, participant_id, sc, SC)
    table.to_csv(root / "participants.tsv", sep="\t", index=False)
    return table


def load_cohort(root, atlas=None, **options):
    options = {"bids_dir": root, "output_dir": root.parent / "unwritten"} | options
    return load_training_data(GroupSettings(**options), atlas)


def get_exclusion_reasons(group_data):
    """Return the reason for each excluded scan or participant."""
    excluded_names = group_data.excluded["name"].fillna(group_data.excluded["participant_id"])
    return dict(zip(excluded_names, group_data.excluded["reason"], strict=True))
