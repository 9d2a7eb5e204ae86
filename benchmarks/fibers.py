"""Fiber orientations, compared with MRtrix3's `dwi2fod`.

The time of connectomap includes response estimation and peak extraction.
"""

import nibabel as nib
import numpy as np

from benchmarks.diffusion import implementations
from benchmarks.harness import BenchmarkRow, measure_cost
from bids_app.diffusion.tensor import fit_tensors
from bids_app.imaging.volume import Volume

STAGE = "Fiber orientations"
ANGLES = (0, 60, 90)  # between a voxel's two fibers; 0 is a single fiber
GRID_SIZE, SNR = 30, 30
AXIAL_DIFFUSIVITY, RADIAL_DIFFUSIVITY = 1.7e-3, 0.3e-3  # mm²/s


def simulate_crossings(gradients):
    """Return a simulated cubic volume, and its (voxels, 2, 3) ground-truth fiber axes."""
    rng = np.random.default_rng(0)
    frames = np.linalg.qr(rng.normal(size=(GRID_SIZE**3, 3, 3))).Q
    angles = np.radians(np.resize(ANGLES, GRID_SIZE**3))[:, None]
    first, normal = frames[:, 0], frames[:, 1]
    axes = np.stack([first, np.cos(angles) * first + np.sin(angles) * normal], axis=1)
    cosines = axes @ gradients.directions.T
    clean = np.exp(
        -gradients.bvals
        * (RADIAL_DIFFUSIVITY + (AXIAL_DIFFUSIVITY - RADIAL_DIFFUSIVITY) * cosines**2)
    ).mean(axis=1)
    noise = rng.normal(0, 1 / SNR, (2, *clean.shape))
    signal = np.hypot(clean + noise[0], noise[1]).astype(np.float32)
    mask = Volume(np.ones((GRID_SIZE,) * 3, bool), np.eye(4))
    tensors = fit_tensors(signal, gradients, implementations.CPU)
    return implementations.PreparedScan(signal, gradients, mask, tensors, mask), axes


def describe_accuracy(estimated, axes):
    """Describe the angle from each ground-truth axis to the nearer of the two largest peaks."""
    cosines = np.nan_to_num(np.abs(axes @ estimated[:, :2].mT)).max(axis=2).clip(0, 1)
    errors = np.degrees(np.arccos(cosines)).reshape(-1, len(ANGLES), 2).mean(axis=(0, 2))
    return "simulated error {:.1f}° alone, {:.1f}° at 60°, {:.1f}° at 90°".format(*errors)


def estimate_mrtrix_peaks(scan, directory):
    implementations.fit_mrtrix_fod(scan, directory)
    implementations.run_mrtrix(
        "sh2peaks", directory / "fod.mif", directory / "peaks.nii", "-num", 2
    )
    peaks = nib.load(directory / "peaks.nii").get_fdata().reshape(-1, 2, 3)
    return peaks / np.linalg.norm(peaks, axis=2, keepdims=True)


def run_benchmark(directory):
    scan = implementations.prepare_scan("philips_dwi32")
    name = f"philips_dwi32, {len(scan.signal):,} voxels"
    simulated, axes = simulate_crossings(scan.gradients)
    fibers = implementations.fit_connectomap_fibers(simulated)
    accuracy = describe_accuracy(fibers.axes * (fibers.fractions > 0)[..., None], axes)
    yield BenchmarkRow(
        STAGE,
        name,
        "connectomap",
        measure_cost(lambda: implementations.fit_connectomap_fibers(scan))[1],
        accuracy,
    )
    peer_accuracy = describe_accuracy(estimate_mrtrix_peaks(simulated, directory), axes)
    yield BenchmarkRow(
        STAGE,
        name,
        "MRtrix3 dwi2fod",
        implementations.fit_mrtrix_fod(scan, directory),
        peer_accuracy,
    )
