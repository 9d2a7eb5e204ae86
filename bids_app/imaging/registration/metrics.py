"""Similarity between a normalized brain and the template."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage

from bids_app.imaging.grids import MARGIN_MM, crop_to_mask, resample_to_voxel_size
from bids_app.imaging.registration.normalization import Normalization
from bids_app.imaging.sampling import build_world_grid, sample_volume, transform_points
from bids_app.imaging.volume import Volume

VOXEL_MM = 3.0
SMOOTHING_MM = 5.0  # equalizes high- and low-resolution scans
EROSION_VOXELS = 2  # excluded from the correlation: any brain-shaped mask matches at the border


@dataclass(frozen=True)
class RegistrationMetrics:
    """Similarity of a brain to the template after normalization.

    Attributes
    ----------
    correlation : float
        Pearson correlation inside both brain masks.
    overlap : float
        Dice coefficient of the masks under the affine, within the field of view.
    coverage : float
        Fraction of the template brain that maps into the participant's brain.
    scales : ndarray, shape (3,)
        Singular values of the affine, in descending order.
    rotation_degrees : float
        Rotation angle of the affine.
    """

    correlation: float
    overlap: float
    coverage: float
    scales: np.ndarray
    rotation_degrees: float


def compute_registration_metrics(
    brain: Volume,
    template: Volume,
    normalization: Normalization,
    exclusion_mask: Volume | None = None,
) -> RegistrationMetrics:
    """Compare a normalized brain with the template.

    Parameters
    ----------
    brain, template : Volume
        Skull-stripped images, 0 outside the brain.
    normalization : Normalization
        Transforms between their world coordinates.
    exclusion_mask : Volume, optional
        Voxels to exclude from the correlation, such as a lesion, on the grid of `brain`.

    Returns
    -------
    RegistrationMetrics
    """

    def sample_mask(mask: np.ndarray, points: torch.Tensor) -> np.ndarray:
        return sample_volume(brain.with_data(mask), points, "nearest").numpy() > 0

    template = crop_to_mask(template, template.data > 0, MARGIN_MM)
    expected = resample_to_voxel_size(template.with_data(template.data > 0), VOXEL_MM).data > 0.5
    template = resample_to_voxel_size(template, VOXEL_MM, SMOOTHING_MM)
    excluded = np.zeros(brain.data.shape, bool) if exclusion_mask is None else exclusion_mask.data
    brain_mask, grid = (brain.data > 0) | excluded, build_world_grid(template)
    affine_points = transform_points(normalization.affine, grid)
    warped_points = normalization.map_from_template(grid)
    fov_mask = sample_mask(np.ones_like(brain_mask), affine_points)
    observed = sample_mask(brain_mask, affine_points)
    dice = 2 * (observed & expected).sum() / max(observed.sum() + (fov_mask & expected).sum(), 1)

    interior = ndimage.binary_erosion(expected, iterations=EROSION_VOXELS)
    smoothed = resample_to_voxel_size(brain, VOXEL_MM / 2, SMOOTHING_MM)
    values = sample_volume(smoothed, warped_points).numpy()
    is_valid = interior & ndimage.binary_erosion(sample_mask(brain_mask & ~excluded, warped_points))
    pairs = torch.as_tensor(np.stack([values[is_valid], template.data[is_valid]]))
    left, scales, right = np.linalg.svd(normalization.affine[:3, :3])
    cosine = np.clip((np.trace(left @ right) - 1) / 2, -1, 1)
    return RegistrationMetrics(
        correlation=float(pairs.corrcoef()[0, 1].nan_to_num()),
        overlap=float(dice),
        coverage=float(observed[interior].mean()),
        scales=scales,
        rotation_degrees=float(np.degrees(np.arccos(cosine))),
    )
