"""One run's BEBOP map, compared with the published network evaluated pair by pair."""

from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import DATA, BenchmarkRow, measure_cost
from benchmarks.models.pair_by_pair import distance_matrix
from bids_app.models.bebop.estimator import BEBOP
from bids_app.models.bebop.signals import preprocess_run
from bids_app.models.bebop.similarity import SimilarityNetwork
from bids_app.models.scans import Run
from bids_app.models.training import seed_torch

REGION_COUNT, VOLUME_COUNT = 83, 152  # as in the paper


@torch.no_grad()
def run_benchmark(directory: Path):
    signals = np.load(DATA / "cohorts" / "cni_adhd" / "data.npz")["ts"][
        :VOLUME_COUNT, :REGION_COUNT
    ]
    scan = Run(signals.astype(np.float32), 2.0)
    values, token_mask = torch.tensor(preprocess_run(scan).values), torch.ones(VOLUME_COUNT)
    with seed_torch(0):
        network = SimilarityNetwork().eval()
    size = f"{REGION_COUNT} regions, {VOLUME_COUNT} volumes"

    network.compute_distances(values, token_mask)
    actual, actual_cost = measure_cost(lambda: network.compute_distances(values, token_mask))
    expected, expected_cost = measure_cost(lambda: distance_matrix(network, values))
    error = ((actual - expected).abs().max() / expected.max()).item()
    yield BenchmarkRow("BEBOP map", size, "connectomap", actual_cost, f"equal to {error:.0e}")
    yield BenchmarkRow("BEBOP map", size, "the same network pair by pair", expected_cost)

    default_model = BEBOP().fit([])
    list(default_model.map_runs([scan]))
    cost = measure_cost(lambda: list(default_model.map_runs([scan])))[1]
    yield BenchmarkRow("BEBOP map, default preset", size, "connectomap", cost)
