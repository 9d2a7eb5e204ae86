"""Unwrapping, smoothing and extrapolation of gradient-echo field maps."""

import numpy as np
import torch
from scipy import ndimage
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order, minimum_spanning_tree

from bids_app.imaging.filters import gaussian_filter
from bids_app.imaging.sampling import build_world_grid, sample_volume
from bids_app.imaging.segmentation.masks import compute_epi_mask
from bids_app.imaging.volume import Volume

# (sigma in mm, weight): a wider kernel dominates only where the narrower ones contain no tissue.
SMOOTHING_KERNELS = ((2.0, 1.0), (6.0, 1e-2), (24.0, 1e-4))
SPIKE_HZ = 30  # a larger deviation from the local median indicates noise or a vessel
WRAP_FRACTION = 0.9  # a step between neighbors above this fraction of the range is a wrap
MIN_WRAP_COUNT = 10


def reconstruct_field(
    field_hz: Volume, period_hz: float | None, magnitude: Volume, device: torch.device | str = "cpu"
) -> Volume:
    """Unwrap and smooth a gradient-echo field map.

    Parameters
    ----------
    field_hz : Volume
        Measured field.
    period_hz : float or None
        Wrapping period; None if the field is already unwrapped.
    magnitude : Volume
        Magnitude image on any grid, which defines the brain mask.
    device : torch.device or str
        Compute device.

    Returns
    -------
    Volume
        Field in Hz, centered on its median in the brain and extrapolated outside it.
    """
    intensity = field_hz.with_data(sample_volume(magnitude, build_world_grid(field_hz)).numpy())
    mask = compute_epi_mask(intensity).data
    if (field_hz.data[mask] != 0).mean() > 0.5:  # zeros then mark masked voxels
        mask &= field_hz.data != 0
    if period_hz:
        field_hz = field_hz.with_data(unwrap_phase(field_hz.data, period_hz, intensity.data * mask))
    return smooth_field(field_hz, mask, device)


def estimate_wrapping_period(values: np.ndarray) -> float | None:
    """Return the range of `values` if they contain phase wraps, else None."""
    value_range = float(np.ptp(values))
    measured = np.where(values == 0, np.nan, values)  # a step onto a masked voxel is no wrap
    steps = (np.abs(np.diff(measured, axis=axis)) for axis in range(3))
    wrap_count = sum(np.count_nonzero(step > WRAP_FRACTION * value_range) for step in steps)
    return value_range if wrap_count >= MIN_WRAP_COUNT else None


def unwrap_phase(values: np.ndarray, period: float, magnitude: np.ndarray) -> np.ndarray:
    """Unwrap `values` by multiples of `period`, in the voxels with nonzero `magnitude`.

    Unwrapping follows a minimum spanning tree whose edge cost increases with the phase difference
    and decreases with the magnitude. Noisy voxels are therefore leaves, and propagate no errors.
    """
    cycles, intensity = values.ravel() / period, magnitude.ravel() / magnitude.max()
    start, end = _find_neighbor_pairs(magnitude > 0)
    step = cycles[end] - cycles[start]
    cost = (np.abs(step - step.round()) + 0.01) / np.minimum(intensity[start], intensity[end])
    tree = minimum_spanning_tree(coo_array((cost, (start, end)), shape=(len(cycles),) * 2))
    root = ndimage.uniform_filter(magnitude, 5).ravel() * (intensity > 0)
    _, parent = breadth_first_order(tree, root.argmax(), directed=False)
    parent = np.where(parent < 0, np.arange(len(cycles)), parent)

    wraps = (cycles[parent] - cycles).round()
    while (parent != parent[parent]).any():  # pointer jumping: doubles the summed path length
        wraps, parent = wraps + wraps[parent], parent[parent]
    return values + period * wraps.reshape(values.shape)


def smooth_field(field_hz: Volume, mask: np.ndarray, device: torch.device | str = "cpu") -> Volume:
    """Despike and smooth a field, and extrapolate it beyond `mask`.

    The median is subtracted: the scanner adjusts its center frequency for each scan, and an offset
    causes only a translation.
    """
    centered = (field_hz.data - np.median(field_hz.data[mask])).astype(np.float32)
    nearest = ndimage.distance_transform_edt(~mask, return_distances=False, return_indices=True)
    inliers = mask & (abs(centered - ndimage.median_filter(centered[tuple(nearest)], 3)) < SPIKE_HZ)
    weighted = torch.tensor(np.stack([centered * inliers, inliers]), device=device)
    smoothed = [
        weight_factor * gaussian_filter(weighted, sigma_mm / field_hz.voxel_mm)
        for sigma_mm, weight_factor in SMOOTHING_KERNELS
    ]
    total, weight = torch.stack(smoothed).sum(0)
    return field_hz.with_data((total / (weight + 1e-12)).cpu().numpy())


def _find_neighbor_pairs(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices of all pairs of face-adjacent voxels in `mask`."""
    index = np.where(mask, np.arange(mask.size, dtype=np.int32).reshape(mask.shape), -1)
    axis_views = (np.moveaxis(index, axis, 0) for axis in range(3))
    pairs = np.hstack([[indices[:-1].ravel(), indices[1:].ravel()] for indices in axis_views])
    return tuple(pairs[:, (pairs >= 0).all(axis=0)])
