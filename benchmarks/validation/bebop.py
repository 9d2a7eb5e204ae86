"""BEBOP on real cohorts.

python -m benchmarks.validation.bebop [reliability] [false_positives] [cni_adhd] [abide1] [paper]
"""

import sys
from dataclasses import replace

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score

from benchmarks.harness import DATA
from bids_app.device import select_device
from bids_app.evaluation import edges
from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.nuisance import build_cohort_design
from bids_app.evaluation.reliability import compute_reliability
from bids_app.evaluation.sessions import correlate_time_series
from bids_app.models.bebop.estimator import BEBOP
from bids_app.models.bebop.readout import (
    ACQUISITION_COVARIATES,
    BEBOPReadout,
    compute_acquisition_covariates,
)
from bids_app.models.scans import Run, Scan


def read_cohort(name):
    directory = DATA / "cohorts" / name
    table, regions = (
        pd.read_csv(directory / f"{n}.tsv", sep="\t") for n in ("participants", "regions")
    )
    stored = np.load(directory / "data.npz")
    signals = np.split(stored["ts"].astype(np.float32), np.cumsum(stored["lengths"])[:-1])
    runs = map(Run, signals, stored["tr"])
    participant_ids = table["participant_id"]
    scans = [
        Scan(correlate_time_series(run.signals), runs=(run,), person=participant_id)
        for run, participant_id in zip(runs, participant_ids, strict=True)
    ]
    return Cohort(scans, table, regions, name)


def compute_measures(model, runs):
    strength, direction, confidence = map(np.array, zip(*model.map_runs(runs), strict=True))
    print(f"Pairs with a confidence over 0.9: {np.mean(confidence > 0.9):.3%}")
    fc = np.array([correlate_time_series(run.signals) for run in runs])
    return {"bebop": strength, "direction": direction, "pearson": fc}


def measure_reliability(model):
    cohort = read_cohort("btc_tumour")
    runs = [scan.runs[0] for scan in cohort.scans]
    table = compute_reliability(
        cohort.participant_indices,
        runs,
        compute_measures(model, runs),
        lambda r: compute_measures(model, r),
    )
    print(table.round(3).to_string(index=False))


def compute_auc(readout, scans, y):
    return roc_auc_score(y, readout.predict_proba(scans)[:, 1])


def measure_prediction(model, name):
    """Cross-validated diagnosis, from the maps and from Pearson FC by the same ridge."""
    cohort = read_cohort(name)
    folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=2, random_state=0)
    for measure, maps in compute_measures(model, [scan.runs[0] for scan in cohort.scans]).items():
        scans = [replace(scan, fc=matrix) for scan, matrix in zip(cohort.scans, maps, strict=True)]
        y = cohort.table["diagnosis"].to_numpy(str)
        scores = cross_val_score(
            BEBOPReadout("classification"), scans, y, cv=folds, scoring=compute_auc
        )
        print(f"{name}, {measure}: AUC {scores.mean():.3f}")


def measure_false_positives(model, analysis_count=200):
    """Random labels for the participants of btc_tumour, most of whom have two sessions."""
    cohort, rng = read_cohort("btc_tumour"), np.random.default_rng(0)
    maps = compute_measures(model, [scan.runs[0] for scan in cohort.scans])["bebop"]
    confounds = pd.DataFrame(
        compute_acquisition_covariates(cohort.scans), columns=ACQUISITION_COVARIATES
    )
    confounds["age"] = cohort.table["age"]
    edges.RESAMPLE_COUNT, positive_count = 1, 0  # stability plays no part in p
    for seed in range(analysis_count):
        labels = rng.permutation(["a", "b"] * 18)[cohort.participant_indices]
        table = cohort.table.assign(truth=labels)
        labeled = replace(cohort, table=table, target="random", classes=("a", "b"))
        design = build_cohort_design(labeled, confounds)
        positive_count += (
            edges.select_edges(labeled, maps, design, 199, seed).table["p"] <= 0.05
        ).any()
    print(f"{positive_count} of {analysis_count} analyses name a significant edge")


def measure_paper_preset(device):
    model = BEBOP("paper", device=device).fit(read_cohort("cni_adhd").scans)
    print(model.accuracies_, f"after {len(model.history_)} epochs")
    measure_reliability(model)


if __name__ == "__main__":
    device = select_device("auto")
    default = BEBOP(device=device).fit([])
    studies = {
        "reliability": lambda: measure_reliability(default),
        "false_positives": lambda: measure_false_positives(default),
        "cni_adhd": lambda: measure_prediction(default, "cni_adhd"),
        "abide1": lambda: measure_prediction(default, "abide1"),
        "paper": lambda: measure_paper_preset(device),
    }
    for study in sys.argv[1:] or studies:
        studies[study]()
