"""Separable filters as three matrix products, which a CPU runs far faster than `conv3d`."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

FWHM_PER_SIGMA = 2.3548


def filter_axes(images: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Multiply each of the last three axes of `images` by its (output, input) matrix."""
    along_x, along_y, along_z = matrices
    images = along_y @ (images @ along_z.T)
    return (along_x @ images.flatten(-2)).unflatten(-1, images.shape[-2:])


def gaussian_filter(images: Tensor, sigma_voxels: float | np.ndarray) -> Tensor:
    """Smooth images with a Gaussian kernel, renormalized to sum to 1 at the image border.

    Parameters
    ----------
    images : Tensor, shape (..., x, y, z)
        Floating-point images.
    sigma_voxels : float or ndarray of shape (3,)
        Standard deviation of the kernel, in voxels.

    Returns
    -------
    Tensor, shape (..., x, y, z)
    """
    return filter_axes(images, build_gaussian_matrices(images, sigma_voxels, images.shape[-3:]))


def build_gaussian_matrices(
    images: Tensor, sigma_voxels: float | np.ndarray, shape: Sequence[int]
) -> list[Tensor]:
    """Return the matrices that smooth images onto a grid of `shape` with the same field of view."""
    sigmas = np.maximum(np.broadcast_to(sigma_voxels, 3), 1e-3).tolist()
    scaled = [
        distances / sigma
        for distances, sigma in zip(_iterate_distances(images, shape), sigmas, strict=True)
    ]
    # Truncate at 4 sigma: larger distances give denormal numbers, which are slow on a CPU.
    return [_normalize_rows(torch.exp(-0.5 * z**2) * (z <= 4)) for z in scaled]


def box_filter(images: Tensor, radius_voxels: int) -> Tensor:
    """Average (..., x, y, z) images over a cube around each voxel."""
    distances = _iterate_distances(images, images.shape[-3:])
    boxes = [_normalize_rows((distance <= radius_voxels).to(images)) for distance in distances]
    return filter_axes(images, boxes)


def _iterate_distances(images: Tensor, shape: Sequence[int]) -> Iterator[Tensor]:
    """Yield each axis's (output, input) distances between voxel centers, in input voxels."""
    centers = partial(torch.arange, 0.5, dtype=images.dtype, device=images.device)
    for input_size, output_size in zip(images.shape[-3:], shape, strict=True):
        yield (
            centers(output_size)[:, None] * (input_size / output_size) - centers(input_size)
        ).abs()


def _normalize_rows(kernel: Tensor) -> Tensor:
    return kernel / kernel.sum(1, keepdim=True)
