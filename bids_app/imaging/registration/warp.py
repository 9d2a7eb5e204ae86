"""Greedy diffeomorphic registration by composition of smoothed local-correlation gradients.

Displacements are (3, x, y, z) tensors, in voxels of the grid on which they are defined.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from bids_app.imaging.filters import (
    box_filter,
    build_gaussian_matrices,
    filter_axes,
    gaussian_filter,
)
from bids_app.imaging.sampling import build_voxel_grid, sample_image

WINDOW_RADIUS = 2  # voxels
NOISE_VARIANCE = 1e-3  # for intensities of about 1; downweights windows of lower variance
MOMENTUM = 0.5  # accelerates convergence along directions of low curvature
MIN_JACOBIAN = 0.1  # below this, the inverse is ill-conditioned
FIELD_MM = 3.0  # the updates are smooth, so finer images need no finer field
INVERSE_ITERATIONS = (8, 2)  # at half resolution, then at full resolution


@dataclass(frozen=True)
class WarpLevel:
    """One resolution level. `step` and the two Gaussian sigmas are in voxels of the level."""

    voxel_mm: float
    iterations: int
    step: float = 0.8
    step_sigma: float = 1.7
    field_sigma: float = 0.7


def refine_displacement(
    displacement: Tensor, fixed: Tensor, moving: Tensor, weights: Tensor, level: WarpLevel
) -> Tensor:
    """Optimize a displacement `u` so that `moving(x + u(x))` matches `fixed(x)`.

    Parameters
    ----------
    displacement : Tensor, shape (3, i, j, k)
        Initial field, at any resolution, with the field of view of the images.
    fixed, moving : Tensor, shape (x, y, z)
        Images on one grid.
    weights : Tensor, shape (x, y, z)
        Weight of each voxel of `fixed`, from 0 to 1.
    level : WarpLevel
        Optimizer parameters.

    Returns
    -------
    Tensor
        The refined field, on a grid no finer than `FIELD_MM`.
    """
    zoom = min(1, level.voxel_mm / FIELD_MM)
    shape = [round(zoom * size) for size in fixed.shape]
    displacement = resize_displacement(displacement, shape)
    grid, nodes = build_voxel_grid(fixed.shape, fixed.device), build_voxel_grid(shape, fixed.device)
    smoothing_matrices = build_gaussian_matrices(fixed, level.step_sigma, shape)
    fixed_mean, fixed_square = box_filter(torch.stack([fixed, fixed**2]), WINDOW_RADIUS)
    fixed_variance = fixed_square - fixed_mean**2 + NOISE_VARIANCE
    weights = weights * box_filter(weights, WINDOW_RADIUS) ** 4  # windows overlap excluded voxels
    weights, direction = weights / fixed_variance, torch.zeros_like(displacement)
    for _ in range(level.iterations):
        warped = _sample_displaced(
            moving[None], grid, resize_displacement(displacement, moving.shape)
        )[0]
        moments = torch.stack([warped, warped**2, warped * fixed])
        mean, square, cross = box_filter(moments, WINDOW_RADIUS)
        covariance = cross - mean * fixed_mean
        slope = covariance / (square - mean**2 + NOISE_VARIANCE)
        residual = fixed - fixed_mean - slope * (warped - mean)
        # Chain rule: d(squared local correlation) / d(warped) times the image gradient.
        gradient = weights * slope * residual * torch.stack(torch.gradient(warped))
        direction = MOMENTUM * direction + filter_axes(gradient, smoothing_matrices)
        max_norm = direction.square().sum(0).max().sqrt().clamp(min=1e-9)
        step = direction * (zoom * level.step / max_norm)
        composed = step + _sample_displaced(displacement, nodes, step)
        displacement = gaussian_filter(composed, zoom * level.field_sigma)
    return displacement


def resize_displacement(displacement: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the same displacement on a grid of `shape` over the same field of view."""
    zooms = np.divide(shape, displacement.shape[1:]).tolist()
    scaled = torch.stack(
        [component * zoom for component, zoom in zip(displacement, zooms, strict=True)]
    )
    return interpolate(scaled[None], tuple(shape), mode="trilinear")[0]


def compute_min_jacobian(displacement: Tensor) -> Tensor:
    """Return the minimum Jacobian determinant over each cell's corners; <= 0 indicates folding.

    Central differences would average over two cells, and miss folding in one of them.
    """
    edges = [displacement.diff(dim=axis + 1) for axis in range(3)]
    for axis, edge in enumerate(edges):
        edge[axis] += 1
    min_jacobian = displacement.new_tensor(torch.inf)
    for x, y, z in product([slice(None, -1), slice(1, None)], repeat=3):
        (a, b, c), (d, e, f), (g, h, i) = (
            edges[0][:, :, y, z],
            edges[1][:, x, :, z],
            edges[2][:, x, y],
        )
        min_jacobian = min_jacobian.minimum(
            a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)
        )
    return min_jacobian


def remove_folding(displacement: Tensor) -> Tensor:
    """Smooth a displacement locally until no Jacobian determinant is below `MIN_JACOBIAN`."""
    sigma = 1.5
    while (near_folding := compute_min_jacobian(displacement) < MIN_JACOBIAN).any():
        # Scaled so that an isolated cell is fully smoothed, with weights that decay around it.
        blend = gaussian_filter(pad(near_folding.float(), (0, 1) * 3), sigma) * 30 * sigma**3
        displacement = displacement.lerp(gaussian_filter(displacement, 1.0), blend.clamp(max=1))
        sigma += 0.5
    return displacement


def invert_displacement(displacement: Tensor) -> Tensor:
    """Return `v` such that `v(x) + u(x + v(x)) = 0`."""
    shape = displacement.shape[1:]
    coarse = resize_displacement(displacement, [(size + 1) // 2 for size in shape])
    inverse = _refine_inverse(-coarse, coarse, INVERSE_ITERATIONS[0])
    return _refine_inverse(resize_displacement(inverse, shape), displacement, INVERSE_ITERATIONS[1])


def _refine_inverse(inverse: Tensor, displacement: Tensor, iterations: int) -> Tensor:
    """Run voxelwise secant iterations."""
    grid = build_voxel_grid(displacement.shape[1:], displacement.device)
    error = inverse + _sample_displaced(displacement, grid, inverse)
    step_size = displacement.new_tensor(0.6)
    for _ in range(iterations):
        step = -step_size * error
        inverse = inverse + step
        change = inverse + _sample_displaced(displacement, grid, inverse) - error
        error = error + change
        step_size = ((step * change).sum(0) / (change.square().sum(0) + 1e-12)).clamp(0.3, 3)
    return inverse - step_size * error


def _sample_displaced(image: Tensor, grid: Tensor, displacement: Tensor) -> Tensor:
    return sample_image(image, grid + displacement.movedim(0, -1), outside="border")
