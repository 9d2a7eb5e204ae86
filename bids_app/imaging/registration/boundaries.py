"""Tissue boundaries of an echo-planar image, compared with those of the anatomy."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from bids_app.imaging.anatomy import Anatomy
from bids_app.imaging.filters import gaussian_filter
from bids_app.imaging.grids import reorient_to_ras, resample_to_voxel_size
from bids_app.imaging.registration.rigid import (
    generate_sample_points,
    refine_rigid,
    select_edge_samples,
)
from bids_app.imaging.sampling import sample_image, sample_volume, to_tensor, transform_points
from bids_app.imaging.segmentation.masks import compute_epi_mask
from bids_app.imaging.tissue_labels import Tissue
from bids_app.imaging.volume import Volume

BIAS_SIGMA_MM = 10.0  # intensity variation at this scale is attributed to the receive coil
EDGE_SIGMAS_MM = (1.0, 3.5)  # difference of Gaussians
BLUR_PER_VOXEL = 0.4  # sigma of the echo-planar point spread function, in voxels
BORDER_MM = 4.0  # the brain's outline is excluded: distortion and dropout displace it most
MODEL_VOXEL_MM = 2.0
CANDIDATE_POINT_COUNT = 200_000
EDGE_SAMPLE_COUNT = 30_000
TOLERANCE_MM = 0.01
ITERATION_COUNT = 2  # alternations of the fits of the tissue weights and of the transform
MIN_POINT_COUNT = 2000  # about 40 ml of brain; fewer points can match by chance


@dataclass(frozen=True)
class EdgeImage:
    """The band-pass filtered brain of an image.

    `normalized` is the brain without its bias field. `contrast` is the median absolute edge, as a
    fraction of the local intensity.
    """

    mask: Volume
    normalized: Volume
    edges: Tensor
    contrast: float

    @classmethod
    def from_volume(cls, volume: Volume, device: torch.device | str = "cpu") -> Self:
        """Mask and band-pass filter a BOLD or b = 0 volume."""
        volume = reorient_to_ras(volume)
        mask = compute_epi_mask(volume)
        image, brain_mask = to_tensor(volume.data, device), to_tensor(mask.data, device)
        bias = _smooth_within(image * brain_mask, brain_mask, BIAS_SIGMA_MM / mask.voxel_mm)
        normalized = image * brain_mask / bias.clamp(min=1e-12)
        edges = _compute_edges(normalized, brain_mask, mask.voxel_mm) * brain_mask
        contrast = edges[brain_mask > 0].abs().median().item()
        # Vessels and dropout give the strongest edges, and the anatomy cannot predict them.
        clipped = torch.tanh(edges / (3 * contrast + 1e-12))
        return cls(mask, mask.with_data(normalized.cpu().numpy()), clipped, contrast)

    def transform(self, matrix: np.ndarray) -> Self:
        """Return the same voxels, with the 4 x 4 `matrix` applied to their world coordinates."""
        mask = Volume(self.mask.data, matrix @ self.mask.voxel_to_world)
        return replace(self, mask=mask, normalized=mask.with_data(self.normalized.data))


class BoundaryModel:
    """Predicts an image's edges as a weighted sum of the edges of CSF, gray matter and the T1w.

    The weights are fitted, so the model suits any contrast. `voxel_mm` is the image's voxel size.
    """

    def __init__(self, anatomy: Anatomy, voxel_mm: np.ndarray, device: torch.device | str) -> None:
        brain = resample_to_voxel_size(anatomy.mask, MODEL_VOXEL_MM)
        self.voxel_to_world, brain_mask = brain.voxel_to_world, to_tensor(brain.data, device)
        maps = [anatomy.tissue.data == tissue for tissue in (Tissue.CSF, Tissue.GRAY)]
        maps.append(anatomy.brain.data / anatomy.brain.data.max())
        resampled = [
            resample_to_voxel_size(anatomy.mask.with_data(data), MODEL_VOXEL_MM).data
            for data in maps
        ]
        stack, blur_mm = to_tensor(np.stack(resampled), device), BLUR_PER_VOXEL * voxel_mm.mean()
        self.map_edges = _compute_edges(stack, brain_mask, brain.voxel_mm, blur_mm)

        points = generate_sample_points(
            brain_mask.shape, self.voxel_to_world, CANDIDATE_POINT_COUNT, device
        )
        interior = gaussian_filter(brain_mask, BORDER_MM / brain.voxel_mm)
        voxels = transform_points(np.linalg.inv(self.voxel_to_world), points)
        # 0.85 is one sigma inside a planar border.
        is_interior = sample_image(interior[None], voxels)[0] > 0.85
        self.points = points[is_interior]
        self.features = sample_image(self.map_edges, voxels[is_interior])

    def register(self, image: EdgeImage, model_to_image: np.ndarray) -> tuple[np.ndarray, float]:
        """Refine the rigid `model_to_image`; return it and the correlation of the edges."""
        in_view = sample_volume(image.mask, transform_points(model_to_image, self.points)) > 0.99
        if in_view.sum() < MIN_POINT_COUNT:
            return model_to_image, 0.0
        points, features = self.points[in_view], self.features[:, in_view]
        matrix = torch.as_tensor(model_to_image[None], device=points.device)
        for _ in range(ITERATION_COUNT):
            weights, _ = _regress_edges(image, transform_points(matrix[0], points), features)
            predicted = torch.tensordot(weights, self.map_edges, 1)
            samples = select_edge_samples(predicted, self.voxel_to_world, points, EDGE_SAMPLE_COUNT)
            matrix = refine_rigid(
                samples, image.mask.voxel_to_world, image.edges[None], matrix, TOLERANCE_MM
            )
        _, correlation = _regress_edges(image, transform_points(matrix[0], points), features)
        return matrix[0].cpu().numpy(), correlation


def _regress_edges(image: EdgeImage, points: Tensor, features: Tensor) -> tuple[Tensor, float]:
    """Regress the edges at (n, 3) `points` on (maps, n) `features`; return the weights and R."""
    voxels = transform_points(np.linalg.inv(image.mask.voxel_to_world), points)
    covariance = torch.cov(torch.cat([features, sample_image(image.edges[None], voxels)]).double())
    weights = torch.linalg.pinv(covariance[:-1, :-1]) @ covariance[:-1, -1]
    r_squared = weights @ covariance[:-1, -1] / covariance[-1, -1]
    return weights.float(), r_squared.sqrt().nan_to_num().item()


def _compute_edges(
    images: Tensor, brain_mask: Tensor, voxel_mm: np.ndarray, blur_mm: float = 0
) -> Tensor:
    sigmas = np.hypot(EDGE_SIGMAS_MM, blur_mm)
    fine, coarse = (_smooth_within(images, brain_mask, sigma / voxel_mm) for sigma in sigmas)
    return fine - coarse


def _smooth_within(images: Tensor, brain_mask: Tensor, sigma_voxels: np.ndarray) -> Tensor:
    """Smooth images that are 0 outside a mask, by normalized convolution."""
    return gaussian_filter(images, sigma_voxels) / (
        gaussian_filter(brain_mask, sigma_voxels) + 1e-6
    )
