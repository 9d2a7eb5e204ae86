"""Reorientation, cropping and resampling of voxel grids."""

import numpy as np
import torch
from nibabel import orientations
from nibabel.affines import from_matvec
from numpy.typing import ArrayLike
from torch import Tensor

from bids_app.imaging.filters import filter_axes
from bids_app.imaging.sampling import build_world_grid, sample_volume, to_tensor, transform_points
from bids_app.imaging.volume import Volume

MARGIN_MM = 10.0  # crop margin that contains the brain's border after smoothing or motion


def reorient_to_ras(volume: Volume) -> Volume:
    """Permute and flip the voxel axes to the orientation closest to RAS, without interpolation."""
    orientation = orientations.io_orientation(volume.voxel_to_world)
    to_original = orientations.inv_ornt_aff(orientation, volume.data.shape)
    data = orientations.apply_orientation(volume.data, orientation)
    return Volume(data, volume.voxel_to_world @ to_original)


def crop_to_mask(volume: Volume, mask: np.ndarray, margin_mm: float = 0) -> Volume:
    """Crop to the bounding box of `mask` plus `margin_mm`, clipped to the image."""
    margins = np.ceil(margin_mm / volume.voxel_mm - 0.01).astype(int)
    spans = [np.flatnonzero(mask.any(other_axes)) for other_axes in [(1, 2), (0, 2), (0, 1)]]
    box = tuple(slice(max(s[0] - m, 0), s[-1] + 1 + m) for s, m in zip(spans, margins, strict=True))
    to_original = from_matvec(np.eye(3), np.array([span.start for span in box], float))
    return Volume(np.ascontiguousarray(volume.data[box]), volume.voxel_to_world @ to_original)


def restore_grid(volume: Volume, original: Volume) -> Volume:
    """Invert `reorient_to_ras` and `crop_to_mask`: copy the voxels to the grid of `original`."""
    to_original = np.rint(np.linalg.inv(original.voxel_to_world) @ volume.voxel_to_world)
    data = orientations.apply_orientation(volume.data, orientations.io_orientation(to_original))
    ends = to_original @ np.array([[0, 0, 0, 1], [*np.subtract(volume.data.shape, 1), 1]]).T
    starts = ends[:3].min(1).astype(int)
    restored = np.zeros(original.data.shape, data.dtype, order="F")  # as NIfTI stores it
    restored[
        tuple(slice(start, start + size) for start, size in zip(starts, data.shape, strict=True))
    ] = data
    return original.with_data(restored)


def resize_affine(
    voxel_to_world: np.ndarray, old_shape: ArrayLike, new_shape: ArrayLike
) -> np.ndarray:
    """Return the affine of a grid of `new_shape` with the field of view of `old_shape`."""
    zooms = np.divide(old_shape, new_shape)
    return voxel_to_world @ from_matvec(np.diag(zooms), (zooms - 1) / 2)


def resample_to_voxel_size(
    volume: Volume, voxel_mm: float | np.ndarray, smoothing_mm: float = 0
) -> Volume:
    """Resample to another voxel size with anti-aliasing, preserving the field of view.

    Parameters
    ----------
    volume : Volume
        Input image.
    voxel_mm : float or ndarray of shape (3,)
        Target voxel size; adjusted so that the field of view is a whole number of voxels.
    smoothing_mm : float
        Minimum radius of the triangular smoothing kernel.

    Returns
    -------
    Volume
        float32 image.

    Examples
    --------
    >>> resample_to_voxel_size(Volume(np.ones((8, 8, 8)), np.eye(4)), 2.0).data.shape
    (4, 4, 4)
    """
    old_shape = np.array(volume.data.shape)
    new_shape = np.maximum(np.rint(old_shape * volume.voxel_mm / voxel_mm), 2).astype(int)
    radii = np.maximum(old_shape / new_shape, smoothing_mm / volume.voxel_mm)
    image = to_tensor(volume.data)
    data = filter_axes(
        image,
        [_build_resampling_matrix(*axis) for axis in zip(old_shape, new_shape, radii, strict=True)],
    )
    return Volume(data.numpy(), resize_affine(volume.voxel_to_world, old_shape, new_shape))


def resample_mask(mask: Volume, grid: Volume) -> Volume:
    """Binarize `mask` at 0 and resample it to `grid`."""
    inside = mask.with_data(mask.data > 0)
    return grid.with_data(sample_volume(inside, build_world_grid(grid)).numpy() >= 0.5)


def get_mask_coordinates(mask: Volume, device: torch.device | str = "cpu") -> Tensor:
    """Return the (n, 3) world coordinates of the voxels that `data[mask.data]` selects."""
    voxels = torch.as_tensor(np.ascontiguousarray(mask.data), device=device).nonzero()
    return transform_points(mask.voxel_to_world, voxels.float())


def unmask_values(mask: Volume, values: np.ndarray) -> Volume:
    """Return a volume with `values` inside `mask` and 0 elsewhere."""
    data = np.zeros(mask.data.shape, values.dtype)
    data[mask.data] = values
    return mask.with_data(data)


def compute_volume_ml(mask: Volume) -> float:
    """Return the volume of the nonzero voxels in milliliters."""
    return float(np.count_nonzero(mask.data) * abs(np.linalg.det(mask.voxel_to_world)) / 1000)


def _build_resampling_matrix(old_size: int, new_size: int, radius: float) -> Tensor:
    """Smooth on the input grid, then interpolate: a single wide kernel would shift some voxels."""
    voxels = torch.arange(old_size)
    centers = (torch.arange(new_size) + 0.5) * old_size / new_size - 0.5
    smoothing = _build_triangular_kernel(voxels, voxels, max(radius**2 - 1, 1) ** 0.5)
    return _build_triangular_kernel(centers, voxels, 1) @ smoothing


def _build_triangular_kernel(centers: Tensor, voxels: Tensor, radius: float) -> Tensor:
    kernel = (1 - (centers[:, None] - voxels).abs() / radius).clamp(min=0)
    return kernel / kernel.sum(1, keepdim=True)
