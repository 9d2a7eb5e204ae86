"""Estimation of head motion and eddy currents, as one affine transform per volume.

Each volume is registered to the mean of its shell by Gauss-Newton. Each shell is then registered to
the next lower one, using high-pass filtered images of the brain's interior. The boundary is
excluded, because CSF is bright at b = 0 and dark in the other shells.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np
import torch
from nibabel.affines import apply_affine
from scipy.linalg import expm
from scipy.ndimage import binary_dilation, distance_transform_edt
from torch import Tensor

from bids_app.diffusion.acquisition import Acquisition
from bids_app.diffusion.gradients import GradientTable
from bids_app.imaging.filters import gaussian_filter
from bids_app.imaging.grids import resample_to_voxel_size
from bids_app.imaging.registration.motion import (
    compute_framewise_displacement,
    compute_motion_parameters,
)
from bids_app.imaging.registration.rigid import HEAD_RADIUS_MM
from bids_app.imaging.sampling import sample_batch, transform_points
from bids_app.imaging.volume import Volume

LEVELS = ((6.0, 3000), (6.0, 3000), (3.0, 10_000))  # voxel size in mm, and point count
ITERATIONS = 4
MIN_GROUP_VOLUMES = 6  # for a stable mean; a smaller shell is merged with the next lower one
MIN_EDDY_VOLUMES = 10  # with fewer, eddy currents cannot be separated from motion
DETAIL_LEVELS = ((3.0, 10_000), (2.0, 10_000))
DETAIL_MM = 2.5  # the scale of sulci and of the ventricles' walls
BOUNDARY_MM = 10.0  # beyond this depth, smoothing is unaffected by the brain's boundary
MIN_DETAIL_CORRELATION = 0.1
RIGID_DOF = 6  # the first parameters: three translations and three rotations


@dataclass(frozen=True)
class DwiMotion:
    """The estimated transforms of a diffusion series.

    Attributes
    ----------
    matrices : ndarray of shape (volumes, 4, 4)
        Map the reference world space to that of each volume, including eddy currents.
    displacement : ndarray of shape (volumes,)
        Framewise displacement in mm, excluding eddy currents; 0 for the first volume.
    """

    matrices: np.ndarray
    displacement: np.ndarray


def estimate_dwi_motion(
    acquisition: Acquisition, phase_axis: int | None, device: torch.device
) -> DwiMotion:
    """Register all volumes to the lowest shell.

    Parameters
    ----------
    acquisition : Acquisition
    phase_axis : int or None
        Voxel axis of the phase encoding. If None, eddy currents may cause any strain.
    device : torch.device

    Returns
    -------
    DwiMotion
    """
    mask, gradients = acquisition.mask, acquisition.gradients
    center = apply_affine(mask.voxel_to_world, np.argwhere(mask.data).mean(axis=0))
    generators = _build_generators(mask, center, phase_axis)
    matrices = np.tile(np.eye(4), (len(gradients), 1, 1))
    head_motion = matrices.copy()
    aligned = replace(acquisition, motion=matrices, distortion=None)
    groups = _group_shells(gradients)
    for group in groups:
        table = gradients[group]
        has_eddy_model = table.dwi_mask.sum() >= MIN_EDDY_VOLUMES
        images = [acquisition.data[volume] for volume in group]
        parameters = _register_to_mean(
            images, mask, generators if has_eddy_model else generators[:RIGID_DOF], device
        )
        if has_eddy_model:
            parameters[:, RIGID_DOF:] = _fit_eddy_model(parameters[:, RIGID_DOF:], table)
        matrices[group] = _build_matrices(parameters, generators)
        if has_eddy_model:  # eddy currents also translate the image, which is not head motion
            parameters[:, :3] -= _fit_eddy_model(parameters[:, :3], table)
        head_motion[group] = _build_matrices(parameters[:, :RIGID_DOF], generators)

    def compose_motion(group: np.ndarray, matrix: np.ndarray) -> None:
        matrices[group], head_motion[group] = matrices[group] @ matrix, head_motion[group] @ matrix

    for lower_group, group in pairwise(groups):
        # Initialize with no motion between the two volumes that are nearest in time.
        i, j = divmod(np.abs(lower_group[:, None] - group).argmin(), len(group))
        compose_motion(group, np.linalg.inv(head_motion[group[j]]) @ head_motion[lower_group[i]])
        means = (
            aligned.average_volumes(lower_group, mask, device),
            aligned.average_volumes(group, mask, device),
        )
        compose_motion(group, _register_details(*means, mask, generators[:RIGID_DOF], device))
    displacement = compute_framewise_displacement(compute_motion_parameters(head_motion, center))
    return DwiMotion(matrices, np.nan_to_num(displacement))


def _register_details(
    fixed: Volume, moving: Volume, mask: Volume, generators: np.ndarray, device: torch.device
) -> np.ndarray:
    """Return the transform from `fixed` to `moving`, whose contrasts may be inverted.

    It is the identity if their high-pass filtered images correlate too weakly.
    """
    interior_mask = distance_transform_edt(mask.data, mask.voxel_mm) > BOUNDARY_MM
    if interior_mask[2:-2, 2:-2, 2:-2].sum() < 0.05 * mask.data.sum():
        return np.eye(4)
    images = torch.as_tensor(np.stack([fixed.data, moving.data]))
    local_mean = gaussian_filter(images, DETAIL_MM / mask.voxel_mm)
    details = (images / local_mean.clamp_min(1e-3 * local_mean.mean()) - 1).numpy()
    details = (details / (details[:, interior_mask].std(axis=1)[:, None, None, None] + 1e-6)).clip(
        -8, 8
    )
    correlation = np.cov(details[:, interior_mask])[0, 1]
    if abs(correlation) < MIN_DETAIL_CORRELATION:
        return np.eye(4)
    matched = [10 + details[0], 10 + np.sign(correlation) * details[1]]  # made positive
    parameters = _register_to_mean(
        matched, mask.with_data(interior_mask), generators, device, DETAIL_LEVELS
    )
    first, second = _build_matrices(parameters, generators)
    return second @ np.linalg.inv(first)


def _group_shells(gradients: GradientTable) -> list[np.ndarray]:
    groups: list[np.ndarray] = []
    for shell in gradients.shells:
        can_merge = groups and gradients.dwi_mask[groups[-1][0]]
        if can_merge and min(len(shell), len(groups[-1])) < MIN_GROUP_VOLUMES:
            groups[-1] = np.union1d(groups[-1], shell)
        else:
            groups.append(shell)
    return groups


def _build_generators(mask: Volume, center: np.ndarray, phase_axis: int | None) -> np.ndarray:
    """Return (parameters, 4, 4) generators about `center`, scaled to 1 mm at the head radius.

    Three translations and three rotations come first. Eddy currents displace the image along the
    phase-encoding axis, linearly in x, y and z; if `phase_axis` is None, any strain is allowed.
    """
    axes = np.eye(3)
    if phase_axis is None:
        pairs = [np.outer(axes[i], axes[j]) for i, j in zip(*np.triu_indices(3), strict=True)]
        strains = [(pair + pair.T) / 2 for pair in pairs]
    else:
        phase_direction = mask.voxel_to_world[:3, phase_axis] / mask.voxel_mm[phase_axis]
        strains = [np.outer(phase_direction, axis) for axis in axes]
    linear = np.array([*(np.cross(axes, axis) for axis in axes), *strains]) / HEAD_RADIUS_MM
    generators = np.zeros((3 + len(linear), 4, 4))
    generators[:3, :3, 3] = axes
    generators[3:, :3, :3], generators[3:, :3, 3] = linear, -linear @ center
    return generators


def _build_matrices(parameters: np.ndarray, generators: np.ndarray) -> np.ndarray:
    return expm(np.tensordot(parameters, generators[: parameters.shape[1]], 1))


def _register_to_mean(
    images: Sequence[np.ndarray],
    mask: Volume,
    generators: np.ndarray,
    device: torch.device,
    levels: Sequence[tuple[float, int]] = LEVELS,
) -> np.ndarray:
    """Return the (images, parameters) that align images on the grid of `mask` with their mean."""
    parameters = np.zeros((len(images), len(generators)))
    for (voxel_mm, point_count), repeats in groupby(levels if len(images) > 1 else ()):
        coarse = [
            resample_to_voxel_size(mask.with_data(image), voxel_mm, 1.5 * voxel_mm)
            for image in images
        ]
        stack = torch.as_tensor(np.stack([image.data for image in coarse]), device=device)[:, None]
        stack /= stack.mean(dim=(1, 2, 3, 4), keepdim=True).clamp_min(1e-20)
        world_to_voxel = np.linalg.inv(coarse[0].voxel_to_world)
        points = _sample_points(resample_to_voxel_size(mask, voxel_mm), point_count).to(device)
        for _ in repeats:
            matrices = world_to_voxel @ _build_matrices(parameters, generators)
            differences = [
                (
                    _sample_images(stack, matrices, points + half_step)
                    - _sample_images(stack, matrices, points - half_step)
                )
                for half_step in torch.eye(3, device=device) * voxel_mm / 2
            ]
            gradient = torch.stack(differences).mean(dim=1).T / voxel_mm
            jacobian = (transform_points(generators, points) * gradient).sum(dim=2).T
            for _ in range(ITERATIONS):
                matrices = world_to_voxel @ _build_matrices(parameters, generators)
                parameters -= _solve_gauss_newton_step(
                    _sample_images(stack, matrices, points), jacobian
                )
                parameters -= parameters.mean(axis=0)
    return parameters


def _sample_images(images: Tensor, world_to_voxel: np.ndarray, points: Tensor) -> Tensor:
    return sample_batch(images, transform_points(world_to_voxel, points), outside="border")[:, 0]


def _sample_points(mask: Volume, point_count: int) -> Tensor:
    """Sample world points in the dilated `mask`, excluding the edges of the field of view."""
    dilated_mask = binary_dilation(mask.data > 0.5)
    voxels = np.argwhere(dilated_mask).clip(1, np.subtract(dilated_mask.shape, 2))
    rng = np.random.default_rng(0)
    selected = voxels[np.sort(rng.integers(len(voxels), size=point_count))]
    # Jitter the points: on the grid, interpolation would favor whole-voxel translations.
    jittered = torch.as_tensor(selected + rng.uniform(-0.5, 0.5, selected.shape)).float()
    return transform_points(mask.voxel_to_world, jittered)


def _solve_gauss_newton_step(values: Tensor, jacobian: Tensor) -> np.ndarray:
    """Solve jointly for each volume's displacement from the mean and its intensity scale."""
    residuals = values - values.mean(dim=0)
    # Downweight points whose signal depends on the gradient, as in white matter.
    variance = residuals.square().mean(dim=0)
    weights = 1 / (variance + variance.median() + residuals.square() / 4 + 1e-8)
    terms = torch.column_stack([jacobian, values.mean(dim=0)])
    products = (terms[:, :, None] * terms[:, None]).flatten(1)
    normal = (weights @ products).unflatten(1, (terms.shape[1], -1)).double()
    normal += torch.eye(terms.shape[1], device=terms.device)  # a prior of 1 mm for each step
    steps = torch.linalg.solve(normal, ((weights * residuals) @ terms).double())
    return steps[:, :-1].cpu().numpy()


def _fit_eddy_model(parameters: np.ndarray, gradients: GradientTable) -> np.ndarray:
    """Return the component of (volumes, n) `parameters` that is linear in the gradient."""
    strengths = gradients.directions * np.sqrt(gradients.bvals / 1000)[:, None]
    design = np.column_stack([strengths, np.ones(len(strengths))])
    return strengths @ np.linalg.lstsq(design, parameters, rcond=1e-2)[0][:3]
