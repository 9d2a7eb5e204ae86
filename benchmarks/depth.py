"""The trimmed mean by modified band depth, compared with scikit-fda."""

from functools import partial

import numpy as np
from skfda import FDataGrid
from skfda.exploratory.stats import trim_mean

from benchmarks.harness import BenchmarkRow, measure_cost
from bids_app.functional.depth import compute_depth, compute_trimming_weights

SIZES = [(82, 300, 156), (5, 2500, 1200)]  # regions, voxels per region, volumes


def trim_with_connectomap(regions):
    return [
        region @ compute_trimming_weights(compute_depth(region), 0.2).astype(np.float32)
        for region in regions
    ]


def trim_with_scikit_fda(regions):
    return [trim_mean(FDataGrid(region), 0.2).data_matrix.ravel() for region in regions]


def run_benchmark(directory):
    rng = np.random.default_rng(0)
    for region_count, voxel_count, volume_count in SIZES:
        regions = rng.standard_normal((region_count, volume_count, voxel_count), np.float32)
        trim_with_connectomap(regions[:1])
        actual, cost = measure_cost(partial(trim_with_connectomap, regions))
        expected, peer_cost = measure_cost(
            partial(trim_with_scikit_fda, regions.mT.astype(float, order="C"))
        )
        difference = np.abs(np.subtract(actual, expected)).max()
        size = f"{region_count} regions of {voxel_count:,} time series of {volume_count:,} volumes"
        yield BenchmarkRow(
            "Depth-trimmed mean",
            size,
            "connectomap",
            cost,
            f"within {difference:.0e} of scikit-fda",
        )
        yield BenchmarkRow("Depth-trimmed mean", size, "scikit-fda", peer_cost)
