"""Resampling of a series with motion and distortion correction in a single interpolation."""

from dataclasses import dataclass
from functools import reduce
from itertools import product

import numpy as np
import torch
from nibabel.affines import voxel_sizes
from torch import Tensor

from bids_app.device import compute_batch_size
from bids_app.imaging.filters import FWHM_PER_SIGMA, gaussian_filter
from bids_app.imaging.grids import reorient_to_ras
from bids_app.imaging.sampling import (
    build_voxel_grid,
    compute_border_distance,
    sample_batch,
    sample_volume,
    transform_points,
)
from bids_app.imaging.volume import Series, Volume


@dataclass(frozen=True)
class SeriesResampler:
    """The voxel coordinates of fixed anatomical points in each volume of a series.

    Attributes
    ----------
    points : Tensor, shape (n, 3)
        World coordinates.
    to_voxels : ndarray, shape (volumes, 4, 4)
        Maps `points` to the voxel indices of each volume.
    shift : Tensor of shape (n, 3), or float
        Susceptibility displacement in voxels, added to these indices.
    jacobian : Tensor of shape (n,), or float
        Intensity modulation, by which the sampled values are multiplied.
    """

    points: Tensor
    to_voxels: np.ndarray
    shift: Tensor | float = 0.0
    jacobian: Tensor | float = 1.0

    def resample(self, series: Series, fwhm_mm: float = 0) -> np.ndarray:
        """Return the (volumes, n) values, optionally after smoothing each volume."""
        sigma = fwhm_mm / FWHM_PER_SIGMA / voxel_sizes(series.voxel_to_world)
        time_series = torch.empty(series.volume_count, len(self.points))
        # On a CPU, each thread samples whole volumes.
        batch_size = max(
            compute_batch_size(self.points.numel(), self.points.device), torch.get_num_threads()
        )
        for span, chunk in series.iterate_chunks():
            images = torch.as_tensor(chunk, device=self.points.device)
            images = gaussian_filter(images, sigma) if fwhm_mm else images
            tensors = time_series[span], images, torch.as_tensor(self.to_voxels[span])
            for rows, batch, matrices in zip(
                *(tensor.split(batch_size) for tensor in tensors), strict=True
            ):
                voxels = transform_points(matrices, self.points).add_(self.shift)
                values = sample_batch(batch[:, None], voxels, outside="border")
                rows[:] = self.jacobian * values[:, 0]
        return time_series.numpy()

    def compute_fov_mask(
        self, shape: tuple[int, ...], volume_selection: np.ndarray | slice
    ) -> np.ndarray:
        """Return which points are inside a grid of `shape` in every selected volume."""
        if not len(self.points):
            return np.zeros(0, bool)
        matrices = self.points.new_tensor(self.to_voxels[volume_selection])
        shift, mean_matrix = self.shift + torch.zeros_like(self.points), matrices.mean(0)
        # The bounding box's corners bound the motion, so test only points near the border.
        corners = torch.cartesian_prod(*torch.stack(self.points.aminmax(dim=0), dim=1))
        max_shift = transform_points(matrices - mean_matrix, corners).abs().max()
        distances = compute_border_distance(
            transform_points(mean_matrix, self.points) + shift, shape
        )
        near_border = distances < max_shift
        points, shift = self.points[near_border], shift[near_border]
        min_distances = (
            compute_border_distance(transform_points(batch, points) + shift, shape).amin(0)
            for batch in matrices.split(compute_batch_size(points.numel(), points.device))
        )
        distances[near_border] = reduce(torch.minimum, min_distances)
        return (distances > -0.5).cpu().numpy()


def get_grid_points_in_mask(
    mask: Volume, grid: Volume, grid_to_mask: np.ndarray, device: torch.device | str = "cpu"
) -> Tensor:
    """Return the voxel centers of `grid` that are inside `mask`.

    Parameters
    ----------
    mask : Volume
        Anatomical mask.
    grid : Volume
        Defines the voxel grid, which is extended beyond its field of view so that coverage can be
        computed.
    grid_to_mask : ndarray, shape (4, 4)
        Maps the world coordinates of `grid` to those of `mask`.
    device : torch.device or str
        Compute device.

    Returns
    -------
    Tensor, shape (n, 3)
        World coordinates of `mask`, in an order independent of the voxel order of `grid`.
    """
    grid_to_world = grid_to_mask @ reorient_to_ras(grid).voxel_to_world
    corners = np.array(list(product(*[(0, size) for size in mask.data.shape], [1])))
    box = (np.linalg.inv(grid_to_world) @ mask.voxel_to_world @ corners.T)[:3]
    low, high = np.floor(box.min(1)), np.ceil(box.max(1))
    voxels = build_voxel_grid(tuple((high - low).astype(int)), device).reshape(-1, 3)
    points = transform_points(grid_to_world, voxels + voxels.new_tensor(low))
    return points[sample_volume(mask, points, "nearest") > 0]
