"""Image interpolation at arbitrary points, which are (..., 3) tensors on the compute device.

The points created here store each coordinate contiguously, which vectorizes their arithmetic.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample, pad

from bids_app.imaging.volume import Volume

Interpolation = Literal["bilinear", "nearest"]
PaddingMode = Literal["zeros", "border"]


def to_tensor(data: np.ndarray, device: torch.device | str = "cpu") -> Tensor:
    """Convert an array to a contiguous float32 tensor, copying only if necessary."""
    return torch.as_tensor(np.ascontiguousarray(data, np.float32), device=device)


def transform_points(matrix: Tensor | np.ndarray, points: Tensor) -> Tensor:
    """Apply a 4 x 4 matrix to (..., 3) points, or (batch, 4, 4) matrices to (points, 3)."""
    matrix = torch.as_tensor(matrix, dtype=points.dtype, device=points.device)
    transformed = (matrix[..., :3, :3] @ points.reshape(-1, 3).T).add_(matrix[..., :3, 3:])
    return transformed.mT.reshape(*matrix.shape[:-2], *points.shape)


def build_voxel_grid(shape: Sequence[int], device: torch.device | str = "cpu") -> Tensor:
    """Return every voxel's indices, as (x, y, z, 3)."""
    axes = [torch.arange(size, dtype=torch.float32, device=device) for size in shape]
    return torch.stack(torch.meshgrid(*axes, indexing="ij")).movedim(0, -1)


def build_world_grid(volume: Volume, device: torch.device | str = "cpu") -> Tensor:
    """Return every voxel's world coordinates, as (x, y, z, 3)."""
    return transform_points(volume.voxel_to_world, build_voxel_grid(volume.data.shape[:3], device))


def compute_border_distance(voxels: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the distance in voxels from (..., 3) indices to the border of a grid of `shape`."""
    x, y, z = (
        index.minimum(size - 1 - index)
        for index, size in zip(voxels.unbind(-1), shape, strict=True)
    )
    return x.minimum(y).minimum(z)


def sample_batch(
    images: Tensor, voxels: Tensor, mode: Interpolation = "bilinear", outside: PaddingMode = "zeros"
) -> Tensor:
    """Interpolate (batch, channels, x, y, z) images at (batch, points, 3) voxel indices.

    Returns a tensor of shape (batch, channels, points).
    """
    size = voxels.new_tensor(images.shape[2:])
    grid = torch.addcmul(1 / size - 1, voxels, 2 / size)[:, None, None]
    reversed_axes = images.permute(0, 1, 4, 3, 2)  # grid_sample takes points as (z, y, x)
    return grid_sample(reversed_axes, grid, mode, outside, align_corners=False)[:, :, 0, 0]


def sample_image(
    image: Tensor, voxels: Tensor, mode: Interpolation = "bilinear", outside: PaddingMode = "zeros"
) -> Tensor:
    """Interpolate a (channels, x, y, z) image at (..., 3) voxel indices, giving (channels, ...)."""
    points = voxels.reshape(-1, 3).T
    thread_count = torch.get_num_threads()  # on a CPU, grid_sample threads over the batch alone
    point_count = points.shape[1]
    batch = (
        pad(points, (0, -point_count % thread_count)).reshape(3, thread_count, -1).movedim(0, -1)
    )
    values = sample_batch(image.expand(thread_count, *image.shape), batch, mode, outside)
    values = values.transpose(0, 1).flatten(1)[:, :point_count]
    return values.reshape(len(image), *voxels.shape[:-1])


def sample_volume(
    volume: Volume, points: Tensor, mode: Interpolation = "bilinear", outside: PaddingMode = "zeros"
) -> Tensor:
    """Interpolate a volume at world coordinates.

    Parameters
    ----------
    volume : Volume
        Input image.
    points : Tensor, shape (..., 3)
        World coordinates in mm.
    mode : {"bilinear", "nearest"}
        Interpolation; "bilinear" is trilinear, as in `grid_sample`.
    outside : {"zeros", "border"}
        Padding beyond the field of view.

    Returns
    -------
    Tensor, shape (...)

    Examples
    --------
    >>> volume = Volume(np.arange(8).reshape(2, 2, 2), np.eye(4))
    >>> sample_volume(volume, torch.tensor([[0.5, 0.5, 0.5]]))
    tensor([3.5000])
    """
    image = to_tensor(volume.data, points.device)
    voxels = transform_points(np.linalg.inv(volume.voxel_to_world), points)
    return sample_image(image[None], voxels, mode, outside)[0]
