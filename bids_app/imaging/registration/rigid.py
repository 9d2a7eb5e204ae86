"""Gauss-Newton refinement of rigid transforms between images of similar contrast.

The updates are inverse compositional (Baker and Matthews, 2004): the target is differentiated once,
and an iteration costs one interpolation and one small linear solve per image, in a batch.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from bids_app.imaging.sampling import (
    compute_border_distance,
    sample_batch,
    sample_image,
    transform_points,
)

CANDIDATES_PER_SAMPLE = 8
GAIN_DEGREE = 2  # degree of the polynomial gain that separates activation and bias from motion
MAX_ITERATIONS = 20
OUTLIER_DEVIATIONS = 3  # multiple of the mean absolute residual that halves a sample's weight
HEAD_RADIUS_MM = 50  # converts a rotation to a displacement (Power et al., 2012)


@dataclass(frozen=True)
class EdgeSamples:
    """(points, 3) world coordinates, and the (points, terms) design matrix of their intensities.

    The terms are three translations, three rotations about the centroid, gains and an intercept.
    """

    points: Tensor
    design: Tensor


def generate_sample_points(
    shape: tuple[int, ...], voxel_to_world: np.ndarray, count: int, device: torch.device | str
) -> Tensor:
    """Return (count, 3) quasi-random world points in the bounding box of a grid.

    They are independent of the voxel order, and off the grid, so interpolation favors no position.
    """
    corners = torch.tensor(list(product(*[(0.0, size - 1.0) for size in shape])))
    low, high = transform_points(voxel_to_world, corners).aminmax(dim=0)
    return (low + (high - low) * SobolEngine(3).draw(count)).to(device)


def select_edge_samples(
    target: Tensor, voxel_to_world: np.ndarray, candidates: Tensor, count: int
) -> EdgeSamples:
    """Select the `count` (points, 3) `candidates` with the largest gradient in `target`."""
    to_voxels = np.linalg.inv(voxel_to_world)
    voxels = transform_points(to_voxels, candidates)
    channels = torch.stack([target, *torch.gradient(target)])
    sampled = (
        sample_image(channels, voxels).T
        * _compute_border_weights(voxels, target.shape)[:, None].floor()
    )
    gradients = sampled[:, 1:] @ voxels.new_tensor(to_voxels[:3, :3])
    selected = gradients.norm(dim=1).topk(min(count, len(candidates))).indices
    selected = selected[gradients[selected].any(dim=1)].sort().values
    points, gradients, values = candidates[selected], gradients[selected], sampled[selected, :1]
    offsets = (points - points.mean(0)) / HEAD_RADIUS_MM
    powers = [
        power for power in product(range(GAIN_DEGREE + 1), repeat=3) if sum(power) <= GAIN_DEGREE
    ]
    gains = values * (offsets[:, None] ** offsets.new_tensor(powers)).prod(2)
    design = torch.cat([gradients, torch.linalg.cross(offsets, gradients), gains], dim=1)
    return EdgeSamples(points, torch.cat([design / target.std(), torch.ones_like(values)], dim=1))


def refine_rigid(
    samples: EdgeSamples,
    voxel_to_world: np.ndarray,
    images: Tensor,
    target_to_images: Tensor,
    tolerance_mm: float,
) -> Tensor:
    """Refine the rigid transforms of a batch of images.

    Parameters
    ----------
    samples : EdgeSamples
        Samples of the target image.
    voxel_to_world : ndarray, shape (4, 4)
        Affine of `images`.
    images : Tensor, shape (batch, x, y, z)
        Moving images.
    target_to_images : Tensor of float64, shape (batch, 4, 4)
        Initial world-to-world transforms.
    tolerance_mm : float
        An image stops at its first step below this, independently of the rest of the batch.

    Returns
    -------
    Tensor of float64, shape (batch, 4, 4)
    """
    design = samples.design
    to_voxels = target_to_images.new_tensor(np.linalg.inv(voxel_to_world))
    center = samples.points.mean(0).double()
    ridge = 1e-6 * torch.eye(design.shape[1]).to(center)  # a blank image gets no update
    robust_weights = design.new_ones(1)
    is_active = design.new_ones(len(images), 1, dtype=torch.bool)
    for _ in range(MAX_ITERATIONS):
        voxels = transform_points(to_voxels @ target_to_images, samples.points)
        values = sample_batch(images[:, None], voxels, outside="border")[:, 0]
        weights = _compute_border_weights(voxels, images.shape[1:]) * robust_weights
        normal = ((weights[:, None] * design.T) @ design).double() + ridge
        coefficients = torch.linalg.solve_ex(
            normal, (weights * values).double() @ design.double()
        ).result
        step = (coefficients[:, :6] / coefficients[:, 6:7]).nan_to_num(0, 0, 0).clamp(
            -5, 5
        ) * is_active
        target_to_images = target_to_images @ _build_rigid_matrices(-step, center)
        is_active = step.abs().amax(1, keepdim=True) >= tolerance_mm
        if not is_active.any():
            break
        robust_weights = _compute_cauchy_weights(values - coefficients.float() @ design.T)
    return target_to_images


def _compute_border_weights(voxels: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Downweight the border voxels, where the smoothing kernel is truncated."""
    return (compute_border_distance(voxels, shape) - 0.5).clamp(0, 1)


def _compute_cauchy_weights(residuals: Tensor) -> Tensor:
    scale = OUTLIER_DEVIATIONS * residuals.abs().mean(1, keepdim=True) + 1e-12
    return 1 / (1 + (residuals / scale).square())


def _build_rigid_matrices(steps: Tensor, center: Tensor) -> Tensor:
    """Convert (batch, 6) parameter updates to (batch, 4, 4) matrices."""
    angles = steps[:, 3:] / HEAD_RADIUS_MM
    twist = steps.new_zeros(len(steps), 4, 4)
    twist[:, :3, :3] = torch.linalg.cross(torch.eye(3).to(steps)[None], angles[:, None])
    twist[:, :3, 3] = steps[:, :3] - twist[:, :3, :3] @ center
    return torch.linalg.matrix_exp(twist)
