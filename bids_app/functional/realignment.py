"""Head motion and corrupted volumes of a raw BOLD series, from one pass over its data."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage

from bids_app.functional.outliers import (
    count_trailing_noise_volumes,
    find_blank_volumes,
    find_outlier_volumes,
    sample_voxel_indices,
)
from bids_app.imaging.grids import get_mask_coordinates, reorient_to_ras
from bids_app.imaging.registration.motion import build_motion_estimator, build_reference
from bids_app.imaging.resampling import SeriesResampler
from bids_app.imaging.volume import Series, Volume


@dataclass(frozen=True)
class Realignment:
    """Estimates for each volume of a series, excluding trailing noise volumes.

    `motion` is (volumes, 4, 4), and maps the world of `reference` to each volume's.
    `outlier_mask` includes the volumes of `blank_mask`.
    """

    reference: Volume
    motion: np.ndarray
    blank_mask: np.ndarray
    outlier_mask: np.ndarray


def realign_series(series: Series, device: torch.device | str = "cpu") -> Realignment:
    """Estimate head motion, and detect corrupted volumes in a motion-corrected sample of voxels.

    Parameters
    ----------
    series : Series
        Raw BOLD volumes, without non-steady-state volumes.
    device : torch.device or str

    Returns
    -------
    Realignment
    """
    reference = build_reference(series, device)
    register_volumes = build_motion_estimator(reference, device)
    points = _sample_head_points(reference, device)
    world_to_voxel = np.linalg.inv(series.voxel_to_world)
    matrices, samples = [], []
    for _, chunk in series.iterate_chunks():
        matrices.append(register_volumes(chunk))
        resampler = SeriesResampler(points, world_to_voxel @ matrices[-1])
        samples.append(resampler.resample(Series.from_array(chunk, series.voxel_to_world)))
    time_series = np.concatenate(samples)
    global_signal = time_series.mean(axis=1)
    volume_count = series.volume_count - count_trailing_noise_volumes(global_signal)
    blank_mask = find_blank_volumes(global_signal[:volume_count])
    outlier_mask = blank_mask | find_outlier_volumes(time_series[:volume_count])
    return Realignment(reference, np.concatenate(matrices)[:volume_count], blank_mask, outlier_mask)


def _sample_head_points(reference: Volume, device: torch.device | str) -> torch.Tensor:
    """Return (n, 3) world points in the head. Erosion removes the scalp and most of the eyes."""
    image = reorient_to_ras(reference)
    foreground = image.data > image.data.mean()
    interior = ndimage.binary_erosion(foreground, iterations=2)
    head_mask = image.with_data(interior if interior.any() else foreground)
    points = get_mask_coordinates(head_mask, device)
    return points[sample_voxel_indices(len(points))]
