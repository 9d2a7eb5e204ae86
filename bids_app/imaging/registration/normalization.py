"""Spatial normalization: an affine and an invertible warp between native and template space."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bids_app.imaging.grids import MARGIN_MM, crop_to_mask, resample_to_voxel_size
from bids_app.imaging.registration import warp
from bids_app.imaging.registration.affine import LEVELS, register_affine
from bids_app.imaging.sampling import (
    build_world_grid,
    sample_image,
    sample_volume,
    to_tensor,
    transform_points,
)
from bids_app.imaging.volume import Volume

T1W_LEVELS = (
    warp.WarpLevel(8, 15),
    warp.WarpLevel(4, 15),
    warp.WarpLevel(2, 7, step=1.1, step_sigma=1.5),
)


@dataclass(frozen=True)
class Normalization:
    """Transforms between a participant's world coordinates and a template's.

    Attributes
    ----------
    affine : ndarray, shape (4, 4)
        Maps template coordinates to native coordinates.
    warp_to_template, warp_from_template : Volume or None
        (x, y, z, 3) displacements in mm, applied in template space. None if affine only.
    """

    affine: np.ndarray
    warp_to_template: Volume | None = None
    warp_from_template: Volume | None = None

    def map_to_template(self, points: Tensor) -> Tensor:
        """Map (..., 3) native world coordinates to the template."""
        points = transform_points(np.linalg.inv(self.affine), points)
        return _displace_points(points, self.warp_to_template)

    def map_from_template(self, points: Tensor) -> Tensor:
        """Map (..., 3) template world coordinates to native space."""
        return transform_points(self.affine, _displace_points(points, self.warp_from_template))


def register_linear(
    brain: Volume,
    template: Volume,
    exclusion_mask: Volume | None = None,
    device: torch.device | str = "cpu",
) -> Normalization:
    """Register a brain to a template with a 12-parameter affine.

    Parameters
    ----------
    brain, template : Volume
        Skull-stripped images, 0 outside the brain.
    exclusion_mask : Volume, optional
        Boolean mask on the grid of `brain`, excluded from the cost like points outside that grid.
    device : torch.device or str
        Compute device.

    Returns
    -------
    Normalization
        Without warps.
    """
    registration = register_affine(
        template, brain, dof=12, exclusion_mask=exclusion_mask, levels=LEVELS[:2], device=device
    )
    return Normalization(registration.fixed_to_moving)


def register_nonlinear(
    brain: Volume,
    template: Volume,
    initial: Normalization,
    exclusion_mask: Volume | None = None,
    levels: Sequence[warp.WarpLevel] = T1W_LEVELS,
    device: torch.device | str = "cpu",
) -> Normalization:
    """Estimate a diffeomorphic warp and its inverse.

    Parameters
    ----------
    brain, template : Volume
        Skull-stripped images, 0 outside the brain.
    initial : Normalization
        Output of `register_linear`.
    exclusion_mask : Volume, optional
        Boolean mask on the grid of `brain`, excluded from the cost.
    levels : sequence of WarpLevel
        Resolution levels, from coarse to fine.
    device : torch.device or str
        Compute device.

    Returns
    -------
    Normalization
        The affine of `initial`, with both warps.
    """
    finest_mm = levels[-1].voxel_mm
    grid = resample_to_voxel_size(
        _rescale_intensity(crop_to_mask(template, template.data > 0, MARGIN_MM)), finest_mm
    )
    points = transform_points(initial.affine, build_world_grid(grid))
    valid = brain.with_data(
        np.ones(brain.data.shape, bool) if exclusion_mask is None else ~exclusion_mask.data
    )
    fixed = sample_volume(
        resample_to_voxel_size(_rescale_intensity(brain), finest_mm / 2, finest_mm), points
    )
    weights = sample_volume(resample_to_voxel_size(valid, finest_mm), points)
    volumes = grid.with_data(fixed.numpy()), grid, grid.with_data(weights.numpy())
    displacement = torch.zeros(3, 2, 2, 2, device=device)
    for level in levels:
        fixed, moving, weights = (
            to_tensor(resample_to_voxel_size(image, level.voxel_mm).data, device)
            for image in volumes
        )
        displacement = warp.refine_displacement(displacement, fixed, moving, weights, level)
    displacement = warp.remove_folding(warp.resize_displacement(displacement, grid.data.shape))
    inverse = warp.remove_folding(warp.invert_displacement(displacement))
    return Normalization(
        initial.affine, _convert_to_mm(displacement, grid), _convert_to_mm(inverse, grid)
    )


def _rescale_intensity(brain: Volume) -> Volume:
    """Clip to CSF = 0 and white matter = 1, which suppresses vessels and the mask's edge."""
    subsample = brain.data[::2, ::2, ::2]
    low, high = np.quantile(subsample[subsample > 0], [0.1, 0.9]).tolist()
    return brain.with_data(np.clip((brain.data - low) / (high - low or 1), 0, 1))


def _convert_to_mm(displacement: Tensor, grid: Volume) -> Volume:
    voxels = displacement.movedim(0, -1).cpu().numpy()
    return grid.with_data(voxels @ grid.voxel_to_world[:3, :3].T.astype(np.float32))


def _displace_points(points: Tensor, field: Volume | None) -> Tensor:
    if field is None:
        return points
    vectors = torch.as_tensor(field.data, dtype=points.dtype, device=points.device).movedim(-1, 0)
    voxels = transform_points(np.linalg.inv(field.voxel_to_world), points)
    return points + sample_image(vectors, voxels, outside="border").movedim(0, -1)
