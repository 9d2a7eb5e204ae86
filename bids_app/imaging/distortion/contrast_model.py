"""Prediction of an undistorted echo-planar image from the anatomy, in any contrast."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from bids_app.imaging.anatomy import Anatomy
from bids_app.imaging.filters import gaussian_filter
from bids_app.imaging.grids import resample_to_voxel_size
from bids_app.imaging.registration.boundaries import BLUR_PER_VOXEL, MODEL_VOXEL_MM
from bids_app.imaging.sampling import build_world_grid, sample_image, to_tensor, transform_points
from bids_app.imaging.tissue_labels import Tissue

POINT_SPACING_MM = 4.0
MARGIN_MM = 3.0  # points extend this far into the skull, so that they include the brain's outline
INTENSITY_KNOTS = (0.2, 0.425, 0.65, 0.875, 1.1)  # T1w intensity, relative to white matter
# Layers by signed distance from the brain mask. They absorb the meninges, and the mask's own bias.
DISTANCE_KNOTS_MM = (-5.0, -2.0, 1.0, 4.0, 8.0)
GAIN_SIGMA_MM = 3.0  # smoother variation is attributed to the coil, dropout and the Jacobian
RIDGE = 0.01


@dataclass(frozen=True)
class Prediction:
    """The (points,) residuals of an image and the (points, 3) world gradients of its prediction.

    Both are relative to the local intensity. `gain` is the smooth ratio of image to tissue model.
    """

    residuals: Tensor
    gradients: Tensor
    gain: Tensor


class ContrastModel:
    """Predicts an image at `points` as a smooth gain times a weighted sum of tissue maps.

    `voxel_mm` is the image's voxel size. `distance_mm` is the signed distance from the brain's
    surface, on the grid from which `mask` selects the points.
    """

    def __init__(self, anatomy: Anatomy, voxel_mm: np.ndarray, device: torch.device | str) -> None:
        images = (anatomy.mask.data, anatomy.brain.data, anatomy.tissue.data == Tissue.GRAY)
        brain, t1w, gray = (
            resample_to_voxel_size(anatomy.mask.with_data(data), MODEL_VOXEL_MM) for data in images
        )
        distance = _compute_signed_distance(brain.data >= 0.5, brain.voxel_mm)
        white_intensity = np.median(anatomy.brain.data[anatomy.tissue.data == Tissue.WHITE])
        intensity = t1w.data / np.maximum(brain.data, 0.1) / white_intensity
        maps = [
            _expand_in_knots(to_tensor(intensity, device), INTENSITY_KNOTS)
            * to_tensor(brain.data, device),
            _expand_in_knots(to_tensor(distance, device), DISTANCE_KNOTS_MM)[1:],
            to_tensor(gray.data[None], device),
        ]
        blurred = gaussian_filter(
            torch.cat(maps), BLUR_PER_VOXEL * voxel_mm.mean() / brain.voxel_mm
        )

        self.distance_mm = resample_to_voxel_size(brain.with_data(distance), POINT_SPACING_MM)
        self.mask = to_tensor(self.distance_mm.data, device) < MARGIN_MM
        self.points = build_world_grid(self.distance_mm, device)[self.mask]
        to_voxels = np.linalg.inv(brain.voxel_to_world)
        voxels = transform_points(to_voxels, self.points)
        self.features = sample_image(blurred, voxels).T
        differences = [
            sample_image(blurred, voxels + step) - sample_image(blurred, voxels - step)
            for step in torch.eye(3, device=device)
        ]
        self.gradients = torch.stack(differences, -1) @ voxels.new_tensor(to_voxels[:3, :3] / 2)

    def predict(self, values: Tensor, weights: Tensor, gain: Tensor) -> Prediction:
        """Fit the tissue weights to `values` of about 1 under `gain`, then update the gain."""
        weighted = self.features.T * weights
        normal = weighted @ self.features + RIDGE * torch.eye(len(weighted)).to(values)
        coefficients = torch.linalg.solve(normal, weighted @ (values / gain))
        predicted = (self.features @ coefficients).clamp(min=0)
        sums = self.smooth(torch.stack([values, predicted]) * weights, GAIN_SIGMA_MM) + 1e-3
        gain = (sums[0] / sums[1]).clamp(min=0.1)
        scale = predicted + 0.5  # bright CSF is predicted less accurately than tissue
        gradients = torch.tensordot(coefficients, self.gradients, 1)
        return Prediction((values / gain - predicted) / scale, gradients / scale[:, None], gain)

    def smooth(self, values: Tensor, sigma_mm: float) -> Tensor:
        """Smooth (channels, points) values, taken as 0 outside the points."""
        images = values.new_zeros(len(values), *self.mask.shape)
        images[:, self.mask] = values
        return gaussian_filter(images, sigma_mm / self.distance_mm.voxel_mm)[:, self.mask]

    def compute_surface(self) -> tuple[Tensor, Tensor]:
        """Return (n, 3) world coordinates on the brain's surface, and their outward normals."""
        distance = to_tensor(self.distance_mm.data, self.points.device)
        is_surface = distance.abs() < POINT_SPACING_MM / 2
        normals = torch.stack(torch.gradient(gaussian_filter(distance, 2)), dim=-1)[is_surface]
        to_world = normals.new_tensor(np.linalg.inv(self.distance_mm.voxel_to_world[:3, :3]))
        return self.points[is_surface[self.mask]], normals @ to_world


def _compute_signed_distance(mask: np.ndarray, voxel_mm: np.ndarray) -> np.ndarray:
    distance = distance_transform_edt(~mask, voxel_mm) - distance_transform_edt(mask, voxel_mm)
    return distance - np.sign(distance) * voxel_mm.mean() / 2


def _expand_in_knots(values: Tensor, knots: tuple[float, ...]) -> Tensor:
    """Return the (knots, ...) piecewise linear basis functions of `values`; they sum to 1."""
    ramps = [((values - low) / (high - low)).clamp(0, 1) for low, high in pairwise(knots)]
    return -torch.stack([torch.ones_like(values), *ramps, torch.zeros_like(values)]).diff(dim=0)
