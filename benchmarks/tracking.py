"""Tractography, compared with DIPY and MRtrix3. Times are per kilometer of streamlines."""

from dataclasses import replace

from benchmarks.diffusion import implementations
from benchmarks.harness import THREADS, BenchmarkRow, measure_cost
from bids_app.diffusion.propagation import STEP_MM
from bids_app.diffusion.tracking import iterate_streamline_batches

SEED_COUNT = 30_000
TIMED_SEED_COUNT = 1_000_000  # SEED_COUNT is a single batch, too short to time


def run_benchmark(directory):
    scan = implementations.prepare_scan("philips_dwi32")
    regions = implementations.compute_native_atlas(scan, directory)
    implementations.fit_mrtrix_fod(scan, directory)
    tracks = {}

    field = implementations.build_connectomap_field(
        scan, implementations.fit_connectomap_fibers(scan)
    )
    matched_batches = list(iterate_streamline_batches(field, SEED_COUNT, THREADS))
    tracks["connectomap"] = measure_cost(
        lambda: list(iterate_streamline_batches(field, TIMED_SEED_COUNT, THREADS))
    )
    harmonics = implementations.fit_dipy_fod(scan)
    streamlines, cost = measure_cost(
        lambda: implementations.track_with_dipy(scan, harmonics, SEED_COUNT)
    )
    tracks["DIPY"] = [implementations.summarize_streamlines(streamlines)], cost
    for algorithm in ("iFOD1", "iFOD2"):
        summary, cost = implementations.track_with_mrtrix(directory, algorithm, SEED_COUNT)
        tracks[f"MRtrix3 {algorithm}"] = [summary], cost

    reference = implementations.count_edges(regions, tracks["MRtrix3 iFOD2"][0])
    for name, (batches, cost) in tracks.items():
        meters = sum(batch.steps.sum() for batch in batches) * STEP_MM / 1000
        counts = implementations.count_edges(
            regions, matched_batches if name == "connectomap" else batches
        )
        r = implementations.compute_log_correlation(counts, reference)
        accuracy = f"{meters / cost.seconds:,.0f} m/s; log SC r = {r:.2f} with iFOD2 at equal seeds"
        cost = replace(cost, seconds=cost.seconds * 1000 / meters)
        yield BenchmarkRow("Tracking, 1 km", "philips_dwi32", name, cost, accuracy)
