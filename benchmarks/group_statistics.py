"""Edge tests and graph measures against nilearn and bctpy."""

import contextlib
import io
from dataclasses import replace
from functools import partial

import bct
import numpy as np
import pandas as pd
from nilearn.mass_univariate import permuted_ols
from threadpoolctl import threadpool_limits

from benchmarks.harness import DATA, BenchmarkRow, measure_cost
from benchmarks.models.real_cohorts import load_real_cohort
from bids_app.statistics.connectivity import extract_fc_edges
from bids_app.statistics.design import build_design
from bids_app.statistics.glm import PERMUTATION_BATCH_SIZE, fit_glm
from bids_app.statistics.graph import DENSITIES, compute_graph_measures

PERMUTATION_COUNT = 1000
BCTPY_PERMUTATION_COUNT = 10  # its time is scaled to PERMUTATION_COUNT
BCTPY_THRESHOLD = 3.0
GRAPH_SCAN_COUNT = 20
LARGE_PARTICIPANT_COUNT, LARGE_REGION_COUNT, SITE_COUNT = 10_000, 132, 20


def compare_edge_tests(fc, table):
    features, is_case = extract_fc_edges(fc), (table["diagnosis"] == "ADHD").to_numpy()
    covariates = pd.DataFrame({"age": table["age"], "sex": (table["sex"] == "M").astype(float)})
    design = build_design(is_case.astype(float), covariates=covariates)
    fit_edges = partial(fit_glm, features.values, design)
    fit_edges(20, edges=features.edges)  # compiles the kernels
    size = f"cni_adhd, {PERMUTATION_COUNT:,} permutations"

    result, cost = measure_cost(partial(fit_edges, PERMUTATION_COUNT))
    arguments = is_case[:, None].astype(float), features.values, covariates.to_numpy()
    expected, peer_cost = measure_cost(partial(permuted_ols, *arguments, n_perm=PERMUTATION_COUNT))
    accuracy = f"t within {np.abs(result.table['t'] - expected['t'][0]).max():.0e} of nilearn"
    yield BenchmarkRow("Maximum statistic", size, "connectomap", cost, accuracy)
    yield BenchmarkRow("Maximum statistic", size, "nilearn `permuted_ols`", peer_cost)

    _, cost = measure_cost(partial(fit_edges, PERMUTATION_COUNT, edges=features.edges))
    groups = fc[is_case].T, fc[~is_case].T
    with contextlib.redirect_stdout(io.StringIO()):
        _, peer_cost = measure_cost(
            partial(bct.nbs_bct, *groups, BCTPY_THRESHOLD, BCTPY_PERMUTATION_COUNT, seed=0)
        )
    seconds = peer_cost.seconds * (PERMUTATION_COUNT + 1) / (BCTPY_PERMUTATION_COUNT + 1)
    note = f"one threshold, no covariates; scaled from {BCTPY_PERMUTATION_COUNT} permutations"
    stage = "Network-based statistic"
    yield BenchmarkRow(stage, size, "connectomap", cost, "threshold-free, two covariates")
    yield BenchmarkRow(stage, size, "bctpy", replace(peer_cost, seconds=seconds), note)


def measure_with_bctpy(matrix):
    """Compute the measures that bctpy has, and return the betweenness."""
    weights = (matrix + matrix.T) / 2 * (1 - np.eye(len(matrix)))
    modules, _ = bct.community_louvain(weights, B="negative_asym", seed=0)
    bct.participation_coef_sign(weights, modules)
    bct.strengths_und_sign(weights)
    graphs = [bct.binarize(bct.threshold_proportional(weights, density)) for density in DENSITIES]
    for graph in graphs:
        bct.clustering_coef_bu(graph)
        bct.efficiency_bin(graph, local=True)
        bct.charpath(bct.distance_bin(graph), include_infinite=False)
    pair_count = (len(matrix) - 1) * (len(matrix) - 2)
    return np.mean([bct.betweenness_bin(graph) for graph in graphs], axis=0) / pair_count


def compare_graph_measures(fc):
    compute_graph_measures(fc[:1])  # compiles the kernels
    with threadpool_limits(1):
        measures, cost = measure_cost(partial(compute_graph_measures, fc))
        expected, peer_cost = measure_cost(lambda: list(map(measure_with_bctpy, fc)))
    difference = np.abs(measures.regional["betweenness"] - expected).max()
    size = f"{len(fc)} scans of cni_adhd, one thread"
    accuracy = f"betweenness within {difference:.0e} of bctpy"
    yield BenchmarkRow("Graph measures", size, "connectomap", cost, accuracy)
    yield BenchmarkRow("Graph measures", size, "bctpy", peer_cost)


def fit_large_cohort():
    """Test simulated FC. Permutations run in batches, so memory does not depend on their count."""
    rng = np.random.default_rng(0)
    fc = rng.random((LARGE_PARTICIPANT_COUNT, LARGE_REGION_COUNT, LARGE_REGION_COUNT), np.float32)
    fc[: len(fc) // 20, 0] = np.nan
    design = build_design(
        rng.integers(2, size=len(fc)).astype(str),
        covariates=pd.DataFrame(rng.normal(size=(len(fc), 3))),
        sites=rng.integers(SITE_COUNT, size=len(fc)),
    )
    features = extract_fc_edges(fc)
    fit_glm(features.values, design, 2 * PERMUTATION_BATCH_SIZE, edges=features.edges)


def run_benchmark(directory):
    scans, table = load_real_cohort(DATA, "cni_adhd")
    fc = np.array([scan.fc for scan in scans])
    yield from compare_edge_tests(fc, table)
    yield from compare_graph_measures(fc[:GRAPH_SCAN_COUNT])
    size = f"{LARGE_PARTICIPANT_COUNT:,} participants, {LARGE_REGION_COUNT} regions"
    note = f"{2 * PERMUTATION_BATCH_SIZE} permutations; memory includes the FC"
    yield BenchmarkRow("Edge tests", size, "connectomap", measure_cost(fit_large_cohort)[1], note)
