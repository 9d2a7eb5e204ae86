"""Field estimation from two images with opposite phase encoding (PEPOLAR).

The model is that of Andersson, Skare and Ashburner (2003). The displacement is a cosine expansion,
fitted from coarse to fine by Gauss-Newton jointly with the head motion between the images. In that
basis the roughness penalty is diagonal, which also gives a good diagonal preconditioner.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from bids_app.imaging.distortion.displacement import PhaseEncoding
from bids_app.imaging.filters import filter_axes, gaussian_filter
from bids_app.imaging.grids import crop_to_mask, resample_to_voxel_size
from bids_app.imaging.sampling import (
    build_world_grid,
    compute_border_distance,
    sample_image,
    sample_volume,
    to_tensor,
    transform_points,
)
from bids_app.imaging.volume import Volume

# Each level: voxel size in mm, smoothing sigma in mm, and maximum number of iterations.
LEVELS = ((10.0, 8.0, 8), (6.0, 4.0, 6), (4.0, 2.0, 4), (3.0, 1.0, 3))
VOXELS_PER_COSINE = 1.5
MEMBRANE_WEIGHT = 0.01  # penalty on the squared first derivatives
BENDING_WEIGHT_MM2 = 1.0  # penalty on the squared second derivatives
MARGIN_MM = 15.0  # crop margin, for tissue that is displaced in the first image
BIAS_SIGMA_MM = 8.0  # residuals are relative to the intensity smoothed at this scale
CG_ITERATION_COUNT = 8
STEP_SIZES = (1, 0.5, 0.25, 0.125)  # backtracking line search
COST_TOLERANCE = 0.005  # relative cost reduction below which a level has converged


@dataclass(frozen=True)
class PepolarField:
    """The field and the mean undistorted image, at the head position of the first image.

    `correlation` is that of the two undistorted images, inside the head.
    """

    field_hz: Volume
    image: Volume
    correlation: float


def estimate_pepolar_field(
    images: Sequence[Volume], encodings: Sequence[PhaseEncoding], device: torch.device | str = "cpu"
) -> PepolarField:
    """Estimate the off-resonance field from a pair of images.

    Parameters
    ----------
    images : sequence of two Volume
        Images of one contrast, on any grids.
    encodings : sequence of two PhaseEncoding
        Their phase encodings, which must differ in direction.
    device : torch.device or str
        Compute device.

    Returns
    -------
    PepolarField
    """
    images = _normalize_intensities(*images)
    cropped = crop_to_mask(images[0], images[0].data > 0.5, MARGIN_MM)
    mm_per_hz = np.mean([np.linalg.norm(encoding.mm_per_hz) for encoding in encodings])
    directions = np.array([encoding.mm_per_hz for encoding in encodings]) / mm_per_hz

    coefficients, motion = torch.zeros(1, 1, 1, device=device), torch.zeros(6, device=device)
    for voxel_mm, blur_mm, iteration_count in LEVELS:
        grid = resample_to_voxel_size(cropped, np.maximum(voxel_mm, cropped.voxel_mm))
        level = _ResolutionLevel(grid, images, directions, blur_mm, device)
        coefficients, motion = level.minimize_cost(coefficients, motion, iteration_count)

    fitted = level.evaluate(coefficients, motion)
    return PepolarField(
        grid.with_data(filter_axes(coefficients, level.bases).cpu().numpy() / float(mm_per_hz)),
        grid.with_data(fitted.corrected.mean(0).cpu().numpy()),
        fitted.compute_correlation(),
    )


@dataclass(frozen=True)
class _WarpedPair:
    """Both images at one estimate: (2, x, y, z), with world gradients of (2, 3, x, y, z)."""

    values: Tensor
    gradients: Tensor
    jacobians: Tensor
    overlap: Tensor

    @property
    def corrected(self) -> Tensor:
        return self.values * self.jacobians

    def compute_correlation(self) -> float:
        head_mask = self.overlap & (self.corrected.mean(0) > 0.25)
        return torch.corrcoef(self.corrected[:, head_mask])[0, 1].item()


class _ResolutionLevel:
    """The least-squares problem on one grid. The displacement is in mm along `directions`."""

    def __init__(
        self,
        grid: Volume,
        images: Sequence[Volume],
        directions: np.ndarray,
        blur_mm: float,
        device: torch.device | str,
    ) -> None:
        self.points = build_world_grid(grid, device)
        self.offsets = self.points - self.points.mean((0, 1, 2))
        self.directions = self.points.new_tensor(directions)
        self.to_voxels = [np.linalg.inv(image.voxel_to_world) for image in images]
        self.images = [_stack_with_gradient(image, blur_mm, device) for image in images]

        self.bases, derivatives, frequencies = zip(
            *(_build_cosine_basis(size, device) for size in grid.data.shape), strict=True
        )
        along_axes = directions @ np.linalg.inv(grid.voxel_to_world[:3, :3]).T
        axes = np.flatnonzero(abs(along_axes).max(0) > 1e-3 * abs(along_axes).max())
        self.voxel_directions = self.points.new_tensor(along_axes[:, axes])
        self.derivative_bases = [
            [*self.bases[:axis], derivatives[axis], *self.bases[axis + 1 :]] for axis in axes
        ]
        squared_frequencies = torch.stack(torch.meshgrid(*frequencies, indexing="ij"), dim=-1) ** 2
        curvature = squared_frequencies @ squared_frequencies.new_tensor(grid.voxel_mm**-2)
        self.penalty = MEMBRANE_WEIGHT * curvature + BENDING_WEIGHT_MM2 * curvature**2
        self.derivative_powers = squared_frequencies[..., axes]

        local_intensity = gaussian_filter(
            self.points.new_tensor(grid.data), BIAS_SIGMA_MM / grid.voxel_mm
        )
        self.weights = 1 / (local_intensity.clamp(min=0) + 0.3) / grid.data.size**0.5

    def evaluate(self, coefficients: Tensor, motion: Tensor) -> _WarpedPair:
        """Sample both images at the displaced grid points, the second after `motion`."""
        rotation_shift = torch.linalg.cross(motion[3:].expand_as(self.offsets), self.offsets)
        positions = (self.points, self.points + motion[:3] + rotation_shift)
        displacement = filter_axes(coefficients, self.bases)[..., None]
        samples, fov_masks = [], []
        for image, matrix, position, direction in zip(
            self.images, self.to_voxels, positions, self.directions, strict=True
        ):
            voxels = transform_points(matrix, position + displacement * direction)
            fov_masks.append(compute_border_distance(voxels, image.shape[1:]) > -0.25)
            samples.append(sample_image(image, voxels, outside="border"))
        derivatives = torch.stack(
            [filter_axes(coefficients, bases) for bases in self.derivative_bases]
        )
        stacked, overlap = torch.stack(samples), fov_masks[0] & fov_masks[1]
        jacobians = 1 + torch.tensordot(self.voxel_directions, derivatives, 1)
        return _WarpedPair(stacked[:, 0], stacked[:, 1:], jacobians, overlap)

    def minimize_cost(
        self, coefficients: Tensor, motion: Tensor, iteration_count: int
    ) -> tuple[Tensor, Tensor]:
        """Run Gauss-Newton iterations from a coarser level's estimate until convergence."""
        padding = np.subtract(self.penalty.shape, coefficients.shape)
        coefficients = pad(
            coefficients, [side for increase in padding[::-1] for side in (0, increase)]
        )
        state = self.evaluate(coefficients, motion)
        for _ in range(iteration_count):
            weights = self.weights * state.overlap
            cost = self._compute_cost(state, weights, coefficients)
            update, motion_update = self._compute_step(state, weights, coefficients)
            for step_size in STEP_SIZES:
                trial = coefficients + step_size * update, motion + step_size * motion_update
                state = self.evaluate(*trial)
                if (trial_cost := self._compute_cost(state, weights, trial[0])) < cost:
                    coefficients, motion = trial
                    break
            if trial_cost > (1 - COST_TOLERANCE) * cost:
                break
        return coefficients, motion

    def _compute_cost(self, state: _WarpedPair, weights: Tensor, coefficients: Tensor) -> float:
        residual = weights * state.corrected.diff(dim=0)
        return (residual.square().sum() + (self.penalty * coefficients**2).sum()).item()

    def _compute_step(
        self, state: _WarpedPair, weights: Tensor, coefficients: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Solve the linearized problem, with the six motion parameters projected out."""
        gradients = state.gradients * (weights * state.jacobians)[:, None]
        shift_terms = torch.einsum("ka,kaxyz->kxyz", self.directions, gradients).diff(dim=0)
        derivative_terms = torch.einsum(
            "ka,kxyz->kaxyz", self.voxel_directions, weights * state.values
        ).diff(dim=0)[0]
        factors = [*shift_terms, *derivative_terms]
        terms = list(zip(factors, [self.bases, *self.derivative_bases], strict=True))
        motion_jacobian = self._compute_motion_jacobian(gradients[1].movedim(0, -1))
        inverse = torch.linalg.pinv(
            (motion_jacobian @ motion_jacobian.T).double(), rtol=1e-9
        ).float()

        def apply_jacobian(update: Tensor) -> Tensor:
            return reduce(add, (factor * filter_axes(update, bases) for factor, bases in terms))

        def fit_motion(residual: Tensor) -> Tensor:
            return inverse @ (motion_jacobian @ residual.flatten())

        def apply_transpose(residual: Tensor) -> Tensor:
            projected = residual - (fit_motion(residual) @ motion_jacobian).view_as(residual)
            parts = (
                filter_axes(factor * projected, [b.T for b in bases]) for factor, bases in terms
            )
            return reduce(add, parts)

        residual = weights * state.corrected.diff(dim=0)[0]
        diagonal = (
            shift_terms.square().sum()
            + self.derivative_powers @ derivative_terms.square().sum((1, 2, 3))
        )
        update = _solve_conjugate_gradient(
            lambda update: apply_transpose(apply_jacobian(update)) + self.penalty * update,
            -apply_transpose(residual) - self.penalty * coefficients,
            diagonal + self.penalty,
        )
        return update, -fit_motion(residual + apply_jacobian(update))

    def _compute_motion_jacobian(self, gradient: Tensor) -> Tensor:
        """Return the (6, voxels) derivatives of the residual by translation and rotation.

        Translation along the phase-encoding axis is excluded: it equals a frequency offset.
        """
        direction = normalize(self.directions.diff(dim=0))[0]
        orthogonal = gradient - (gradient @ direction)[..., None] * direction
        columns = torch.cat([orthogonal, torch.linalg.cross(self.offsets, gradient)], dim=-1)
        return columns.reshape(-1, 6).T.contiguous()


def _solve_conjugate_gradient(
    multiply: Callable[[Tensor], Tensor], residual: Tensor, diagonal: Tensor
) -> Tensor:
    solution, direction, previous_norm = 0 * residual, 0 * residual, residual.new_ones(())
    for _ in range(CG_ITERATION_COUNT):
        squared_norm = (residual**2 / diagonal).sum() + 1e-30
        direction = residual / diagonal + squared_norm / previous_norm * direction
        previous_norm = squared_norm
        product = multiply(direction)
        step = squared_norm / ((direction * product).sum() + 1e-30)
        solution, residual = solution + step * direction, residual - step * product
    return solution


def _build_cosine_basis(size: int, device: torch.device | str) -> tuple[Tensor, Tensor, Tensor]:
    """Return (voxels, cosines) of unit mean square, their derivatives, and radians per voxel."""
    frequencies = (
        torch.arange(max(2, round(size / VOXELS_PER_COSINE)), device=device) * np.pi / size
    )
    angles = (torch.arange(size, device=device)[:, None] + 0.5) * frequencies
    scale = torch.where(frequencies > 0, 2**0.5, 1)
    return scale * angles.cos(), -scale * frequencies * angles.sin(), frequencies


def _stack_with_gradient(volume: Volume, blur_mm: float, device: torch.device | str) -> Tensor:
    image = gaussian_filter(to_tensor(volume.data, device), blur_mm / volume.voxel_mm)
    to_world = image.new_tensor(np.linalg.inv(volume.voxel_to_world[:3, :3]).T)
    return torch.cat(
        [image[None], torch.tensordot(to_world, torch.stack(torch.gradient(image)), 1)]
    )


def _normalize_intensities(first: Volume, second: Volume) -> list[Volume]:
    """Scale both images to about 1 in the head. Distortion conserves the total signal."""
    points = build_world_grid(first)
    coverage = sample_volume(second.with_data(np.ones_like(second.data)), points).numpy()
    ratio = sample_volume(second, points).sum().item() / (first.data * coverage).sum()
    median = np.median(first.data[first.data > first.data.mean()])
    return [first.with_data(first.data / median), second.with_data(second.data / median / ratio)]
