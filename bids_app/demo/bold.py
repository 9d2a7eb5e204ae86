"""Resting-state BOLD simulation with physiological noise, head motion and thermal noise."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor
from torch.nn.functional import avg_pool3d

from bids_app.demo.head import digitize_signal, simulate_bias_field
from bids_app.demo.people import REPETITION_TIME
from bids_app.demo.phantom import build_phantom
from bids_app.demo.scanner import Slab, simulate_motion
from bids_app.imaging.sampling import build_voxel_grid, sample_volume
from bids_app.imaging.volume import Volume

TISSUE_INTENSITIES = (1150, 950, 720)  # of CSF, gray and white matter, in a T2*-weighted image
SIGNAL_STD = 0.015  # gray matter signal, as a fraction of its mean
PHYSIOLOGICAL_NOISE_STD = (0.015, 0.005, 0.004)  # the same for physiological noise, per tissue
DRIFT_FRACTION = 0.01
THERMAL_NOISE_STD = 8


@dataclass(frozen=True)
class BoldGroundTruth:
    """A run's acquisition geometry, and its (volumes, 4, 4) head motion in scanner coordinates."""

    slab: Slab
    motion: np.ndarray


def compute_slice_times(slab: Slab) -> np.ndarray:
    """Return interleaved slice times in seconds from the volume onset, even slices first."""
    slice_count = slab.grid.data.shape[2]
    return np.argsort(np.r_[0:slice_count:2, 1:slice_count:2]) * REPETITION_TIME / slice_count


def simulate_bold(
    slab: Slab, signals: np.ndarray, motion_std: float, rng: np.random.Generator
) -> tuple[Volume, BoldGroundTruth]:
    """Simulate a BOLD run.

    Parameters
    ----------
    slab : Slab
        Acquisition geometry.
    signals : ndarray of shape (volumes, regions)
        Regional time series, sampled at the middle of each volume's acquisition.
    motion_std : float
        Standard deviation of the motion parameters, in mm and degrees.
    rng : numpy.random.Generator
        Random number generator.

    Returns
    -------
    image : Volume
        The int16 series, of shape (x, y, z, volumes).
    ground_truth : BoldGroundTruth
    """
    motion = simulate_motion(len(signals), motion_std, rng)
    bias_field = simulate_bias_field(slab.fine_grid[0], rng)
    noise_maps, noise = _simulate_nuisance_signals(slab, len(signals), rng)
    maps = torch.cat([_build_region_maps(slab, signals.shape[1], bias_field), noise_maps])

    volume_indices = np.arange(len(signals))
    slice_samples = volume_indices + compute_slice_times(slab)[:, None] / REPETITION_TIME - 0.5
    spline = CubicSpline(volume_indices, np.hstack([signals, noise]), bc_type="natural")
    time_series = spline(slice_samples)
    changes = torch.einsum("ztk,kxyz->txyz", torch.tensor(time_series).float(), maps).contiguous()

    series = slab.acquire((bias_field * slab.render_image(TISSUE_INTENSITIES))[None], motion)
    series += slab.sample(changes, motion)
    data = digitize_signal(series, THERMAL_NOISE_STD, rng)
    return slab.grid.with_data(np.moveaxis(data, 0, 3)), BoldGroundTruth(slab, motion)


def _build_region_maps(slab: Slab, region_count: int, bias_field: Tensor) -> Tensor:
    """Return the (regions, x, y, z) intensity change per unit of each region's signal."""
    labels = sample_volume(build_phantom().labels, slab.template_points, "nearest").long()
    change = SIGNAL_STD * bias_field * slab.render_image((0, TISSUE_INTENSITIES[1], 0))
    maps = torch.zeros(region_count + 1, *slab.grid.data.shape)
    voxels = (build_voxel_grid(labels.shape).long() // 2).unbind(-1)
    return maps.index_put_((labels, *voxels), change / 8, accumulate=True)[1:]


def _simulate_nuisance_signals(
    slab: Slab, volume_count: int, rng: np.random.Generator
) -> tuple[Tensor, np.ndarray]:
    """Return spatial maps and time series of respiration, cardiac pulsation and scanner drift."""
    pulsation = slab.render_image(tuple(np.multiply(TISSUE_INTENSITIES, PHYSIOLOGICAL_NOISE_STD)))
    inferior_weights = torch.sigmoid(-slab.template_points[..., 2] / 30)
    drift = DRIFT_FRACTION * slab.render_image(TISSUE_INTENSITIES)
    maps = torch.stack([pulsation, pulsation * inferior_weights, drift])
    radians_per_volume = rng.uniform(0.3, 2.5, 2)  # both rhythms are aliased
    phases = np.cumsum(rng.normal(radians_per_volume, 0.4, (volume_count, 2)), axis=0)
    ramp = np.linspace(-0.5, 0.5, volume_count)
    time_series = np.column_stack([np.sqrt(2) * np.sin(phases), ramp])
    return avg_pool3d(maps, 2), time_series
