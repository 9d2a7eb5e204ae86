"""The rate of "better than chance" headlines in simulated cohorts with a flawed design.

    python -m benchmarks.validation.confounding [NULL_COHORT_COUNT]

In a null cohort, the target is related to FC only through the design's flaw. Each cohort passes
through the product's screening, adjustment, repeats, scores, test and headline. The model is a
kernel ridge, which is quick and learns the nonlinear effects that covariate regression leaves.
"""

import logging
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from scipy.spatial.distance import squareform
from scipy.special import expit

from bids_app.evaluation.cohort import Cohort
from bids_app.evaluation.folds import DEFAULT_FOLD_COUNT, make_folds
from bids_app.evaluation.repeats import build_initial_evaluation, extend_evaluation
from bids_app.evaluation.sessions import count_missing_regions
from bids_app.models.adjustment import CovariateResidualizer
from bids_app.models.scans import Scan
from bids_app.reports.headlines import describe_prediction
from bids_app.reports.report_data import ReportData
from bids_app.settings import GroupSettings
from bids_app.workflows.group import screening
from bids_app.workflows.group.analysis_writer import AnalysisWriter
from bids_app.workflows.group.confounds import adjust_cohort

DESIGNS = ("site", "motion", "duration", "missing regions", "near-duplicates", "pre/post")
SCAN_COUNT = 100
REGION_COUNT = 24
EDGE_COUNT = REGION_COUNT * (REGION_COUNT - 1) // 2
FC_MEAN, FC_STD = 0.3, 0.1
PLANTED_EFFECT = 0.35  # Cohen's d in every edge of PLANTED_EDGES
PLANTED_EDGES = slice(0, 100)
MODEL = "kernel-ridge"
FOLD_SEED = 0  # each cohort is an independent sample, so all can use the same folds
FOLD_CACHE = {}
SETTINGS = GroupSettings(bids_dir=Path(), output_dir=Path(), permutations=199)


@dataclass
class InMemoryAnalysis:
    """The part of `AnalysisDirectory` that scoring writes to and the headline reads from."""

    summary: dict = field(default_factory=dict)
    tables: dict = field(default_factory=dict)

    def write_table(self, name, table, description):
        self.tables[name] = table

    def read_table(self, name):
        return self.tables.get(name)

    def read_summary(self):
        return self.summary

    def list_contents(self):
        return list(self.tables)


def simulate_cohort(design, effect, seed):
    """Return a cohort with the flaw that `design` names, and a true effect of size `effect`."""
    rng = np.random.default_rng([seed, DESIGNS.index(design)])
    edges = rng.standard_normal((SCAN_COUNT, EDGE_COUNT))
    patterns = rng.standard_normal((4, EDGE_COUNT))
    indices = np.arange(SCAN_COUNT)
    y = indices % 2 == 1
    noise = rng.standard_normal(SCAN_COUNT)
    latent = 0.85 * noise + y - 0.5
    columns = {"participant_id": indices, "site": np.nan, "mean_fd": np.nan, "minutes": np.nan}
    missing_mask = np.zeros((SCAN_COUNT, REGION_COUNT), bool)
    if design == "site":  # sites differ in prevalence, mean and variance
        sites = np.digitize(latent, [-0.7, 0, 0.7])
        edges = edges * np.array([0.7, 0.9, 1.1, 1.3])[sites, None] + 0.5 * patterns[sites]
        columns["site"] = (sites + 1).astype(str)
    elif design == "motion":  # FC follows the logarithm of FD
        edges += 0.5 * latent[:, None] * patterns[0]
        columns["mean_fd"] = 0.15 * np.exp(0.5 * latent)
    elif design == "duration":  # a short scan is noisier and biased
        columns["minutes"] = 3 + 9 * expit(1.5 * latent)
        edges = (edges + patterns[0]) * np.sqrt(7 / columns["minutes"])[:, None]
    elif design == "missing regions":  # three in 70% of cases; any other one in 60% of cases
        missing_mask[:, -3:] = (y & (rng.random(SCAN_COUNT) < 0.7))[:, None]
        has_gap = rng.random(SCAN_COUNT) < np.where(y, 0.6, 0.1)
        missing_mask[indices, rng.integers(REGION_COUNT - 3, size=SCAN_COUNT)] = has_gap
    elif design == "near-duplicates":  # every scan has a copy under another id
        y = y[indices // 2]
        edges = edges[indices // 2] + 0.05 * rng.standard_normal(edges.shape)
    else:  # two sessions each, with more motion in the second
        latent = 0.6 * (noise + rng.standard_normal(SCAN_COUNT)[indices // 2] + y)
        edges = 0.7 * (edges + rng.standard_normal(edges.shape)[indices // 2])
        edges += 0.5 * latent[:, None] * patterns[0]
        columns |= {"participant_id": indices // 2, "mean_fd": 0.15 * np.exp(0.5 * latent)}
    edges[:, PLANTED_EDGES] += effect * y[:, None]

    table = pd.DataFrame(columns | {"name": indices, "truth": np.where(y, "case", "control")})
    table = table.astype({"participant_id": str, "name": str})
    scans = []
    for row, mask, participant in zip(edges, missing_mask, table["participant_id"], strict=True):
        fc = squareform(np.tanh(FC_MEAN + FC_STD * row)) + np.eye(REGION_COUNT)
        fc[mask], fc[:, mask] = np.nan, np.nan
        scans.append(Scan(fc, person=participant))
    table["missing_regions"] = [count_missing_regions(scan.fc) for scan in scans]
    regions = pd.DataFrame({"name": [f"region{index}" for index in range(REGION_COUNT)]})
    return Cohort(scans, table, regions, "Simulated", "target", ("control", "case"))


def cross_validate_kernel_ridge(evaluation):
    """Return out-of-fold predictions of a Gaussian kernel ridge on the residualized edges.

    A missing edge is read as 0, so that missing regions leak as much as they can.
    """
    scans, y = evaluation.cohort.scans, evaluation.cohort.y
    upper = np.triu_indices(len(scans[0].fc), 1)
    edges = torch.from_numpy(np.stack([scan.fc[upper] for scan in scans])).nan_to_num()
    fold_results = []
    for _, test in evaluation.iterate_test_sets():
        train = np.setdiff1d(np.arange(len(y)), test)
        residualizer = CovariateResidualizer.fit(edges[train], [scans[index] for index in train])
        features = residualizer(edges, scans).numpy()
        squares = np.sum(features**2, axis=1)
        distances = squares[:, None] + squares[train] - 2 * features @ features[train].T
        kernel = np.exp(-distances / np.median(distances[train]))
        dual = np.linalg.solve(kernel[train] + np.eye(len(train)), y[train] - y[train].mean())
        probability = expit(np.outer(kernel[test] @ dual, [-1, 1]))
        fold_results.append({"prediction": probability.argmax(1), "probability": probability})
    return evaluation.gather_folds(fold_results)


def make_cached_folds(cohort, *arguments):
    """Call `make_folds`, which would take half of the run time, once for each design."""
    key = (
        cohort.y.tobytes(),
        cohort.groups.tobytes(),
        cohort.participant_indices.tobytes(),
        *arguments,
    )
    if key not in FOLD_CACHE:
        FOLD_CACHE[key] = make_folds(cohort, *arguments)
    return FOLD_CACHE[key]


@patch("bids_app.evaluation.repeats.make_folds", make_cached_folds)
def analyze_cohort(cohort, seed, protected=True):
    """Return the headline, AUC and p-value. Unless `protected`, skip screening and adjustment."""
    if protected:
        cohort = screening.drop_unshared_regions(cohort, screening.tabulate_region_coverage(cohort))
        cohort, _ = screening.link_duplicates(adjust_cohort(cohort, "auto"))
    analysis = InMemoryAnalysis(tables={"scans": cohort.table})
    writer = AnalysisWriter(analysis, replace(SETTINGS, random_seed=seed), None)
    chance_test = writer.prepare_chance_test(cohort)
    initial_evaluation = build_initial_evaluation(cohort, DEFAULT_FOLD_COUNT, FOLD_SEED)
    result = cross_validate_kernel_ridge(initial_evaluation)
    evaluation = extend_evaluation(initial_evaluation, [result], chance_test, FOLD_SEED)
    if evaluation is not initial_evaluation:
        result = cross_validate_kernel_ridge(evaluation)
    writer.score_target(evaluation, {MODEL: result}, [], chance_test)
    writer.write_shared()
    description = {"task": cohort.task, "target": cohort.target, "scans": len(cohort.scans)}
    analysis.summary = writer.build_summary() | description
    results = ReportData(Path(), analysis)
    claim = describe_prediction(results, MODEL).claim
    return {
        "better than chance": "target better than chance" in claim,
        "borderline": "borderline" in claim,
        "p < 0.05": results.beats_chance(MODEL),
        "auc": results.select_row("scores", model=MODEL, metric="auc")["mean"],
    }


def measure_rates(design, effect, cohort_count, protected=True):
    """Return the means of `analyze_cohort` over simulated cohorts."""
    return pd.DataFrame(
        analyze_cohort(simulate_cohort(design, effect, seed), seed, protected)
        for seed in range(cohort_count)
    ).mean()


def main():
    logging.disable(logging.WARNING)
    null_count = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    conditions = {
        "null": (0, null_count),
        "planted effect": (PLANTED_EFFECT, null_count // 10),
        "null, unprotected": (0, null_count // 10, False),
    }
    for name, arguments in conditions.items():
        print(f"\n{name}, {arguments[1]} cohorts:")
        for design in DESIGNS:
            print(f"{design:16}", measure_rates(design, *arguments).round(3).to_dict(), flush=True)


if __name__ == "__main__":
    main()
