"""Up to three fiber orientations per voxel, by non-negative spherical deconvolution.

A voxel's signal is modeled as a weighted sum of the single-fiber response along many axes and of
isotropic compartments. All voxels are solved together, by matrix products only. Each lobe of the
weights is one fiber.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import least_squares
from torch import Tensor
from torch.nn.functional import normalize

from bids_app.device import compute_batch_size
from bids_app.diffusion.gradients import GradientTable, generate_hemisphere_directions
from bids_app.diffusion.tensor import TensorFit

# Resolving two fibers requires spherical harmonics of order 4, and three of order 6.
MIN_DIRECTIONS = {1: 6, 2: 15, 3: 28}
RESPONSE_VOXELS = 300  # few enough that all are single-fiber voxels
AXIS_COUNT = 125  # 13 degrees apart; 128 weights with the isotropic compartments
ISOTROPIC_DIFFUSIVITIES = (0.0, 0.8, 3.0)  # µm²/ms: noise floor, gray matter, CSF
RIDGE = 0.1  # distributes a lobe over neighboring axes, which reduces sensitivity to noise
PENALTY = 0.8  # ADMM penalty; it and RELAXATION affect only the rate of convergence
RELAXATION = 1.8
ITERATIONS = 14
LOBE_DEGREES = 32  # contains a whole lobe, and little of another at 60 degrees
MIN_FRACTION = 0.15  # relative to a single-fiber voxel
# Relative to the largest lobe; noise causes side lobes up to this size.
MIN_RELATIVE_FRACTION = 0.25


@dataclass(frozen=True)
class ResponseFunction:
    """The single-fiber signal: a stick and a cylindrical tensor, with diffusivities in µm²/ms.

    It is continuous in b, so it applies to single-shell, multi-shell and non-shelled data.
    """

    axial: float
    radial: float
    stick_fraction: float

    def __call__(self, bvals: np.ndarray, cosines: np.ndarray) -> np.ndarray:
        """Return the attenuation at these b-values and cosines between gradient and fiber."""
        parallel = np.exp(-bvals / 1000 * self.axial * cosines**2)
        perpendicular = np.exp(-bvals / 1000 * self.radial * (1 - cosines**2))
        return parallel * (self.stick_fraction + (1 - self.stick_fraction) * perpendicular)


@dataclass(frozen=True)
class Fibers:
    """The fibers of each voxel, in order of decreasing fraction.

    Attributes
    ----------
    axes : ndarray of shape (voxels, fibers, 3)
        Unit vectors in world space.
    fractions : ndarray of shape (voxels, fibers)
        0 where there is no fiber.
    dispersions : ndarray of shape (voxels, fibers)
        Standard deviation of each lobe, in radians.
    """

    axes: np.ndarray
    fractions: np.ndarray
    dispersions: np.ndarray


def get_max_fiber_count(gradients: GradientTable) -> int:
    """Return the number of fibers per voxel that the directions of `gradients` can resolve."""
    return sum(gradients.direction_count >= min_count for min_count in MIN_DIRECTIONS.values())


def select_response_voxels(b0: np.ndarray, tensors: TensorFit) -> np.ndarray:
    """Return the indices of the tissue voxels of highest FA, which contain a single fiber."""
    # Noise at the brain's edge looks anisotropic too, but is dark or diffuses unlike tissue.
    tissue_mask = (b0 > 0.2 * np.median(b0)) & (tensors.diffusivity > 0.3)
    return np.argsort(tensors.fa * (tissue_mask & (tensors.fa < 0.95)))[-RESPONSE_VOXELS:]


def estimate_response(
    signal: np.ndarray, gradients: GradientTable, tensors: TensorFit
) -> ResponseFunction:
    """Fit the response function to the voxels of highest FA.

    Parameters
    ----------
    signal : ndarray of shape (voxels, volumes)
    gradients : GradientTable
    tensors : TensorFit
        Of the same voxels.

    Returns
    -------
    ResponseFunction
    """
    b0 = signal[:, ~gradients.dwi_mask].mean(axis=1)
    voxel_indices = select_response_voxels(b0, tensors)
    attenuation = signal[voxel_indices] / b0[voxel_indices, None].clip(1e-20)
    cosines = tensors.axes[voxel_indices] @ gradients.directions.T

    def compute_residuals(parameters: np.ndarray) -> np.ndarray:
        return (ResponseFunction(*parameters)(gradients.bvals, cosines) - attenuation).ravel()

    fit = least_squares(
        compute_residuals, [1.7, 0.5, 0.3], bounds=(0, [3.5, 3.5, 1]), loss="soft_l1"
    )
    return ResponseFunction(*fit.x.tolist())


def fit_fibers(
    signal: np.ndarray, gradients: GradientTable, response: ResponseFunction, device: torch.device
) -> Fibers:
    """Estimate fiber orientations by spherical deconvolution.

    Parameters
    ----------
    signal : ndarray of shape (voxels, volumes)
    gradients : GradientTable
        With at least one b = 0 volume.
    response : ResponseFunction
    device : torch.device

    Returns
    -------
    Fibers
    """
    weighted = gradients[gradients.dwi_mask]
    bvals, axes = weighted.bvals[:, None], generate_hemisphere_directions(AXIS_COUNT)
    isotropic = np.exp(-bvals / 1000 * ISOTROPIC_DIFFUSIVITIES)
    design = np.hstack([response(bvals, weighted.directions @ axes.T), isotropic])
    inverse = np.linalg.inv(design.T @ design + (RIDGE + PENALTY) * np.eye(design.shape[1]))
    to_weights, smoother, sphere = (
        torch.as_tensor(matrix, dtype=torch.float32, device=device)
        for matrix in (design @ inverse, PENALTY * inverse, axes)
    )
    fiber_count = get_max_fiber_count(gradients)
    lobes = []
    for batch in torch.as_tensor(signal).split(compute_batch_size(sum(design.shape), device)):
        batch = batch.to(device)
        b0 = batch[:, ~gradients.dwi_mask].mean(dim=1, keepdim=True)
        attenuation = (batch[:, gradients.dwi_mask] / b0.clamp_min(1e-20)).clamp(0, 1.5)
        weights = _solve_non_negative(attenuation @ to_weights, smoother)
        lobes.append(_extract_lobes(weights[:, :AXIS_COUNT], sphere, fiber_count))
    parameters = torch.cat(lobes).cpu().numpy()
    fractions = parameters[..., 3]
    is_fiber = fractions > np.maximum(MIN_FRACTION, MIN_RELATIVE_FRACTION * fractions[:, :1])
    return Fibers(parameters[..., :3], fractions * is_fiber, parameters[..., 4])


def _solve_non_negative(unconstrained: Tensor, smoother: Tensor) -> Tensor:
    """Solve ridge regressions under `w >= 0` by relaxed Douglas-Rachford splitting (ADMM).

    For the iterate `y`, the constrained solution is `(y + |y|) / 2`, and the least-squares solution
    is `unconstrained + |y| @ smoother`. Each iteration updates `y` by their difference.
    """
    identity = torch.eye(len(smoother), device=smoother.device)
    step, offset = RELAXATION * (smoother - identity / 2), RELAXATION * unconstrained
    iterate = offset.clone()
    for _ in range(ITERATIONS):
        iterate.addmm_(iterate.abs(), step, beta=1 - RELAXATION / 2).add_(offset)
    return iterate.clamp_min(0)


def _extract_lobes(weights: Tensor, sphere: Tensor, count: int) -> Tensor:
    """Return the `count` largest lobes as (voxels, count, 5): axis, fraction and dispersion."""
    kernel = (sphere @ sphere.T).abs().clamp_min(0.1) ** 24  # smooths over about 12 degrees
    outer = (sphere[:, :, None] * sphere[:, None]).flatten(1)
    lobes = []
    for _ in range(count):
        axis = sphere[(weights @ kernel).argmax(dim=1)]
        for _ in range(2):
            lobe = weights * ((axis @ sphere.T).abs() > np.cos(np.radians(LOBE_DEGREES)))
            power_step = ((lobe @ outer).unflatten(1, (3, 3)) * axis[:, None]).sum(dim=2)
            axis = normalize(power_step, dim=1)
        fraction = lobe.sum(dim=1)
        squared_sine = 1 - power_step.norm(dim=1) / fraction.clamp_min(1e-6)
        lobes.append(torch.column_stack([axis, fraction, (squared_sine.clamp(0) / 2).sqrt()]))
        weights = weights - lobe
    return torch.stack(lobes, dim=1)
