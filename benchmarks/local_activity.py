"""ALFF and ReHo, compared with SciPy's periodogram, which XCP-D calls, and with junifer."""

from functools import partial

import nibabel as nib
import numpy as np
from scipy import ndimage, signal

from benchmarks.harness import BenchmarkRow, measure_cost, run_peer
from bids_app.functional.alff import compute_alff
from bids_app.functional.filtering import BandpassFilter
from bids_app.functional.reho import compute_reho

SIZES = [((48, 60, 44), 200), ((70, 85, 65), 600)]  # bounding box of the brain, volumes
BAND = BandpassFilter(0.01, 0.16, 2.0)


def simulate_voxels(shape, volume_count):
    """Return an ellipsoid's mask, and its (volumes, voxels) spatially smooth noise."""
    rng = np.random.default_rng(0)
    mask = np.linalg.norm((np.indices(shape).T + 0.5) / shape - 0.5, axis=-1).T < 0.5
    volumes = (rng.standard_normal(shape, np.float32) for _ in range(volume_count))
    time_series = np.array([ndimage.uniform_filter(volume, 2)[mask] for volume in volumes])
    return mask, time_series - time_series.mean(0)


def compute_alff_with_scipy(time_series):
    frequencies, power = signal.periodogram(
        time_series.T, 1 / BAND.repetition_time, scaling="spectrum"
    )
    start, stop = (np.abs(frequencies - cutoff).argmin() for cutoff in BAND.cutoffs_hz)
    return 2 * np.sqrt(power[:, start:stop]).mean(1)


def run_junifer(directory, mask, time_series):
    data = np.zeros((*mask.shape, len(time_series)), np.float32)
    data[mask] = time_series.T
    nib.Nifti1Image(data, np.eye(4)).to_filename(directory / "bold.nii")
    cost = run_peer("reho", directory / "bold.nii", directory / "reho.npy")
    return np.load(directory / "reho.npy")[mask], cost


def compare_results(stage, size, peer_name, result, peer_result):
    (actual, cost), (expected, peer_cost) = result, peer_result
    accuracy = f"within {np.abs(actual - expected).max():.0e} of {peer_name}"
    yield BenchmarkRow(stage, size, "connectomap", cost, accuracy)
    yield BenchmarkRow(stage, size, peer_name, peer_cost)


def run_benchmark(directory):
    for shape, volume_count in SIZES:
        mask, time_series = simulate_voxels(shape, volume_count)
        size = f"{mask.sum():,} voxels, {volume_count:,} volumes"
        alff = measure_cost(partial(compute_alff, time_series, np.ones(volume_count, bool), BAND))
        peer_alff = measure_cost(partial(compute_alff_with_scipy, time_series))
        yield from compare_results("ALFF", size, "SciPy", alff, peer_alff)
        reho = measure_cost(partial(compute_reho, time_series, np.argwhere(mask)))
        peer_reho = run_junifer(directory, mask, time_series)
        yield from compare_results("ReHo", size, "junifer", reho, peer_reho)
