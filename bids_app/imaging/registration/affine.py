"""Rigid and affine registration by mutual information, between images of any contrast."""

from dataclasses import dataclass
from itertools import product
from typing import Literal

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from bids_app.imaging.grids import (
    MARGIN_MM,
    crop_to_mask,
    get_mask_coordinates,
    resample_to_voxel_size,
)
from bids_app.imaging.registration.rigid import HEAD_RADIUS_MM
from bids_app.imaging.sampling import sample_image, transform_points
from bids_app.imaging.volume import Volume

# Each level: voxel size in mm, and number of points sampled from the fixed image.
LEVELS = ((8.0, 6_000), (4.0, 20_000), (2.0, 40_000))
BIN_COUNT = 32
SEARCH_DEGREES = (0, -30, 30)  # each initialization has a capture range of about 20 degrees
OPTIMIZED_START_COUNT = 3
MAX_ITERATIONS = 40
TOLERANCE = 0.005  # a level has converged when a step is below this fraction of its voxel size


@dataclass(frozen=True)
class AffineRegistration:
    """A 4 x 4 world-to-world matrix, and its normalized mutual information, from 0 to 1."""

    fixed_to_moving: np.ndarray
    similarity: float


@torch.enable_grad()
def register_affine(
    fixed: Volume,
    moving: Volume,
    *,
    dof: Literal[6, 12],
    initial: np.ndarray | None = None,
    exclusion_mask: Volume | None = None,
    levels: tuple[tuple[float, int], ...] = LEVELS,
    device: torch.device | str = "cpu",
) -> AffineRegistration:
    """Register two images by maximizing normalized mutual information.

    Points outside either field of view are excluded, so either image may be a slab.

    Parameters
    ----------
    fixed, moving : Volume
        Images of any contrast.
    dof : {6, 12}
        Degrees of freedom: rigid or affine.
    initial : ndarray of shape (4, 4), optional
        Initial transform. By default, the search starts from the headers, and from aligned
        centroids under `SEARCH_DEGREES` rotations.
    exclusion_mask : Volume, optional
        Boolean mask on the grid of `moving`, excluded from the cost.
    levels : tuple of (float, int)
        Voxel size in mm and sample count of each resolution level.
    device : torch.device or str
        Compute device.

    Returns
    -------
    AffineRegistration
        The transform from the world coordinates of `fixed` to those of `moving`.
    """
    fixed = crop_to_mask(fixed, fixed.data != 0, MARGIN_MM)
    starts = _generate_initial_transforms(fixed, moving) if initial is None else [initial]
    for voxel_mm, point_count in levels:
        similarity = _MutualInformation(
            fixed, moving, exclusion_mask, voxel_mm, point_count, device
        )
        starts.sort(key=lambda start: -similarity(torch.as_tensor(start)).item())
        candidates = [
            _maximize_similarity(similarity, start, dof, voxel_mm)
            for start in starts[:OPTIMIZED_START_COUNT]
        ]
        best = max(candidates, key=lambda candidate: candidate.similarity)
        starts = [best.fixed_to_moving]
    return best


class _MutualInformation:
    """Normalized mutual information, 2 I / (H_fixed + H_moving), as a function of the matrix."""

    def __init__(
        self,
        fixed: Volume,
        moving: Volume,
        exclusion_mask: Volume | None,
        voxel_mm: float,
        point_count: int,
        device: torch.device | str,
    ) -> None:
        valid = np.ones(moving.data.shape, bool) if exclusion_mask is None else ~exclusion_mask.data
        weights = resample_to_voxel_size(moving.with_data(valid), voxel_mm).data
        fixed = _scale_to_bins(resample_to_voxel_size(fixed, voxel_mm))
        moving = _scale_to_bins(resample_to_voxel_size(moving, voxel_mm))
        # Sample off the grid: on it, interpolation would favor whole-voxel shifts.
        rng = np.random.default_rng(0)
        voxels = rng.uniform(0, np.subtract(fixed.data.shape, 1), (point_count, 3))
        voxels = voxels[np.lexsort(np.floor(voxels).T[::-1])]  # in memory order, for speed
        sample_voxels = torch.as_tensor(voxels, dtype=torch.float32, device=device)
        self.points = transform_points(fixed.voxel_to_world, sample_voxels)
        self.fixed_bins = (
            sample_image(torch.as_tensor(fixed.data, device=device)[None], sample_voxels)[0]
            .round()
            .long()
        )
        self.moving = torch.as_tensor(np.stack([moving.data, weights]), device=device)
        self.to_voxels = torch.as_tensor(np.linalg.inv(moving.voxel_to_world))
        bins = torch.arange(BIN_COUNT, device=device)
        self.window = torch.exp(-0.5 * (bins[:, None] - bins).double() ** 2)

    def __call__(self, fixed_to_moving: Tensor) -> Tensor:
        voxels = transform_points(self.to_voxels @ fixed_to_moving, self.points)
        values, weights = sample_image(self.moving, voxels, outside="border")
        max_index = voxels.new_tensor(self.moving.shape[1:]) - 1
        weights = weights * (torch.minimum(voxels, max_index - voxels) + 0.5).clamp(0, 1).prod(1)
        lower_bins = values.detach().floor().clamp(max=BIN_COUNT - 2)
        joint_bins = self.fixed_bins * BIN_COUNT + lower_bins.long()
        upper_weights = weights * (values - lower_bins)
        counts = self.window.new_zeros(BIN_COUNT * BIN_COUNT)
        counts = counts.index_add(0, joint_bins, (weights - upper_weights).double())
        counts = counts.index_add(0, joint_bins + 1, upper_weights.double())
        # A pseudocount prevents a small overlap from having high mutual information.
        joint = self.window @ counts.view(BIN_COUNT, BIN_COUNT) @ self.window + 1e-4 * len(values)
        joint = joint / joint.sum()
        return 2 - 2 * _compute_entropy(joint) / (
            _compute_entropy(joint.sum(0)) + _compute_entropy(joint.sum(1))
        )


def _maximize_similarity(
    similarity: _MutualInformation, start: np.ndarray, dof: int, voxel_mm: float
) -> AffineRegistration:
    center = similarity.points.mean(0).cpu().double()
    previous = np.full(dof, np.inf)

    def compute_loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = torch.tensor(values, requires_grad=True)
        loss = -similarity(torch.as_tensor(start) @ _build_transform(voxel_mm * parameters, center))
        return loss.item(), torch.autograd.grad(loss, parameters)[0].numpy()

    def stop_if_converged(values: np.ndarray) -> None:
        if np.abs(values - previous).max() < TOLERANCE:
            raise StopIteration
        previous[:] = values

    options = {"maxiter": MAX_ITERATIONS, "maxls": 6, "gtol": 0, "ftol": 0}
    result = minimize(
        compute_loss,
        np.zeros(dof),
        jac=True,
        method="L-BFGS-B",
        callback=stop_if_converged,
        options=options,
    )
    update = _build_transform(voxel_mm * torch.as_tensor(result.x), center)
    return AffineRegistration(start @ update.numpy(), -float(result.fun))


def _build_transform(parameters: Tensor, center: Tensor) -> Tensor:
    """Convert 3 translations and 3 rotations, or 9 linear terms, to a 4 x 4 matrix.

    Each parameter is a displacement in mm at `HEAD_RADIUS_MM` from `center`.
    """
    shift, terms = parameters[:3], parameters[3:] / HEAD_RADIUS_MM
    identity = torch.eye(4, dtype=torch.float64)
    if len(terms) == 3:
        terms = torch.linalg.cross(identity[:3, :3], terms[None])
    linear = torch.linalg.matrix_exp(terms.reshape(3, 3))  # never a reflection
    return torch.cat([torch.column_stack([linear, center + shift - linear @ center]), identity[3:]])


def _generate_initial_transforms(fixed: Volume, moving: Volume) -> list[np.ndarray]:
    origin, target = _compute_centroid(fixed), _compute_centroid(moving)
    rotations = torch.tensor(list(product(SEARCH_DEGREES, repeat=3))).double().deg2rad()
    rotations *= HEAD_RADIUS_MM
    centered = [
        _build_transform(torch.cat([target - origin, rotation]), origin).numpy()
        for rotation in rotations
    ]
    return [np.eye(4), *centered]


def _compute_centroid(volume: Volume) -> Tensor:
    coarse = resample_to_voxel_size(volume, LEVELS[0][0])
    return get_mask_coordinates(coarse.with_data(coarse.data > coarse.data.mean())).mean(0).double()


def _scale_to_bins(volume: Volume) -> Volume:
    low, high = np.quantile(volume.data[::2, ::2, ::2], [0.001, 0.998]).tolist()
    return volume.with_data(
        np.clip((volume.data - low) / (high - low or 1), 0, 1) * (BIN_COUNT - 1)
    )


def _compute_entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * probabilities.log()).sum()
