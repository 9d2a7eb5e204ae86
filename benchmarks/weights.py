"""Streamline weights, compared with MRtrix3's `tcksift2` on the same streamlines.

The time of connectomap includes tracking them. `tcksift2` fits the FODs of `dwi2fod`.
"""

import numpy as np

from benchmarks.diffusion import implementations
from benchmarks.harness import THREADS, BenchmarkRow, measure_cost
from bids_app.diffusion.tracking import iterate_streamline_batches

SEED_COUNT = 300_000


def describe_agreement(regions, batches, peer_batches):
    """Describe the correlation of edge weights, and of the edges' mean weight per streamline."""
    counts = implementations.count_edges(regions, batches)
    weights, peer_weights = (
        implementations.accumulate_connectome(regions, items).weights[np.triu_indices(82, 1)]
        for items in (batches, peer_batches)
    )
    is_large = counts >= 20
    r, count_r = np.corrcoef([peer_weights, weights, counts])[0, 1:]
    mean_r = np.corrcoef(np.array([weights, peer_weights])[:, is_large] / counts[is_large])[0, 1]
    return (
        f"edges: r = {r:.3f} with tcksift2 (counts {count_r:.3f}); weight / count: r = {mean_r:.2f}"
    )


def run_benchmark(directory):
    scan = implementations.prepare_scan("philips_dwi32")
    regions = implementations.compute_native_atlas(scan, directory)
    fibers = implementations.fit_connectomap_fibers(scan)

    def weight_streamlines():
        field = implementations.fit_connectomap_weights(scan, fibers).field
        return field, list(iterate_streamline_batches(field, SEED_COUNT, THREADS))

    weight_streamlines()  # loads the compiled kernel
    (field, batches), cost = measure_cost(weight_streamlines)
    implementations.fit_mrtrix_fod(scan, directory)
    peer_batches, peer_cost = implementations.weight_with_mrtrix(field, SEED_COUNT, directory)
    stage = "Streamline weights", f"philips_dwi32, {SEED_COUNT:,} seeds"
    yield BenchmarkRow(
        *stage, "connectomap", cost, describe_agreement(regions, batches, peer_batches)
    )
    yield BenchmarkRow(*stage, "MRtrix3 tcksift2", peer_cost)
